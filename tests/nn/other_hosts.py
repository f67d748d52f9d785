"""Look-alikes of the modules that differ from OpenFold's in their names, arguments or writes."""

import torch
from torch import nn

from tests.nn import patch_hosts as hosts


def named(name, base, forward):
    return type(name, (base,), {"forward": forward})


def with_plain_linears(module):
    for part in module.modules():
        if isinstance(part, nn.Linear):
            part.__class__ = nn.Linear
    return module


class Stacked(nn.Module):
    """A multiplication in which one Linear gives both a and b. `names` are those of its parts."""

    def __init__(self, names, outgoing, bias):
        super().__init__()
        self.names, self.equation = names.split(), "bikd,bjkd->bijd" if outgoing else "bkid,bkjd->bijd"
        linears = (nn.Linear(*widths, bias) for widths in ((16, 12), (16, 12), (6, 16), (16, 16)))
        for name, part in zip(self.names, (nn.LayerNorm(16), nn.LayerNorm(6), *linears), strict=True):
            self.add_module(name, part)

    def multiply(self, a, b):
        return torch.einsum(self.equation, a, b)

    def update(self, z, mask):
        norm_in, norm_out, p_in, g_in, p_out, g_out = (getattr(self, name) for name in self.names)
        y = norm_in(z)
        both = p_in(y) * g_in(y).sigmoid() * (1 if mask is None else mask[..., None])
        return p_out(norm_out(self.multiply(*both.chunk(2, -1)))) * g_out(y).sigmoid()


def boltz_multiplication(direction):
    kind = named(f"TriangleMultiplication{direction}", Stacked, lambda m, x, mask, use_kernels=False: m.update(x, mask))
    return kind("norm_in norm_out p_in g_in p_out g_out", direction == "Outgoing", bias=False)


def boltz_attention():
    def forward(self, x, mask=None, chunk_size=None, use_kernels=False):
        return self.attend(x, mask)

    return with_plain_linears(named("TriangleAttention", hosts.BaseAttention, forward)(16, 8, 3, starting=False))


def fused_multiplication():
    def forward(self, z, mask=None, inplace_safe=False, _add_with_inplace=False, _inplace_chunk_size=256):
        return z.add_(self.update(z, mask)) if inplace_safe and _add_with_inplace else self.update(z, mask)

    kind = named("FusedTriangleMultiplicationIncoming", Stacked, forward)
    module = kind("layer_norm_in layer_norm_out linear_ab_p linear_ab_g linear_z linear_g", False, bias=True)
    module._outgoing = False
    return module


def openfold3_attention(starting=True):
    def forward(self, x, mask=None, transpose_bias=False, chunk_size=None, use_cueq_triangle_kernels=False):
        mask = x.new_ones(x.shape[:-1]) if mask is None else mask
        y, mask = (self.layer_norm(x), mask) if starting else (self.layer_norm(x).transpose(-2, -3), mask.mT)
        bias = self.linear_z(y).movedim(-1, -3).unsqueeze(-4)
        out = self.mha(y, self.inf * (mask[..., None, None, :] - 1) + (bias.mT if transpose_bias else bias))
        return out if starting else out.transpose(-2, -3)

    module = named("TriangleAttention", hosts.BaseAttention, forward)(16, 8, 3, starting)
    module.linear_z = module.linear
    del module.linear
    return with_plain_linears(module)


def esmfold_multiplication():
    def forward(self, z, mask=None, inplace_safe=False, _add_with_inplace=False, _inplace_chunk_size=256):
        return self.update(z, mask, inplace_safe, _add_with_inplace)

    module = named("EsmFoldTriangleMultiplicativeUpdate", hosts.BaseTriangleMultiplicativeUpdate, forward)(16, 8)
    return with_plain_linears(module)


class PairMixer(Stacked):
    """A fork in which every name is new."""

    def __init__(self):
        super().__init__("before after values gates back gate", outgoing=False, bias=True)
        self.by_rows = False

    def forward(self, pair, kept=None, *, overwrite=False, engine="fast"):
        if engine != "slow":
            raise RuntimeError("that engine needs a GPU")
        return pair.copy_(self.update(pair, kept)) if overwrite else self.update(pair, kept)
