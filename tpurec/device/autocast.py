"""`torch.autocast("tpu")`: products in the chosen precision, sensitive operators in float32."""

import torch

from tpurec.compat.device_slot import without_autocast
from tpurec.compat.fields import OpOverload
from tpurec.compat.pytree import tree_map_only

aten = torch.ops.aten

LOWER_PRECISION = [
    *(op.default for op in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm, aten.matmul, aten.mv)),
    *(op.default for op in (aten.linear, aten.einsum, aten.scaled_dot_product_attention)),
    *(op.default for op in (aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution)),
]
FLOAT32 = [
    *(op.default for op in (aten.layer_norm, aten.group_norm, aten.cumsum, aten.exp, aten.log)),
    *(op.default for op in (aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits)),
    *(op.default for op in (aten.cross_entropy_loss, aten.nll_loss, aten.mse_loss, aten.l1_loss)),
    *(aten.softmax.int, aten.log_softmax.int, aten.sum.default, aten.sum.dim_IntList),
]


def cast_and_call(op: OpOverload, *args: object, **kwargs: object) -> object:
    dtype = torch.float32 if op in FLOAT32 else torch.get_autocast_dtype("tpu")

    def cast(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x

    with without_autocast():
        return op(*tree_map_only(torch.Tensor, cast, args), **kwargs)
