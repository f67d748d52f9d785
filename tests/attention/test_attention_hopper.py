"""The compute_90a kernels: on a Hopper GPU, and on an emulator that claims to be one."""

import shutil
from functools import partial

import pytest
import torch

import opkit
from opkit.backends.device import Device, Limits
from opkit.backends.emulator import Emulator, emulator
from opkit.core.discovery import BUILTIN_DIR, open_folder
from opkit.testing.cases import Case, Drawn
from opkit.testing.checks import CHECKS
from opkit.testing.trial import Trial, deterministic
from tests.attention.plain import (
    BOUNDS,
    assert_agrees,
    assert_near,
    assert_same_bits,
    draw_qkv,
    draw_triangle,
    launched_addresses,
    plain_core,
    plain_triangle,
    results,
    triangle_logits,
)

RUN = {check.name: check for check in CHECKS}


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """An op keeps the limits that it first saw, so the built-in ones must not see these."""
    place = tmp_path_factory.mktemp("hopper")
    for name in ("attention_core", "triangle_attention"):
        shutil.copytree(BUILTIN_DIR / name, place / name)
    return place


@pytest.fixture
def hopper(kernel_device, monkeypatch):
    """The checker's name for the backend. The test must launch all three Hopper kernels."""
    if kernel_device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    monkeypatch.setattr(Emulator, "limits", Limits(90, 2, 227 * 1024))
    variants, bind = set(), Device.launcher
    monkeypatch.setattr(
        Device, "launcher", lambda self, unit, *rest: (variants.add(unit.variant), bind(self, unit, *rest))[1]
    )
    yield "cuda" if kernel_device == "cuda" else "emulator"
    assert len({variant for variant in variants if "hopper" in variant}) >= 3


@pytest.fixture
def on_hopper(hopper, copies):
    """Gives an op's function by its name, and runs the test on Hopper's kernels."""
    with opkit.backend("sanitized" if hopper == "emulator" else "auto"):
        yield lambda name: opkit.load(copies / name)


def tokens(shape, queries, keys, dtype=torch.bfloat16, width=32, v_width=32):
    return (
        Drawn((*shape, queries, width), dtype),
        Drawn((*shape, keys, width), dtype),
        Drawn((*shape, keys, v_width), dtype),
    )


def check(path, tensors, backend):
    folder, case = open_folder(path), Case(tensors, (0.3, 0) if path.name == "attention_core" else (0.3,))
    for each in ("forward", "backward", "memory", "races"):
        RUN[each].run_case(folder, backend, case)
    with deterministic():
        RUN["backward"].run_case(folder, backend, case)
    if backend == "emulator":
        with emulator().thread_order("reversed"):
            Trial(folder.op, case, backend).check_backward()


@pytest.mark.parametrize(
    ("shape", "queries", "keys", "details"),
    [((1, 5, 2), 70, 130, {}), ((2, 2, 1), 193, 33, {"width": 24, "v_width": 17}), ((1, 3, 1), 1, 1, {})],
)
def test_triangle_attention(hopper, copies, shape, queries, keys, details):
    bias = Drawn((shape[0], 1, shape[2], queries, keys), torch.float32, scale=3.0)
    mask = None if details else Drawn((*shape[:2], 1, 1, keys), torch.bool, low=0, high=1)
    check(copies / "triangle_attention", (*tokens(shape, queries, keys, **details), bias, mask), hopper)


@pytest.mark.parametrize("order", ["key, tiles", "tiles, key", "none, tiles"])
def test_attention_core(hopper, copies, order):
    biases = {
        "key": Drawn((3, 1, 1, 70), torch.float16, requires_grad=False),
        "tiles": Drawn((1, 2, 40, 70), torch.float16),
        "none": None,
    }
    check(
        copies / "attention_core", (*tokens((3, 2), 40, 70, torch.float16), *map(biases.get, order.split(", "))), hopper
    )


