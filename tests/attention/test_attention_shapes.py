"""Sizes, layouts and biases of every shape, and the errors for those that do not fit."""

import itertools
from functools import partial

import pytest
import torch

import opkit
from opkit.errors import InputError
from tests.attention.plain import (
    BOUNDS,
    assert_agrees,
    assert_near,
    assert_no_copies,
    assert_same_bits,
    draw_qkv,
    draw_triangle,
    plain_core,
    plain_triangle,
    results,
)

pytestmark = pytest.mark.usefixtures("poisoned_memory")
LOGITS = 2, 3, 2, 5, 7


@pytest.mark.parametrize(("queries", "keys"), [(3, 5), (5, 3), (1, 1), (1, 130), (130, 2), (129, 65)])
def test_queries_and_keys_differ_in_number(queries, keys, device):
    q, k, v, bias, mask = draw_triangle(device, (2, 1), queries, keys, width=4)
    assert_agrees(opkit.attention_core, plain_core, (q, k, v))
    assert_agrees(opkit.triangle_attention, plain_triangle, (q, k, v, bias, mask))


@pytest.mark.parametrize(("width", "v_width"), [(1, 1), (5, 5), (8, 8), (48, 48), (128, 128), (3, 8), (64, 5), (5, 64)])
def test_head_widths(width, v_width, device):
    q, k, v, bias, _ = draw_triangle(device, (2, 1), 19, 70, width=width, v_width=v_width)
    assert_agrees(opkit.attention_core, plain_core, (q, k, v, bias))


@pytest.mark.parametrize(("width", "v_width"), [(129, 8), (8, 129)])
@pytest.mark.parametrize("name", ["attention_core", "triangle_attention"])
def test_a_wider_head_names_the_limit_and_the_way_out(name, width, v_width, device):
    arguments = draw_triangle(device, width=width, v_width=v_width)[:4]
    with opkit.backend("emulator"), pytest.raises(opkit.OpkitError, match=r'128.*"reference"'):
        getattr(opkit, name)(*arguments)
    with opkit.backend("reference"):
        assert_agrees(getattr(opkit, name), plain_core if name == "attention_core" else plain_triangle, arguments)


@pytest.mark.parametrize("leading", [(2,), (3, 2), (2, 1, 3, 2), (2, 2, 1, 2, 3)])
def test_any_leading_axes(leading, device):
    assert_agrees(opkit.attention_core, plain_core, (*draw_qkv(device, leading), torch.randn(5, 7, device=device)))
    assert_agrees(opkit.triangle_attention, plain_triangle, draw_triangle(device, (*leading, 2)))


@pytest.mark.parametrize("rank", range(6))
@pytest.mark.parametrize("place", [1, 2])
def test_a_bias_of_every_rank_and_broadcast(rank, place, device):
    qkv = draw_qkv(device)
    for shape in itertools.product(*[(1, size) for size in LOGITS[5 - rank :]]):
        assert_agrees(
            opkit.attention_core, plain_core, (*qkv, *[None] * (place - 1), torch.randn(shape, device=device))
        )


KINDS = {"full": LOGITS, "keys": (2, 3, 1, 1, 7), "pairs": (2, 1, 2, 5, 7), "heads": (2, 1, 1)}


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, repeat=2)))
def test_two_biases(first, second, device):
    biases = [torch.randn(KINDS[kind], device=device) for kind in (first, second)]
    assert_agrees(
        partial(opkit.attention_core, scale=0.7), partial(plain_core, scale=0.7), (*draw_qkv(device), *biases)
    )


@pytest.mark.parametrize("needed", range(5))
def test_one_gradient_alone(needed, device):
    arguments = [*draw_qkv(device), *(torch.randn(KINDS[kind], device=device) for kind in ("keys", "pairs"))]

    def of_one(function):
        return lambda x: function(*[x if i == needed else a.to(x.dtype) for i, a in enumerate(arguments)])

    assert_agrees(of_one(opkit.attention_core), of_one(plain_core), [arguments[needed]])


@pytest.mark.parametrize("tokens", [17, 33])
@pytest.mark.parametrize("bias_dtype", [torch.bfloat16, torch.float32])
def test_bias_rows_of_odd_length(tokens, bias_dtype, device):
    q, k, v, bias, mask = draw_triangle(device, (1, tokens, 2), tokens, tokens, width=32, dtype=torch.bfloat16)
    assert_agrees(opkit.triangle_attention, plain_triangle, (q, k, v, bias.to(bias_dtype), mask))


def test_a_bias_gradient_is_summed_in_fp32(device):
    """In bf16 a sum of equal terms stops growing after 256 of them."""
    q, k, v, bias, _ = draw_triangle(device, (1, 1), 2, 3, width=32, dtype=torch.bfloat16)
    one_row = results(opkit.triangle_attention, (q, k, v, bias.bfloat16()), torch.ones_like(q))[-1]
    q, k, v = (t.expand(1024, -1, -1, -1) for t in (q, k, v))
    all_rows = results(opkit.triangle_attention, (q, k, v, bias.bfloat16()), torch.ones_like(q))[-1]
    assert_near([all_rows], [1024 * one_row], BOUNDS[torch.bfloat16])


