"""The sizes of buffers, which follow the data and only grow."""

import sys
from collections.abc import Hashable, Mapping
from typing import TypeVar

from tpurec.planners.spec.buffers import MAX_BUFFER_ENTRIES, capacity_for

Name = TypeVar("Name", bound=Hashable)


class Capacities:
    """The sizes of the buffers of one program, by name. Each change of one costs a compilation.

    `sizes` also holds a packer's other choices, as numbers of which the largest suits all.

    Args:
        headroom: a buffer that grows gets room for so many times what it needs.
    """

    def __init__(self, headroom: float = 2) -> None:
        self._headroom = headroom
        self._compile_key: Hashable = None
        self.sizes: dict[Hashable, int] = {}
        self._latest: dict[Hashable, tuple[int, int]] = {}
        self._scale, self.outgrown = 1.0, False

    def begin(self, filled: float) -> None:
        """Start on a batch that has this share of the padded size's samples."""
        self._scale, self.outgrown = 1 / filled, False

    def fit(self, name: Hashable, needed: int, most: int = MAX_BUFFER_ENTRIES) -> int:
        """The size of buffer `name`, which holds `needed` and never exceeds `most`."""
        if needed > most:
            raise ValueError(
                f"This batch needs a buffer of {needed:,} entries on one device, and the limit is "
                f"{most:,}. Use a smaller batch or more devices."
            )
        when_full, current = int(needed * self._scale), self.sizes.get(name, 0)
        self._latest[name] = when_full, most
        if not current:
            self.sizes[name] = min(most, capacity_for(when_full))
        elif needed > current:
            self.outgrown = True
            self._grow(name)
        return self.sizes[name]

    def fit_all(self, needs: Mapping[Name, int], compile_key: Hashable) -> dict[Name, int]:
        """Sizes that hold `needs`. A new `compile_key` means that the program compiles anyway."""
        is_outgrown = any(need > self.sizes.get(name, -1) for name, need in needs.items())
        if is_outgrown or compile_key != self._compile_key:
            self._latest = {name: (need, sys.maxsize) for name, need in needs.items()}
            self.make_room()
        self._compile_key = compile_key
        return {name: self.sizes[name] for name in needs}

    def make_room(self) -> None:
        """Since one buffer has grown and that recompiles anyway, grow the nearly full ones too."""
        for name in self._latest:
            self._grow(name)

    def adopt(self, sizes: Mapping[Hashable, int]) -> None:
        """Grow to another process's sizes."""
        for name, size in sizes.items():
            self.sizes[name] = max(size, self.sizes.get(name, 0))

    def _grow(self, name: Hashable) -> None:
        when_full, most = self._latest[name]
        wanted = int(self._headroom * when_full)
        self.sizes[name] = min(most, capacity_for(wanted, self.sizes.get(name, 0)))
