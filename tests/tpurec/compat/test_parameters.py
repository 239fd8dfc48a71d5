"""What `compat.parameters` takes for granted."""

import torch
from torch import nn

from tpurec.compat import parameters


class Marked(nn.Parameter):
    pass


def test_a_parameter_becomes_another_and_keeps_its_hooks():
    weight, other, seen = nn.Parameter(torch.ones(1)), Marked(torch.zeros(2)), []
    weight.register_hook(seen.append)
    other.mark = "kept"
    parameters.become(weight, other)
    assert (type(weight), weight.tolist(), weight.mark) == (Marked, [0, 0], "kept")
    weight.sum().backward()
    assert [grad.tolist() for grad in seen] == [[1, 1]]


def test_modules_tell_their_weights_and_how_to_reset_them():
    modules = nn.ModuleDict({"a": nn.Linear(1, 1), "b": nn.ReLU()})
    assert parameters.weights_of(modules, ["a", "b"]) == {"a": modules.a.weight, "b": None}
    assert parameters.reset_method(modules.b) is None
    attention = nn.MultiheadAttention(2, 1)
    nn.init.zeros_(attention.in_proj_weight)
    parameters.reset_method(attention)()
    assert attention.in_proj_weight.any()


def test_a_transparent_wrapper_adds_no_prefix():
    inner = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)).eval()
    wrapper = parameters.TransparentWrapper(inner)
    assert not inner.training and wrapper.state_dict().keys() == inner.state_dict().keys()
    wrapper.double().train().load_state_dict({k: v * 0 for k, v in inner.state_dict().items()})
    assert inner.training and inner[0].weight.dtype == torch.float64 and not inner[0].weight.any()
