"""The family's loops: every layout gives what torch gives, strides included."""

import random

import pytest
import torch

import opkit
from opkit.backends.device import launch_counts
from opkit.core.declare.dtypes import FLOATS

pytestmark = pytest.mark.usefixtures("poisoned_memory")


def integers(*shape, dtype=torch.float32, device="cpu"):
    """Small whole numbers: their products and sums are exact, so results must be equal."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def assert_mul_matches_torch(x, y, grad=None):
    x, y = x.requires_grad_(), y.requires_grad_()
    result, expected = opkit.mul(x, y), x * y
    torch.testing.assert_close(result, expected, rtol=0, atol=0)
    if result.numel() and x.dtype == y.dtype:  # else torch's strides on the CPU are those of a converted copy
        assert result.stride() == expected.stride()
    grad = integers(*result.shape, dtype=result.dtype, device=result.device) if grad is None else grad
    exact = torch.autograd.grad(x.double() * y.double(), (x, y), grad.double())
    torch.testing.assert_close(torch.autograd.grad(result, (x, y), grad), exact, rtol=0, atol=0)


def scrambled(rng, shape, dtype, device):
    """A tensor of this shape with a random axis order, gaps and offset."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.4 else list(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        step *= rng.choice([1, 1, 1, 1, 2])
        strides[axis] = 0 if rng.random() < 0.05 else step
        step *= max(shape[axis], 1)
    offset = rng.choice([0, 0, 0, 1, 8])
    return integers(step + offset, dtype=dtype, device=device).as_strided(shape, strides, offset)


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts(device, seed):
    rng = random.Random(seed)
    for _ in range(120):
        shape = [rng.choice([1, 2, 3, 5, 8, 16]) for _ in range(rng.randrange(4))]
        shape.insert(rng.randint(0, len(shape)), rng.choice([1, 7, 8, 33, 64, 264, 512]))
        dtypes = [rng.choice(FLOATS)] * 2 if rng.random() < 0.7 else rng.choices(FLOATS, k=2)
        shapes = [[size if rng.random() < 0.75 else 1 for size in shape][rng.choice([0, 0, 0, 1, 9]) :] for _ in dtypes]
        x, y = (scrambled(rng, *described, device) for described in zip(shapes, dtypes, strict=True))
        grad = scrambled(rng, torch.broadcast_shapes(*shapes), torch.result_type(x, y), device)
        assert_mul_matches_torch(x, y, grad)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 3, 6, 31, 33, 127, 129, 1025, 4099, 9000])
def test_tails(kernel_device, dtype, width):
    assert_mul_matches_torch(*integers(2, width, dtype=dtype, device=kernel_device))


@pytest.mark.parametrize(
    "shapes",
    [
        [(65537, 4), (4,)],
        [(3001, 264), (264,)],
        [(3000, 263), (263,)],
        [(3000, 6), (6,)],
        [(3001, 264), (3001, 1)],
        [(700, 1), (1, 833)],
        [(40, 6, 24, 8), (6, 1, 1)],
        [(1 << 17,), ()],
        [(100003,), (1,)],
    ],
    ids=str,
)
def test_broadcast_gradients_across_many_blocks(kernel_device, shapes):
    assert_mul_matches_torch(*(integers(*shape, device=kernel_device) for shape in shapes))


def test_many_axes_that_do_not_merge(kernel_device):
    x = integers(*[2] * 13, device=kernel_device)
    assert_mul_matches_torch(x, x.permute(*reversed(range(13))).detach())


def test_channels_last_stays_so(device):
    x = integers(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert_mul_matches_torch(x, integers(3, 1, 1, device=device))
    assert opkit.gelu(x).stride() == x.stride()


def test_empty_tensors_launch_nothing(device):
    before = launch_counts.total()
    assert_mul_matches_torch(integers(0, 4, device=device), integers(4, device=device))
    assert launch_counts.total() == before


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("shape", [(), (5,), (4, 64)])
def test_python_numbers_keep_their_precision_and_promote_nothing(device, dtype, shape):
    x = torch.full(shape, 2.0**-10, dtype=dtype, device=device, requires_grad=True)
    for result in (opkit.mul(x, 1e5), opkit.mul(100000, x)):
        torch.testing.assert_close(result, (x.double() * 1e5).to(dtype), rtol=0, atol=0)
    assert torch.autograd.grad(opkit.mul(x, 3).sum(), x)[0].eq(3).all()


def test_a_0d_cpu_tensor_goes_with_any_device(device):
    assert_mul_matches_torch(integers(3, 40, dtype=torch.bfloat16, device=device), torch.tensor(2.0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_computed_in_fp32_and_rounded_once(kernel_device, dtype):
    x = torch.arange(-(2**15), 2**15, device=kernel_device).to(torch.int16).view(dtype)
    for factor in (1.0, 0.3, 1.0009765625, 3.0):
        torch.testing.assert_close(opkit.mul(x, factor), (x.float() * factor).to(dtype), rtol=0, atol=0, equal_nan=True)


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), lambda t: t):
        function()
    return saved


def test_only_what_backward_reads_is_saved(device):
    x, y = torch.randn(4, device=device, requires_grad=True), torch.randn(4, device=device)
    assert saved_by(lambda: opkit.add_bias(x, y, y)) == []
    assert saved_by(lambda: opkit.mul(x, y)) == [y.data_ptr()]
    assert saved_by(lambda: opkit.bias_gelu(x, y)) == [x.data_ptr(), y.data_ptr()]


def test_an_op_may_save_its_output(device, folder, edit):
    edit(folder / "mod.py", "tensors=", 'saves="output", tensors=')
    edit(folder / "cpu_kernel.py", "1 - torch.tanh(x / limit) ** 2", "1 - (x / limit) ** 2")
    edit(folder / "op.cu", "t = tanh(x / limit)", "t = x / limit")
    softclip, results = opkit.load(folder), []
    x = torch.randn(5, dtype=torch.float64, device=device, requires_grad=True)
    assert saved_by(lambda: results.append(softclip(x))) == [results[0].data_ptr()]
    assert torch.autograd.gradcheck(softclip, (x, 2.0)) and torch.autograd.gradgradcheck(softclip, (x, 2.0))


def test_a_gradient_that_is_the_incoming_one_needs_no_launch(kernel_device):
    x = torch.randn(4, device=kernel_device, requires_grad=True)
    result, grad = opkit.add_bias(x, x.detach(), x.detach()), torch.randn_like(x)
    before = launch_counts.total()
    assert torch.autograd.grad(result, x, grad)[0].data_ptr() == grad.data_ptr()
    assert launch_counts.total() == before


def test_backward_twice_changes_nothing(device):
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((300, 40), (40,)))
    result, grad = opkit.bias_gelu(x, bias), torch.randn(300, 40, device=device)
    copies = [t.detach().clone() for t in (x, bias, grad, result)]
    first, second = (torch.autograd.grad(result, (x, bias), grad, retain_graph=True) for _ in range(2))
    torch.testing.assert_close([*first, x, bias, grad, result], [*second, *copies], rtol=0, atol=0)


def test_the_result_is_never_its_input(folder, edit):
    edit(folder / "cpu_kernel.py", "limit * torch.tanh(x / limit)", "x")
    x = torch.ones(3)
    assert opkit.load(folder)(x).data_ptr() != x.data_ptr()
