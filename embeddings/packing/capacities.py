"""The sizes of a query's buffers, which follow the data and only grow."""

from collections.abc import Hashable

from tpurec.planners.buffers import MAX_BUFFER_ENTRIES, capacity_for


class Capacities:
    """For one padded batch size. Each change of a size costs a compilation."""

    def __init__(self) -> None:
        self._sizes: dict[Hashable, int] = {}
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
        when_full, current = int(needed * self._scale), self._sizes.get(name, 0)
        self._latest[name] = when_full, most
        if not current:
            self._sizes[name] = min(most, capacity_for(when_full))
        elif needed > current:
            self.outgrown = True
            self._grow(name)
        return self._sizes[name]

    def make_room(self) -> None:
        """Since one buffer has grown and that recompiles anyway, grow the nearly full ones too."""
        for name in self._sizes:
            self._grow(name)

    def _grow(self, name: Hashable) -> None:
        when_full, most = self._latest[name]
        self._sizes[name] = min(most, capacity_for(2 * when_full, self._sizes[name]))
