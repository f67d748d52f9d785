"""Look-alikes of Protenix's and OpenFold's modules: their names, attributes, keys and calls around plain formulas."""

from abc import ABC, abstractmethod
from functools import partialmethod
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


class OpenfoldLinear(nn.Linear):
    precision = None

    def forward(self, input):
        return F.linear(input, *(p if p is None else p.to(input.dtype) for p in (self.weight, self.bias)))


class LayerNorm(nn.Module):
    def __init__(self, c_in, eps=1e-5):
        super().__init__()
        self.c_in, self.eps = (c_in,), eps
        self.weight, self.bias = nn.Parameter(torch.ones(c_in)), nn.Parameter(torch.zeros(c_in))

    def forward(self, x):
        return F.layer_norm(x, self.c_in, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps)


class FusedLayerNorm(nn.Module):
    """Its kernel has no CPU form."""

    def __init__(self, width, create_scale=True, create_offset=True, eps=1e-5):
        super().__init__()
        self.normalized_shape, self.eps = torch.Size([width]), eps
        self.weight = nn.Parameter(torch.ones(width)) if create_scale else None
        self.bias = nn.Parameter(torch.zeros(width)) if create_offset else None

    def forward(self, input):
        raise RuntimeError("input must be a CUDA tensor")


class Attention(nn.Module):
    def __init__(self, width, c_hidden, no_heads, bias):
        super().__init__()
        self.no_heads, inner = no_heads, c_hidden * no_heads
        self.linear_q, self.linear_k, self.linear_v = (OpenfoldLinear(width, inner, False) for _ in "qkv")
        self.linear_o, self.linear_g = OpenfoldLinear(inner, width, bias), OpenfoldLinear(width, inner, bias)
        self.sigmoid = nn.Sigmoid()

    def forward(self, y, bias):
        q, k, v = (f(y).unflatten(-1, (self.no_heads, -1)) for f in (self.linear_q, self.linear_k, self.linear_v))
        weights = (torch.einsum("...jhd,...khd->...hjk", q, k) / q.shape[-1] ** 0.5 + bias).softmax(-1)
        heads = torch.einsum("...hjk,...khd->...jhd", weights.to(v.dtype), v)
        return self.linear_o(self.sigmoid(self.linear_g(y)) * heads.flatten(-2))


class BaseAttention(nn.Module):
    def __init__(self, c_in, c_hidden, no_heads, starting=True, inf=1e9, bias=False, norm=LayerNorm):
        super().__init__()
        self.c_in, self.c_hidden, self.no_heads, self.starting, self.inf = c_in, c_hidden, no_heads, starting, inf
        self.layer_norm, self.linear = norm(c_in), OpenfoldLinear(c_in, no_heads, False)
        self.mha = Attention(c_in, c_hidden, no_heads, bias)

    def attend(self, x, mask):
        mask = x.new_ones(x.shape[:-1]) if mask is None else mask
        if not self.starting:
            x, mask = x.transpose(-2, -3), mask.mT
        y = self.layer_norm(x)
        out = self.mha(y, self.inf * (mask[..., None, None, :] - 1) + self.linear(y).movedim(-1, -3).unsqueeze(-4))
        return out if self.starting else out.transpose(-2, -3)


class BaseTriangleMultiplicativeUpdate(nn.Module, ABC):
    def __init__(self, c_z, c_hidden, _outgoing=True, bias=False, norm=LayerNorm):
        super().__init__()
        self.c_z, self.c_hidden, self._outgoing = c_z, c_hidden, _outgoing
        self.linear_g, self.linear_z = OpenfoldLinear(c_z, c_z, bias), OpenfoldLinear(c_hidden, c_z, bias)
        self.layer_norm_in, self.layer_norm_out, self.sigmoid = norm(c_z), norm(c_hidden), nn.Sigmoid()
        for name in ("a_p", "a_g", "b_p", "b_g"):
            self.add_module(f"linear_{name}", OpenfoldLinear(c_z, c_hidden, bias))

    @abstractmethod
    def forward(self, z, mask=None): ...

    def update(self, z, mask, in_place=False, add=False):
        y, kept = self.layer_norm_in(z), 1 if mask is None else mask[..., None]
        a = kept * self.sigmoid(self.linear_a_g(y)) * self.linear_a_p(y)
        b = kept * self.sigmoid(self.linear_b_g(y)) * self.linear_b_p(y)
        t = torch.einsum("...ikd,...jkd->...ijd" if self._outgoing else "...kid,...kjd->...ijd", a, b)
        out = self.linear_z(self.layer_norm_out(t)) * self.sigmoid(self.linear_g(y))
        if not in_place:
            return out
        return z.add_(out) if add else z.copy_(out)


