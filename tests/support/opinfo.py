"""Checks Core ATen operators, through capture and XLA, on PyTorch's own OpInfo samples.

Run it to check them all and rewrite the last section of docs/operators.md. With names of
operators as arguments, it checks those and writes nothing.
"""

import functools
import random
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tpurec.dense.capture import capture
from tpurec.dense.graph import Graph
from tpurec.tensors.conversion import to_numpy, to_torch

aten = torch.ops.aten

TOLERANCE = 1e-4
CALLS_PER_PROGRAM = 40
PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
HEADING = "## Core ATen coverage\n"

# The OpInfo entries that reach an operator, where none has the operator's name.
ENTRIES = {
    "alias": "alias_copy squeeze",
    "cdist_forward": "cdist",
    "clamp": "clamp hardsigmoid",
    "col2im": "unfold",
    "convolution": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d",
    "copy": "pad",
    "embedding_dense": "embedding",
    "fft_c2r": "irfft irfftn hfft",
    "fft_r2c": "rfft rfftn fft ihfft",
    "index": "__getitem__",
    "max_pool2d_with_indices": "max_pool2d",
    "max_pool3d_with_indices": "max_pool3d",
    "native_batch_norm_legit_no_training": "native_batch_norm",
    "native_batch_norm_legit": "native_batch_norm_legit native_batch_norm",
    "native_dropout": "dropout",
    "native_group_norm": "group_norm",
    "pdist_forward": "pdist",
    "to_copy": "to half long",
    **{f"{mode}_pad{n}d": "pad" for mode in ("reflection", "replication") for n in (1, 2, 3)},
    **{f"upsample_{mode}2d": "interpolate" for mode in ("bilinear", "nearest")},
}


def core_operators():
    """Those that return tensors whose shapes do not depend on data, by name."""
    found = {}
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            returns_tensors = "Tensor" in str(op._schema).rpartition("->")[2]
            if torch.Tag.core in op.tags and returns_tensors and op is not aten.nonzero.default:
                found[str(op).removeprefix("aten.").removesuffix(".default")] = op
    return dict(sorted(found.items()))


def _copied(values):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone(), values)


class _Recorder(TorchDispatchMode):
    """Collects the calls to any overload of `op`, inside decompositions too."""

    decompositions = get_decompositions([aten.alias_copy, aten.hardsigmoid]) | dict(
        core_aten_decompositions()
    )

    def __init__(self, op):
        super().__init__()
        self.op, self.calls = op, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name, wanted = (op.overloadpacket.__name__.lstrip("_") for op in (func, self.op))
        if name in (wanted, wanted + "_", wanted.partition("_legit")[0]):
            self.calls.append((args, kwargs))
        else:
            with self:
                result = self.decompositions.get(func, func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)


def _fitted(op, args, kwargs):
    """A call of a sibling overload as one of `op`, or None. Python reaches few Scalar ones."""
    args = [
        x.item() if isinstance(x, torch.Tensor) and not x.dim() and "number" in str(a.type) else x
        for x, a in zip(args, op._schema.arguments, strict=False)
    ] + list(args[len(op._schema.arguments) :])
    if "batch_norm" in str(op) and len(args) == 8:
        forms = {"no_stats": [True], "no_training": args[3:5]}
        args[3:6] = next((form for name, form in forms.items() if name in str(op)), args[3:6])
    for x, kind in zip(args, (str(a.type) for a in op._schema.arguments), strict=False):
        is_tensor = isinstance(x, torch.Tensor)
        if (is_tensor and "Tensor" not in kind) or (x is None and kind == "Tensor"):
            return None
    if op is aten.atan2.out:
        kwargs = {"out": torch.atan2(*args).detach()}
    if op is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1]):
        return None  # a mask's result has no static shape
    try:
        op(*_copied(args), **_copied(kwargs))
    except (RuntimeError, TypeError, IndexError):
        return None
    return _copied((args, kwargs))


def sample_calls(op):
    """The calls of `op` that its OpInfo entries make, forward and backward."""
    name = op.overloadpacket.__name__.lstrip("_").removesuffix("_backward")
    wanted, recorder = ENTRIES.get(name, name).split(), _Recorder(op)
    is_backward = op.overloadpacket.__name__.endswith(("_backward", "col2im"))
    # Only under inference mode do composites reach the recorder whole.
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    for entry in op_db:
        if entry.name.rpartition(".")[2].lstrip("_") not in wanted and entry.name not in wanted:
            continue
        dtype = torch.float32 if torch.float32 in entry.dtypes else torch.int64
        learns = is_backward or op is aten._embedding_bag.default  # else it is "forward_only"
        for sample in entry.sample_inputs("cpu", dtype, requires_grad=learns):
            with torch.inference_mode(is_composite), recorder:
                result = tree_leaves(entry(sample.input, *sample.args, **sample.kwargs))[0]
                if is_backward:
                    result.backward(torch.randn(result.shape))
    return [call for args, kwargs in recorder.calls if (call := _fitted(op, args, kwargs))]


