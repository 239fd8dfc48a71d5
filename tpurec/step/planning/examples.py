"""Runs an example batch through a model without changing it, or allocating its tables."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from jax.sharding import AbstractDevice
from torch import nn

from tpurec.embeddings.runtime.mesh import use_devices
from tpurec.modules.collection import Collection
from tpurec.modules.embeddings import Converted
from tpurec.modules.managed_collision.collection import our_collisions
from tpurec.modules.sharding import choosing
from tpurec.modules.sharding.choosing import Embeddings
from tpurec.modules.sharding.discovery import find_collections, our_collections
from tpurec.modules.sharding.planning import list_tables
from tpurec.modules.sharding.shard import convert
from tpurec.planners.files.table_lists import TableList
from tpurec.planners.spec.tables import OPTIMIZER_STATE, Table
from tpurec.step.call.prepared import Call
from tpurec.step.capture.host import Host
from tpurec.step.capture.sites import Site
from tpurec.step.capture.tower import Tower
from tpurec.step.capture.towers import Towers
from tpurec.step.program.cost import count_tower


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
        arguments = _as_call(batch, model if loss_fn is None else None).arguments
        tensors = (x if isinstance(x, torch.Tensor) else x.values() for x in arguments.leaves)
        if not arguments.leaves or any(x.is_meta for x in tensors):
            raise ValueError(
                "The example batch needs tensors with values, since its ids and lengths are "
                "counted. Make it on the CPU, and only the model on the meta device."
            )
        # Two devices that are only described: nothing can be allocated on them.
        devices = [AbstractDevice("cpu", None, "cpu")] * 2
        with torch.random.fork_rng([]), use_devices(devices), torch.device("cpu"):
            self._twin = _twin_of(model, embeddings).train()
        with torch.enable_grad():
            towers = Towers(self._twin, loss_fn)
            self.tower, self.host = towers.capture(arguments, towers.signature(arguments), None)

    def table_list(self, platform: str, dense_optimizer: str) -> TableList:
        """The tables with the example's pooling factors, and the tower in place of a reserve."""
        extents = OPTIMIZER_STATE[dense_optimizer].values()

        def state_bytes(x: torch.Tensor) -> int:
            rows = x.shape[0] if x.dim() else 1
            return sum(x.nbytes if own == "element" else rows * x.itemsize for own in extents)

        cost = count_tower(self.tower, self.host, platform, state_bytes)
        uses = _uses(self._twin, self.tower, self.host)
        tables = [_as_used(own, uses[own.path], cost.samples) for own in self._listed.tables]
        return replace(self._listed, tables=tables, reserved_bytes=0, tower=cost)


def _as_call(batch: object, model: nn.Module | None) -> Call:
    """A dict whose keys all name parameters of `forward` is taken for keyword arguments."""
    names = inspect.signature(model.forward).parameters if model else {}
    if isinstance(batch, Mapping) and batch and batch.keys() <= names.keys():
        return Call((), dict(batch))
    return Call(batch if type(batch) is tuple else (batch,), {})


def _twin_of(model: nn.Module, embeddings: Embeddings) -> nn.Module:
    """A sharded copy whose weights are never written, so they take no memory.

    It shares the tables that are ours already, and the weights that have values.
    """
    ours = (own for own in model.modules() if isinstance(own, Collection | Converted))
    memo: dict[int, object] = {id(own): own for own in (*ours, *our_collisions(model))}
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
    for collisions in our_collisions(twin):
        collisions.mappings()
    for module in twin.modules():
        for name, own in (*module.named_buffers(recurse=False), *vars(module).items()):
            if isinstance(own, torch.Tensor) and own.is_meta:
                setattr(module, name, torch.zeros_like(own, device="cpu"))
    return twin


def _uses(model: nn.Module, tower: Tower, host: Host) -> dict[str, dict[int, np.ndarray]]:
    """The bags and the ids that each table is asked for, by its path and its feature's place."""
    paths = {owner: path for path, owner in our_collections(model).items()}
    uses: dict[str, dict[int, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.zeros(2)))
    for site in tower.sites:
        batch = host.get(site.read).ids
        counts = np.stack([np.diff(batch.spans).ravel(), batch.id_counts], axis=1)
        for name, features in site.query.features_by_table.items():
            table = replace(site.collection.store.tables[name], collection=paths[site.collection])
            for place, feature in enumerate(features):
                uses[table.path][place if isinstance(site, Site) else 0] += counts[feature]
    return uses


def _as_used(table: Table, uses: dict[int, np.ndarray], samples: int) -> Table:
    bags, ids = np.transpose([uses[place] for place in range(len(table.pooling_factors))])
    most = max(1.0, float(bags.max())) if table.pooled else samples
    return replace(table, pooling_factors=tuple((ids / most).tolist()), num_poolings=most / samples)
