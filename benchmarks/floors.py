"""The least time that a step could take on this machine, from its measured memory bandwidth."""

import functools
import timeit
from typing import NamedTuple

import torch
from workload import Workload

_STATE_FLOATS = {
    "SGD": lambda width: 0,
    "Adagrad": lambda width: width,
    "row-wise Adagrad": lambda width: 1,
}


class Bandwidth(NamedTuple):
    """Bytes of an array that all cores get through in a second, from start to end."""

    read: float
    rewrite: float

    def __str__(self) -> str:
        read, rewrite = (f"{rate / 1e9:.0f} GB/s" for rate in self)
        return f"Memory streams at {read} when read, and at {rewrite} when changed in place."


@functools.cache
def bandwidth() -> Bandwidth:
    array = torch.ones(2**27)
    passes = array.sum, array.neg_
    return Bandwidth(*(array.nbytes / min(timeit.repeat(one, number=1)) for one in passes))


def table_floor(workload: Workload, optimizer: str | None) -> float:
    """Seconds to stream the ids, the result and each distinct row. Without `optimizer`, a lookup.

    An update reads the result's gradient, and rewrites those rows with their state.
    """
    features = workload.features(0)
    distinct = sum(len(ids.values().unique()) for ids in features.to_dict().values())
    result = 4 * workload.batch_size * len(workload.rows) * workload.width
    read, rewritten = features.values().nbytes + 4 * distinct * workload.width, result
    if optimizer is not None:
        read += result
        rewritten += 4 * distinct * (workload.width + _STATE_FLOATS[optimizer](workload.width))
    return read / bandwidth().read + rewritten / bandwidth().rewrite
