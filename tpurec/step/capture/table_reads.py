"""Turns what a model does with a table's weight, outside its collection, into lookups.

`F.embedding`, `F.embedding_bag` and indexing read some rows, if the host knows the ids. Any other
operator uses the table whole. Reads that fit together become one lookup.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from tpurec import retrieval
from tpurec.compat.pytree import tree_map_only
from tpurec.compat.symbols import expression
from tpurec.dense.capture import calling_line
from tpurec.dense.markers import external, node_of, stop_gradient
from tpurec.embeddings.batches import FeatureSpec, IdBatch, OutOfRange, Query
from tpurec.embeddings.runtime.mesh import platform
from tpurec.modules.embeddings import TableGroup
from tpurec.modules.lookup import indices
from tpurec.modules.sharding.discovery import TableOwner
from tpurec.step.capture import repeats
from tpurec.step.capture.host import Host, HostFn, Sources, sources_of
from tpurec.step.capture.prelude import Prelude, reading
from tpurec.step.capture.sites import SiteBatch
from tpurec.tensors.handle import TableTensor
from tpurec.tensors.parameter import TableParameter

Call = tuple[Callable[..., object], Any, Any]


class Read(NamedTuple):
    """One use of a table. `bags` is None if its result has a row for each id."""

    weight: TableParameter
    ids: HostFn
    bags: int | None
    mean: bool = False
    is_weighted: bool = False
    out_of_range: OutOfRange = "raise"


class Whole(NamedTuple):
    """A table that the model computes with, from this line on."""

    collection: TableOwner
    weight: TableParameter
    line: str


@dataclass(frozen=True, eq=False)
class ReadsSite:
    """A lookup with a feature for each of some reads. It acts as a `Site`."""

    collection: TableOwner
    query: Query
    ids: tuple[HostFn, ...]
    position_weights = None

    def read(self, host: Host) -> SiteBatch:
        batch = indices.joined([host.get(own) for own in self.ids])
        return SiteBatch(batch, indices.count_skipped(self.query, batch))


class TableReads:
    """The reads of one capture, by the names of their external values.

    So do `wholes`, and `ranked`, the tables that `top_k` is given. `bag_arguments` are the
    positions of the step's leaves that hold the ids or weights of bags, whose lengths may vary.
    """

    def __init__(self, prelude: Prelude, owners: Iterable[TableOwner]) -> None:
        pairs = [(x, owner) for owner in owners for x in owner.table_parameters().values()]
        self._prelude, self._owners = prelude, {id(weight): owner for weight, owner in pairs}
        self._by_source = {id(weight.source): weight for weight, _ in pairs}
        self.reads: dict[str, Read] = {}
        self.ranked: dict[str, tuple[TableOwner, str]] = {}
        self.bag_arguments: set[int] = set()
        self.searched: dict[int, str] = {}
        """By a weight's id, a remark on a lookup whose ids only the devices know."""
        self.wholes: dict[str, Whole] = {}

    def rewrite(self, function: Callable[..., object], args: Any, kwargs: Any) -> Call:
        """The call to make in place of one of torch's functions."""
        rule = _RULES.get(function)
        if rule is not None and (call := rule(self, *args, **kwargs)) is not None:
            return call
        args, kwargs = tree_map_only(TableTensor, self._whole, (args, kwargs))
        return function, args, kwargs

    def sites(
        self, live: Container[object], learning: Container[object]
    ) -> Iterator[tuple[ReadsSite, list[str]]]:
        """Each lookup, with the names of its features' values. The loss reaches `learning`."""
        together: dict[Hashable, list[str]] = defaultdict(list)
        for name, read in ((name, read) for name, read in self.reads.items() if name in live):
            width = read.weight.shape[1] if read.bags is None else None
            owner = self._owners[id(read.weight)]
            key = owner, read.bags, width, read.is_weighted, read.out_of_range, name in learning
            together[key].append(name)
        for names in together.values():
            first, *_ = reads = [self.reads[name] for name in names]
            features: list[FeatureSpec] = [indices.feature_of(r.weight, r.mean) for r in reads]
            query = indices.query_for(tuple(features), first.bags is not None, first.out_of_range)
            ids = tuple(read.ids for read in reads)
            yield ReadsSite(self._owners[id(first.weight)], query, ids), names

    def _result(self, read: Read, size: Any) -> Tensor:
        self.reads[name := f"read {len(self.reads)} of table {read.weight.table}"] = read
        rows = external(self._prelude.anchor, name, [size, read.weight.shape[1]], torch.float32)
        return rows.to(read.weight.dtype)

    def _whole(self, handle: TableTensor) -> Tensor:
        weight, made = self._table_of(handle), self._prelude.feature_parts
        if weight is None:
            return handle
        if not isinstance(handle, TableParameter):  # its `.data`
            return made.setdefault((id(weight), "data"), stop_gradient(self._whole(weight)))
        if id(weight) not in made:  # which also refuses a change in place
            name, self._prelude.reads_samples = f"whole table {len(self.wholes)}", True
            self.wholes[name] = Whole(self._owners[id(weight)], weight, calling_line())
            rows = external(self._prelude.anchor, name, weight.shape, torch.float32)
            made[id(weight)] = rows.to(weight.dtype)
        return made[id(weight)]

    def _rows(self, handle: TableTensor, ids: Tensor, policy: OutOfRange = "raise") -> Tensor:
        """A fixed number of ids goes as bags of one, whose results need no dynamic slices."""
        weight, count, self._prelude.reads_samples = self._table_of(handle), ids.numel(), True
        is_fixed = isinstance(count, int) and count > 0
        source = reading(ids, indices.read_singly if is_fixed else indices.read_sequences)
        read = Read(weight, source, count if is_fixed else None, out_of_range=policy)
        rows = self._result(read, count).view(*ids.shape, weight.shape[1])
        return rows if handle is weight else stop_gradient(rows)

    def _policy(self, handle: TableTensor) -> OutOfRange:
        owner = self._owners[id(self._table_of(handle))]
        return owner.out_of_range if isinstance(owner, TableGroup) else "raise"

    def _is_on_host(self, *tensors: Tensor | None) -> bool:
        known: dict[Node, Sources] = {}
        prelude, nodes = self._prelude, (node_of(x) for x in tensors if x is not None)
        sources = (sources_of(node, known, prelude.inputs, prelude.reads, True) for node in nodes)
        return not any(Sources.DEVICES in own for own in sources)

    def _can_look_up(self, weight: object, ids: Any) -> bool:
        is_ids = isinstance(ids, Tensor) and ids.dtype in (torch.int32, torch.int64)
        is_known = is_ids and self._table_of(weight) is not None and self._is_on_host(ids)
        if is_ids and not is_known and id(weight) in self._owners:
            self.searched[id(weight)] = calling_line()
        return is_known

    def _table_of(self, handle: object) -> Any:
        """The weight itself, of a table's weight or of its `.data`."""
        return self._by_source.get(id(handle.source)) if isinstance(handle, TableTensor) else None

    def _detach(self, input: Any) -> Call | None:
        return None if self._table_of(input) is None else (lambda: input.data, (), {})

    def _index(self, weight: Any, ids: Any) -> Call | None:
        if self._table_of(weight) is None:
            return None
        if type(ids) is tuple and len(ids) == 2 and type(ids[1]) is slice and ids[1] == slice(None):
            ids = ids[0]
        if type(ids) is slice and all(type(n) in (int, type(None)) for n in (ids.start, ids.stop)):
            ids = (
                torch.arange(*ids.indices(weight.shape[0])) if range(weight.shape[0])[ids] else ids
            )
        ids = torch.full((), ids) if type(ids) is int else ids
        if not self._can_look_up(weight, ids):
            return None
        rows = self._rows(weight, torch.where(ids < 0, ids + weight.shape[0], ids))
        return torch.clone, (rows,), {}

    def _select(self, input: Any, dim: int, index: Tensor, **others: object) -> Call | None:
        if dim or others or not self._can_look_up(input, index):
            return None
        return torch.clone, (self._rows(input, index.view(-1)),), {}

    def _embedding(
        self,
        input: Tensor,
        weight: Any,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Call | None:
        if max_norm is not None or scale_grad_by_freq or not self._can_look_up(weight, input):
            return None
        ids, places = self._distinct(weight, input)
        rows = self._rows(weight, ids, self._policy(weight))
        if padding_idx is not None:
            is_padding = ids == padding_idx % weight.shape[0]
            rows = torch.where(is_padding[..., None], stop_gradient(rows), rows)
        if places is not None:
            rows = functional.embedding(places, rows)
            node_of(rows).meta[repeats.IS_SPREAD] = True
        return torch.clone, (rows,), {}

    def _distinct(self, weight: Any, ids: Tensor) -> tuple[Tensor, Tensor | None]:
        """The ids to look up and, if those are the distinct ones, each id's place among them.

        Several devices share a lookup's ids, and an accelerator's own scatter is slow.
        """
        prelude, rows, count = self._prelude, weight.shape[0], expression(ids.numel())
        mesh = self._owners[id(self._table_of(weight))].store.mesh
        if mesh.size > 1 or platform(mesh) != "cpu" or self._policy(weight) != "raise":
            return ids, None
        if prelude.example(lambda host: host.number(count), "") < max(
            repeats.MIN_IDS, repeats.MIN_REPEATS * rows
        ):
            return ids, None
        found = reading(ids, functools.partial(repeats.distinct, rows))
        own = prelude.ship(lambda host: host.get(found)[0], "the distinct ids", jagged=True)
        return own, prelude.send(lambda host: host.get(found)[1], ids.shape, torch.int32)

    def _embedding_bag(
        self,
        input: Tensor,
        weight: Any,
        offsets: Tensor | None = None,
        max_norm: float | None = None,
        norm_type: float = 2,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        per_sample_weights: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Call | None:
        is_plain = max_norm is None and not scale_grad_by_freq and mode in ("sum", "mean")
        if not (is_plain and self._is_on_host(input, offsets)):
            if id(weight) in self._owners:
                self.searched[id(weight)] = calling_line()
            return None
        indices.check_bag_shapes(input, offsets, per_sample_weights, mode)
        if offsets is not None:
            self._note_bag_arguments(input, per_sample_weights)
        bags = input.shape[0] if offsets is None else offsets.shape[0] - include_last_offset
        is_table, weights = id(weight) in self._owners, per_sample_weights
        if isinstance(bags, int) and not bags:
            return functools.partial(torch.zeros, 0, weight.shape[1], dtype=weight.dtype), (), {}
        if not is_table and (offsets is None or isinstance(input.shape[0], int)):
            return None
        padding = padding_idx and padding_idx % weight.shape[0]
        is_pooled = is_table and isinstance(bags, int) and self._is_on_host(weights)
        tensors = input, offsets, weights if is_pooled else None
        parts: list[HostFn] = [(lambda _: None) if x is None else reading(x) for x in tensors]
        skipped = padding if is_pooled else None

        def read(host: Host) -> IdBatch:
            ids, starts, own = (part(host) for part in parts)
            return indices.read_bags(ids, starts, own, include_last_offset, skipped)[0]

        self._prelude.reads_samples = True
        if is_pooled:
            options = mode == "mean", weights is not None, self._policy(weight)
            return torch.clone, (self._result(Read(weight, read, bags, *options), bags),), {}
        ids = input.reshape(-1)
        places = self._prelude.ship(
            lambda host: torch.repeat_interleave(torch.tensor(host.get(read).offsets).diff()),
            "the bags of an EmbeddingBag's ids",
            jagged=not isinstance(ids.shape[0], int),
        )
        source = self._rows(weight, ids, self._policy(weight)) if is_table else weight
        pool = functools.partial(_pooled, bags, mode == "mean", padding, is_table)
        return pool, (source, ids, places, weights), {}

    def _top_k(self, queries: Tensor, handle: Any, k: int, ids: Any, lengths: Any) -> Call | None:
        if (weight := self._table_of(handle)) is None:
            raise NotImplementedError("top_k is given a table that is not the model's own.")
        self.ranked[name := f"ranking {len(self.ranked)}"] = self._owners[id(weight)], weight.table
        exclude = torch.zeros(queries.shape[0], 0, dtype=torch.int32)
        if ids is not None:
            self._note_bag_arguments(ids)
            parts, rows = (reading(ids), reading(lengths)), weight.shape[0]
            exclude = self._prelude.ship(
                lambda host: retrieval.padded(rows, *(part(host) for part in parts)),
                "the ids that top_k excludes",
            )
        table = external(self._prelude.anchor, name, [], torch.float32)
        return retrieval.rank, (table, queries, exclude, k), {}

    def _note_bag_arguments(self, *tensors: Tensor | None) -> None:
        """They are the vectors of the same length that these follow from."""
        stack, seen = [node_of(x) for x in tensors if x is not None], set()
        shape = str(stack[0].meta["val"].shape)  # which puts no condition on a symbol
        while stack:
            node = stack.pop()
            if node not in seen and str(getattr(node.meta.get("val"), "shape", None)) == shape:
                seen.add(node)
                stack += node.all_input_nodes
        positions = map(self._prelude.inputs.get, seen)
        self.bag_arguments.update(at for at in positions if isinstance(at, int))


_RULES: dict[object, Callable[..., Call | None]] = {
    retrieval.top_k: TableReads._top_k,  # noqa: SLF001
    functional.embedding: TableReads._embedding,  # noqa: SLF001
    functional.embedding_bag: TableReads._embedding_bag,
    Tensor.detach: TableReads._detach,  # noqa: SLF001
    Tensor.__getitem__: TableReads._index,  # noqa: SLF001
    Tensor.index_select: TableReads._select,  # noqa: SLF001
    torch.index_select: TableReads._select,  # noqa: SLF001
}


def _pooled(
    bags: int,
    mean: bool,
    padding_idx: int | None,
    is_looked_up: bool,
    source: Tensor,
    ids: Tensor,
    places: Tensor,
    weights: Tensor | None,
) -> Tensor:
    """`F.embedding_bag`, in operators that allow padding. `places` has each id's bag."""
    rows = source if is_looked_up else functional.embedding(ids, source)
    counted = torch.ones_like(ids, dtype=torch.bool) if padding_idx is None else ids != padding_idx
    rows = rows.float() if weights is None else rows.float() * weights.reshape(-1, 1).float()
    sums = rows.new_zeros(bags, rows.shape[1]).index_add(0, places, rows.where(counted[:, None], 0))
    sizes = rows.new_zeros(bags).index_add(0, places, counted.to(rows.dtype))
    return (sums / sizes.clamp(min=1)[:, None] if mean else sums).to(source.dtype)
