"""What a user allows for a table, in TorchRec's terms or ours."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tpurec.planners.spec.placements import ENGINES, SHARDINGS

_SHARDING_ALIASES = {"table_column_wise": "column_wise"}
_ENGINE_ALIASES = {
    "dense": "tensorcore",
    "fused": "tensorcore",
    "fused_uvm": "host",
    "fused_uvm_caching": "host",
}


@dataclass(frozen=True)
class Constraint:
    """The shardings and engines that a table may take, and the width of its column shards."""

    shardings: tuple[str, ...] = SHARDINGS
    column_width: int | None = None
    engines: tuple[str, ...] = ENGINES


def read_constraint(
    table: str,
    sharding_types: Iterable[Any] | None = None,
    compute_kernels: Iterable[Any] | None = None,
    min_partition: int | None = None,
    enforce_hbm: bool | None = None,
) -> Constraint:
    """From the fields of TorchRec's `ParameterConstraints`."""
    subject = f"The constraints of table {table!r}"
    engines = _names(compute_kernels or ENGINES, _ENGINE_ALIASES)
    allowed = tuple(
        name for name in ENGINES if name in engines and not (enforce_hbm and name == "host")
    )
    if not allowed:
        raise NotImplementedError(
            f"{subject} allow only {', '.join(engines)}{' with enforce_hbm' * bool(enforce_hbm)}. "
            f"Choose from {', '.join((*ENGINES, *_ENGINE_ALIASES))}."
        )
    shardings = _names(sharding_types or SHARDINGS, _SHARDING_ALIASES)
    if unknown := set(shardings) - set(SHARDINGS):
        raise ValueError(f"{subject} name {sorted(unknown)}; choose from {', '.join(SHARDINGS)}.")
    if min_partition is not None and min_partition < 1:
        raise ValueError(f"{subject} have min_partition={min_partition}; give at least 1.")
    return Constraint(tuple(shardings), min_partition, allowed)


def _names(values: Iterable[Any], aliases: Mapping[str, str]) -> list[str]:
    names = (str(getattr(value, "value", value)).lower() for value in values)
    return [aliases.get(name, name) for name in names]