def host(attention_forward, multiplication_forward, bias):
    def subclass(name, base, **arguments):
        return type(name, (base,), {"__init__": partialmethod(base.__init__, bias=bias, **arguments)})

    attention = type("TriangleAttention", (BaseAttention,), {"forward": attention_forward})
    update = type(
        "TriangleMultiplicativeUpdate", (BaseTriangleMultiplicativeUpdate,), {"forward": multiplication_forward}
    )
    return SimpleNamespace(
        Starting=subclass("TriangleAttentionStartingNode", attention),
        Ending=subclass("TriangleAttentionEndingNode", attention, starting=False),
        Outgoing=subclass("TriangleMultiplicationOutgoing", update),
        Incoming=subclass("TriangleMultiplicationIncoming", update, _outgoing=False),
    )


def protenix_attention(self, x, mask=None, chunk_size=None, triangle_attention="torch", inplace_safe=False):
    return self.attend(x, mask)


def protenix_multiplication(
    self,
    z,
    mask=None,
    inplace_safe=False,
    _add_with_inplace=False,
    _inplace_chunk_size=256,
    triangle_multiplicative="torch",
):
    return self.update(z, mask, inplace_safe, _add_with_inplace)


def openfold_attention(
    self,
    x,
    mask=None,
    chunk_size=None,
    use_memory_efficient_kernel=False,
    use_deepspeed_evo_attention=False,
    use_cuequivariance_attention=False,
    use_lma=False,
    inplace_safe=False,
):
    return self.attend(x, mask)


def openfold_multiplication(
    self,
    z,
    mask=None,
    inplace_safe=False,
    use_cuequivariance_multiplicative_update=False,
    _add_with_inplace=False,
    _inplace_chunk_size=256,
):
    return self.update(z, mask, inplace_safe, _add_with_inplace)


PROTENIX = host(protenix_attention, protenix_multiplication, bias=False)
PROTENIX.attention_call = {"triangle_attention": "deepspeed", "chunk_size": None}
PROTENIX.multiplication_call = {"triangle_multiplicative": "cuequivariance", "_add_with_inplace": False}
OPENFOLD = host(openfold_attention, openfold_multiplication, bias=True)
OPENFOLD.attention_call = {"use_deepspeed_evo_attention": True, "use_cuequivariance_attention": True, "use_lma": True}
OPENFOLD.multiplication_call = {"use_cuequivariance_multiplicative_update": True, "_add_with_inplace": True}


class PairBlock(nn.Module):
    """Like the hosts' blocks, it names its configured kernels on every call."""

    def __init__(self, host, width=16):
        super().__init__()
        self.attention_call, self.multiplication_call = host.attention_call, host.multiplication_call
        self.tri_mul_out, self.tri_mul_in = host.Outgoing(width, 8), host.Incoming(width, 8)
        self.tri_att_start, self.tri_att_end = host.Starting(width, 8, 3), host.Ending(width, 8, 3)
        self.norm = nn.LayerNorm(width)
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.normal_(std=0.3)

    def forward(self, z, mask):
        for module in (self.tri_mul_out, self.tri_mul_in):
            z = z + module(z, mask=mask, **self.multiplication_call)
        for module in (self.tri_att_start, self.tri_att_end):
            z = z + module(z, mask=mask, **self.attention_call)
        return self.norm(z)


class TemplateBlock(PairBlock):
    """It works on a view of each template. In place it keeps no result, and trusts its layers to write to the view."""

    def forward(self, templates, mask, inplace_safe=False):
        results = []
        for z in templates.unbind():
            for module in (self.tri_mul_out, self.tri_mul_in):
                out = module(z, mask=mask, inplace_safe=inplace_safe, _add_with_inplace=True)
                z = out if inplace_safe else z + out
            for module in (self.tri_att_start, self.tri_att_end):
                out = module(z, mask=mask, chunk_size=4, inplace_safe=inplace_safe)
                z = z.add_(out) if inplace_safe else z + out
            results.append(z)
        return templates if inplace_safe else torch.stack(results)
