"""Pools and groups a batch's own jagged ids, for shards in this process's memory.

Nothing is packed or exchanged: a thread takes whole tables, on whichever devices their rows lie.
"""

import functools
from collections.abc import Callable

import numpy as np

from tpurec.embeddings.batches import list_bags, mean_weight, row_of_id, rows_of_ids
from tpurec.embeddings.kernels.cpu import scalars
from tpurec.embeddings.kernels.cpu.grouping import (
    SEGMENT,
    Groups,
    first_group_from,
    group_keys,
    key_of,
    split_scratch,
    used_groups,
)
from tpurec.embeddings.kernels.cpu.pooling import BYTES_AHEAD
from tpurec.embeddings.kernels.cpu.row_sums import sum_rows
from tpurec.embeddings.kernels.cpu.scalars import address_of, prefetch_bytes, vector_at
from tpurec.planners.spec.tables import DTYPE_BYTES

ROUTE = np.dtype(
    [
        (field, np.int64)
        for field in ("feature", "limit", "mean", "column", "piece", "rows", "owners", "copies")
    ]
)
"""One feature in one piece, whose sums start at `column` of the result.

Id i is row `i // owners` of run `i % owners`. Each run has `rows` rows, and is held by `copies`
devices. The routes of a piece are adjacent.
"""

Bags = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, bool]
"""`ids`, `weights`, `offsets` and `spans` as in an `IdBatch`; each feature's first row in the
result; and whether ids out of range are wrapped, rather than skipped."""

_WHOLE = 2**16
_REPEATS = 4
"""A copy of the gradients pays off if each is read about so often."""

_HASH = np.uint32(0x9E3779B1)


@scalars.inlined
def _cost(offsets: np.ndarray, spans: np.ndarray, routes: np.ndarray) -> int:
    """Their ids and bags. Parts take equal shares of all routes, which are laid end to end."""
    total = 0
    for index in range(len(routes)):
        first, last = spans[routes[index]["feature"], 0], spans[routes[index]["feature"], 1]
        total += offsets[last] - offsets[first] + last - first
    return total


@scalars.kernel
def total_cost(offsets: np.ndarray, spans: np.ndarray, routes: np.ndarray) -> int:
    return _cost(offsets, spans, routes)


@scalars.inlined
def _divided(row: int | np.int32, owners: int) -> tuple[int, int]:
    """`divmod` of a row below 2^31, without the slow division of integers."""
    within = int((row + 0.5) * (1 / owners))
    return within, int(row) - within * owners


@scalars.inlined
def _list_weights(bags: Bags, route: np.void, first: int, last: int, out: np.ndarray) -> None:
    """The weight of each id of the bags `first:last`. A skipped one has 0."""
    ids, weights, offsets, _, _, wrap = bags
    for bag in range(first, last):
        kept = 0
        for at in range(offsets[bag], offsets[bag + 1]):
            is_kept = row_of_id(ids[np.uintp(at)], route["limit"], wrap)[1]
            weight = weights[np.uintp(at)] if len(weights) else np.float32(1)
            out[np.uintp(at - offsets[first])] = weight if is_kept else 0
            kept += is_kept
        if route["mean"]:
            for at in range(offsets[bag], offsets[bag + 1]):
                out[np.uintp(at - offsets[first])] *= np.float32(mean_weight(kept))