@pytest.mark.parametrize("width", [16, 32, 48, 128])
def test_a_bias_in_the_ops_dtype_is_read_as_it_is_stored(on_hopper, kernel_device, width):
    """The emulator's two blocks take several jobs each, of which some lack rows, queries or keys."""
    *qkv, bias, mask = draw_triangle(kernel_device, (2, 5, 1), 200, 40, width=width, dtype=torch.bfloat16)
    bias = bias.bfloat16()
    with launched_addresses() as addresses:
        assert_agrees(on_hopper("triangle_attention"), plain_triangle, (*qkv, bias, mask))
    assert bias.data_ptr() in addresses


@pytest.mark.parametrize(
    ("width", "batch", "bias_shape"),
    [(24, 2, (2, 2)), (48, 1, (1, 2)), (128, 1, (1, 2)), (24, 2, (1, 2)), (24, 2, (2, 1)), (24, 2, (1, 1))],
)
def test_a_bias_that_few_rows_share(on_hopper, kernel_device, width, batch, bias_shape):
    """Its gradient is stored at once, unless it is also a sum along a second axis."""
    qkv = draw_qkv(kernel_device, (batch, 2), 70, 40, width, dtype=torch.bfloat16)
    bias = torch.randn(*bias_shape, 70, 40, device=kernel_device).bfloat16()
    assert_agrees(on_hopper("attention_core"), plain_core, (*qkv, bias))


def test_heads_that_lie_side_by_side_give_the_same_bits(on_hopper, kernel_device):
    """As a node's projection leaves them. The jobs then come in another order."""
    *qkv, bias, mask = draw_triangle(kernel_device, (2, 7, 3), 130, 40, width=32, dtype=torch.bfloat16)
    interleaved = [t.transpose(-2, -3).contiguous().transpose(-2, -3) for t in qkv]
    attend = on_hopper("triangle_attention")
    found = assert_agrees(attend, plain_triangle, (*interleaved, bias, mask))
    assert_same_bits(found[:-1], results(attend, (*qkv, bias, mask))[:-1])


def test_keys_and_values_that_the_rows_share(on_hopper, kernel_device):
    def expanding(function, q, k, v, bias):
        return function(q, k.expand(3, -1, -1, -1), v.expand(3, -1, -1, -1), bias)

    q, k, v, bias, _ = draw_triangle(kernel_device, (3, 2), 9, 40, width=32, dtype=torch.bfloat16)
    ours = partial(expanding, on_hopper("triangle_attention"))
    assert_agrees(ours, partial(expanding, plain_triangle), (q, k[:1], v[:1], bias))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("start", "rise"), [(0, 9), (0, 12), (0, 300), (400, 50), (-2000, 700), (3000, -100)])
