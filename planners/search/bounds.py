"""A time that no plan for some tables can beat, by the time model."""

import bisect

import numpy as np

from tpurec.planners.estimates import Problem
from tpurec.planners.search.assignment import Room
from tpurec.planners.search.options import Options
from tpurec.planners.sizing.stacks import StackKind


def lower_bound(options: Options, problem: Problem, room: Room) -> float:
    if not options:
        return 0.0
    stacks, taken = 0.0, set[StackKind]()
    for own in options:
        kinds = {option.kind for option in own}
        if not kinds & taken:  # it can share a stack with none of the tables counted so far
            stacks += min(map(problem.stack_seconds, kinds))
            taken |= kinds
    even = sum(min(option.mean_seconds for option in own) for own in options)
    return stacks + max(
        even + _least_spill_seconds(options, room), _least_with_whole_shards(options)
    )


def _least_with_whole_shards(options: Options) -> float:
    """An option that is cheap on average may load one device so much that it cannot be the best.

    If the heaviest shard takes t, the step takes t plus what all devices do as sources, and also
    the mean of options no heavier than t. One rises with t and the other falls.
    """
    figures = np.full((len(options), max(map(len, options)), 3), np.inf)
    for table, own in enumerate(options):
        figures[table, : len(own)] = [
            (o.source_seconds, o.owner_seconds, o.mean_seconds) for o in own
        ]
    source, owner, mean = np.moveaxis(figures, 2, 0)
    as_sources, heaviest = source.min(1).sum(), np.unique(owner[owner < np.inf])

    def evenly(limit: float) -> float:
        return np.where(owner <= limit, mean, np.inf).min(1).sum()

    crossing = bisect.bisect_left(heaviest, True, key=lambda t: as_sources + t >= evenly(t))
    return float(min(max(as_sources + t, evenly(t)) for t in heaviest[max(0, crossing - 1) :][:2]))


def _least_spill_seconds(options: Options, room: Room) -> float:
    """If any part of a table could move to the host, the coldest bytes would."""
    excess, movable = -room.device, []
    for own in options:
        in_hbm = [option for option in own if not option.on_host]
        size = min((option.mean_bytes for option in in_hbm), default=0)
        excess += size
        if in_hbm and len(in_hbm) < len(own):
            fastest = min(option.mean_seconds for option in own)
            on_host = min(option.mean_seconds for option in own if option.on_host)
            movable.append(((on_host - fastest) / size, size))
    seconds = 0.0
    for seconds_per_byte, size in sorted(movable):
        seconds += seconds_per_byte * min(size, max(0, excess))
        excess -= size
    return seconds