@functools.cache
def pooling_kernel(dtype: str, fixed_width: int) -> Callable[..., None]:
    """`starts` [piece, run] are addresses, `zeros` is a row, and `scratch` has 12 bytes an id.

    Each part counts in `outside` the ids that are out of range.
    """
    ahead, itemsize = scalars.rows_ahead(BYTES_AHEAD, fixed_width), DTYPE_BYTES[dtype]

    @scalars.specialised_kernel(dtype, fixed_width)
    def pool_bags(
        out: np.ndarray,
        bags: Bags,
        routes: np.ndarray,
        starts: np.ndarray,
        zeros: np.ndarray,
        outside: np.ndarray,
        part: int,
        scratch: np.ndarray,
    ) -> None:
        ids, weights, offsets, spans, first_rows, wrap = bags
        width, stride = fixed_width or len(zeros), out.strides[0]
        total, parts = _cost(offsets, spans, routes), len(outside)
        low, high = total * part // parts, total * (part + 1) // parts
        for index in range(len(routes)):
            route = routes[index]
            feature, owners, runs = route["feature"], route["owners"], starts[route["piece"]]
            cost, start = _cost(offsets, spans, routes[index : index + 1]), spans[feature, 0]
            count = spans[feature, 1] - start
            first = start + count * min(max(low, 0), cost) // max(cost, 1)
            last = start + count * min(max(high, 0), cost) // max(cost, 1)
            low, high, begin = low - cost, high - cost, offsets[first]
            rows, address, row_bytes = ids[begin : offsets[last]], runs[0], itemsize * width
            factors, limit, inside = weights[begin : offsets[last]], route["limit"], 0
            for at in range(len(rows)):
                inside += rows_of_ids(rows[at], limit, False)[1]
            is_plain = inside == len(rows)
            outside[part] += len(rows) - inside
            if route["mean"] or (len(weights) and not is_plain):
                factors = vector_at(address_of(scratch) + 8 * len(rows), len(rows), np.float32)
                _list_weights(bags, route, first, last, factors)
            if owners > 1 or not is_plain:
                addresses = vector_at(address_of(scratch), len(rows), np.int64)
                for at in range(len(rows) if is_plain else 0):  # which vectorises
                    row, run = _divided(np.int32(rows[at]), owners)
                    addresses[at] = runs[np.uintp(run)] + row * row_bytes
                for at in range(0 if is_plain else len(rows)):
                    row, is_kept = row_of_id(rows[at], limit, wrap)
                    row, run = _divided(row if is_kept else 0, owners)
                    found = runs[np.uintp(run)] + row * row_bytes
                    addresses[at] = found if is_kept else address_of(zeros)
                rows, address, row_bytes = addresses, 0, 1
            for at in range(min(ahead, len(rows))):
                prefetch_bytes(address + rows[at] * row_bytes, itemsize * width)
            source = address, row_bytes, rows, factors
            target = address_of(out) + (first_rows[feature] - start) * stride + 4 * route["column"]
            for bag in range(first, last):
                own = offsets[np.uintp(bag)] - begin, offsets[np.uintp(bag + 1)] - begin
                prefetch_bytes(target + (bag + 8) * stride, 4 * width)
                sum_rows((target + bag * stride, width), source, own, dtype, fixed_width, ahead)

    return pool_bags


