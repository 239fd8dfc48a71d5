"""Each lowering against torch, forward and backward, on inputs that sit on its kinks."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from twins import assert_close

from tpurec.dense.capture import capture
from tpurec.dense.graph import Graph
from tpurec.tensors.conversion import to_numpy, to_torch


def assigned(x):
    y = torch.zeros(3, 4)
    y[1], y[:, 2:] = x[0], x[:, :2]
    return y


def elementwise(x, i):
    positive = x.square() + 1
    return [
        *(f(x) for f in (torch.abs, torch.cos, torch.sin, torch.erf, torch.exp, torch.expm1)),
        *(
            f(x)
            for f in (torch.floor, torch.sign, torch.neg, torch.relu, torch.sigmoid, torch.tanh)
        ),
        *(f(positive) for f in (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal)),
        *(f(x) for f in (F.gelu, F.silu, F.leaky_relu, F.hardtanh, F.softplus, F.relu6, F.elu)),
        F.gelu(x, approximate="tanh"),
        F.logsigmoid(x),
        *(x.clamp(0, 1), x.clamp(min=0), x.maximum(x.abs()), x.minimum(-x)),
        *(
            x.add(i, alpha=2),
            x.sub(1, alpha=3),
            2 - x,
            x * i,
            x / 2**32 * 2**32,
            x / positive,
            i / 2,
        ),
        *(x == 0, x != i, x < 0, x <= i, x > 0, x >= 1, x.isnan(), torch.where(i > 0, x, 0.5)),
        *((i > 0) & (x > 0) | ~(i == 1), x.logical_and(i), x.logical_or(i).logical_not()),
        x.masked_fill(i == 0, -1),
    ]


def shapes(x, i):
    return [
        *(
            x.view(2, 6),
            x.t().reshape(-1),
            x[None, :, None].squeeze(),
            x[:, None].expand(2, -1, 2, 4),
        ),
        *(x.repeat(2, 1, 2), torch.cat([x, i], -1), torch.stack([x, x]), *x.split([1, 3], -1)),
        *(
            x.long(),
            i.float(),
            x.half(),
            torch.ones_like(x),
            torch.full((2,), 3),
            torch.arange(1, 7, 2),
        ),
        x * torch.tensor([1.0, 2, 3, 4]),
        assigned(x),
    ]


def indexing(x, i):
    return [
        *(x[1:, ::2], x[-1], x[:, i[0]], x[i, -i], x.index_select(1, i[0])),
        *(x.gather(0, i[:2, :3]), F.embedding(i, x), F.embedding(i, x, padding_idx=1)),
    ]


def reductions(x, i):
    return [
        *(x.sum(), x.sum((0, -1), keepdim=True), (x > 0).sum(1), x.mean(), x.mean(0), x.var(1)),
        *(x.amax(1), x.amin(0), x.argmax(1), (x > 0).any(1), x.softmax(1), x.log_softmax(0)),
        *(x.norm(dim=1), x.norm(p=1), F.normalize(x[1:])),
    ]


def layers(x, i):
    labels = (i > 0).float()
    return [
        *(x @ x.t(), torch.bmm(x[None], x.t()[None]), F.linear(x, x, x[:, 1])),
        torch.addmm(x[:, :3], x, x.t(), beta=0.5, alpha=2),
        F.layer_norm(x[1:], (4,), x[1], x[2]),
        F.mse_loss(x, labels),
        F.binary_cross_entropy_with_logits(x, labels),
        F.binary_cross_entropy_with_logits(x, labels, labels + 1, reduction="sum"),
        F.binary_cross_entropy_with_logits(x, labels, pos_weight=labels[0] + 2, reduction="none"),
    ]


@pytest.mark.parametrize("family", [elementwise, shapes, indexing, reductions, layers])
def test_values_and_gradients_match_torch(family):
    x = torch.tensor([[0, 0, 0, 0], [1, -1, 0.3, 2], [-2.5, 0, 0.7, 0.7]], requires_grad=True)
    i = torch.tensor([[0, 1, 2, 1], [2, 2, 0, 1], [1, 0, 0, 2]])
    graph = Graph(capture(family, [x, i]))

    def lowered(x):
        outputs = graph([x, jnp.asarray(to_numpy(i))], {})[0]
        return [
            (y * jnp.arange(1, y.size + 1).reshape(y.shape)).sum().astype(float) for y in outputs
        ], outputs

    gradients, outputs = jax.jit(jax.jacfwd(lowered, has_aux=True))(to_numpy(x))
    for number, expected in enumerate(family(x, i)):
        assert graph._output.args[0][number].meta["val"].dtype == expected.dtype
        assert_close({number: to_torch(outputs[number]).to(expected.dtype)}, {number: expected})
        if expected.requires_grad:
            weights = torch.arange(1, expected.numel() + 1).view(expected.shape)
            (gradient,) = torch.autograd.grad((expected * weights).sum(), x, retain_graph=True)
            assert_close({number: to_torch(gradients[number])}, {number: gradient}, atol=2e-5)
