"""The sizes of a query's buffers, which follow the data and only grow."""

from collections.abc import Hashable, Mapping

from tpurec.planners.spec.buffers import MAX_BUFFER_ENTRIES, capacity_for


class Capacities:
    """For one stack and one padded batch size. Each change of a size costs a compilation.

    `sizes` also holds a packer's other choices, as numbers of which the largest suits all.
    """

    def __init__(self) -> None:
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
        self.sizes[name] = min(most, capacity_for(2 * when_full, self.sizes[name]))
