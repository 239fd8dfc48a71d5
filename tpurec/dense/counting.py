"""Counts a traced gradient's memory and arithmetic as XLA would run it, without compiling.

Cheap operators are fused into those that read them, and each other result has a buffer from its
kernel until its last reader. Every figure is an `Amount`, so that one example serves any batch.
"""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from tpurec.planners.spec.steps import Amount

REPLICATED, SHARDED, BY_SAMPLE, BY_PAIR, GATHERED = range(len(Amount._fields))

_CALLS = {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
_LOOPS = {"while", "scan", "cond"}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_VIEWS = {"reshape", "squeeze", "copy", "stop_gradient", "sharding_constraint", "name"}
_MOVES = {*_VIEWS, "transpose", "broadcast_in_dim", "slice", "dynamic_slice", "split", "rev"}
_MOVES |= {"unstack", "iota"}
_COSTLY = {"exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "erf_inv"}
_COSTLY |= {"div", "rem", "pow", "sqrt", "rsqrt", "sin", "cos", "gather", "random_bits"}
_COSTLY |= {"concatenate", "stack"}
"""XLA fuses these into one reader, but does not compute them again for a second."""
_IN_PLACE = ("scatter", "dynamic_update_slice")
_UNFUSED = (*_PRODUCTS, *_LOOPS, *_IN_PLACE, "reduce_", "arg", "cum", "sort", "top_k", "fft")


@dataclass(eq=False)
class _Value:
    """An array. `known` is its content at the example batch, if it is an input that has one."""

    aval: Any
    growth: int = REPLICATED
    known: Any = None
    source: "_Operator | None" = None
    is_widened: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.aval.shape)

    @property
    def nbytes(self) -> np.ndarray:
        return _amount(
            self.growth, self.size * (4 if self.is_widened else self.aval.dtype.itemsize)
        )


@dataclass(eq=False)
class _Operator:
    """An equation, once the calls around it are inlined."""

    name: str
    equation: Any
    inputs: list[_Value]
    outputs: list[_Value] = field(default_factory=list)

    @property
    def is_fusible(self) -> bool:
        return not self.name.startswith(_UNFUSED)


class Input(NamedTuple):
    """How an input grows, as an index into `Amount`, and its content if that may decide a loop."""

    growth: int
    known: Any = None


class Counts:
    """What a function takes beyond its inputs and its `gradients`, in the terms of `TowerCost`.

    Args:
        gradients: for each of the last outputs, the input that it is the gradient of.
        samples: those of the example batch.
        widens: whether costly operators give 16-bit floats in 32 bits, as they do on a CPU.
        doubled: the function for twice the samples. If its operators are the same, `is_measured`
            is set, and sizes grow as they do there. Otherwise rules of thumb say how they grow.
    """

    def __init__(
        self,
        traced: core.ClosedJaxpr,
        inputs: Sequence[Input],
        gradients: Sequence[int],
        samples: int,
        widens: bool,
        doubled: core.ClosedJaxpr | None = None,
    ) -> None:
        self._samples = samples
        self.flops, self.float32_flops, self.elements = np.zeros((3, len(Amount._fields)))
        self.memory_bytes, self.wire_bytes = np.zeros((2, len(Amount._fields)))
        self.kernels = 0
        given = [_Value(aval, *own) for aval, own in zip(traced.in_avals, inputs, strict=True)]
        operators, outputs = _flattened(traced, given)
        for own in (own for operator in operators for own in operator.outputs):
            own.is_widened = widens and own.aval.dtype in (jnp.bfloat16, jnp.float16)
            own.is_widened &= own.source is not None and own.source.name in _COSTLY
        ends = outputs[len(outputs) - len(gradients) :]
        measured = _measured_growth(operators, given, doubled) if doubled else {}
        self.is_measured = bool(measured)
        for own in given:
            own.growth = own.growth if own.growth == SHARDED else measured.get(own, own.growth)
        fixed: dict[_Value, int] = {}
        for gradient, at in zip(ends, gradients, strict=True):
            if given[at].growth < BY_SAMPLE:
                fixed |= dict.fromkeys(_terms_of(gradient, samples), given[at].growth)
        self._mark_growth(operators, fixed)
        for own, growth in measured.items():
            own.growth = SHARDED if (own.growth, growth) == (SHARDED, REPLICATED) else growth
        self.input_bytes = sum((x.nbytes for x in given if x.known is not None), _amount(0, 0))
        apart = {
            own for own, at in zip(ends, gradients, strict=True) if given[at].growth != SHARDED
        }
        self.peaks = _fullest(self._run(operators, outputs, apart))

    def _mark_growth(self, operators: list[_Operator], fixed: dict[_Value, int]) -> None:
        for operator in operators:
            for output in operator.outputs:
                growth = max(
                    (
                        min(own.growth, BY_SAMPLE) if own.size > output.size else own.growth
                        for own in operator.inputs
                    ),
                    default=REPLICATED,
                )
                if operator.name == "dot_general":
                    growth = self._growth_of_product(operator, growth)
                output.growth = fixed.get(output, growth)
        # Zeros and masks that follow from no input are as large as what they meet.
        for operator in reversed(operators):
            for own in operator.inputs if operator.name not in _PRODUCTS else ():
                like = (x.growth for x in operator.outputs if x.size == own.size)
                if own.source and own not in fixed:
                    own.growth = max(own.growth, *like, REPLICATED)

    def _growth_of_product(self, operator: _Operator, usual: int) -> int:
        """Two matrices with a row for each sample are summed over those, or pair them all."""
        left, right = operator.inputs
        (summed, _), (batch, _) = operator.equation.params["dimension_numbers"]
        are_matrices = not batch and left.aval.ndim == right.aval.ndim == 2 and len(summed) == 1
        if not (are_matrices and left.growth == right.growth == BY_SAMPLE):
            return usual
        is_transposed = left.source is not None and left.source.name == "transpose"
        if summed[0] == is_transposed:
            return REPLICATED
        return usual if any(n % self._samples for n in operator.outputs[0].aval.shape) else BY_PAIR

    def _run(
        self,
        operators: list[_Operator],
        outputs: list[_Value],
        apart: Iterable[_Value] = (),
        in_loop: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> np.ndarray:
        """Add up the work, and return the live bytes at each kernel.

        Args:
            apart: outputs whose memory is counted elsewhere.
            in_loop: gives a loop's work from that of one turn, whose values stay in a cache.
        """
        repeated = in_loop or np.asarray
        kernels = _fused(operators, outputs)
        last_read = {own: at for at, kernel in enumerate(kernels) for own in kernel.reads}
        last_read |= dict.fromkeys(outputs, len(kernels))
        uncounted = {_viewed(own) for own in apart}
        moments, live = [_amount(REPLICATED, 0)], dict[_Value, np.ndarray]()
        total, unwritten = moments[0], {own for own in uncounted if own.growth == BY_SAMPLE}
        for at, (root, fused, reads) in enumerate(kernels):
            written = {own: own.nbytes for own in root.outputs if own in last_read}
            ending = [own for own in reads if last_read[own] == at and own in live]
            freed = sum(live.pop(own) for own in ending)
            inside = _gathered_bytes(root, fused) if in_loop is None else _amount(REPLICATED, 0)
            self.wire_bytes += inside
            if root.name in _LOOPS:
                inside = inside + self._loop(root)
            else:
                moved = sum(written.values()) + _bytes_read(root, fused, reads)
                if in_loop is None or root.name.startswith(_IN_PLACE):
                    self.memory_bytes += repeated(moved)
                self.elements += repeated(sum(map(_elements, fused), _elements(root)))
                self.flops += (flops := repeated(_flops(root)))
                self.float32_flops += flops * any(x.aval.dtype == np.float32 for x in root.inputs)
            self.kernels += 1
            made = {own: size for own, size in written.items() if own not in uncounted}
            reused = sum(_overwritten(root, fused, ending, list(made)))
            live |= made
            total = total + sum(made.values())
            unwritten -= written.keys()
            moments.append(total + inside - reused - _lodged(live, unwritten))
            total = total - freed
        return np.array(moments)

    def _loop(self, loop: _Operator) -> np.ndarray:
        """Add up its work, and return what one turn holds beside its state."""
        params = loop.equation.params
        if loop.name == "while":  # such as attention: more samples take more turns of one size
            body, growth = params["body_jaxpr"], max(own.growth for own in loop.inputs)
            operators, outputs = _flattened(body, [_Value(aval) for aval in body.in_avals])
            turns = _amount(growth, _turns(loop))
            moments = self._run(operators, outputs, outputs, lambda own: own.sum() * turns)
        else:  # such as a recurrent layer, whose turns each take all samples
            body = max(params.get("branches") or [params["jaxpr"]], key=lambda own: len(own.eqns))
            given = zip(body.in_avals, loop.inputs[loop.name == "cond" :], strict=True)
            operators, outputs = _flattened(body, [_Value(aval, x.growth) for aval, x in given])
            ends = (own for own, x in zip(outputs, loop.outputs, strict=True) if not x.growth)
            self._mark_growth(
                operators, {x: REPLICATED for own in ends for x in _terms_of(own, self._samples)}
            )
            count = params.get("length", 1)
            moments = self._run(operators, outputs, outputs, lambda own: own * count)
        return moments.max(axis=0)


def _measured_growth(
    operators: list[_Operator], given: list[_Value], doubled: core.ClosedJaxpr
) -> dict[_Value, int]:
    """Of each value whose size for twice the samples tells. Padding to whole blocks may hide it."""
    twin_inputs = [_Value(aval) for aval in doubled.in_avals]
    twins, _ = _flattened(doubled, twin_inputs)
    ours, theirs = ([x for own in some for x in own.outputs] for some in (operators, twins))
    are_alike = [own.name for own in operators] == [own.name for own in twins]
    if not are_alike or (len(given), len(ours)) != (len(twin_inputs), len(theirs)):
        return {}
    measured: dict[_Value, int] = {}
    for own, twin in zip((*given, *ours), (*twin_inputs, *theirs), strict=True):
        sources = own.source.inputs if own.source else []
        is_padded = bool(own.source and own.source.name == "pad" and measured.get(sources[0]))
        if twin.size > own.size > 0:
            measured[own] = BY_PAIR if twin.size >= 3 * own.size else BY_SAMPLE
        elif not is_padded and all(x in measured or not x.source for x in sources):
            measured[own] = REPLICATED
    return measured


def _amount(growth: int, count: float) -> np.ndarray:
    amount = np.zeros(len(Amount._fields))
    amount[growth] = count
    return amount


def _flattened(traced: Any, given: list[_Value]) -> tuple[list[_Operator], list[_Value]]:
    """The operators that the outputs depend on, with calls inlined, and those outputs."""
    operators: list[_Operator] = []

    def inline(function: Any, arguments: list[_Value]) -> list[_Value]:
        jaxpr = getattr(function, "jaxpr", function)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        for var, constant in zip(jaxpr.constvars, getattr(function, "consts", ()), strict=True):
            values[var] = _Value(var.aval, known=constant)

        def read(var: Any) -> _Value:
            return _Value(var.aval, known=var.val) if isinstance(var, core.Literal) else values[var]

        for equation in jaxpr.eqns:
            operator = _Operator(
                equation.primitive.name, equation, list(map(read, equation.invars))
            )
            if operator.name in _CALLS:
                inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                operator.outputs = inline(inner, operator.inputs)
            else:
                operator.outputs = [_Value(var.aval, source=operator) for var in equation.outvars]
                for at, own in enumerate(operator.inputs if operator.name == "mul" else ()):
                    if 1 < own.size < operator.outputs[0].size:
                        operators.append(spread := _Operator("broadcast_in_dim", equation, [own]))
                        spread.outputs = [_Value(equation.outvars[0].aval, source=spread)]
                        operator.inputs[at] = spread.outputs[0]
                operators.append(operator)
            values.update(zip(equation.outvars, operator.outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    outputs = inline(traced, given)
    needed = _behind(outputs)
    return [own for own in operators if own in needed], outputs


def _behind(values: Iterable[_Value]) -> dict[_Operator, None]:
    """The operators that they follow from, each after its own sources."""
    found: dict[_Operator, None] = {}
    stack = [own.source for own in values if own.source]
    while stack:
        sources = (own.source for own in stack[-1].inputs)
        if stack[-1] not in found and (missing := [s for s in sources if s and s not in found]):
            stack += missing
        else:
            found[stack.pop()] = None
    return found


def _terms_of(gradient: _Value, samples: int) -> set[_Value]:
    """A weight's gradient with the values that it is put together from, once samples are summed."""
    found, stack = set(), [gradient]
    while stack:
        found.add(value := stack.pop())
        source = value.source
        if source and source.name.startswith(_IN_PLACE):
            stack += source.inputs[:1]
        elif source and source.is_fusible:
            stack += (own for own in source.inputs if own not in found)
        elif source and source.name == "reduce_sum":  # of a recurrent layer's gradients by position
            part = source.inputs[0]
            while part.source and part.source.name in (*_VIEWS, "transpose"):
                part = part.source.inputs[0]
            if part.source and part.source.name == "dot_general" and _depth(part.source) == samples:
                found.add(part)
    return found


class _Kernel(NamedTuple):
    """An operator whose results are stored, those that are fused into it, and what they read."""

    root: _Operator
    fused: list[_Operator]
    reads: list[_Value]


def _viewed(value: _Value) -> _Value:
    while value.source and value.source.name in _VIEWS:
        value = value.source.inputs[0]
    return value


def _fused(operators: list[_Operator], outputs: list[_Value]) -> list[_Kernel]:
    stored = {_viewed(own) for own in outputs}
    outputs[:] = map(_viewed, outputs)
    summed = {_viewed(own.inputs[0]) for own in operators if own.name == "reduce_sum"}
    readers: dict[_Value, set[_Operator]] = defaultdict(set)
    members: dict[_Operator, list[_Operator]] = {}
    for operator in reversed([own for own in operators if own.name not in _VIEWS]):
        roots = set().union(*(readers[own] for own in operator.outputs))
        is_root = not operator.is_fusible or not stored.isdisjoint(operator.outputs)
        is_root |= len(roots) > 1 and operator.name in _COSTLY
        if is_root:
            roots, members[operator] = {operator}, []
        for root in () if is_root else roots:
            members[root].append(operator)
        # A library sums products, and takes their factors whole.
        is_summed = operator.name == "mul" and not summed.isdisjoint(operator.outputs)
        for at, own in enumerate(map(_viewed, operator.inputs)):
            readers[own] |= roots
            if is_summed and own.source and own.source.name == "mul":
                summed.add(own)
            elif not _takes_fused(operator, at, own) or (is_summed and own.size > 1):
                stored.add(own)
    kernels = []
    for root, fused in reversed(members.items()):
        inputs = (_viewed(own) for operator in (root, *fused) for own in operator.inputs)
        reads = [own for own in dict.fromkeys(inputs) if not own.source or own.source in members]
        kernels.append(_Kernel(root, fused, reads))
    return _breadth_first(kernels)


def _breadth_first(kernels: list[_Kernel]) -> list[_Kernel]:
    """Each as soon as its operands exist, as XLA orders them on a CPU, to run several at once."""
    depths: dict[_Operator | None, int] = defaultdict(int)
    for root, _, reads in kernels:
        depths[root] = 1 + max((depths[own.source] for own in reads), default=0)
    return sorted(kernels, key=lambda kernel: depths[kernel.root])


def _takes_fused(operator: _Operator, position: int, value: _Value) -> bool:
    if operator.name in _PRODUCTS:  # which read a matrix in either order
        if not value.source or value.source.name != "transpose" or value.aval.ndim != 2:
            return False
        maker = _viewed(value.source.inputs[0]).source
        return maker is None or not maker.is_fusible
    if operator.name.startswith(_IN_PLACE):
        return position > 0
    return operator.is_fusible or operator.name.startswith("reduce_")


def _overwritten(
    root: _Operator, fused: list[_Operator], ending: list[_Value], made: list[_Value]
) -> Iterable[np.ndarray]:
    """The results that take the buffer of an operand which no later kernel reads."""
    is_elementwise = root.is_fusible and all(own.name != "transpose" for own in (root, *fused))
    if root.name in _LOOPS:
        state = set(map(_viewed, root.inputs[root.equation.params.get("body_nconsts", 0) :]))
        ending = [own for own in ending if own in state]
    elif not is_elementwise and not root.name.startswith(_IN_PLACE):
        return
    spare = [own.nbytes.tolist() for own in ending]
    for size in (own.nbytes for own in made):
        if size.tolist() in spare:
            spare.remove(size.tolist())
            yield size


def _lodged(live: dict[_Value, np.ndarray], unwritten: set[_Value]) -> np.ndarray:
    """Until an output is written, its buffer holds the largest other value that fits."""
    sizes, total = sorted(own[BY_SAMPLE] for own in live.values()) if unwritten else [], 0.0
    for room in sorted(own.nbytes[BY_SAMPLE] for own in unwritten):
        if place := bisect.bisect(sizes, room):
            total += sizes.pop(place - 1)
    return _amount(BY_SAMPLE, total)


def _bytes_read(root: _Operator, fused: list[_Operator], reads: list[_Value]) -> np.ndarray:
    if root.name.startswith(_IN_PLACE):  # which leaves the rest of its result alone
        return (
            3 * root.inputs[-1 if root.name != "dynamic_update_slice" else 1].nbytes
            - root.outputs[0].nbytes
        )
    most = max(own.size for operator in (root, *fused) for own in operator.outputs)
    shares = (1 if not root.is_fusible else min(1, most / max(1, own.size)) for own in reads)
    return sum(
        (own.nbytes * share for own, share in zip(reads, shares, strict=True)), _amount(0, 0)
    )


def _elements(operator: _Operator) -> np.ndarray:
    if operator.name in _MOVES or operator.name in _PRODUCTS:
        return _amount(REPLICATED, 0)
    values = operator.inputs[1:] if operator.name.startswith(_IN_PLACE) else operator.outputs
    largest = max(
        (*values, *operator.inputs[: operator.name.startswith("reduce_")]), key=lambda own: own.size
    )
    return _amount(largest.growth, largest.size)


def _flops(operator: _Operator) -> np.ndarray:
    if operator.name not in _PRODUCTS:
        return _amount(REPLICATED, 0)
    growth = max(own.growth for own in (*operator.inputs, *operator.outputs))
    return _amount(growth, 2 * operator.outputs[0].size * _depth(operator))


def _depth(product: _Operator) -> int:
    """How many terms each element of its result sums."""
    (left, right), numbers = product.inputs, product.equation.params["dimension_numbers"]
    if product.name == "dot_general":
        return math.prod(left.aval.shape[dim] for dim in numbers[0][0])
    return right.size // right.aval.shape[numbers.rhs_spec[0]]


def _gathered_bytes(root: _Operator, fused: list[_Operator]) -> np.ndarray:
    """Samples are split along the first axis. To index that, XLA gives each device all of it."""
    total = 0.0
    for operator in (root, *fused):
        params, rows = operator.equation.params, operator.inputs[:1]
        if operator.name == "gather":
            is_indexed = 0 in params["dimension_numbers"].start_index_map
        elif operator.name.startswith("scatter"):
            is_indexed, rows = (
                0 in params["dimension_numbers"].scatter_dims_to_operand_dims,
                operator.outputs,
            )
        elif operator.name in ("dynamic_slice", "dynamic_update_slice"):
            part = operator.inputs[1] if operator.name != "dynamic_slice" else operator.outputs[0]
            is_indexed = part.aval.shape[:1] != rows[0].aval.shape[:1]
        else:
            continue
        total += rows[0].nbytes[BY_SAMPLE] * is_indexed
    return _amount(GATHERED, total)


def _turns(loop: _Operator) -> int:
    """Those of a counted loop at the example batch. Any other loop is taken for one turn."""
    params = loop.equation.params
    test = params["cond_jaxpr"].jaxpr
    state = loop.inputs[params["cond_nconsts"] + params["body_nconsts"] :]
    given = dict(zip(test.invars, [*loop.inputs[: params["cond_nconsts"]], *state], strict=True))
    if [own.primitive.name for own in test.eqns] != ["lt"] or isinstance(
        bound := test.eqns[0].invars[1], core.Literal
    ):
        return 1
    operators = _behind([given[bound]])
    inputs = [own for operator in operators for own in operator.inputs if not own.source]
    if any(own.known is None for own in inputs or [given[bound]]):
        return 1

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    def evaluate() -> Any:
        values = {own: own.known for own in (*inputs, given[bound])}
        for own in operators:
            primitive = own.equation.primitive
            if primitive.name != own.name:  # a broadcast that JAX leaves implicit
                values[own.outputs[0]] = values[own.inputs[0]]
                continue
            results = primitive.bind(
                *map(values.get, own.inputs), **primitive.get_bind_params(own.equation.params)
            )
            values.update(
                zip(own.outputs, results if primitive.multiple_results else [results], strict=True)
            )
        return values[given[bound]]

    return int(evaluate())


def _fullest(moments: np.ndarray) -> tuple[Amount, ...]:
    """Those that no other moment exceeds in every way."""
    kept: list[np.ndarray] = []
    for own in moments[np.argsort(-moments.sum(axis=1))]:
        if not any((own <= other).all() for other in kept):
            kept.append(own)
    return tuple(Amount(*own.tolist()) for own in kept)
