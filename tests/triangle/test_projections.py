"""norm_linear, attention_inputs and gated_linear against torch's layers, where the drawn inputs do not reach."""

import pytest
import torch
from torch.nn.functional import layer_norm, linear

import opkit
from opkit.backends.device import launch_counts
from opkit.errors import DimError, InputError, InputTypeError

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=["sanitized:86", "sanitized:90", pytest.param("auto", marks=pytest.mark.gpu)])
def place(request):
    torch.manual_seed(0)
    with opkit.backend(request.param):
        yield "cuda" if request.param == "auto" else "cpu"


def linears(width, *outputs):
    """A norm's weight and bias, each Linear's weight, and then their biases."""
    norm = 1 + torch.randn(width) / 4, torch.randn(width) / 4
    return *norm, *(torch.randn(n, width) / width**0.5 for n in outputs), *(torch.randn(n) for n in outputs)


def plain_projections(x, norm_weight, norm_bias, *others):
    y, count = layer_norm(x, x.shape[-1:], norm_weight, norm_bias), len(others) // 2
    return [linear(y, weight, bias) for weight, bias in zip(others[:count], others[count:], strict=True)]


def assert_no_worse_than_autocast(ours, plain, tensors, products, place, launches=1):
    """Errors against fp64 are held to those of torch's layers. Forward makes so many launches."""

    def run(function, tensors, autocast):
        torch.manual_seed(1)
        with torch.autocast(place, autocast, enabled=autocast in (BF16, FP16)):
            return function(*tensors)

    def with_gradients(outputs, tensors):
        grads = [grad.to(out.dtype) for grad, out in zip(upstream, outputs, strict=True)]
        return *outputs, *torch.autograd.grad(outputs, tensors, grads)

    tensors, before = [t.to(place).requires_grad_() for t in tensors], launch_counts.total()
    outputs = run(ours, tensors, products)
    assert launch_counts.total() - before == launches
    upstream = [torch.randn_like(out).bfloat16() for out in outputs]
    found, single, double = (
        with_gradients(outputs, tensors),
        *([t.to(d) for t in tensors] for d in (FP32, torch.double)),
    )
    with opkit.backend("reference"):
        torchs = with_gradients(run(plain, single, products), single)
        truths = with_gradients(run(plain, double, None), double)
    for mine, theirs, truth in zip(found, torchs, truths, strict=True):
        assert (mine - truth).norm() <= 1.5 * (theirs.to(mine.dtype) - truth).norm() + 1e-6 * truth.norm()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "hidden", "pairs", "dtype"), [(64, 192, 19, FP16), (128, 128, 4, FP32), (256, 128, 8, BF16)]
)
def test_attention_inputs_with_several_tiles_for_a_block(width, hidden, pairs, dtype, place):
    x, parameters = (1 + torch.randn(531, width)).to(dtype), linears(width, *[hidden] * 4, pairs)

    def ours(x, norm_weight, norm_bias, *others):
        return opkit.attention_inputs(x, norm_weight, norm_bias, others[:5], others[5:], carry=True)

    def plain(x, *parameters):
        return *plain_projections(x, *parameters), x.clone()

    assert_no_worse_than_autocast(ours, plain, [x, *parameters], FP16 if dtype == FP16 else BF16, place)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "outputs", "dtype", "products"),
    [(16, 4, FP16, FP16), (64, 9, BF16, BF16), (128, 16, FP32, FP32), (256, 8, FP32, BF16)],
)
def test_norm_linear_with_several_groups_for_a_warp(width, outputs, dtype, products, place):
    tensors = (1 + torch.randn(1100, width)).to(dtype), *linears(width, outputs)
    assert_no_worse_than_autocast(lambda *t: [opkit.norm_linear(*t)], plain_projections, tensors, products, place)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "hidden", "dtype", "shared"), [(64, 192, FP16, None), (128, 128, FP32, -3), (256, 256, BF16, -2)]
)
def test_gated_linear_with_several_tiles_for_a_block(width, hidden, dtype, shared, place):
    products = FP16 if dtype == FP16 else BF16
    factors, residual = torch.randn(2, 2, 13, 21, hidden, dtype=products), torch.randn(2, 13, 21, width, dtype=dtype)

    def ours(*tensors):
        return [opkit.gated_linear(*tensors, dropout=0.25, shared_dim=shared)]

    def plain(gate, values, weight, bias, residual):
        update = linear(gate.sigmoid() * values, weight, bias)
        return [opkit.dropout_add(update, residual, 0.25, shared_dims=() if shared is None else shared)]

    tensors = *factors, *linears(hidden, width)[2:], residual
    assert_no_worse_than_autocast(ours, plain, tensors, products, place, launches=2)  # one draws the mask


@pytest.mark.slow
def test_weights_are_read_as_they_are_stored_and_at_every_call(place):
    x, stored = torch.randn(70, 64, dtype=BF16, device=place), torch.randn(64, 65, dtype=BF16, device=place)
    layouts = [stored[:, 1:], stored[:, 1:].float().contiguous(), stored[:, 1:].T.double().contiguous().T]
    for _ in range(6):  # enough for a replay
        for weight in layouts:
            weight.data.mul_(-2)
        dense = layouts[0].contiguous()
        assert all(torch.equal(opkit.gated_linear(x, x, w), opkit.gated_linear(x, x, dense)) for w in layouts)
        first, *others = opkit.attention_inputs(x, None, None, [dense, *layouts])
        assert all(torch.equal(first, other) for other in others)
        torch.testing.assert_close(first, linear(layer_norm(x, [64]), dense), rtol=0.02, atol=dense.abs().max() / 16)


def test_bad_input_is_named():
    x, weight = torch.zeros(3, 5, 8), torch.zeros(8, 8)
    with pytest.raises(InputError, match="not 3 weights"):
        opkit.attention_inputs(x, None, None, [weight] * 3)
    with pytest.raises(InputError, match="k_weight"):
        opkit.attention_inputs(x, None, None, [weight, weight[:4], weight, weight])
    with pytest.raises(InputError, match=r"weight.*\(8, 4\)"):
        opkit.norm_linear(x, None, None, weight[:, :4])
    with pytest.raises(InputError, match=r"\(3, 5, 8\), \(3, 5, 8\), \(8, 8\), \(5, 8\)"):
        opkit.gated_linear(x, x, weight, residual=x[0])
    with pytest.raises(InputTypeError, match="values"):
        opkit.gated_linear(x, None, weight)
    with pytest.raises(InputTypeError, match="values"):
        opkit.gated_linear(x, x.long(), weight, residual=x)
    with pytest.raises(InputError, match="dropout"):
        opkit.gated_linear(x, x, weight, dropout=1.5)
    with pytest.raises(InputError, match="key"):
        opkit.gated_linear(x, x, weight, dropout=0.5, key=torch.zeros(8, dtype=torch.int64))
    for shared in (-1, 3, 0.0):
        with pytest.raises(DimError, match="shared_dim"):
            opkit.gated_linear(x, x, weight, dropout=0.5, shared_dim=shared)
