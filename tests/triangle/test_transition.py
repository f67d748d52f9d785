"""opkit.transition against torch's own layers, at sizes that the drawn inputs do not reach."""

import pytest
import torch
from torch.nn.functional import layer_norm, linear, relu, silu

import opkit
from opkit.backends.device import launch_counts
from opkit.core.discovery import open_folder
from opkit.errors import InputError

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def plain(x, weight, bias, up, out, gate, up_bias, out_bias):
    y = layer_norm(x, x.shape[-1:], weight, bias)
    hidden = relu(linear(y, up, up_bias)) if gate is None else silu(linear(y, gate)) * linear(y, up, up_bias)
    return x + linear(hidden, out, out_bias)


def arguments(rows, width, hidden, dtype, gated=True, device="cpu"):
    shapes = (width,), (width,), (hidden, width), (width, hidden), (hidden, width), (hidden,), (width,)
    parameters = [torch.randn(shape) / shape[-1] ** (len(shape) / 2 - 0.5) for shape in shapes]
    tensors = [t.to(device).requires_grad_() for t in (torch.randn(rows, width, dtype=dtype), *parameters)]
    return [*tensors[:5], tensors[5] if gated else None, *tensors[6:]]


def assert_no_worse_than_autocast(tensors, products):
    """Its errors against fp64 are held to those of torch's layers, whose products have the same dtype."""

    def results(function, tensors, autocast):
        with torch.autocast(tensors[0].device.type, autocast, enabled=autocast is not None):
            out = function(*tensors)
        return out, *torch.autograd.grad(out, [t for t in tensors if t is not None], upstream.to(out.dtype))

    upstream, x = torch.randn_like(tensors[0]), tensors[0]
    found = results(lambda *t: opkit.transition(*t, residual=True), tensors, products)
    torchs = results(plain, [x.float(), *tensors[1:]], products)
    truths = results(plain, [t if t is None else t.double() for t in tensors], None)
    assert found[0].dtype == x.dtype
    for ours, theirs, truth in zip(found, torchs, truths, strict=True):
        assert (ours - truth).norm() <= 1.5 * (theirs.to(ours.dtype) - truth).norm() + 1e-6 * truth.norm()


@pytest.fixture(params=["sanitized:86", "sanitized:90", pytest.param("auto", marks=pytest.mark.gpu)])
def place(request):
    with opkit.backend(request.param):
        yield "cuda" if request.param == "auto" else "cpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "hidden", "dtype", "gated"), [(64, 128, FP16, True), (128, 192, FP32, True), (256, 64, BF16, False)]
)
def test_fused_with_several_tiles_for_a_block(width, hidden, dtype, gated, place):
    tensors, products = arguments(451, width, hidden, dtype, gated, place), FP16 if dtype == FP16 else BF16
    before = launch_counts.total()
    with torch.no_grad(), torch.autocast(place, products):
        opkit.transition(*tensors)
    assert launch_counts.total() - before == 2  # the weights are arranged, and no other kernel has hidden values
    assert_no_worse_than_autocast(tensors, products)


@pytest.mark.parametrize(("width", "hidden"), [(24, 40), (64, 64)])
def test_rows_are_taken_in_parts(width, hidden, kernel_device, monkeypatch):
    monkeypatch.setattr(open_folder("transition").op.source.cuda, "MOST_HIDDEN_VALUES", 16 * hidden)
    assert_no_worse_than_autocast(arguments(37, width, hidden, BF16, device=kernel_device), BF16)


def test_only_the_inputs_are_kept_for_backward(device):
    tensors = arguments(5, 8, 32, FP32, device=device)
    out = opkit.transition(*tensors)
    assert [t.data_ptr() for t in out.grad_fn.saved_tensors] == [t.data_ptr() for t in tensors]


def test_a_weight_of_the_wrong_shape_is_named():
    x, weight, bias, up, *_ = arguments(5, 8, 32, FP32)
    with pytest.raises(InputError, match="out_weight"):
        opkit.transition(x, weight, bias, up, up)
