"""What `compat.tracing` and `compat.symbols` take for granted."""

import inspect
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tpurec.compat import symbols, tracing

aten = torch.ops.aten


def operators(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


def test_a_trace_changes_nothing_in_place_and_keeps_the_operators_asked_for():
    def function(x):
        return torch.nn.functional.linear(x.clone().add_(1), x)

    x = torch.ones(2, 2)
    whole, split = (tracing.trace(function, [x], {}, kept) for kept in ([aten.linear.default], []))
    assert operators(whole) == [aten.clone.default, aten.add.Tensor, aten.linear.default]
    assert aten.mm.default in operators(split)
    assert torch.equal(whole(x), function(x))


def test_decompositions_are_found_and_applied():
    table = tracing.core_decompositions()
    module = tracing.trace(lambda x: aten.silu(x), [torch.ones(2)], table, [])
    assert aten.sigmoid.default in operators(module)
    assert aten.native_batch_norm.default in tracing.get_decompositions([aten.native_batch_norm])
    assert {aten.silu.default, aten.native_batch_norm.default} <= set(tracing.all_decompositions())


def test_traced_code_can_tell_where_it_runs():
    seen = {}

    def decomposition(x):
        seen["beneath"] = tracing.is_functionalizing()
        return x + 1

    def function(x):
        own = x.clone()
        before = tracing.mutations(own)
        own.add_(1)
        seen["changes"] = tracing.mutations(own) - before, tracing.has_data_mutation(own)
        seen["above"] = tracing.is_functionalizing(), bool(torch.compiler.is_compiling())
        seen["fake"] = tracing.is_fake(x), type(tracing.unwrapped(x)) is not type(x)
        with ThreadPoolExecutor(1) as pool:
            asked = (torch.compiler.is_compiling, torch.compiler.is_exporting)
            seen["elsewhere"] = tuple(pool.map(lambda ask: bool(ask()), asked))
        return own.sin()

    x = torch.ones(2)
    tracing.trace(function, [x], {aten.sin.default: decomposition}, [])
    assert seen == {
        "beneath": False,
        "changes": (1, True),
        "above": (True, True),
        "fake": (True, True),
        "elsewhere": (False, False),
    }
    assert not tracing.is_fake(x) and tracing.unwrapped(x) is x and not tracing.mutations(x)


def test_a_traced_tensor_can_be_told_and_made_real():
    kept = []
    tracing.trace(lambda x: kept.append(x + 1) or x.sin(), [torch.ones(2)], {}, [])
    assert tracing.is_traced(kept[0])
    tracing.make_real(kept[0], torch.arange(2.0))
    assert type(kept[0]) is torch.Tensor and (kept[0] + 1).tolist() == [1, 2]


def test_an_error_for_want_of_values_is_told_from_the_function_s_own():
    for function, expected in ((lambda x: bool(x.sum()), True), (lambda x: x.view(3), False)):
        with pytest.raises(RuntimeError) as caught:
            tracing.trace(function, [torch.ones(2)], {}, [])
        assert tracing.is_tracing_error(caught.value) is expected


def test_sizes_that_depend_on_data_can_be_bounded_and_equated():
    def function(x):
        first, second = x.nonzero(), (x + 1).nonzero()
        sizes = first.size(0), second.size(0)
        tracing.check(sizes[0] > 0)
        symbols.equate(sizes[0].node.shape_env, *(n.node.expr for n in sizes[::-1]), "why")
        assert sizes[0] > 0 and sizes[0] == sizes[1]
        return first + second

    module = tracing.trace(function, [torch.ones(2)], {}, [])
    assert module(torch.ones(2)).tolist() == [[0], [2]]
    with pytest.raises(IndexError, match="why"):
        tracing.check_index(False, lambda: "why")


def test_a_test_of_such_a_size_is_decided_by_its_example_and_noted():
    noted = []

    def function(x):
        n = x.nonzero().size(0)
        counts = {str(symbols.first_expression(n)): 5}
        symbols.decide_by_example(n.node.shape_env, counts, lambda *own: noted.append(own))
        assert n // 2 > 1 and symbols.evaluate(symbols.expression(n / 2), counts) == 2.5
        (test, outcome), *_ = noted
        assert outcome is True and not symbols.evaluate(test, dict.fromkeys(counts, 3))
        assert torch.compiler.is_compiling() is True
        return x + 1

    tracing.trace(function, [torch.ones(8)], {}, [])
    assert noted and torch.compiler.is_compiling() is False


def test_a_function_s_forward_can_tell_that_torch_runs_it():
    class Told(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x + tracing.is_in_function()

        @staticmethod
        def setup_context(context, inputs, output):
            pass

    assert (Told.apply(torch.zeros(())), Told.forward(torch.zeros(()))) == (1, 0)
    assert tracing.is_setup_context_defined(Told.setup_context)
    assert not tracing.is_setup_context_defined(torch.autograd.Function.setup_context)


def test_dynamo_s_graph_gets_a_backward_and_knows_its_source():
    graphs = []

    def backend(module, examples):
        return tracing.with_backward(module, examples, {}, lambda own: graphs.append(own) or own)

    def function(x):
        return x.sin()

    x = torch.zeros((), requires_grad=True)
    torch.compile(function, backend=backend)(x).backward()
    assert x.grad == 1 and aten.cos.default in operators(graphs[1])
    (sine,) = graphs[0].graph.find_nodes(op="call_function", target=aten.sin.default)
    assert tracing.source_of(sine) == [(__file__, inspect.getsourcelines(function)[1] + 1)]