@pytest.mark.parametrize("tokens_first", [False, True], ids=["H S D", "S H D"])
@pytest.mark.parametrize("name", ["attention_core", "triangle_attention"])
def test_both_layouts_are_read_with_no_copy(name, tokens_first, kernel_device):
    *qkv, bias, _ = draw_triangle(kernel_device, width=32, dtype=torch.bfloat16)
    if tokens_first:
        qkv = [t.transpose(-2, -3).contiguous().transpose(-2, -3) for t in qkv]
    assert_no_copies(getattr(opkit, name), (*qkv, bias))
    assert_agrees(getattr(opkit, name), plain_core if name == "attention_core" else plain_triangle, (*qkv, bias))


def test_the_views_that_a_model_passes(device):
    """q, k and v are parts of one projection, and the bias has its heads last."""
    q, k, v = torch.randn(3, 9, 3, 2, 8, device=device).permute(2, 0, 3, 1, 4)
    bias = torch.randn(1, 9, 9, 2, device=device).movedim(-1, 1)
    mask = (torch.rand(9, 3, device=device) < 0.7).t()[:, None, None]
    assert_agrees(opkit.triangle_attention, plain_triangle, (q, k, v, bias, mask))


@pytest.mark.parametrize(("rows", "queries", "keys"), [(0, 5, 7), (3, 0, 7), (3, 5, 0)])
def test_an_empty_axis(rows, queries, keys, device):
    arguments = *draw_qkv(device, (rows, 2), queries, keys), torch.randn(1, 2, queries, keys, device=device)
    for function in (opkit.attention_core, opkit.triangle_attention):
        assert_same_bits(results(function, arguments), results(plain_triangle, arguments))


@pytest.mark.parametrize(
    ("name", "shape", "layout"),
    [
        ("q", (5, 8), "H Q D"),
        ("k", (2, 3, 2, 7, 4), "H K D"),
        ("v", (2, 3, 2, 6, 8), "H K"),
        ("bias", (2, 1, 2, 7, 5), "1 H Q K"),
        ("bias", (2, 3, 2, 5, 7), "1 H Q K"),
        ("mask", (2, 3, 7), "N 1 1 K"),
    ],
)
def test_a_shape_that_does_not_fit_names_the_argument_and_its_layout(name, shape, layout, device):
    arguments = dict(zip(("q", "k", "v", "bias", "mask"), draw_triangle(device), strict=True))
    arguments[name] = arguments[name].new_ones(shape)
    with pytest.raises(InputError, match=f"triangle_attention: {name} has the shape .*{layout}"):
        opkit.triangle_attention(**arguments)


def test_a_bias_that_does_not_broadcast_is_named(device):
    with pytest.raises(InputError, match=r"bias_2 has the shape \(7, 5\).*H Q K.*\(2, 3, 2, 5, 7\)"):
        opkit.attention_core(*draw_qkv(device), None, torch.ones(7, 5, device=device))


@pytest.mark.gpu
@pytest.mark.parametrize("leading", [(2, 8192, 4), (1, 65537, 1), (65537, 1, 1), (1, 1, 65537)])
def test_more_heads_than_a_grids_y_axis_holds(leading):
    q, k, v, bias, mask = draw_triangle("cuda", leading, 3, 5)
    assert_agrees(opkit.triangle_attention, plain_triangle, (q, k, v, bias, mask))
    assert_agrees(opkit.attention_core, plain_core, (q, k, v, torch.where(mask, 0, -1e9), bias))


@pytest.mark.gpu
@pytest.mark.slow
def test_the_last_of_3000_rows_equals_that_row_alone(claim_gpu_memory):
    claim_gpu_memory(28 * 2**30)
    compare_the_last_row(3000)


def compare_the_last_row(tokens, device="cuda"):
    q, k, v, bias, mask = draw_triangle(device, (tokens, 4), tokens, tokens, width=32, dtype=torch.bfloat16)
    last_row, upstream = (q[-1:], k[-1:], v[-1:], bias, mask[-1:]), torch.randn_like(q)
    alone = results(opkit.triangle_attention, last_row, upstream[-1:])
    truth = results(plain_triangle, [*(t.double() for t in last_row[:4]), mask[-1:]], upstream[-1:].double())
    assert_near(alone, truth, BOUNDS[torch.bfloat16])

    together = results(opkit.triangle_attention, (q, k, v, bias, mask), upstream)
    assert all(t.isfinite().all() for t in together)
    assert_same_bits([t[-1:] for t in together[:4]], alone[:4])
    del together
    upstream[:-1] = 0  # leaves only the last row's share in the bias's gradient
    grad_bias = results(opkit.triangle_attention, (q, k, v, bias, mask), upstream)[-1]
    assert_near([grad_bias], truth[-1:], BOUNDS[torch.bfloat16])
