"""Elementwise arithmetic on whole tables, which their devices compute.

An operation in place runs at once. Any other only records its formula, so that in
`p.copy_(d * p + (1 - d) * w)` no temporary table is made.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from tpurec.compat.fields import OpOverload
from tpurec.compat.subclasses import on_real_tensors
from tpurec.embeddings.runtime import processes
from tpurec.embeddings.store import TableStore, row_blocks
from tpurec.planners.spec.tables import DTYPE_BYTES
from tpurec.tensors.sources import Source
from tpurec.tensors.stored import StoredRows

aten = torch.ops.aten

PLAIN_ELEMENTS = 2**18
"""Arithmetic on tables of at most this many weights returns a plain tensor."""

_MAX_LEAVES = 32


def _lerp(start: Any, end: Any, weight: Any) -> Any:
    """As in torch, it is exact at both ends."""
    is_near = abs(weight) < 0.5
    return jnp.where(is_near, start, end) + jnp.where(is_near, weight, weight - 1) * (end - start)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "abs": jnp.abs,
    "add": lambda x, y, alpha=1: x + alpha * y,
    "addcdiv": lambda x, y, z, value=1: x + value * y / z,
    "addcmul": lambda x, y, z, value=1: x + value * y * z,
    "clamp_max": jnp.minimum,
    "clamp_min": jnp.maximum,
    "div": jnp.divide,
    "lerp": _lerp,
    "maximum": jnp.maximum,
    "minimum": jnp.minimum,
    "mul": jnp.multiply,
    "neg": jnp.negative,
    "rsub": lambda x, y, alpha=1: y - alpha * x,
    "sqrt": jnp.sqrt,
    "sub": lambda x, y, alpha=1: x - alpha * y,
}
"""By the name of torch's operator. Its one keyword, if any, is the last argument."""


class _Node(NamedTuple):
    """An operator on other nodes, whole tables and numbers. A formula is a node or a table."""

    name: str
    dtype: torch.dtype
    operands: tuple[Any, ...]
    keyword: str | None


class Deferred(Source):
    """The result of a formula. The host computes it when it is read, or before a table changes."""

    def __init__(self, shape: tuple[int, ...], formula: _Node) -> None:
        super().__init__(shape, formula.dtype)
        self.held: _Waiting | torch.Tensor = _Waiting(formula)

    @property
    def formula(self) -> Any:
        """None once the tables may no longer give the value."""
        return self.held.formula if isinstance(self.held, _Waiting) else None

    def read(self) -> torch.Tensor:
        if isinstance(self.held, _Waiting):
            self.held = self.held.result()
        return self.held

    def write(self, values: torch.Tensor) -> None:
        self.held = values


class _Waiting:
    """A formula that its tables' stores know of for as long as this object lives."""

    def __init__(self, formula: Any) -> None:
        self.formula = formula
        self._outcome: torch.Tensor | RuntimeError
        for table in _tables(formula):
            table.store.call_before_change(table.table, self._settle)

    def _settle(self) -> None:
        if self.formula is not None:
            try:
                self._outcome = self.result()
            except RuntimeError as error:  # it is the reader's, as with a table on many hosts
                self._outcome = error.with_traceback(None)
            self.formula = None

    def result(self) -> torch.Tensor:
        if self.formula is not None:
            with on_real_tensors():
                return _on_host(self.formula, StoredRows.read)
        if isinstance(self._outcome, RuntimeError):
            raise self._outcome
        return self._outcome


def compute(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], may_defer: bool
) -> Source | None:
    """The result of `op`, in whose arguments sources stand for handles. None leaves it undone."""
    first, name = args[0], op.overloadpacket.__name__
    if op is aten.copy_.default:
        return first if _is_table(first) and _copy(first, args[1]) else None
    formula = _node(op, name.removesuffix("_"), args, kwargs)
    if formula is None:
        return None
    if not name.endswith("_"):
        tables = list(_tables(formula))
        return Deferred(tables[0].shape, formula) if may_defer and _is_deferred(tables) else None
    if isinstance(first, Deferred):
        first.held = _Waiting(formula)
        return first
    if not _is_table(first):
        return None
    if any([_keep_on_devices(x, first) for x in args if isinstance(x, Deferred)]):  # noqa: C419
        formula = _node(op, formula.name, args, kwargs)
    return first if _assign(first, formula) else None


def _is_deferred(tables: list[StoredRows]) -> bool:
    if processes.count() > 1:  # if all can gather it now, each may read it alone afterwards
        return not all(table.store.gathers_when_all_read for table in tables)
    return tables[0].shape[0] * tables[0].shape[1] > PLAIN_ELEMENTS


def _is_table(source: object) -> bool:
    return (
        isinstance(source, StoredRows)
        and source.slot == "weight"
        and source.shape == source.store.shape(source.table, "weight")
        and _name(source.dtype) == source.store.tables[source.table].dtype
    )


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _term(value: Any) -> Any:
    """What stands for an argument in a formula, if anything can."""
    if isinstance(value, Deferred):
        return value.formula
    if isinstance(value, torch.Tensor):
        return value.detach().clone() if not value.dim() and value.is_cpu else None
    return value if _is_table(value) or isinstance(value, int | float) else None


