"""A step's captured towers, and the search for the one that fits a call."""

import traceback
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import nn

from tpurec.dense.graph import source_line
from tpurec.modules.collection import Collection
from tpurec.modules.managed_collision.collection import ManagedCollisions
from tpurec.step import snapshot
from tpurec.step.arguments import Leaf, Structure
from tpurec.step.prelude import Lengths, Prelude
from tpurec.step.programs import MAX_PROGRAMS
from tpurec.step.request import Request
from tpurec.step.shares import OwnRows, Share
from tpurec.step.tower import Tower
from tpurec.tensors.staging import autocast_dtype


class _Forward(nn.Module):
    """A model with its loss function, as one module."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., object] | None) -> None:
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def forward(self, *args: object, **kwargs: object) -> object:
        if self.loss_fn is None:
            return self.model(*args, **kwargs)
        return self.loss_fn(self.model, *args, **kwargs)


class _Signature(NamedTuple):
    """What a tower is captured for, apart from its guards and its conditions."""

    state: Hashable
    autocast: Hashable
    structure: Hashable
    shapes: tuple[Hashable, ...]

    def difference(self, old: "_Signature") -> str:
        if self.state != old.state:
            return "a parameter or a buffer was added, replaced or converted"
        if self.autocast != old.autocast:
            return f"autocast changed from {old.autocast} to {self.autocast}"
        if self.structure != old.structure:
            return "the arguments' nesting changed, or a Python value among them"
        was, now = next(
            pair for pair in zip(old.shapes, self.shapes, strict=True) if len({*pair}) > 1
        )
        return f"an argument changed from {was} to {now}"


class Towers:
    """The towers that a step has captured most recently."""

    def __init__(self, model: nn.Module, loss_fn: Callable[..., object] | None) -> None:
        self.model, self._forward = model, _Forward(model, loss_fn)
        self._towers: dict[Tower, _Signature] = {}

    def state(self) -> dict[str, torch.Tensor]:
        return snapshot.dense_state(self._forward)

    def is_stale(self, request: Request) -> bool:
        if request.reads_buffers or request.remaps.are_stale() or request.tower.guards.broken():
            return True
        return request.assumptions != self._assumptions()

    def request(
        self, batch: Share, may_capture: bool, rows: OwnRows | None = None
    ) -> Request | None:
        """Check a whole batch and find its tower. The model does not change here."""
        structure, leaves = batch
        assumptions, state = self._assumptions(), self.state()
        signature = _Signature(*assumptions, structure, tuple(map(describe, leaves)))
        misses = []
        for tower, known in reversed(self._towers.items()):
            if known != signature:
                misses.append((2, signature.difference(known)))
            elif guard := tower.guards.broken():
                misses.append((1, guard.explain()))
            elif failure := tower.prelude.failure(host := tower.host(state, leaves)):
                misses.append((0, failure))
            else:
                self.keep(tower)
                return Request(assumptions, tower, host, None, rows)
        if not may_capture:
            return None
        tower = self._capture(state, structure, leaves)
        self._towers[tower] = signature
        if len(self._towers) > MAX_PROGRAMS:
            del self._towers[next(iter(self._towers))]
        _, nearest = min(misses, key=lambda miss: miss[0], default=(0, None))
        return Request(assumptions, tower, tower.host(state, leaves), nearest, rows)

    def request_for_share(self, share: Share) -> Request | None:
        """From this process's share alone, if all have one like it and their tower allows it."""
        assumptions = self._assumptions()
        shapes = tuple(share.global_shape(leaf, describe(leaf)) for leaf in share.leaves)
        signature = _Signature(*assumptions, share.structure, shapes)
        for tower, known in reversed(self._towers.items()):
            if known == signature and not (tower.prelude.reads_samples or tower.guards.broken()):
                host = tower.host(self.state(), share.leaves)
                return Request(assumptions, tower, host, None, share.among_equals())
        return None

    def keep(self, tower: Tower) -> None:
        """Make it the last to be dropped."""
        self._towers[tower] = self._towers.pop(tower)

    def _assumptions(self) -> tuple[Hashable, Hashable]:
        for module in self.model.modules():  # brings any off the meta device
            if isinstance(module, Collection):
                module.table_parameters()
            elif isinstance(module, ManagedCollisions):
                module.mappings()
        snapshot.check_no_backward_hooks(self._forward)
        layout = tuple((name, id(x), x.shape, x.dtype) for name, x in self.state().items())
        return layout, autocast_dtype() or False

    def _capture(
        self, state: dict[str, torch.Tensor], structure: Structure, leaves: list[Leaf]
    ) -> Tower:
        for name, tensor in state.items():
            if tensor.dtype == torch.float64 or tensor.is_meta:
                raise TypeError(
                    f"{name.removeprefix('model.')} is {tensor.dtype} on {tensor.device}. A "
                    "compiled step needs dense weights with values, in float32 or less."
                )
        for prelude in map(Prelude, (Lengths.FREE, Lengths.LINKED)):
            try:
                return Tower(self._forward, state, structure, leaves, prelude)
            except Exception as error:
                if not prelude.lengths:
                    raise
                frames = traceback.walk_tb(error.__traceback__)
                line = source_line([(frame.f_code.co_filename, at) for frame, at in frames])
        # The model needs to know how many ids there are, or it fails whatever their number.
        return Tower(self._forward, state, structure, leaves, Prelude(Lengths.FIXED, line))


def describe(leaf: Any) -> Hashable:
    is_tensor = isinstance(leaf, torch.Tensor)
    tensor = leaf if is_tensor else leaf.weights_or_none()
    if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(
            "An argument requires a gradient, which a compiled step does not hand back. Detach "
            "it, or move what computes it into the model."
        )
    return (tuple(leaf.shape), leaf.dtype) if is_tensor else (tuple(leaf.keys()), leaf.stride())
