"""Higher orders run on generated kernels, and fall back to the formula only where they must."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

import opkit
from opkit.backends.device import launch_counts
from opkit.core.discovery import open_folder
from opkit.suite.formulas import forward_mode, second_order
from opkit.testing.checks import Failure, Skip, rerun


def launched_by(run):
    before = launch_counts.copy()
    result = run()
    return result, {op: count for (_, op), count in (launch_counts - before).items()}


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [("silu", opkit.silu, F.silu), ("softmax", lambda x: opkit.softmax(x, -1), lambda x: x.softmax(-1))],
)
def test_each_order_is_one_launch(name, ours, theirs, kernel_device):
    tensors = torch.randn(3, 5, 16, device=kernel_device).bfloat16()
    found, launches = launched_by(lambda: second_order(ours, *tensors))
    # Softmax's gradient reads its output, so a part of the second derivative passes through its backward again.
    assert launches == {name: 2 + (name == "softmax"), f"{name}_backward": 1}
    expected = second_order(theirs, *tensors.double())
    torch.testing.assert_close([t.double() for t in found], expected, atol=0.02, rtol=0.02)

    found, launches = launched_by(lambda: forward_mode(ours, *tensors[:2].clone()))
    assert launches == {f"{name}_forward_mode": 1}
    expected = forward_mode(theirs, *tensors[:2].double())
    torch.testing.assert_close([t.double() for t in found], expected, atol=1e-6, rtol=2**-7)


def test_a_summed_gradient_is_as_exact_with_a_graph_as_without(kernel_device):
    x, grad = torch.randn(2, 300, 8, device=kernel_device).bfloat16()
    weight = torch.randn(8, device=kernel_device, requires_grad=True)
    plain, graphed = (
        torch.autograd.grad(opkit.rms_norm(x, 8, weight, 1e-5), weight, grad, create_graph=c) for c in (False, True)
    )
    assert torch.equal(*plain, *graphed)
    torch.testing.assert_close(torch.func.vjp(lambda w: opkit.rms_norm(x, 8, w, 1e-5), weight)[1](grad), plain)


def test_no_tensor_outlives_its_graph(kernel_device):
    x, grad = (torch.randn(5, 16, device=kernel_device).bfloat16().requires_grad_() for _ in range(2))
    (first,) = torch.autograd.grad(opkit.silu(x), x, grad, create_graph=True)
    saved = weakref.ref(doubled := grad * 2)
    (second,) = torch.autograd.grad(opkit.silu(x), x, doubled, create_graph=True)
    gc.disable()
    try:
        (first + second).sum().backward()
        del doubled
        assert saved() is None
    finally:
        gc.enable()


def test_a_traced_graph_holds_no_generated_operator():
    x = torch.randn(5, 16).bfloat16()
    with opkit.backend("emulator"):
        graph = make_fx(lambda x: second_order(opkit.silu, x, x, x))(x)
    assert "silu_backward" not in graph.code


def test_a_formula_that_cannot_be_traced_keeps_its_higher_orders_and_the_check_says_so(folder, edit):
    edit(
        folder / "cpu_kernel.py",
        "return 1 - torch.tanh(x / limit) ** 2",
        "return 1 - torch.tanh(x / float(limit)) ** 2",
    )
    with pytest.raises(Skip, match=r"plain torch.*cpu_kernel.py:\d+: it turns a value into a Python number"):
        rerun(folder, "traced", "reference")
    tensors = torch.randn(3, 7)
    with opkit.backend("emulator"):
        found, launches = launched_by(lambda: second_order(open_folder(folder).function, *tensors))
    assert launches == {"softclip": 1}
    torch.testing.assert_close(found, second_order(torch.tanh, *tensors))


def test_a_trace_that_differs_from_its_formula_is_caught(folder, edit):
    edit(folder / "cpu_kernel.py", "return limit *", "return (limit if type(limit) is float else 1) *")
    with pytest.raises(Failure, match="should be"):
        rerun(folder, "traced", "reference")
