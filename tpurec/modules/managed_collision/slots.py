"""Finds an id's slot in a mapping that is not kept sorted.

Admitted ids form sorted runs, and a run joins the one before it once their lengths are near. An
evicted id stays in its run until then, so each match is checked against the mapping.
"""

from typing import NamedTuple

import numpy as np

_RATIO = 8


class Run(NamedTuple):
    """Ascending ids, with the slot that each was given."""

    ids: np.ndarray
    slots: np.ndarray


Runs = tuple[Run, ...]


def search(sorted_ids: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places in `wanted` of those that are in `sorted_ids`, and their places there."""
    if not len(sorted_ids):
        return np.empty(0, np.intp), np.empty(0, np.intp)
    places = np.searchsorted(sorted_ids[:-1], wanted)
    found = np.flatnonzero(sorted_ids[places] == wanted)
    return found, places[found]


def find(runs: Runs, by_slot: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Each id's slot, or -1. `by_slot` are the mapping's ids. Ascending ids are found fastest."""
    result = np.full(len(wanted), -1)
    for run in runs:
        found, places = search(run.ids, wanted)
        slots = run.slots[places]
        holds = by_slot[slots] == wanted[found]
        result[found[holds]] = slots[holds]
    return result


def add(runs: Runs, by_slot: np.ndarray, run: Run) -> Runs:
    """`by_slot` has the ids of `run` already."""
    while runs and len(runs[-1].ids) < _RATIO * len(run.ids):
        ids, slots = map(np.concatenate, zip(runs[-1], run, strict=True))
        holds = by_slot[slots] == ids
        ids, slots = ids[holds], slots[holds]
        order = np.argsort(ids, kind="stable")  # which merges two runs in one pass
        ids, slots = ids[order], slots[order]
        is_first = np.append(True, ids[1:] != ids[:-1])  # an id may return to its slot
        runs, run = runs[:-1], Run(ids[is_first], slots[is_first])
    return (*runs, run)
