"""Torch's symbolic sizes: their expressions, and what tracing takes to be true of them."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

Size: TypeAlias = Any
"""A number, or a SymPy expression of sizes that differ from call to call."""

Counts = Mapping[str, int]
"""The value of each symbol, by name."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

equate = ShapeEnv._set_replacement


def expression(value: Any) -> Size:
    """A number of torch's, in the simplest terms that tracing has found for it."""
    if not isinstance(value, SYMBOLIC):
        return value
    own = value.node.expr
    return own if own.free_symbols else value.node.pytype(own)


def first_expression(value: Any) -> Size:
    """In the symbols that there were when it was computed. Later ones may depend on it."""
    return value.node._expr


def upper_bound(shapes: ShapeEnv, size: Size) -> float:
    bound = shapes.bound_sympy(size).upper
    return int(bound) if isinstance(bound, sympy.Integer) else math.inf


def evaluate(size: Size, counts: Counts) -> Any:
    """With Python's arithmetic, as the model would. A symbol without a count is a NameError."""
    return eval(_code(size), _NAMES, counts) if isinstance(size, sympy.Basic) else size


_NAMES = {"math": math, "torch": torch}


@functools.lru_cache(maxsize=4096)
def _code(size: sympy.Basic) -> Any:
    return compile(PythonPrinter().doprint(size), "<size>", "eval")


def decide_by_example(shapes: ShapeEnv, counts: Counts, note: Callable[[Size, Any], None]) -> None:
    """Where tracing needs a symbol's value, it takes that in `counts`, which may grow.

    `note` is given each expression that the graph then depends on, with its value.
    """

    def is_known(size: Size) -> bool:
        """A symbol that is not comes of an operator that has no lowering, or is just being made."""
        return all(symbol.name in counts for symbol in size.free_symbols)

    def evaluate_expr(size: Size, *args: Any, **kwargs: Any) -> Size:
        try:
            return ShapeEnv.evaluate_expr(shapes, size, *args, **kwargs)
        except GuardOnDataDependentSymNode:
            if not is_known(size):
                raise
        value = evaluate(size, counts)
        note(size, value)
        fact = size if value is True else ~size if value is False else sympy.Eq(size, value)
        ShapeEnv.guard_or_defer_runtime_assert(shapes, fact, "as in the example")
        return sympy.sympify(value)

    def take_on_trust(fact: Size, *args: Any, **kwargs: Any) -> bool:
        if is_known(fact) and not evaluate(fact, counts):
            return False
        known = shapes.num_deferred_runtime_asserts
        ShapeEnv.guard_or_defer_runtime_assert(shapes, fact, *args, **kwargs)
        if shapes.num_deferred_runtime_asserts > known and is_known(fact):
            note(fact, True)
        return True

    vars(shapes).update(evaluate_expr=evaluate_expr, guard_or_defer_runtime_assert=take_on_trust)
