"""Each library's calling convention, against plain torch."""

from functools import partial

import pytest
import torch

from opkit.backends.device import launch_counts
from opkit.compat.cuequivariance import triangle_attention
from opkit.compat.deepspeed import DS4Sci_EvoformerAttention
from opkit.compat.openfold import attention_core
from opkit.compat.protenix import TriAttentionFunction
from opkit.errors import InputError
from tests.attention.plain import (
    assert_agrees,
    assert_no_copies,
    assert_same_bits,
    draw_triangle,
    plain_core,
    plain_triangle,
    results,
    triangle_logits,
)


def draw_core(device):
    q, k, v, bias, mask = draw_triangle(device)
    return q, k, v, torch.where(mask, 0, -1e9), bias


def draw_evoformer(device):
    q, k, v, *biases = draw_core(device)
    return *(t.transpose(-2, -3).contiguous() for t in (q, k, v)), *biases


def plain_evoformer(q, k, v, *biases, scale=8**-0.5):
    return plain_core(*(t.transpose(-2, -3) for t in (q, k, v)), *biases, scale=scale).transpose(-2, -3)


def draw_lengths(device):
    lengths = torch.tensor([0, 1, 7, 3, 9, 0], dtype=torch.int32, device=device).view(2, 3, 1, 1, 1)
    return *draw_triangle(device)[:4], lengths


def plain_lengths(q, k, v, bias, lengths):
    return plain_triangle(q, k, v, bias, torch.arange(7, device=q.device) < lengths) * (lengths > 0)


CONVENTIONS = {
    "openfold": (attention_core, plain_core, draw_core),
    "deepspeed": (lambda q, k, v, *biases: DS4Sci_EvoformerAttention(q, k, v, biases), plain_evoformer, draw_evoformer),
    "protenix": (lambda *a: TriAttentionFunction.apply(*a, True), partial(plain_evoformer, scale=1), draw_evoformer),
    "cuequivariance": (triangle_attention, plain_triangle, draw_triangle),
    "return_aux": (lambda *a: triangle_attention(*a, None, True)[0], plain_triangle, draw_triangle),
    "kv_lengths": (lambda *a: triangle_attention(*a[:4], kv_lengths=a[4]), plain_lengths, draw_lengths),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONVENTIONS)
def test_eager_and_compiled(name, device):
    torch.compiler.reset()
    ours, plain, draw = CONVENTIONS[name]
    arguments = draw(device)
    eager = assert_agrees(ours, plain, arguments)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_bits(results(compiled, arguments), eager)


@pytest.mark.parametrize("name", CONVENTIONS)
def test_no_copies(name, kernel_device):
    ours, _, draw = CONVENTIONS[name]
    assert_no_copies(ours, draw(kernel_device))


@pytest.mark.parametrize("given", [(), (0,), (None,), (None, 1), (0, None), (None, None)])
def test_deepspeed_takes_fewer_biases(given, device):
    q, k, v, *drawn = draw_evoformer(device)
    biases = [None if index is None else drawn[index] for index in given]
    torch.testing.assert_close(DS4Sci_EvoformerAttention(q, k, v, biases), plain_evoformer(q, k, v, *biases))
    assert len(biases) == len(given)


@pytest.mark.parametrize("missing", [1, 2])
def test_cuequivariance_keeps_the_axes_that_it_adds(missing, device):
    q, k, v, bias, mask = (t[(0,) * missing] for t in draw_triangle(device))
    expected = plain_triangle(q, k, v, bias, mask, 0.3)[(None,) * missing]
    torch.testing.assert_close(triangle_attention(q, k, v, bias, mask.float(), scale=0.3), expected)


