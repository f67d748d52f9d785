"""The built-in row-wise ops against torch's own, on every way of mapping rows to threads."""

import random

import pytest
import torch

import opkit
from opkit.errors import DimError, InputError, InputTypeError
from opkit.testing.cases import LAYOUTS, laid_out

pytestmark = pytest.mark.usefixtures("poisoned_memory")

F = torch.nn.functional
REDUCTIONS = ["sum", "mean", "var", "amax", "amin", "logsumexp"]


def assert_matches(ours, theirs, *tensors, layout="contiguous"):
    """In fp64, where any difference is a fault and no rounding."""
    tensors = [t.requires_grad_() for t in tensors]
    result, expected = ours(*tensors), theirs(*tensors)
    assert result.is_contiguous()
    grad = laid_out(torch.randn(result.shape, dtype=result.dtype), layout, result.device)
    found, wanted = ([out, *torch.autograd.grad(out, tensors, grad)] for out in (result, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-9, atol=1e-9, equal_nan=True)


def normal(*shape, device, layout="contiguous", dtype=torch.float64):
    return laid_out(torch.randn(shape, dtype=dtype), layout, device)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", *REDUCTIONS])
def test_any_axis_and_any_layout(name, device):
    rng = random.Random(name)
    for _ in range(40):
        shape = [rng.choice([2, 3, 5, 8]) for _ in range(rng.randrange(6))]
        shape.insert(rng.randint(0, len(shape)), rng.choice([2, 16, 67, 300] if len(shape) < 4 else [4]))
        dim = rng.randrange(-len(shape), len(shape))
        x = normal(*shape, device=device, layout=rng.choice(LAYOUTS))
        if rng.random() < 0.3:
            x = x.permute(rng.sample(range(x.dim()), x.dim()))
        pair = (lambda x, module=module, dim=dim: getattr(module, name)(x, dim) for module in (opkit, torch))
        assert_matches(*pair, x, layout=rng.choice(LAYOUTS))


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("dim", [(0, 2), (-1, -2), [1], (0, 1, 2)], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_several_axes(name, dim, keepdim, device):
    pair = (lambda x, module=module: getattr(module, name)(x, dim, keepdim=keepdim) for module in (opkit, torch))
    assert_matches(*pair, normal(3, 4, 5, device=device, layout="rotated"))


@pytest.mark.parametrize("name", ["sum", "mean", "var", "amax", "amin"])
def test_all_axes_by_default(name, device):
    assert_matches(getattr(opkit, name), getattr(torch, name), normal(3, 4, device=device))


@pytest.mark.parametrize("name", ["softmax", "sum", "amax", "logsumexp"])
def test_a_0d_tensor_is_one_row(name, device):
    assert_matches(lambda x: getattr(opkit, name)(x, 0), lambda x: getattr(torch, name)(x, 0), normal(device=device))


@pytest.mark.parametrize(
    "shape", [(65537, 4), (2, 3, 4), (300, 130), (41, 833), (3, 3072), (3, 3074), (9, 20001), (2, 2**20 + 3)], ids=str
)
def test_norms_of_any_size(shape, kernel_device):
    x, weight, bias = (normal(*size, device=kernel_device) for size in (shape, shape[-1:], shape[-1:]))
    assert_matches(*(lambda x, w, b, m=m: m.layer_norm(x, shape[-1:], w, b) for m in (opkit, F)), x, weight, bias)
    assert_matches(*(lambda x, w, m=m: m.rms_norm(x, shape[-1:], w) for m in (opkit, F)), x, weight)


@pytest.mark.parametrize("name", ["softmax", "var", "amax"])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((1, 300001), 1), ((70001, 3), 0), ((5000, 130), 0), ((2, 700000), 0), ((7, 16500), 0)],
    ids=str,
)
def test_long_rows_and_leading_axes(name, shape, dim, kernel_device):
    pair = (lambda x, module=module: getattr(module, name)(x, dim) for module in (opkit, torch))
    assert_matches(*pair, normal(*shape, device=kernel_device))


