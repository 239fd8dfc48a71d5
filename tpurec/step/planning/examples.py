"""Runs an example batch through a model without changing it, or allocating its tables."""

import contextlib
import copy
import functools
import inspect
import io
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from jax.sharding import AbstractDevice
from torch import nn
from torchrec import KeyedJaggedTensor

from tpurec.embeddings.runtime.mesh import use_devices
from tpurec.embeddings.store import TableStore
from tpurec.modules.collection import Collection
from tpurec.modules.embeddings import Converted
from tpurec.modules.managed_collision.collection import our_collisions
from tpurec.modules.sharding import choosing
from tpurec.modules.sharding.choosing import Embeddings
from tpurec.modules.sharding.discovery import find_collections, our_collections
from tpurec.modules.sharding.planning import list_tables
from tpurec.modules.sharding.shard import convert
from tpurec.planners.files.table_lists import TableList
from tpurec.planners.spec.steps import TowerCost
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Table
from tpurec.step.arguments import Arguments, Leaf
from tpurec.step.call.prepared import Call
from tpurec.step.capture.host import Host
from tpurec.step.capture.sites import Site
from tpurec.step.capture.tower import Tower
from tpurec.step.capture.towers import Towers
from tpurec.step.planning.doubling import doubled
from tpurec.step.program.cost import batch_size_of, count_tower

_Uses = dict[int, np.ndarray]

_UNCOPIABLE = (io.IOBase, type(threading.Lock()), type(threading.RLock()))


class Example:
    """A model's tower, captured for one batch.

    Args:
        batch: the model's argument, or a plain tuple of its arguments.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: object,
        loss_fn: Callable[..., object] | None = None,
        embeddings: Embeddings = None,
    ) -> None:
        self._listed = list_tables(model, embeddings)
        self._arguments = arguments = _as_call(batch, model, loss_fn).arguments
        tensors = (x if isinstance(x, torch.Tensor) else x.values() for x in arguments.leaves)
        if not arguments.leaves or any(x.is_meta for x in tensors):
            raise ValueError(
                "The example batch needs tensors with values, since its ids and lengths are "
                "counted. Make it on the CPU, and only the model on the meta device."
            )
        if not any(map(_num_samples, arguments.leaves)):
            raise ValueError("The example batch has no samples. Give it at least four.")
        # Two devices that are only described: nothing can be allocated on them.
        devices = [AbstractDevice("cpu", None, "cpu")] * 2
        with torch.random.fork_rng([]), use_devices(devices), torch.device("cpu"):
            self._twin = _twin_of(model, embeddings)
        self._loss_fn = loss_fn
        self.tower, self.host = self._capture(arguments)
        learns = any(x.requires_grad for x in self.tower.reached.values())
        learns |= bool(self.tower.learning or self.tower.trace.learning_wholes)
        if not learns and any(x.requires_grad for x in model.parameters()):
            raise ValueError(
                "The model's first output has no gradient, so backward cannot be counted. Return "
                "the loss first, or give a loss_fn that does."
            )

    def _capture(self, arguments: Arguments) -> tuple[Tower, Host]:
        modes = {module: module.training for module in self._twin.modules()}  # some are the user's
        try:
            with torch.enable_grad(), torch.random.fork_rng([]):
                towers = Towers(self._twin.train(), self._loss_fn)
                return towers.capture(arguments, towers.signature(arguments), None)
        finally:
            for module, mode in modes.items():
                module.training = mode

    def table_list(
        self, platform: str, dense_optimizer: str, batch_size: int | None = None
    ) -> TableList:
        """The tables with the example's pooling factors, and the tower in place of a reserve."""
        extents = OPTIMIZER_STATE[dense_optimizer].values()

        def state_bytes(x: torch.Tensor) -> int:
            rows = x.shape[0] if x.dim() else 1
            return sum(x.nbytes if own == "element" else rows * x.itemsize for own in extents)

        samples, (structure, leaves) = batch_size_of(self.tower, self.host), self._arguments
        twice, second, again = leaves, None, None
        with contextlib.suppress(Exception):  # the model may know its batch size; see the warning
            twice = doubled(leaves, samples, self.tower.trace.bag_arguments)
            captured = self._capture(Arguments(structure, twice))
            again, second = _uses(self._twin, *captured), captured
        cost = count_tower(self.tower, self.host, platform, state_bytes, second)
        size = batch_size or samples
        if size != samples:
            fixed = [x for x, y in zip(leaves, twice, strict=True) if x is y]
            _warn_of_guesses(cost, fixed, size)
        once = _uses(self._twin, self.tower, self.host)
        tables = [
            _as_used(own, once[own.path], again[own.path] if again else None, samples, size)
            for own in self._listed.tables
        ]
        return replace(
            self._listed, tables=tables, reserved_bytes=0, tower=cost, planned_batch_size=size
        )


def _num_samples(leaf: Leaf) -> int:
    return leaf.stride() if isinstance(leaf, KeyedJaggedTensor) else leaf.dim() and len(leaf)