def test_logits_that_rise_from_tile_to_tile(on_hopper, copies, kernel_device, dtype, start, rise):
    """A weight may outgrow the softmax's base, by little or beyond fp32's range, and near 0 or far from it."""
    q, k, v, bias, mask = draw_triangle(kernel_device, (2, 1), 20, 128, width=32, dtype=dtype)
    bias[..., ::3, :] += start + rise * (torch.arange(128, device=kernel_device) // 32)
    assert_agrees(on_hopper("triangle_attention"), plain_triangle, (q, k, v, bias, mask))
    _, top, log_total = open_folder(copies / "triangle_attention").op.with_statistics(q, k, v, bias, mask, 0.25)
    logits = triangle_logits(q.double(), k.double(), bias.double(), mask, 0.25)
    torch.testing.assert_close(top.double(), logits.amax(-1), rtol=2e-7, atol=5e-5)
    torch.testing.assert_close(
        top.double() + log_total, logits.logsumexp(-1), rtol=2e-7, atol=torch.finfo(dtype).eps / 2
    )


def test_a_sum_that_backward_takes_off_keeps_all_its_digits(on_hopper, kernel_device):
    """grad_out . out is beyond fp16's range here, and a key's grad_out . v differs from it by about a thousandth."""
    q, k, v, bias, _ = draw_triangle(kernel_device, (4, 1), 40, 64, width=32, dtype=torch.float16)
    k, v, bias = 0 * k, 128 + v.sign(), 0 * bias  # every weight is 1 / 64, and so out is exact
    v[..., 32:, :] = 256 - v[..., :32, :]
    upstream = torch.randint_like(q, 16, 32)
    found = results(on_hopper("triangle_attention"), (q, k, v, bias), upstream)
    expected = results(plain_triangle, [t.double() for t in (q, k, v, bias)], upstream.double())
    assert_near(found, expected, BOUNDS[torch.float16])


def test_a_row_has_the_same_bits_beside_any_other(on_hopper, kernel_device):
    """A warpgroup has several rows. One keeps overflowing its base, one is masked, and two have a masked tile."""
    q, k, v, bias, mask = draw_triangle(kernel_device, (5, 1), 20, 128, width=16, dtype=torch.bfloat16)
    k[0] *= 1 + 8 * (torch.arange(128, device=kernel_device)[:, None] // 32)
    mask[2], mask[3:, ..., 64:96] = False, False
    attend = on_hopper("triangle_attention")
    whole = assert_agrees(attend, plain_triangle, (q, k, v, bias, mask))
    shifted = results(attend, (q[1:], k[1:], v[1:], bias, mask[1:]))
    assert torch.equal(shifted[0], whole[0][1:])


@pytest.mark.parametrize("hidden", [1e12, torch.inf, -torch.inf])
def test_the_mask_replaces_a_logit(on_hopper, kernel_device, hidden):
    q, k, v, bias, mask = draw_triangle(kernel_device, (2, 1), 9, 100, width=32, dtype=torch.bfloat16)
    mask[..., 32:70], mask[0] = False, False
    expected = assert_agrees(on_hopper("triangle_attention"), plain_triangle, (q, k, v, bias, mask))
    bias[..., 32:70] = hidden
    assert_same_bits(results(on_hopper("triangle_attention"), (q, k, v, bias, mask)), expected)


def test_no_queries(on_hopper, kernel_device):
    q, k, v, bias, mask = draw_triangle(kernel_device, (2, 1), 9, 40, width=32, dtype=torch.bfloat16)
    attend = on_hopper("triangle_attention")
    assert_agrees(attend, plain_triangle, (q, k, v, bias, mask))
    _, _, grad_k, grad_v, _ = results(attend, (q[..., :0, :], k, v, bias[..., :0, :], mask))
    assert not grad_k.any()
    assert not grad_v.any()


def test_masked_and_empty_rows(hopper, copies, kernel_device):
    q, k, v = (torch.randn(2, 1, 37, 32, device=kernel_device).bfloat16().requires_grad_() for _ in range(3))
    bias = torch.zeros(1, 1, 37, 37, device=kernel_device)
    bias[..., 0, :], bias[..., 1, :] = -torch.inf, -1e9
    mask = torch.tensor([False, True], device=kernel_device).view(2, 1, 1, 1).expand(2, 1, 1, 37)
    function, results = opkit.load(copies / "triangle_attention"), []
    for backend in ("emulator", "reference"):
        with opkit.backend(backend):
            out = function(q, k, v, bias.requires_grad_(), mask)
        results.append([out, *torch.autograd.grad(out, (q, k, v, bias), q.detach())])
    assert not results[0][0][1, 0, 0].any()
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 2**-7 * expected.norm()


def test_one_call_may_ask_for_no_atomics(hopper, copies, kernel_device):
    q, k, v, grad = torch.randn(4, 40, 1, 20, 32, device=kernel_device).bfloat16()
    bias = torch.randn(1, 20, 20, device=kernel_device, requires_grad=True)
    function, inputs = opkit.load(copies / "attention_core"), (k.requires_grad_(), bias)
    asked = torch.autograd.grad(function(q, k, v, bias, deterministic=True), inputs, grad)
    with deterministic():
        expected = torch.autograd.grad(function(q, k, v, bias), inputs, grad)
    torch.testing.assert_close(asked, expected, rtol=0, atol=0)
