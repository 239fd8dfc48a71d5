"""The sizes that a step's own jagged arrays are padded to."""

from collections.abc import Hashable, Mapping
from typing import Any

from tpurec.planners.spec.buffers import capacity_for


class Capacities:
    def __init__(self) -> None:
        self._sizes: dict[Any, int] = {}
        self._occasion: Hashable = None

    def fit(self, needs: Mapping[Any, int], occasion: Hashable) -> dict[Any, int]:
        """Sizes that hold `needs`, and change rarely.

        A new `occasion` means that the step compiles anyway. Then, as when one size is outgrown,
        all that are nearly full grow too, so that they do not each cost a compilation.
        """
        is_outgrown = any(need > self._sizes.get(key, -1) for key, need in needs.items())
        if is_outgrown or occasion != self._occasion:
            for key, need in needs.items():
                self._sizes[key] = capacity_for(need + need // 4, self._sizes.get(key, 0))
        self._occasion = occasion
        return {key: self._sizes[key] for key in needs}
