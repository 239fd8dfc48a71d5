"""Chooses the room for each varying size of a graph, so that few programs serve all batches."""

import math
from collections.abc import Hashable, Mapping

from tpurec.compat.symbols import Size
from tpurec.planners.spec.buffers import power_of_two, round_up

_FIRST_SPARE, _MOST_SPARE = 0.1, 3.0
"""As shares of what a batch needs. The share doubles each time that a capacity is outgrown."""

_LEAST, _NEARLY_FULL = 16, 0.92


class TowerCapacities:
    """They only grow. Padding costs arithmetic here, so they are tighter than those of buffers.

    Args:
        bounds: for each size, what it is known never to exceed.
    """

    def __init__(self, bounds: Mapping[Size, float]) -> None:
        self._bounds, self._spare = bounds, _FIRST_SPARE
        self._capacities: dict[Size, int] = {}
        self._compile_key: Hashable = None

    def fit(self, needs: Mapping[Size, int], compile_key: Hashable) -> tuple[tuple[Size, int], ...]:
        """A new `compile_key` means that the program compiles anyway."""
        known = self._capacities
        is_outgrown = any(need > known.get(size, math.inf) for size, need in needs.items())
        if is_outgrown:
            self._spare = min(2 * self._spare, _MOST_SPARE)
        if is_outgrown or not known or compile_key != self._compile_key:
            # The more that sizes have drifted, the sooner one is taken for nearly full.
            nearly_full = min(_NEARLY_FULL, max(2 / 3, 1 / (1 + self._spare / 2)))
            for size, need in needs.items():
                if need >= nearly_full * known.get(size, 0):
                    known[size] = max(1, int(min(self._room_for(need), self._bounds[size])))
        self._compile_key = compile_key
        return tuple(known.items())

    def _room_for(self, need: int) -> int:
        """Small counts are the noisier, by their square roots."""
        wanted = int(need * (1 + self._spare) + 3 * math.sqrt(need)) + _LEAST
        return round_up(wanted, max(8, power_of_two(wanted) // 64))
