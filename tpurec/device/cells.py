"""The gates of `nn.GRU` and `nn.LSTM`, which torch expects any accelerator to have fused.

The last result of each is a workspace for a fused backward, which autograd never needs here.
"""

import torch
from torch import Tensor

aten = torch.ops.aten


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def gru(
    from_input: Tensor,
    from_state: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x, h = _biased(from_input, input_bias).chunk(3, 1), _biased(from_state, state_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    return (x[2] + reset * h[2]).tanh().lerp(state, keep), state.new_empty(0)


def lstm(
    from_input: Tensor,
    from_state: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_state, state_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


CELLS = {aten._thnn_fused_gru_cell.default: gru, aten._thnn_fused_lstm_cell.default: lstm}