@pytest.mark.parametrize("shape", [(70, 768), (70, 833), (19, 12296), (1, 100003)], ids=str)
def test_16_bit_rows_beside_fp32_parameters(shape, kernel_device):
    x = normal(*shape, device=kernel_device, dtype=torch.bfloat16).requires_grad_()
    weight, bias = (normal(shape[-1], device=kernel_device, dtype=torch.float32).requires_grad_() for _ in range(2))
    with torch.autocast(kernel_device, torch.bfloat16):
        result = opkit.layer_norm(x, shape[-1], weight, bias)
    expected = F.layer_norm(x.double(), shape[-1:], weight.double(), bias.double())
    grad = torch.randn_like(x)
    torch.testing.assert_close(result, expected.bfloat16())
    found = torch.autograd.grad(result, (x, weight, bias), grad)
    torch.testing.assert_close(
        found, torch.autograd.grad(expected, (x, weight, bias), grad.double()), atol=2e-5, rtol=1 / 128
    )


def test_a_normalized_shape_of_several_axes(device):
    x, weight = normal(2, 3, 4, device=device, layout="transposed"), normal(3, 4, device=device)
    assert_matches(*(lambda x, w, m=m: m.layer_norm(x, (3, 4), w) for m in (opkit, F)), x, weight)


def test_no_rows_give_zero_weight_gradients(device):
    weight = torch.ones(4, device=device, requires_grad=True)
    result = opkit.layer_norm(torch.ones(0, 4, device=device), 4, weight)
    assert torch.autograd.grad(result.sum(), weight)[0].tolist() == [0] * 4


def test_dtype_casts_the_input_and_overrides_autocast(device):
    x = torch.full((2, 300), 300.0, dtype=torch.float16, device=device)
    assert opkit.sum(x, 1, dtype=torch.float32).tolist() == [90000, 90000]
    with torch.autocast(device, torch.bfloat16):
        assert opkit.softmax(x, 1, torch.float16).dtype == torch.float16
        assert opkit.softmax(x, 1).dtype == torch.softmax(x, 1).dtype


def test_gradients_that_exist_already_are_not_written_again(device):
    x, y = (torch.randn(3, 8, device=device, requires_grad=True) for _ in range(2))
    assert torch.autograd.grad(opkit.sum(x, 1), x, torch.ones(3, device=device))[0].stride() == (1, 0)
    grad_x, grad_y = torch.autograd.grad(opkit.add_bias_layer_norm(x, y, x[0].detach())[1], (x, y), x.detach())
    assert grad_x.data_ptr() == grad_y.data_ptr()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: opkit.layer_norm(x, [3]), InputError, r"normalized_shape=\(3,\) .* \(2, 3, 4\)"),
        (lambda x: opkit.layer_norm(x, []), InputError, r"normalized_shape=\(\)"),
        (lambda x: opkit.rms_norm(x, 4, x[0, :, 0]), InputError, r"weight has the shape \(3,\).* must have \(4,\)"),
        (lambda x: opkit.layer_norm(x, (3, 4), x[0].t()), InputError, r"weight has the shape \(4, 3\).* \(3, 4\)"),
        (lambda x: opkit.layer_norm(x, 4, torch.ones(4, device="meta")), InputError, "weight is on meta"),
        (lambda x: opkit.add_bias_layer_norm(x, x[0], x[0, 0]), InputError, r"y has the shape \(3, 4\)"),
        (lambda x: opkit.softmax(x, 3), DimError, r"softmax: dim=3 .* \(2, 3, 4\)"),
        (lambda x: opkit.sum(x, (0, -4)), DimError, r"dim=-4 .* \(2, 3, 4\)"),
        (lambda x: opkit.sum(x, (0, -3)), InputError, "twice"),
        (lambda x: opkit.softmax(x, 1.0), InputTypeError, "dim must be an integer"),
        (lambda x: opkit.mean(x.long()), InputTypeError, "int64"),
        (lambda x: opkit.amax(x[:, :0], 1), InputError, "size of at least 1"),
    ],
)
def test_a_bad_argument_is_named(call, error, message, device):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3, 4, device=device))
