"""Attention in plain torch, drawn inputs, and the comparison of outputs and gradients."""

from contextlib import contextmanager

import pytest
import torch

from opkit.core.custom import Boxes
from opkit.core.custom.gpu import Gpu

# The largest error, as a share of the tensor's largest value. That of fp32 is well below TF32's rounding, 5e-4.
BOUNDS = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def plain_core(q, k, v, bias_1=None, bias_2=None, *, scale=1.0):
    logits = scale * (q @ k.mT)
    for bias in (bias_1, bias_2):
        logits = logits if bias is None else logits + bias
    empty = logits.isneginf().all(-1, keepdim=True)
    return logits.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0) @ v


def triangle_logits(q, k, bias, mask=None, scale=None):
    logits = (q.shape[-1] ** -0.5 if scale is None else scale) * (q @ k.mT) + bias
    return logits if mask is None else logits.masked_fill(~mask, -1e9)


def plain_triangle(q, k, v, bias, mask=None, scale=None):
    return triangle_logits(q, k, bias, mask, scale).softmax(-1) @ v


def draw_qkv(device, leading=(2, 3, 2), queries=5, keys=7, width=8, v_width=None, dtype=torch.float32):
    """`leading` ends with the heads. The logits are about 1 before any scale, so that every key counts."""
    shapes = (queries, width), (keys, width), (keys, v_width or width)
    q, k, v = (torch.randn(*leading, *shape, device=device, dtype=dtype) for shape in shapes)
    return q * width**-0.25, k * width**-0.25, v


def draw_triangle(device, leading=(2, 3, 2), queries=5, keys=7, **options):
    """q, k, v, an fp32 bias, and a mask that keeps at least each row's last key."""
    *batch, rows, heads = leading
    mask = torch.rand(*batch, rows, 1, 1, keys, device=device) < 0.7
    mask[..., -1] = True
    bias = torch.randn(*batch, 1, heads, queries, keys, device=device)
    return *draw_qkv(device, leading, queries, keys, **options), bias, mask


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def results(function, arguments, upstream=None):
    """The output and the gradient of each floating argument, by default under a fixed random upstream gradient."""
    arguments = [a.detach().requires_grad_() if is_float(a) else a for a in arguments]
    out = function(*arguments)
    if upstream is None:  # in bf16, so that every dtype gets the same values
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, list(filter(is_float, arguments)), upstream)]


def assert_near(found, expected, bound):
    for index, (value, truth) in enumerate(zip(found, expected, strict=True)):
        assert value.shape == truth.shape
        size = truth.abs().max().item()
        # The gradient of a bias that is constant along the keys is a sum of terms near 1 that cancel.
        allowed = bound * (size if size > 1e-5 else 1)
        error = (value.double() - truth).abs().max().item()
        assert error <= allowed, f"result {index} errs by {error:.3g}, and may by {allowed:.3g}"


def assert_agrees(ours, plain, arguments, oracle=torch.float64):
    """Hold `ours` to `plain` run in the dtype `oracle`, and return its results."""
    found = results(ours, arguments)
    assert [value.dtype for value in found] == [a.dtype for a in (arguments[0], *arguments) if is_float(a)]
    expected = results(plain, [a.to(oracle) if is_float(a) else a for a in arguments])
    assert_near(found, expected, BOUNDS[arguments[0].dtype])
    return found


def assert_same_bits(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@contextmanager
def launched_addresses():
    """Collects the address of each tensor that a kernel is given."""
    addresses, launch = set(), Gpu.launch

    def recording(gpu, *args, **options):
        given = (arg.tensor if isinstance(arg, Boxes) else arg for arg in args)
        addresses.update(arg.data_ptr() for arg in given if isinstance(arg, torch.Tensor))
        launch(gpu, *args, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gpu, "launch", recording)
        yield addresses


def assert_no_copies(function, arguments):
    """The kernels get q, k and v themselves in both directions, and write the results where they stay."""
    q, k, v = (t.detach().requires_grad_() for t in arguments[:3])
    with launched_addresses() as forward:
        out = function(q, k, v, *arguments[3:])
    upstream = torch.randn_like(out)
    with launched_addresses() as backward:
        gradients = torch.autograd.grad(out, (q, k, v), upstream)
    assert {t.data_ptr() for t in (q, k, v, out)} <= forward
    assert {t.data_ptr() for t in (q, k, v, upstream, *gradients)} <= backward
    assert [t.stride() for t in (out, *gradients)] == [t.stride() for t in (q, q, k, v)]
