"""What `compat.subclasses` takes for granted."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from tpurec.compat import subclasses


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.add(op)
        return op(*args, **(kwargs or {}))


def test_real_tensors_are_made_under_any_mode():
    with torch.inference_mode(), Recorder() as recorder, subclasses.on_real_tensors():
        assert not torch.ones(1).is_inference()
    assert not recorder.ops


def test_a_mode_is_noticed():
    with Recorder():
        assert subclasses.is_under_mode()
    assert not subclasses.is_under_mode()


def test_a_wrapper_has_a_shape_and_sees_every_operator():
    class Wrapper(torch.Tensor):
        __torch_function__ = subclasses.NO_TORCH_FUNCTION

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            raise LookupError(str(op))

    huge = subclasses.make_wrapper(Wrapper, (2**40, 8), dtype=torch.float16)
    assert (huge.shape, huge.dtype) == ((2**40, 8), torch.float16)
    with pytest.raises(LookupError, match=r"aten\.neg"):
        huge.neg()


def test_torch_clips_zeroes_and_unscales_gradients_with_the_listed_operators():
    weight, scaler = torch.nn.Parameter(torch.ones(2)), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], foreach=True)
    scaler.scale(weight.sum()).backward()
    with Recorder() as recorder:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_([weight], 1.0, foreach=True)
        torch.nn.utils.clip_grad_value_([weight], 1.0, foreach=True)
        optimizer.zero_grad(set_to_none=False)
    on_lists = {op for op in recorder.ops if "foreach" in str(op)}
    assert subclasses.UNSCALE in on_lists and len(on_lists) > 4
    assert all(map(subclasses.is_foreach, on_lists - {subclasses.UNSCALE}))


def test_every_foreach_operator_can_go_one_by_one():
    names = [name for name in torch._C._dispatch_get_all_op_names() if "aten::_foreach_" in name]
    slow_path = torch.DispatchKey.CompositeExplicitAutograd
    assert all(torch._C._dispatch_has_kernel_for_dispatch_key(name, slow_path) for name in names)
    starts, ends = [torch.zeros(2), torch.ones(1)], [torch.ones(2), torch.zeros(1)]
    with Recorder() as recorder:
        subclasses.one_by_one(torch.ops.aten._foreach_lerp_.Scalar, starts, ends, 0.25)
    assert recorder.ops == {torch.ops.aten.lerp_.Scalar}
    assert torch.cat(starts).tolist() == [0.25, 0.25, 0.75]


def test_a_fake_kernel_can_make_a_size_that_depends_on_data():
    @torch.library.custom_op("tpurec_tests::positives", mutates_args=())
    def positives(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    positives.register_fake(lambda x: x.new_empty(subclasses.new_dynamic_size()))
    graph = make_fx(lambda x: positives(x), tracing_mode="symbolic")(torch.ones(3)).graph
    (result,) = graph.output_node().args
    assert isinstance(result.meta["val"].shape[0], torch.SymInt)
