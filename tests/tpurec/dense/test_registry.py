"""Lowerings of the user's own, missing ones, random ones, and the checks that they make."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from twins import assert_close

import tpurec
from tpurec.dense.capture import capture
from tpurec.dense.graph import Graph
from tpurec.tensors.conversion import to_numpy, to_torch


def lowered(function, *tensors, seed=0):
    graph = Graph(capture(function, tensors))
    run = jax.jit(lambda inputs: graph(inputs, {}, jax.random.key(seed)))
    results, is_valid = run([to_numpy(x) for x in tensors])
    return [to_torch(x) for x in results], bool(is_valid)


@torch.library.custom_op("tpurec_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() ** 3)


cube.register_fake(torch.empty_like)


def test_a_missing_operator_is_named_with_its_line_and_can_be_supplied(emulated_tpu):
    x = torch.randn(3)
    on_device = x.to("tpu")
    line = r"tpurec_tests.cube.default \(at .*test_registry.py:\d+: .*cube\(x\)"
    with pytest.raises(NotImplementedError, match=line):
        lowered(lambda x: [cube(x)], x)
    tpurec.register_lowering(cube)(lambda x: jnp.power(x, 3))
    assert_close(lowered(lambda x: [cube(x)], x)[0], [cube(x)])
    assert_close(cube(on_device).cpu(), cube(x))


@pytest.mark.parametrize(
    ("operator", "message"),
    [(torch.sin, "not an operator overload"), (torch.ops.aten.sin_.default, "changes an argument")],
    ids=["function", "in place"],
)
def test_what_cannot_have_a_lowering_is_refused(operator, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tpurec.register_lowering(operator)


def draws(x):
    size = len(x)
    return [
        *(torch.rand(size), torch.rand(size), torch.randn(size), torch.randperm(size) / size),
        *(torch.randint(3, 7, (size,)), torch.randint_like(x, 4), torch.bernoulli(x / 4)),
        *(torch.normal(x, 2.0), x.clone().uniform_(2, 3), x.clone().exponential_(2)),
        torch.multinomial(torch.tensor([1.0, 0, 3]), size, replacement=True),
        F.dropout(x, 0.25),
    ]


def test_random_operators_follow_torchs_distributions():
    x = torch.ones(20_000)
    ours, is_valid = lowered(draws, x)
    assert is_valid
    for mine, theirs in zip(ours, draws(x), strict=True):
        moments = (torch.std_mean(y.float()) for y in (mine, theirs))
        torch.testing.assert_close(*moments, rtol=0, atol=0.06)
    assert abs(torch.corrcoef(torch.stack(ours[:2]))[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda i: i * 1_000_003 % 7, 2_000, 3_000),
        (lambda i: i << 20, 2_000, 3_000),
        (lambda i: (i * 1e6).long(), 2_000, 3_000),
        (lambda i: 10 // i, 3, 0),
        (lambda i: torch.zeros(4).scatter(0, i, 1.0), 3, 4),
    ],
    ids=["product", "shift", "cast", "division", "scatter"],
)
def test_where_xla_would_differ_from_torch_a_check_fails(function, good, bad):
    (result,), is_valid = lowered(lambda i: [function(i)], torch.tensor([good]))
    assert is_valid
    assert result.tolist() == function(torch.tensor([good])).tolist()
    assert not lowered(lambda i: [function(i)], torch.tensor([bad]))[1]
