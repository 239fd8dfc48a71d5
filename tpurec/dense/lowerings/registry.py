"""The table of lowerings, and what a lowering can ask of its caller.

A lowering takes its operator's arguments, with JAX arrays for tensors. Its result is cast to
the dtype that torch would return.
"""

import contextlib
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import torch
import torchrec

from tpurec.compat.fields import OpOverload, overload_of, schema
from tpurec.tensors.conversion import jax_dtype

aten = torch.ops.aten

Array: TypeAlias = jax.Array
Scalar: TypeAlias = float | jax.Array
"""A number that torch passes as a `Scalar`. The "tpu" device passes it on as data."""

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

Result = TypeVar("Result")

LOWERINGS: dict[Any, Callable[..., Any]] = {}
LISTENERS: list[Callable[[OpOverload], None]] = []
"""Each is told of operators that are registered later."""

_LIBRARIES = (
    "<",
    *(f"{folder}/" for folder in (*torch.__path__, *torchrec.__path__, Path(__file__).parents[2])),
)


class Check(NamedTuple):
    """A condition on a lowering's operands, and what torch raises where it fails.

    `line` is a remark on the user's code that it guards, once that is known.
    """

    holds: jax.Array
    error: Exception
    line: str | None = None


_checks: ContextVar[list[Check]] = ContextVar("checks")
_checked: ContextVar[jax.Array | None] = ContextVar("checked", default=None)
_key: ContextVar[jax.Array | None] = ContextVar("key", default=None)


def lowers(*operators: OpOverload) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        for operator in operators:
            LOWERINGS[operator] = lowering
            for listener in LISTENERS:
                listener(operator)
        return lowering

    return register


def register_lowering(operator: object) -> Callable[[Lowering], Lowering]:
    """Decorate a JAX function to run in place of `operator`, compiled and on the "tpu" device.

    It takes the operator's arguments, with JAX arrays for tensors, and returns an array or a
    tuple of them.

    Args:
        operator: an overload such as `torch.ops.aten.special_i0e.default`, or the result of
            `torch.library.custom_op`.

    Example:
        >>> import tpurec
        >>> @torch.library.custom_op("example::cube", mutates_args=())
        ... def cube(x: torch.Tensor) -> torch.Tensor:
        ...     return x**3
        >>> _ = cube.register_fake(torch.empty_like)
        >>> _ = tpurec.register_lowering(cube)(lambda x: x * x * x)
        >>> step = tpurec.compile(torch.nn.Identity().eval(), loss_fn=lambda model, x: cube(x))
        >>> step(torch.tensor([2.0]))
        tensor([8.])
    """
    overload = overload_of(operator)
    if not isinstance(overload, OpOverload):
        raise TypeError(
            f"{operator!r} is not an operator overload. Pass one such as "
            "torch.ops.aten.special_i0e.default, or the result of torch.library.custom_op."
        )
    if schema(overload).is_mutable:
        raise ValueError(
            f"{overload} changes an argument, which a JAX function cannot. Register the form of "
            "it that returns a new tensor."
        )
    return lowers(overload)


def missing_lowering(names: str) -> NotImplementedError:
    return NotImplementedError(
        f"tpurec has no lowering for {names}. Write one with tpurec.register_lowering, replace "
        "the layer that uses it, or train eagerly on the CPU, where any PyTorch code works around "
        "the collections."
    )


def describe_caller(frames: Sequence[Sequence[Any]]) -> str:
    """A remark that names the last of these (file, line, code) that is the user's."""
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return " (at {}:{}: {})".format(*own[-1]) if own else ""


def source_line(stack: Sequence[tuple[str, int]]) -> str:
    """Where in these (file, line) the user's code is, as a remark to follow a name."""
    return describe_caller([(*frame, linecache.getline(*frame).strip()) for frame in stack])


def cast_like(result: Any, like: Any) -> Any:
    """A lowering's result, in the dtypes of the tensors that torch would return."""
    if isinstance(like, list | tuple):
        return [cast_like(*pair) for pair in zip(result, like, strict=True)]
    if isinstance(like, torch.Tensor) and result is not None:
        return jnp.asarray(result).astype(jax_dtype(like.dtype))
    return result


def floating(x: Array) -> Array:
    """`x` in at least float32, in which torch computes for integers and half precision too."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def require_in_range(indices: Array, low: int | Array, high: int | Array) -> None:
    """XLA clamps a bad index where torch raises, so the step checks, and then raises itself."""
    axis = f"an axis of size {high}" if isinstance(high, int) else "its axis"
    _check((indices >= low) & (indices < high), IndexError(f"an index is out of range for {axis}."))


def require(
    condition: Array | bool, problem: str = "the values of its arguments do not fit together."
) -> None:
    _check(condition, RuntimeError(problem))


def _check(condition: Array | bool, error: Exception) -> None:
    checked = _checked.get()
    _checks.get().append(
        Check(jnp.all(condition if checked is None else condition | ~checked), error)
    )


@contextlib.contextmanager
def checking_only(elements: Array | None) -> Iterator[None]:
    """In this block conditions are elementwise, and need hold only where `elements` does."""
    token = _checked.set(elements)
    try:
        yield
    finally:
        _checked.reset(token)


@contextlib.contextmanager
def collecting_checks() -> Iterator[list[Check]]:
    checks: list[Check] = []
    token = _checks.set(checks)
    try:
        yield checks
    finally:
        _checks.reset(token)


@contextlib.contextmanager
def naming_checks(line: Callable[[], str]) -> Iterator[None]:
    """The checks that this block makes get this `line`, unless they have one."""
    checks = _checks.get()
    first = len(checks)
    yield
    checks[first:] = [own._replace(line=own.line or line()) for own in checks[first:]]


def next_key() -> jax.Array:
    key = _key.get()
    if key is None:
        raise NotImplementedError("The model draws random numbers, but was given no random key.")
    kept, drawn = jax.random.split(key)
    _key.set(kept)
    return drawn


@contextlib.contextmanager
def drawing_from(key: jax.Array | None) -> Iterator[None]:
    """Each random operator in this block gets a key of its own, derived from `key`."""
    token = _key.set(key)
    try:
        yield
    finally:
        _key.reset(token)


class Nested:
    """A part of a graph that JAX traces apart from the rest, as it does the body of a loop."""

    def __init__(self) -> None:
        self._checks: list[Check] = []

    def run(self, function: Callable[[], Result], key: Array | None) -> tuple[Result, Array]:
        """Its result, and whether each of its checks holds. It draws from `key`."""
        with collecting_checks() as checks, drawing_from(key):
            result = function()
        self._checks = [check._replace(holds=None) for check in checks]  # type: ignore[arg-type]
        return result, jnp.array([check.holds for check in checks], bool)

    def pass_on(self, holds: Array) -> None:
        """Make its checks those of the rest."""
        _checks.get().extend(own._replace(holds=holds[at]) for at, own in enumerate(self._checks))
