"""A time that no plan for some tables can beat, by the time model."""

import numpy as np

from tpurec.planners.estimates import Problem
from tpurec.planners.search.assignment import Room
from tpurec.planners.search.options import Options
from tpurec.planners.sizing.stacks import StackKind

_MOST_RANGES = 256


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
        even + _least_spill_seconds(options, room),
        heaviest_shard(options, problem.topology.num_devices)[0],
    )


def heaviest_shard(options: Options, num_devices: int) -> tuple[float, float]:
    """A bound on the step, and the time of the heaviest shard with which it is reached.

    An option that is cheap on average may load one device so much that it cannot be the best.
    If the heaviest shard that not all devices share takes t, the step takes t plus what all devices
    do, and also the mean of options no heavier than t. Values of t are tried in ranges.
    """
    figures = np.full((len(options), max(map(len, options)), 3), np.inf)
    for table, own in enumerate(options):
        for place, option in enumerate(own):
            shared = option.owner_seconds * (option.owners == num_devices)
            alone = option.owner_seconds - shared
            figures[table, place] = option.source_seconds + shared, alone, option.mean_seconds
    on_all, alone, mean = np.moveaxis(figures, 2, 0)
    heaviest = np.unique(alone[alone < np.inf])

    def least(weights: np.ndarray) -> tuple[float, float]:
        allowed = alone <= weights[-1]
        everywhere, evenly = (np.where(allowed, own, np.inf).min(1).sum() for own in (on_all, mean))
        return float(max(weights[0] + everywhere, evenly)), float(weights[-1])

    return min(map(least, np.array_split(heaviest, min(len(heaviest), _MOST_RANGES))))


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
