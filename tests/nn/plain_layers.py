"""The layers of structure models as plain formulas, under Protenix's names, keys and calls."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.nn import patch_hosts


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def randomized(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 0.7)
    return module


class Transition(nn.Module):
    def __init__(self, c_in, n):
        super().__init__()
        self.layernorm1 = nn.LayerNorm(c_in)
        self.linear_no_bias_a, self.linear_no_bias_b = linear(c_in, n * c_in), linear(c_in, n * c_in)
        self.linear_no_bias = linear(n * c_in, c_in)

    def forward(self, x):
        y = self.layernorm1(x)
        update = self.linear_no_bias(F.silu(self.linear_no_bias_a(y)) * self.linear_no_bias_b(y))
        return update if self.training else update.to(x.dtype)


class AdaptiveLayerNorm(nn.Module):
    def __init__(self, c_a, c_s):
        super().__init__()
        self.layernorm_a, self.layernorm_s = nn.LayerNorm(c_a, elementwise_affine=False), nn.LayerNorm(c_s, bias=False)
        self.linear_s, self.linear_nobias_s = nn.Linear(c_s, c_a), linear(c_s, c_a)

    def forward(self, a, s):
        y = self.layernorm_s(s)
        return self.linear_s(y).sigmoid() * self.layernorm_a(a) + self.linear_nobias_s(y)


class ConditionedTransitionBlock(nn.Module):
    def __init__(self, c_a, c_s):
        super().__init__()
        self.adaln = AdaptiveLayerNorm(c_a, c_s)
        self.linear_nobias_a1, self.linear_nobias_a2 = linear(c_a, 2 * c_a), linear(c_a, 2 * c_a)
        self.linear_nobias_b, self.linear_s = linear(2 * c_a, c_a), nn.Linear(c_s, c_a)

    def forward(self, a, s):
        y = self.adaln(a, s)
        hidden = F.silu(self.linear_nobias_a1(y)) * self.linear_nobias_a2(y)
        return self.linear_s(s).sigmoid() * self.linear_nobias_b(hidden)


def spread_out(windows, atoms):
    """`[*, blocks, queries, keys, H]` as `[*, atoms, atoms, H]`, with -inf outside the windows."""
    queries, keys = windows.shape[-3:-1]
    i, j = torch.arange(atoms, device=windows.device)[:, None], torch.arange(atoms, device=windows.device)
    place = j - i // queries * queries + (keys - queries) // 2
    seen = (place >= 0) & (place < keys)
    return windows[..., i // queries, i % queries, place.clamp(0, keys - 1), :].where(seen[..., None], -torch.inf)


class AttentionPairBias(nn.Module):
    def __init__(self, has_s, create_offset_ln_z, n_heads, c_a, c_s, c_z, cross_attention_mode=False):
        super().__init__()
        self.n_heads, self.has_s, self.crosses = n_heads, has_s, cross_attention_mode
        for name in ("layernorm_a", "layernorm_kv")[: 1 + cross_attention_mode]:
            self.add_module(name, AdaptiveLayerNorm(c_a, c_s) if has_s else nn.LayerNorm(c_a))
        self.attention = nn.Module()
        for name in "qkvog":
            self.attention.add_module(f"linear_{name}", nn.Linear(c_a, c_a, bias=name == "q"))
        self.layernorm_z, self.linear_nobias_z = nn.LayerNorm(c_z, bias=create_offset_ln_z), linear(c_z, n_heads)
        if has_s:
            self.linear_a_last = nn.Linear(c_s, c_a)

    def forward(self, a, s, z, n_queries=None, n_keys=None, mask=None):
        conditioning, heads = [s] * self.has_s, self.attention
        y = self.layernorm_a(a, *conditioning)
        keys = self.layernorm_kv(y, *conditioning) if self.crosses else y
        qkv = heads.linear_q(y), heads.linear_k(keys), heads.linear_v(keys)
        q, k, v = (each.unflatten(-1, (self.n_heads, -1)) for each in qkv)
        bias = self.linear_nobias_z(self.layernorm_z(z))
        logits = torch.einsum("...ihd,...jhd->...ijh", q, k) / q.shape[-1] ** 0.5
        logits = logits + (spread_out(bias, a.shape[-2]) if n_queries else bias)
        logits = logits if mask is None else logits + 1e9 * (mask[..., None, :, None] - 1)
        attended = torch.einsum("...ijh,...jhd->...ihd", logits.softmax(-2), v).flatten(-2)
        update = heads.linear_o(heads.linear_g(y).sigmoid() * attended)
        return self.linear_a_last(s).sigmoid() * update if self.has_s else update


class DiffusionTransformerBlock(nn.Module):
    def __init__(self, c_a, c_s, c_z, n_heads, cross_attention_mode=False):
        super().__init__()
        self.attention_pair_bias = AttentionPairBias(True, False, n_heads, c_a, c_s, c_z, cross_attention_mode)
        self.conditioned_transition_block = ConditionedTransitionBlock(c_a, c_s)

    def forward(self, a, s, z, n_queries=None, n_keys=None, mask=None):
        a = a + self.attention_pair_bias(a, s, z, n_queries, n_keys, mask)
        return a + self.conditioned_transition_block(a, s), s, z


class OuterProductMean(nn.Module):
    def __init__(self, c_m, c_z, c_hidden, eps=1e-3, bias=False):
        super().__init__()
        self.eps, self.layer_norm = eps, nn.LayerNorm(c_m)
        self.linear_1, self.linear_2 = nn.Linear(c_m, c_hidden, bias), nn.Linear(c_m, c_hidden, bias)
        self.linear_out = nn.Linear(c_hidden**2, c_z)

    def forward(self, m, mask=None):
        y, kept = self.layer_norm(m), m.new_ones(m.shape[:-1]) if mask is None else mask
        a, b = (kept[..., None] * part(y) for part in (self.linear_1, self.linear_2))
        sums = torch.einsum("...sic,...sjd->...ijcd", a, b).flatten(-2)
        return self.linear_out(sums) / ((kept.mT @ kept)[..., None] + self.eps)


class MSAPairWeightedAveraging(nn.Module):
    def __init__(self, c_m, c, c_z, n_heads):
        super().__init__()
        self.layernorm_m, self.linear_no_bias_mv = nn.LayerNorm(c_m), linear(c_m, c * n_heads)
        self.layernorm_z, self.linear_no_bias_z = nn.LayerNorm(c_z), linear(c_z, n_heads)
        self.linear_no_bias_mg, self.linear_no_bias_out = linear(c_m, c * n_heads), linear(c * n_heads, c_m)

    def forward(self, m, z, mask=None):
        y, logits = self.layernorm_m(m), self.linear_no_bias_z(self.layernorm_z(z))
        weights = (logits if mask is None else logits + 1e9 * (mask[..., None] - 1)).softmax(-2)
        v = self.linear_no_bias_mv(y).unflatten(-1, (weights.shape[-1], -1))
        averages = torch.einsum("...ijh,...sjhc->...sihc", weights, v).flatten(-2)
        return self.linear_no_bias_out(self.linear_no_bias_mg(y).sigmoid() * averages)


class PairformerBlock(nn.Module):
    """Its ending node is a starting node that is called on the transposed z."""

    def __init__(self, c_z=16, c_s=24, dropout=0.25):
        super().__init__()
        host, self.p_drop = patch_hosts.PROTENIX, dropout
        self.tri_mul_out, self.tri_mul_in = host.Outgoing(c_z, 8), host.Incoming(c_z, 8)
        self.tri_att_start, self.tri_att_end = host.Starting(c_z, 8, 2), host.Starting(c_z, 8, 2)
        self.pair_transition, self.c_s = Transition(c_z, 2), c_s
        if c_s:
            self.attention_pair_bias = AttentionPairBias(False, True, 3, c_s, c_s, c_z)
            self.single_transition = Transition(c_s, 2)

    def dropped(self, update):
        return update * F.dropout(torch.ones_like(update[..., :1, :, :]), self.p_drop, self.training)

    def forward(self, s, z, pair_mask, inplace_safe=False, chunk_size=None):
        for layer in (self.tri_mul_out, self.tri_mul_in, self.tri_att_start):
            z = z + self.dropped(layer(z, pair_mask))
        across = self.tri_att_end(z.transpose(-2, -3), None if pair_mask is None else pair_mask.mT)
        z = z + self.dropped(across).transpose(-2, -3)
        z = z + self.pair_transition(z)
        if self.c_s:
            s = s + self.attention_pair_bias(s, None, z)
            s = s + self.single_transition(s)
        return s, z


def results(module, *inputs, autocast=None, **options):
    """The outputs, and the gradients of the inputs and parameters."""
    inputs = [x.detach().requires_grad_() if torch.is_tensor(x) and x.is_floating_point() else x for x in inputs]
    with torch.autocast(next(module.parameters()).device.type, autocast, enabled=autocast is not None):
        found = module(*inputs, **options)
    outputs = [out for out in (found if isinstance(found, tuple) else [found]) if all(out is not x for x in inputs)]
    if len(outputs) == 1:  # OpenFold's dropout writes to a layer's result
        outputs[0].mul_(2)
    upstream = [torch.linspace(0, 999, out.numel()).sin().bfloat16().view(out.shape).to(out) for out in outputs]
    leaves = [x for x in (*inputs, *module.parameters()) if torch.is_tensor(x) and x.requires_grad]
    return [*(out.detach() for out in outputs), *torch.autograd.grad(outputs, leaves, upstream)]
