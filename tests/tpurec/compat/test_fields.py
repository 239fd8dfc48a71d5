"""What `compat.fields`, `compat.pytree` and `compat.patching` take for granted."""

import pytest
import torch
from torch.distributed.optim import _apply_optimizer_in_backward

from tpurec.compat import fields, patching, pytree


def test_an_operator_tells_whether_it_writes():
    pure, writing = torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor
    assert isinstance(pure, fields.OpOverload)
    assert [fields.schema(op).is_mutable for op in (pure, writing)] == [False, True]


def test_a_tensor_tells_its_changes_and_hooks():
    x = torch.ones(1, requires_grad=True)
    handle, before = x.register_hook(print), fields.version(x)
    x.detach().add_(1)
    assert fields.version(x) == before + 1 and fields.has_hooks(x)
    handle.remove()
    assert not fields.has_hooks(x)


def test_a_parameter_tells_its_optimizer_in_backward():
    weight = torch.nn.Parameter(torch.ones(1))
    assert not fields.is_fused(weight)
    _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 0.5})
    (optimizer,) = fields.in_backward_optimizers(weight)
    assert fields.is_fused(weight) and optimizer.param_groups[0]["lr"] == 0.5


def test_a_custom_operator_tells_its_overload():
    @torch.library.custom_op("contract::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    overload = torch.ops.contract.twice.default
    assert fields.overload_of(twice) is fields.overload_of(overload) is overload


def test_a_tensor_tells_whether_another_is_on_its_storage():
    x = torch.ones(2)
    view = x.detach()[1:]
    assert fields.shares_memory(x)
    del view
    assert not fields.shares_memory(x)


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook"])
def test_a_module_tells_its_backward_hooks(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}")(print):
        assert fields.has_backward_hooks(module)
    assert not fields.has_backward_hooks(module)


def test_a_subclass_sees_its_hooks_read_and_set_unless_told_not_to():
    seen = set()

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.add(function)
            with fields.without_torch_function():
                return function(*args, **kwargs or {})

    x = torch.ones(1, requires_grad=True).as_subclass(Watched)
    x._backward_hooks = x._backward_hooks
    assert seen == fields.HOOK_ACCESS


def test_trees_come_apart_and_together():
    tree = {"a": [1, "x"], "b": (2,)}
    leaves, structure = pytree.tree_flatten(tree)
    assert leaves == pytree.tree_leaves(tree) == [1, "x", 2]
    assert pytree.tree_unflatten(leaves, structure) == pytree.tree_map(lambda x: x, tree) == tree
    assert pytree.tree_map_only(int, str, tree) == {"a": ["1", "x"], "b": ("2",)}


def test_replaced_attributes_come_back_after_an_error():
    module = torch.nn.Identity()
    with pytest.raises(KeyError), patching.replaced(module, forward=abs, training=False):
        assert (module(-1), module.training) == (1, False)
        raise KeyError
    assert (module(-1), module.training) == (-1, True) and "forward" not in vars(module)
