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
    x._post_accumulate_grad_hooks = x._post_accumulate_grad_hooks
    assert seen == fields.HOOK_ACCESS


def test_a_dict_s_version_changes_with_any_write_to_an_instance():
    class Config:
        def set(self, value):
            self.rate = value

    config = Config()
    config.set(0)
    space, versions = vars(config), set()
    for value in range(100):  # by then the interpreter has specialized the write
        config.set(value)
        versions.add(fields.dict_version(space))
    assert len(versions) == 100 and fields.dict_version(space) in versions


def test_a_module_keeps_its_members_in_the_named_dicts():
    module = torch.nn.BatchNorm1d(1, affine=False)
    module.weight, module.inner = torch.nn.Parameter(torch.ones(1)), torch.nn.Identity()
    names = ("weight", "running_mean", "inner")
    assert all(name in vars(module)[own] for name, own in zip(names, fields.MEMBERS, strict=True))


def test_a_tensor_tells_whether_its_memory_is_another_s():
    own, exported = torch.ones(2), torch.ones(2)
    exported.numpy()  # after which it cannot be resized
    tensors = own, exported, torch.from_numpy(own.numpy().copy())
    assert list(map(fields.has_foreign_memory, tensors)) == [False, False, True]


def test_swapped_memory_is_that_of_every_tensor_on_the_storage():
    x, other = torch.zeros(2), torch.ones(2)
    view = x[1:]
    fields.swap_memory(x.untyped_storage(), other.untyped_storage())
    assert (view.tolist(), other.tolist()) == ([1], [0, 0])


def test_a_script_module_tells_what_it_holds():
    linear = torch.nn.Linear(1, 1)
    assert not fields.is_held_outside_python(linear.weight)
    scripted = torch.jit.script(torch.nn.Sequential(linear))
    assert fields.is_held_outside_python(linear.weight)
    assert any(value is linear.weight for value in fields.script_attributes(scripted))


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
