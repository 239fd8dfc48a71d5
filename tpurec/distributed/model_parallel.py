"""`tpurec.DistributedModelParallel`."""

import contextlib
import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import nn
from torchrec.distributed.types import ModuleSharder, ShardingEnv, ShardingPlan
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer

from tpurec.cluster import init
from tpurec.compat.fields import is_fused
from tpurec.compat.parameters import TransparentWrapper, reset_method
from tpurec.compat.torchrec_settings import only_averages
from tpurec.distributed.averaging import GradientAverager
from tpurec.distributed.foreign_plans import translate, unfused_tables
from tpurec.distributed.planner import EmbeddingShardingPlanner, check_group
from tpurec.distributed.sharders import attach_fused_params, exchange_dtype, tables_with_sharders
from tpurec.embeddings.runtime import processes
from tpurec.modules.sharding.choosing import Embeddings, plain_embeddings
from tpurec.modules.sharding.discovery import our_collections
from tpurec.modules.sharding.shard import fused_optimizer, shard_by
from tpurec.planners.spec.plans import Plan


class DistributedModelParallel(TransparentWrapper, FusedOptimizerModule):
    """A sharded model: `shard(module, plan)` with TorchRec's signature.

    It calls `tpurec.init()` if need be. In eager mode, dense gradients are averaged over
    processes. Parameters, buffers and submodules keep the names that they have in `module`.

    Args:
        device: "cpu" or "tpu", for the dense part. Tables are on JAX's devices either way.
        plan: ours, or a `ShardingPlan` of TorchRec's.
        sharders: read for their `fused_params`, `qcomm_codecs_registry` and overridden choices.
        embeddings: which `nn.Embedding` and `nn.EmbeddingBag` modules to shard, as in `shard`.

    Example:
        >>> import torch, torchrec, tpurec
        >>> from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
        >>> config = torchrec.EmbeddingBagConfig(100, 8, name="ads", feature_names=["ad"])
        >>> tables = torchrec.EmbeddingBagCollection([config], device=torch.device("meta"))
        >>> sharder = EmbeddingBagCollectionSharder(fused_params={"learning_rate": 0.1})
        >>> model = tpurec.DistributedModelParallel(tables, sharders=[sharder])
        >>> ids, lengths = torch.tensor([3, 7, 9]), torch.tensor([2, 1])
        >>> model(torchrec.KeyedJaggedTensor(["ad"], ids, lengths=lengths))["ad"].shape
        torch.Size([2, 8])
        >>> model.fused_optimizer.param_groups[0]["lr"]
        0.1
    """

    def __init__(
        self,
        module: nn.Module,
        env: ShardingEnv | None = None,
        device: torch.device | str | None = None,
        plan: Plan | ShardingPlan | None = None,
        sharders: Sequence[ModuleSharder] | None = None,
        init_data_parallel: bool = True,
        init_parameters: bool = True,
        data_parallel_wrapper: object = None,
        model_tracker_configs: object = None,
        *,
        embeddings: Embeddings = None,
    ) -> None:
        super().__init__(module)
        self.device = torch.device(device or "cpu")
        _check_arguments(self.device, data_parallel_wrapper, model_tracker_configs)
        init()
        check_group(env and env.process_group)
        tables = tables_with_sharders(module, sharders)
        if is_automatic := plan is None:
            plan = EmbeddingShardingPlanner().collective_plan(module, sharders, None, embeddings)
        elif not isinstance(plan, Plan):
            unfused = unfused_tables(module, plan)
            tables = [table for table in tables if table.path not in unfused]
            plan = translate(module, plan, exchange_dtype(sharders))
        shard_by(module, plan, not is_automatic, embeddings=embeddings)
        attach_fused_params(tables)
        trained = [table for table in tables if table.weight.requires_grad]
        _warn_if_not_fused([table.path for table in trained if not is_fused(table.weight)])
        for collection in our_collections(module).values():
            collection.store.gathers_when_all_read = True
        self._averager: GradientAverager | None = None
        if init_parameters:
            _materialize(module, self.device)
        if init_data_parallel:
            self.init_data_parallel()

    @property
    def plan(self) -> Plan:
        """With any table that has left SparseCore, after a failed check, where it is now."""
        return next(iter(our_collections(self.module).values())).store.plan()

    @property
    def fused_optimizer(self) -> CombinedOptimizer:
        return fused_optimizer(self.module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def init_data_parallel(self) -> None:
        """Give every process the dense weights of process 0, and average gradients from now on."""
        if self.device.type == "tpu":
            self.module.to(self.device)
        if self._averager is None and processes.count() > 1:
            self._averager = GradientAverager(self.module)

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes in this block leave their dense gradients for a later one to average."""
        return self._averager.paused() if self._averager else contextlib.nullcontext()

    def sparse_grad_parameter_names(
        self, destination: list[str] | None = None, prefix: str = ""
    ) -> list[str]:
        """The weights of the embeddings with `sparse=True` that are not sharded."""
        names = [] if destination is None else destination
        for path, module in plain_embeddings(self.module).items():
            if module.sparse:
                names.append(".".join(filter(None, (prefix, path, "weight"))))
        return names

    def bare_named_parameters(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        return self.named_parameters(prefix, recurse)

    def copy(self, device: torch.device | str) -> Self:
        """An independent copy, with its dense part on `device`."""
        _check_arguments(device := torch.device(device), None, None)
        twin = copy.deepcopy(self).to(device)
        twin.device = device
        return twin

    def get_delta_tracker(self) -> None:
        """None, as in TorchRec for a model that has no tracker."""

    def init_torchrec_delta_tracker(self, delta_tracker_config: object) -> NoReturn:
        raise NotImplementedError("tpurec has no delta tracker. Save the model with tpurec.save.")

    def reshard(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("tpurec has no reshard. Call tpurec.shard(model.module, plan).")

    def write(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "tpurec has no write. Assign to a table's rows, as in weight[ids] = values."
        )

    def train(self, mode: bool = True) -> Self:
        self.module.train(mode)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        return self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, torch.Tensor], prefix: str = "", strict: bool = True
    ) -> Any:
        inner = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        return self.module.load_state_dict(inner if prefix else state_dict, strict)

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_averager": self._averager is not None}

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state | {"_averager": None})
        if state["_averager"]:  # hooks are not copied with the parameters
            self.init_data_parallel()


def _check_arguments(device: torch.device, wrapper: object, trackers: object) -> None:
    if device.type not in ("cpu", "tpu"):
        raise ValueError(
            f'device={device} cannot be honoured. Pass "cpu" or "tpu", with gloo as the process '
            "group's backend; tables and compiled steps are on JAX's devices either way."
        )
    if trackers is not None:
        raise NotImplementedError("tpurec has no model trackers; leave model_tracker_configs out.")
    if wrapper is not None and not only_averages(wrapper):
        raise NotImplementedError(
            "tpurec averages all dense gradients itself, uncompressed, and would not apply this "
            "data_parallel_wrapper. Leave it out."
        )


def _warn_if_not_fused(paths: Sequence[str]) -> None:
    if paths:
        warnings.warn(
            f"Table {paths[0]!r} ({len(paths)} in all) has no fused optimizer. TorchRec would give "
            "it SGD at a rate of 0.01; here it is trained by the optimizer that you hand its "
            "parameter to. To fuse one, use apply_optimizer_in_backward or fused_params.",
            stacklevel=3,
        )


@torch.no_grad()
def _materialize(model: nn.Module, device: torch.device) -> None:
    """Give values to the dense modules that are on the meta device."""
    for path, module in reversed(list(model.named_modules())):
        parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
        on_meta = {name: x for name, x in (parameters | buffers).items() if x.is_meta}
        for name, tensor in on_meta.items():
            zeros = torch.zeros_like(tensor, device=device)
            value = nn.Parameter(zeros, tensor.requires_grad) if name in parameters else zeros
            setattr(module, name, value)
        if on_meta and (reset := reset_method(module)):
            reset()
        elif on_meta:
            warnings.warn(
                f"{path or 'The model'} was on the meta device and has no reset_parameters, so "
                f"{', '.join(on_meta)} start as zeros. Set or load their values.",
                stacklevel=4,
            )