def _node(op: OpOverload, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> _Node | None:
    if name not in FUNCTIONS or kwargs.keys() - {"alpha", "value"}:
        return None
    terms = tuple(map(_term, (*args, *kwargs.values())))
    if any(term is None for term in terms) or sum(len([*_leaves(t)]) for t in terms) > _MAX_LEAVES:
        return None
    if len({x.shape for x in args if isinstance(x, Source)}) != 1:
        return None
    # On one element, torch finds the dtype and raises its own errors.
    samples = [
        torch.ones(1, 1, dtype=x.dtype, device="cpu") if isinstance(x, Source) else x for x in args
    ]
    dtype = op(*samples, **kwargs).dtype
    keyword = next(iter(kwargs), None)
    return _Node(name, dtype, terms, keyword) if _name(dtype) in DTYPE_BYTES else None


def _leaves(formula: Any) -> Iterator[Any]:
    if isinstance(formula, _Node):
        for operand in formula.operands:
            yield from _leaves(operand)
    else:
        yield formula


def _tables(formula: Any) -> Iterator[StoredRows]:
    return (leaf for leaf in _leaves(formula) if isinstance(leaf, StoredRows))


def _copy(target: StoredRows, source: Any) -> bool:
    if not isinstance(source, Source) or source.shape != target.shape:
        return False
    if not isinstance(source, Deferred):  # loading a small table leaves its plan to the first batch
        return _is_table(source) and _is_on_devices(target) and _assign(target, source)
    formula = source.formula
    if formula is None or source.dtype != target.dtype:
        return formula is not None and _assign(target, formula)
    # Afterwards the target has the source's value, so that need not be computed on the host.
    source.held, is_done = torch.empty(0), False
    try:
        is_done = _assign(target, formula)
    finally:
        source.held = _Waiting(target if is_done else formula)
    return is_done


def _keep_on_devices(operand: Deferred, target: StoredRows) -> bool:
    """Give an operand that depends on `target` a table of its own, since it may be used again."""
    tables = list(_tables(operand.formula))
    if _origin(target) not in map(_origin, tables) or not any(map(_is_on_devices, tables)):
        return False
    blank = target.store.blank_like(target.table, _name(operand.dtype))
    temporary = StoredRows(blank, target.table, "weight")
    _assign(temporary, operand.formula)
    operand.held = _Waiting(temporary)
    return True


def _origin(table: StoredRows) -> tuple[TableStore, str]:
    return table.store, table.table


def _is_on_devices(table: StoredRows) -> bool:
    return table.store.is_allocated or not table.store.is_small


def _assign(target: StoredRows, formula: Any) -> bool:
    """Overwrite `target`, unless all tables are small and still wait on the host."""
    if isinstance(formula, StoredRows) and _origin(formula) == _origin(target):
        return True
    tables = list(_tables(formula))
    if not any(map(_is_on_devices, (target, *tables))):
        return False
    operands = list(map(_origin, tables))
    numbers = [float(leaf) for leaf in _leaves(formula) if not isinstance(leaf, StoredRows)]
    if not target.store.combine(target.table, _OnDevices(_outline(formula)), operands, numbers):
        for block in row_blocks(*target.shape):
            rows = target.rows[block]
            target.write_rows(rows, _on_host(formula, lambda x, rows=rows: x.read_rows(rows)))  # type: ignore[misc]
    return True


def _on_host(formula: Any, read: Callable[[StoredRows], torch.Tensor]) -> Any:
    if not isinstance(formula, _Node):
        return read(formula) if isinstance(formula, StoredRows) else formula
    operands = [_on_host(operand, read) for operand in formula.operands]
    kwargs = {formula.keyword: operands.pop()} if formula.keyword else {}
    return getattr(aten, formula.name)(*operands, **kwargs).to(formula.dtype)


def _outline(formula: Any) -> Any:
    """The formula, with only the kind of each leaf. So a new decay compiles nothing."""
    if isinstance(formula, _Node):
        return formula.name, _name(formula.dtype), *map(_outline, formula.operands)
    return "table" if isinstance(formula, StoredRows) else "number"


@dataclass(frozen=True)
class _OnDevices:
    """A formula in JAX. It takes its tables and its numbers in the order of the leaves."""

    outline: Any

    def __call__(self, blocks: Sequence[jax.Array], numbers: jax.Array) -> jax.Array:
        leaves = {"table": iter(blocks), "number": iter(numbers)}

        def value(outline: Any) -> jax.Array:
            if isinstance(outline, str):
                return next(leaves[outline])
            name, dtype, *operands = outline
            return FUNCTIONS[name](*map(value, operands)).astype(dtype).astype(jnp.float32)

        return value(self.outline)