def _results(op, calls, *tensors):
    """The outputs of all calls, on `tensors` in place of their own."""
    given, results = iter(tensors), []
    for call in calls:
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), call)
        if op._schema.is_mutable:
            args, kwargs = tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
        returned = [x for x in tree_leaves(op(*args, **kwargs)) if x is not None]
        # The other outputs are for torch's own backward, and differ between its devices.
        results += returned[:1] if op is aten._embedding_bag.default else returned
    return [torch.view_as_real(x) if x.is_complex() else x for x in results]


def _operands(op, calls):
    """The calls' tensors. Those that torch can differentiate by require a gradient."""
    tensors = []
    for call in calls:
        own = [x.clone() for x in tree_leaves(call) if isinstance(x, torch.Tensor)]
        for x in own:
            try:
                x.requires_grad_()
                if results := [y.sum() for y in _results(op, [call], *own) if y.requires_grad]:
                    torch.autograd.grad(results, x, allow_unused=True)
            except RuntimeError:  # an integer, a running statistic, or a missing derivative
                x.requires_grad_(False)
        tensors += own
    return tensors


def _check_calls(op, calls):
    function = functools.partial(_results, op, calls)
    tensors = _operands(op, calls)
    expected = function(*tensors)
    graph = Graph(capture(function, tensors))
    is_arbitrary = graph.is_random or "empty" in str(op)
    learning = [] if is_arbitrary else [n for n, x in enumerate(tensors) if x.requires_grad]
    weights = {n: torch.randn(y.shape) for n, y in enumerate(expected) if y.requires_grad}

    def loss(learned, inputs):
        inputs = [learned.get(n, x) for n, x in enumerate(inputs)]
        results, valid = graph(inputs, {}, jax.random.key(0))
        total = sum((jnp.vdot(results[n], w.numpy()) for n, w in weights.items()), 0.0)
        return total, (results, valid)

    inputs = [to_numpy(x) for x in tensors]
    run = jax.jit(jax.grad(loss, has_aux=True))
    gradients, (results, valid) = run({n: inputs[n] for n in learning}, inputs)
    assert valid
    assert [x.shape for x in results] == [y.shape for y in expected]
    if is_arbitrary:
        return
    close = functools.partial(
        torch.testing.assert_close, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True
    )
    close([to_torch(x).to(y.dtype) for x, y in zip(results, expected, strict=True)], expected)
    if weights:
        wanted = torch.autograd.grad(
            [expected[n] for n in weights],
            [tensors[n] for n in learning],
            list(weights.values()),
            materialize_grads=True,
        )
        for n, theirs in zip(learning, (x.to_dense() for x in wanted), strict=True):
            ours = to_torch(gradients[n].conj()).to(theirs.dtype)  # JAX's is torch's conjugate
            ours = ours.where(~theirs.isnan(), theirs)
            close(ours, theirs, msg="Its gradient differs from PyTorch's\n{}".format)


def check(op, at_most=None):
    """Raise unless values and gradients are torch's. Returns the number of calls checked."""
    with warnings.catch_warnings(action="ignore"):
        calls = sample_calls(op)
        assert calls, "OpInfo has no sample that reaches it"
        calls = random.Random(0).sample(calls, min(at_most or len(calls), len(calls)))
        for first in range(0, len(calls), CALLS_PER_PROGRAM):
            _check_calls(op, calls[first : first + CALLS_PER_PROGRAM])
    return len(calls)


def main(names):
    operators, failures, total = core_operators(), {}, 0
    for name in names or operators:
        try:
            total += check(operators[name])
        except Exception as error:
            failures[name] = str(error).strip().partition("\n")[0]
            print(f"{name}: {type(error).__name__}: {error}", flush=True)
        jax.clear_caches()
    count = len(names or operators)
    summary = (
        f"{count - len(failures)} of {count} operators ({1 - len(failures) / count:.1%}) pass, "
        f"on {total:,} calls, with torch {torch.__version__.partition('+')[0]}.\n"
    )
    print(summary)
    if not names:
        rows = "".join(f"| `{name}` | {why} |\n" for name, why in failures.items())
        table = f"\n| Not passing | Why |\n|---|---|\n{rows}" if failures else ""
        PAGE.write_text(f"{PAGE.read_text().partition(HEADING)[0]}{HEADING}\n{summary}{table}")


if __name__ == "__main__":
    main(sys.argv[1:])
