"""How columns are found by name, and the names that Criteo's layout implies."""

import re
from collections.abc import Sequence

from tpurec.planners.files.documents import field_name

NUM_DENSE, NUM_SPARSE = 13, 26
CRITEO_DENSE = [f"int_{column}" for column in range(NUM_DENSE)]
CRITEO_SPARSE = [f"cat_{column}" for column in range(NUM_SPARSE)]
CRITEO = ["label", *CRITEO_DENSE, *CRITEO_SPARSE]
"""As TorchRec names them."""

LABELS = ("label", "labels", "click", "clicked", "is_click", "is_clicked", "target", "y")

_USUAL = [f"i{n + 1}" for n in range(NUM_DENSE)] + [f"c{n + 1}" for n in range(NUM_SPARSE)]
_ALIASES = dict(zip([*CRITEO[1:], *_USUAL], [*_USUAL, *CRITEO[1:]], strict=True))


def column_name(title: object) -> str:
    """Names that differ in letter case, or in spaces, dashes and underscores, are the same."""
    return field_name(title)


def spellings(name: str) -> tuple[str, ...]:
    """`I1` is `int_0`, and `C1` is `cat_0`."""
    name = column_name(name)
    return (name, _ALIASES[name]) if name in _ALIASES else (name,)


def natural_order(name: str) -> list[str | int]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", name))]


def criteo_by_place(names: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Criteo's names, if the rows have its layout and `names`, which may be empty, do not say."""

    def mostly(pattern: str, columns: slice) -> bool:
        cells = [cell for row in rows for cell in row[columns] if cell]
        return 2 * sum(bool(re.fullmatch(pattern, cell)) for cell in cells) > len(cells)

    if any(name in _ALIASES for name in names) or any(name in LABELS for name in names[1:]):
        return []
    digits = "[0-9a-f]{8}" if any(names) else "[0-9a-f]{1,8}"
    if len(names) == len(CRITEO) and mostly(digits, slice(-NUM_SPARSE + len(CRITEO), None)):
        return CRITEO
    is_unlabelled = len(names) == len(CRITEO) - 1 and not any(name in LABELS for name in names)
    if is_unlabelled and mostly("[0-9a-f]{8}", slice(NUM_DENSE, NUM_DENSE + 1)):
        return CRITEO[1:]
    return []