@scalars.inlined
def _share(cost: int, bound: int, part_cost: int) -> int:
    """How much of a piece, out of `_WHOLE`, lies before `bound`. Each cut repeats some work."""
    if 2 * cost <= part_cost:
        return _WHOLE if cost // 2 < bound else 0
    share = _WHOLE * min(max(bound, 0), cost) // max(cost, 1)
    slack = min(_WHOLE // 2, _WHOLE * part_cost // max(8 * cost, 1))
    return 0 if share < slack else _WHOLE if share > _WHOLE - slack else share


@scalars.inlined
def _list_keys(
    ids: np.ndarray,
    payloads: np.ndarray,
    route: np.void,
    share: tuple[int, int],
    wrap: bool,
    keys: np.ndarray,
) -> int:
    """The keys of the ids that hash into `share`, and their number."""
    limit, owners, rows = route["limit"], route["owners"], route["rows"]
    if share == (0, _WHOLE):  # the usual case, in loops that vectorise
        inside = 0
        for at in range(len(ids) if owners == 1 else 0):
            keys[at] = key_of(ids[at], payloads[at])
            inside += rows_of_ids(ids[at], limit, False)[1]
        for at in range(len(ids) if owners > 1 else 0):
            within, run = _divided(np.int32(ids[at]), owners)
            keys[at] = key_of(run * rows + within, payloads[at])
            inside += rows_of_ids(ids[at], limit, False)[1]
        if inside == len(ids):
            return inside
    count = 0
    for at in range(len(ids)):
        row, is_kept = row_of_id(ids[at], limit, wrap)
        within, run = _divided(row if is_kept else 0, owners)
        # Neighbours go together, since their row-wise state shares a cache line.
        place = np.int64(np.uint32(np.uint32(within >> 4) * _HASH) >> 16)
        keys[np.uintp(count)] = key_of(run * rows + within, payloads[at])
        count += is_kept & (share[0] <= place) & (place < share[1])
    return count


@scalars.kernel
def group_bags(
    bags: Bags,
    routes: np.ndarray,
    places: np.ndarray,
    columns: int,
    most_copied: int,
    is_weighted: bool,
    parts: int,
    part: int,
    scratch: np.ndarray,
) -> tuple[np.ndarray, Groups]:
    """One part's segments and groups, for `update_kernel` with a stride of 4.

    Args:
        places: [piece, run or copy] the device and the first row.
        columns: of the gradient.
        most_copied: gradients of one piece that fit the cache.
        scratch: has room for the ids of all routes.
    """
    ids, _, offsets, spans, first_rows, wrap = bags
    total = _cost(offsets, spans, routes)
    low, high = total * part // parts, total * (part + 1) // parts
    keys, spare, targets, factors, groups = split_scratch(scratch, is_weighted)
    segments = np.empty(len(routes) * places.shape[1], SEGMENT)
    num_segments = num_groups = stop = 0
    while stop < len(routes):
        start, piece = stop, routes[stop]
        while stop < len(routes) and routes[stop]["piece"] == piece["piece"]:
            stop += 1
        cost = _cost(offsets, spans, routes[start:stop])
        share = _share(cost, low, total // parts), _share(cost, high, total // parts)
        low, high = low - cost, high - cost
        if share[0] == share[1]:
            continue
        num_bags = spans[piece["feature"], 1] - spans[piece["feature"], 0]
        repeats = cost * (share[1] - share[0]) // _WHOLE > _REPEATS * num_bags
        is_copied = stop == start + 1 and repeats and num_bags <= most_copied
        count = listed = 0
        for index in range(start, stop):
            route = routes[index]
            first, last = spans[route["feature"], 0], spans[route["feature"], 1]
            own, payloads = ids[offsets[first] : offsets[last]], targets[listed:]
            target = first_rows[route["feature"]] * columns + route["column"]
            target, stride = (0, 1) if is_copied else (target, columns)
            list_bags(offsets, first, last, target - first * stride, stride, payloads)
            if is_weighted:
                _list_weights(bags, route, first, last, factors[listed:])
                payloads = spare.view(np.int32)
                for at in range(len(own)):
                    payloads[at] = listed + at
            count += _list_keys(own, payloads, route, share, wrap, keys[count:])
            listed += len(own)
        rows, owners, first_group = piece["rows"], piece["owners"], num_groups
        entries = keys[:count], spare, targets, factors
        num_groups = group_keys(entries, rows * owners, groups, num_groups)
        for holder in range(owners * piece["copies"]):
            segment, first_row = segments[num_segments], holder % owners * rows
            segment["start"] = first_group_from(first_row, groups, first_group, num_groups)
            segment["stop"] = first_group_from(first_row + rows, groups, first_group, num_groups)
            segment["piece"], segment["device"] = piece["piece"], places[piece["piece"], holder, 0]
            segment["shift"] = places[piece["piece"], holder, 1] - first_row
            segment["column"] = first_rows[piece["feature"]] * columns + piece["column"]
            segment["num_bags"] = num_bags if is_copied else 0
            num_segments += 1
    return segments[:num_segments], used_groups(groups, num_groups)
