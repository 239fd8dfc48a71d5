"""The settings that TorchRec's collections, clipping wrapper and planner keep in private fields."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
import torchrec
from torchrec.distributed.planner import storage_reservations
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer

from tpurec.compat.patching import replaced


def keys_and_widths(bags: torchrec.EmbeddingBagCollection) -> tuple[list[str], list[int]]:
    """Those of the `KeyedTensor` that the collection returns."""
    return bags._embedding_names, bags._lengths_per_embedding


def set_device(collection: torch.nn.Module, device: torch.device) -> None:
    """Set what a collection's `device` property gives."""
    vars(collection)["_device"] = device


@dataclass(frozen=True)
class Clipper:
    """A limit on the gradients of `parameters`. Without an `order`, their norm is not taken."""

    parameters: frozenset[torch.Tensor]
    order: float | None
    max_norm: float = math.inf
    max_value: float = math.inf
    wrapper: GradientClippingOptimizer | None = None

    def report(self, norm: torch.Tensor) -> None:
        """Set the wrapper's `last_total_grad_norm`."""
        if self.wrapper is not None:
            self.wrapper._last_total_grad_norm = norm


def clipper_of(wrapper: GradientClippingOptimizer) -> Clipper:
    parameters = frozenset(wrapper._replicate_params).union(*wrapper._sharded_params.values())
    if wrapper._clipping == GradientClipping.NORM:
        return Clipper(parameters, wrapper._norm_type, wrapper._max_gradient, wrapper=wrapper)
    order = wrapper._norm_type if wrapper._track_grad_norm else None
    limit = wrapper._max_gradient if wrapper._clipping == GradientClipping.VALUE else math.inf
    return Clipper(parameters, order, max_value=limit, wrapper=wrapper)


def clipping_settings(wrapper: GradientClippingOptimizer) -> tuple[object, ...]:
    """All that `clipper_of` reads, apart from the parameters."""
    return wrapper._clipping, wrapper._norm_type, wrapper._max_gradient, wrapper._track_grad_norm


def not_clipping(wrapper: GradientClippingOptimizer) -> AbstractContextManager[None]:
    return replaced(wrapper, _clipping=GradientClipping.NONE)


def reserved_bytes(
    reservation: storage_reservations.StorageReservation, hbm_bytes: int, dense_bytes: int
) -> int:
    """What `reservation` keeps from the tables, of a device's `hbm_bytes`."""
    kind = type(reservation)
    if kind is storage_reservations.FixedAbsoluteStorageReservation:
        return reservation._hbm_reserved_bytes
    if kind is storage_reservations.FixedPercentageStorageReservation:
        return int(reservation._percentage * hbm_bytes)
    if kind is storage_reservations.HeuristicalStorageReservation:
        by_parameters = reservation._parameter_multiplier * dense_bytes
        dense = reservation._dense_tensor_estimate or by_parameters
        return int(reservation._percentage * hbm_bytes + dense)
    raise NotImplementedError(
        f"tpurec cannot read a {kind.__name__}. Use HeuristicalStorageReservation, "
        "FixedPercentageStorageReservation or FixedAbsoluteStorageReservation."
    )


def only_averages(wrapper: torchrec.distributed.model_parallel.DataParallelWrapper) -> bool:
    """Whether it would average every dense gradient, uncompressed, and do nothing else."""
    return type(wrapper) is torchrec.distributed.model_parallel.DefaultDataParallelWrapper and not (
        wrapper._allreduce_comm_precision
        or wrapper._additional_params_to_ignore
        or wrapper._ddp_kwargs
    )


def precision_of(codec: object) -> str:
    """The name of the format to which a sharder's codec compresses an exchange."""
    return getattr(getattr(codec, "_comm_precision", None), "name", "FP32")