def _warn_of_guesses(cost: TowerCost, fixed: list[Any], size: int) -> None:
    if not cost.is_measured:
        guess = "The model does not run alike on the example batch repeated, so rules of thumb say"
        guess += " which of its tensors grow with the batch"
    elif shapes := [tuple(x.shape) for x in fixed if x.dim() and len(x) > 1]:
        guess = f"The example's tensors of shapes {shapes} are taken not to grow with the batch"
    else:
        return
    warnings.warn(
        f"{guess}. To count the tower without that guess, give an example of {size:,} samples in "
        f"place of {cost.samples:,}.",
        stacklevel=2,
    )


def _as_call(batch: Any, model: nn.Module, loss_fn: Callable[..., object] | None) -> Call:
    """A list or dict is unpacked if the function cannot take it whole, or names its keys."""
    signature = inspect.signature(functools.partial(loss_fn, model) if loss_fn else model.forward)
    try:
        takes_it_whole = bool(signature.bind(batch))
    except TypeError:
        takes_it_whole = False
    if isinstance(batch, Mapping) and batch:
        if not takes_it_whole or batch.keys() <= signature.parameters.keys():
            return Call((), dict(batch))
    elif type(batch) is tuple or (type(batch) is list and not takes_it_whole):
        return Call(tuple(batch), {})
    return Call((batch,), {})


def _twin_of(model: nn.Module, embeddings: Embeddings) -> nn.Module:
    """A sharded copy whose weights are never written, so they take no memory.

    It shares the tables that are ours already, and the weights that have values.
    """
    ours = [own for own in model.modules() if isinstance(own, Collection | Converted)]
    collections = (own for own in ours if isinstance(own, Collection))
    undrawn = [own for own in collections if any(x.is_meta for x in own.parameters())]
    shared = (*(own for own in ours if own not in undrawn), *our_collisions(model))
    memo: dict[int, object] = {id(own): own for own in shared}
    memo |= {id(own.store): TableStore([*own.store.tables.values()]) for own in undrawn}
    for module in model.modules():
        for own in vars(module).values() if id(module) not in memo else ():
            if isinstance(own, torch.Tensor) and not own.is_leaf:  # as weight_norm leaves one
                memo[id(own)] = own.detach()
            elif isinstance(own, _UNCOPIABLE):
                memo[id(own)] = own
    tables = [module for group in choosing.choose(model, embeddings) for module in group.values()]
    for collection, kind in find_collections(model).values():
        for config, module in kind.tables_in(collection) if id(collection) not in memo else ():
            memo[id(config)] = blank = copy.copy(config)
            blank.init_fn = lambda weight: weight
            tables.append(module)
    on_meta = {id(x) for module in tables for x in module.parameters()}
    for x in model.parameters():
        memo[id(x)] = x
        if x.is_meta or id(x) in on_meta:
            device = "meta" if id(x) in on_meta else "cpu"
            memo[id(x)] = nn.Parameter(torch.empty_like(x, device=device), x.requires_grad)
    twin = copy.deepcopy(model, memo)
    for module in tables:
        vars(memo[id(module)])["reset_parameters"] = lambda: None
    convert(twin, choosing.choose(twin, embeddings))
    for own in undrawn:
        cast(Collection, memo[id(own)]).table_parameters()
    for collisions in our_collisions(twin):
        collisions.mappings()
    for module in twin.modules():
        for name, own in (*module.named_buffers(recurse=False), *vars(module).items()):
            if isinstance(own, torch.Tensor) and own.is_meta:
                setattr(module, name, torch.zeros_like(own, device="cpu"))
    return twin


def _uses(model: nn.Module, tower: Tower, host: Host) -> dict[str, _Uses]:
    """The bags and the ids that each table is asked for, by its path and its feature's place."""
    paths = {owner: path for path, owner in our_collections(model).items()}
    uses: dict[str, _Uses] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for site in tower.sites:
        batch = host.get(site.read).ids
        counts = np.stack([np.diff(batch.spans).ravel(), batch.id_counts], axis=1)
        for name, features in site.query.features_by_table.items():
            table = replace(site.collection.store.tables[name], collection=paths[site.collection])
            for place, feature in enumerate(features):
                uses[table.path][place if isinstance(site, Site) else 0] += counts[feature]
    return uses


def _as_used(table: Table, once: _Uses, twice: _Uses | None, samples: int, size: int) -> Table:
    """At a batch of `size`. Ids that all samples share, such as sampled negatives, do not grow."""
    places = range(len(table.pooling_factors))
    first = np.transpose([once[place] for place in places])
    added = first if twice is None else np.transpose([twice[place] for place in places]) - first
    bags, ids = np.maximum(first + added * (size / samples - 1), 0)
    most = max(1.0, float(bags.max())) if table.pooled else size
    return replace(table, pooling_factors=tuple((ids / most).tolist()), num_poolings=most / size)
