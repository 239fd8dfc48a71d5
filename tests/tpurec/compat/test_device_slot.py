"""What `compat.device_slot` takes for granted. device/test_slot.py has the slot when free."""

import pytest
import torch

from tpurec.compat import device_slot

pytestmark = pytest.mark.usefixtures("emulated_tpu")


def test_the_slot_is_taken_under_our_name_with_its_hooks_and_guard():
    x = torch.ones(1, device="tpu", requires_grad=True)
    (2 * x).backward()
    assert not device_slot.is_free() and x.is_tpu and x.grad.item() == 2
    assert torch.accelerator.current_accelerator(check_available=True).type == "tpu"


def test_the_accelerators_cache_and_generator_can_be_asked_for():
    torch.accelerator.empty_cache()
    state, drawn = torch.accelerator.random.get_rng_state(), torch.rand(3, device="tpu").cpu()
    torch.tpu.set_rng_state(state)
    assert torch.equal(torch.rand(3, device="tpu").cpu(), drawn)


def test_autocast_can_be_left_out():
    x = torch.ones(1, 1, device="tpu")
    with torch.autocast("tpu", torch.bfloat16):
        assert (x @ x).dtype == torch.bfloat16
        with device_slot.without_autocast():
            assert (x @ x).dtype == torch.float32


def test_an_operator_runs_for_another_key():
    add = device_slot.kernel_of(torch.ops.aten.add.Tensor, "CPU")
    assert add(torch.ones(1), torch.ones(1), alpha=2).item() == 3


def test_meta_and_fake_tensors_are_not_plain():
    fake = torch._subclasses.FakeTensorMode().from_tensor(torch.ones(1))
    tensors = [torch.ones(1), torch.ones(1, device="meta"), fake]
    assert list(map(device_slot.is_plain, tensors)) == [True, False, False]


def test_a_tensor_prints_converted_values(monkeypatch):
    monkeypatch.setattr(torch._tensor_str, "_tensor_str", torch._tensor_str._tensor_str)
    device_slot.print_as(torch.neg)
    assert repr(torch.tensor([3])) == "tensor([-3])"
