"""What `compat.autograd` takes for granted."""

import torch

from tpurec.compat import autograd


def test_a_backward_pass_has_a_number_and_an_end():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: autograd.after_backward(lambda: seen.append(x.grad.item())))
    x.register_hook(lambda _: seen.append(autograd.backward_pass_id()))
    (2 * x).backward()
    (3 * x).backward()
    first, first_grad, second, second_grad = seen
    assert len({first, second, -1}) == 3 and autograd.backward_pass_id() == -1
    assert (first_grad, second_grad) == (2, 5)


def test_a_pass_tells_which_nodes_it_reaches():
    x, y, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    left, right = 2 * x, 3 * y
    total = left + right
    total.register_hook(lambda _: seen.extend(autograd.will_run(t.grad_fn) for t in (left, right)))
    total.backward(inputs=[x])
    assert seen == [True, False]


def test_a_kernel_can_record_beneath_autograd():
    weight, seen = torch.ones(1, requires_grad=True), []

    @torch.library.custom_op("tpurec_tests::records", mutates_args=())
    def records(x: torch.Tensor) -> torch.Tensor:
        seen.append((weight * 2).requires_grad)
        with autograd.recording(True):
            seen.append((weight * 2).requires_grad)
        return x.clone()

    records(torch.ones(1))
    assert seen == [False, True]
