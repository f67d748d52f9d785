"""Random triangle modules and inputs, their formulas written out, and stand-ins for the libraries."""

import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import opkit
from opkit.suite.plain_pair import randomize
from tests.attention.plain import plain_core, plain_triangle


def random_module(name, *sizes, device="cpu", **options):
    module = getattr(opkit.nn, name)(*sizes, **options)
    randomize(module)
    return module.to(device)


def draw_pair(leading, tokens, width, device="cpu"):
    """x, and an asymmetric mask whose last token is padding. Every other row and column keeps a key."""
    mask = (torch.rand(*leading, tokens, tokens) < 0.7) | torch.eye(tokens, dtype=torch.bool)
    mask[..., -1, :] = mask[..., -1] = False
    return torch.randn(*leading, tokens, tokens, width).to(device), mask.float().to(device)


def results(module, x, *args, call=None, autocast=None, **options):
    """The output without the padding token, and every gradient of that. Padding must be finite."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        out = call(module, x, *args, **options) if call else module(x, *args, **options)
    assert out.shape == x.shape and out.isfinite().all()
    out = out[..., :-1, :-1, :]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out.detach(), *torch.autograd.grad(out, [x, *module.parameters()], upstream)]


def normed(x, norm):
    return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)


def attention_formula(module, x, mask=None):
    mask = x.new_ones(x.shape[:-1]) if mask is None else mask.to(x.dtype)
    if not module.starting:
        x, mask = x.transpose(-2, -3), mask.mT
    y, mha = normed(x, module.layer_norm), module.mha
    q, k, v = (linear(y).unflatten(-1, (module.no_heads, -1)) for linear in (mha.linear_q, mha.linear_k, mha.linear_v))
    logits = torch.einsum("...ijhd,...ikhd->...ijkh", q, k) / module.c_hidden**0.5
    logits = logits + module.inf * (mask[..., :, None, :, None] - 1) + module.linear(y)[..., None, :, :, :]
    heads = torch.einsum("...ijkh,...ikhd->...ijhd", logits.softmax(-2), v).flatten(-2)
    out = mha.linear_o(mha.linear_g(y).sigmoid() * heads)
    return out if module.starting else out.transpose(-2, -3)


def multiplication_formula(module, z, mask=None):
    y, factor = normed(z, module.layer_norm_in), 1 if mask is None else mask[..., None]
    a = (factor * module.linear_a_g(y).sigmoid() * module.linear_a_p(y)).movedim(-1, -3)
    b = (factor * module.linear_b_g(y).sigmoid() * module.linear_b_p(y)).movedim(-1, -3)
    sums = a @ b.mT if isinstance(module, opkit.nn.TriangleMultiplicationOutgoing) else a.mT @ b
    return module.linear_z(normed(sums.movedim(-3, -1), module.layer_norm_out)) * module.linear_g(y).sigmoid()


def mock_libraries(monkeypatch):
    """Stand-ins that insist on what the real ones do. The list gets the name of each that is called."""
    calls = []

    def attention(q, k, v, bias, mask=None, scale=None):
        calls.append("cuequivariance attention")
        batch, rows, heads, tokens, width = q.shape
        assert bias.shape == (batch, 1, heads, tokens, tokens) and bias.dtype == torch.float32 and width % 8 == 0
        assert mask is None or (mask.shape == (batch, rows, 1, 1, tokens) and mask.dtype == torch.bool)
        return plain_triangle(q, k, v, bias, mask, scale)

    def multiplication(x, *, direction, mask, **parameters):
        calls.append("cuequivariance multiplication")
        assert x.dim() == 4 and (mask is None or mask.shape == x.shape[:3])
        assert all(tensor is not None for name, tensor in parameters.items() if name.startswith("norm"))
        return opkit.triangle_multiplicative_update(x, direction, mask, **parameters)

    def evoformer(Q, K, V, biases):
        calls.append("deepspeed attention")
        batch, rows, tokens, heads, width = Q.shape
        assert tokens > 16 and width % 8 == 0 and Q.itemsize == 2 and {t.dtype for t in (K, V, *biases)} == {Q.dtype}
        assert [bias.shape for bias in biases] == [(batch, rows, 1, 1, tokens), (batch, 1, heads, tokens, tokens)]
        q, k, v = (t.transpose(2, 3).float() for t in (Q, K, V))
        out = plain_core(q, k, v, *biases, scale=width**-0.5).transpose(2, 3).to(Q.dtype).contiguous()
        out.register_hook(require_contiguous)
        return out

    def require_contiguous(gradient):
        assert gradient.is_contiguous()

    cuequivariance = SimpleNamespace(triangle_attention=attention, triangle_multiplicative_update=multiplication)
    monkeypatch.setitem(sys.modules, "cuequivariance_torch", cuequivariance)
    mock_deepspeed(monkeypatch, evoformer)
    return calls


def mock_deepspeed(monkeypatch, function):
    for name in ("deepspeed", "deepspeed.ops", "deepspeed.ops.deepspeed4science"):
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(DS4Sci_EvoformerAttention=function))