def test_cuequivariance_aux(device):
    q, k, v, bias, mask = draw_triangle(device, width=32, dtype=torch.bfloat16)
    mask[0, 0] = False
    logits = triangle_logits(q.float(), k.float(), bias, mask)
    out, lse, top = triangle_attention(q.requires_grad_(), k, v, bias, mask, return_aux=True)
    torch.testing.assert_close(top, logits.amax(-1))
    # The kernel sums weights that it has rounded to bf16.
    torch.testing.assert_close(lse, logits.logsumexp(-1), rtol=0, atol=torch.finfo(torch.bfloat16).eps / 2)
    assert out.requires_grad and not lse.requires_grad and not top.requires_grad
    assert_same_bits(out, triangle_attention(q, k, v, bias, mask))
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(triangle_attention(q.float(), k, v.float(), bias, mask, return_aux=True), (out, lse, top))


def test_aux_costs_no_launch(kernel_device):
    arguments, counts = draw_triangle(kernel_device), [launch_counts.total()]
    for return_aux in (False, True):
        triangle_attention(*arguments, return_aux=return_aux)
        counts.append(launch_counts.total())
    assert counts[2] - counts[1] == counts[1] - counts[0]


def test_aux_with_lengths(device):
    q, k, v, bias, lengths = draw_lengths(device)
    logits = triangle_logits(q, k, bias).masked_fill(torch.arange(7, device=device) >= lengths, -torch.inf)
    _, lse, top = triangle_attention(q, k, v, bias, return_aux=True, kv_lengths=lengths)
    torch.testing.assert_close([lse, top], [logits.logsumexp(-1), logits.amax(-1)])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"mask": torch.ones(7, dtype=torch.bool)}, "mask or kv_lengths, not both"),
        ({"kv_lengths": torch.ones(2, 3, dtype=torch.int32)}, r'kv_lengths has the shape \(2, 3\).*"B N 1 1 1"'),
        ({"kv_lengths": torch.ones(2, 3, 1, 1, 1)}, "kv_lengths has the unsupported dtype"),
        ({"kv_lengths": torch.ones(1, dtype=torch.int32, device="meta")}, "kv_lengths is on meta"),
        ({"kv_lengths": 3}, "kv_lengths must be a tensor"),
        ({"kv_lengths": None, "mask": True}, "mask must be a tensor"),
        ({"bias": torch.ones(2, 3, 2, 5, 7)}, 'bias has the shape .*"B 1 H Q K"'),
        ({"bias": None}, "bias must be a tensor"),
    ],
)
def test_cuequivariance_errors(changes, words):
    arguments = dict(zip(("q", "k", "v", "bias", "kv_lengths"), draw_lengths("cpu"), strict=True))
    with pytest.raises(InputError, match=words):
        triangle_attention(**arguments | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"Q": torch.ones(5, 8)}, r'Q has the shape \(5, 8\).*"B N S H D"'),
        ({"K": torch.ones(2, 3, 2, 7, 8)}, r'K has the shape \(2, 3, 2, 7, 8\).*"B N S H D"'),
        ({"V": torch.ones(2, 3, 6, 2, 8)}, r"V has the shape .* must be \(2, 3, 7, 2, 8\)"),
        ({"V": None}, "V must be a tensor"),
        ({"biases": [None, torch.ones(2, 1, 5, 7, 2)]}, r'biases\[1\] has the shape .*"B 1 H S S"'),
        ({"biases": [0.0]}, r"biases\[0\] must be a tensor"),
        ({"biases": [None] * 3}, "up to two"),
        ({"biases": torch.ones(2, 3, 1, 1, 7)}, "biases must be a list"),
    ],
)
def test_deepspeed_errors_use_its_names_and_layout(changes, words):
    arguments = dict(zip("QKV", draw_evoformer("cpu"), strict=False), biases=[])
    with pytest.raises(InputError, match=f"DS4Sci_EvoformerAttention: .*{words}"):
        DS4Sci_EvoformerAttention(**arguments | changes)


def test_protenix_errors_use_its_names():
    with pytest.raises(InputError, match=r'TriAttentionFunction: Bias1 has the shape \(2, 3, 7\).*"B N 1 1 S"'):
        TriAttentionFunction.apply(*draw_evoformer("cpu")[:3], torch.ones(2, 3, 7), None)
