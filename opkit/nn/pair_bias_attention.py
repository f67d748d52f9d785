"""Gated attention with a bias from a pair representation: over tokens, over windows of atoms, or along an MSA."""

from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opkit import attention_core, sigmoid_gate
from opkit.errors import InputError
from opkit.nn.adaptive_norm import AdaptiveLayerNorm, after_norm
from opkit.nn.layer_inputs import at_least_fp32, check_input, in_own_dtype
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_bias import bias_of_normalized, pair_bias
from opkit.nn.pair_layers import LecunLinear, ZeroLinear, check_sizes
from opkit.nn.parts import Linears, Parts, as_layer, in_slices, nested
from opkit.nn.transitions import OutputGate, gated_output

_NO_ATOM = -1e9  # the logit of a key beyond either end


class Attending(NamedTuple):
    """The settings of one call."""

    heads: int
    inf: float = 1e9  # taken off the logit of a masked key
    window: tuple[int, int] | None = None  # each block of so many queries sees so many keys around it
    normalized: bool = False  # z is normalized already, and has its channels first
    repeats: int = 1  # of each z along the first axis
    in_fp32: bool = False  # the attention itself, under autocast too


def biased_attention(
    x: Tensor,
    keys: Tensor | None,
    conditioning: Tensor | None,
    z: Tensor | None,
    mask: Tensor | None,
    parts: Parts,
    how: Attending,
    residual: bool = False,
) -> Tensor:
    """The update of x `[*, N, C]`, plus x if `residual`. k and v come from `keys`, if there are any.

    The parts are q, k, v, gate and out. A layer may also have a plain or adaptive norm and key_norm, an output_gate,
    and pair_norm with pair_bias. Without those two, z `[*, N, K, H]` is the bias itself.
    """
    y = after_norm(x, conditioning, parts, "norm")
    if keys is not None:
        keys = keys.to(y.dtype)
    elif any(role.startswith("key_norm") for role in parts):
        keys = after_norm(y, conditioning, parts, "key_norm")
    groups = [("q", "k", "v", "gate")] if keys is None else [("q", "gate"), ("k", "v")]
    linears = Linears(parts, y.dtype, *groups, ("out",), ("output_gate",))
    hidden = _gated_heads(y, keys, _bias(z, parts, how), mask, linears, how)
    if conditioning is not None and "output_gate" in parts:
        return gated_output(x if residual else None, hidden, conditioning, linears)
    (update,) = linears.of(hidden, "out")
    return x + update if residual else update


def msa_attention(m: Tensor, z: Tensor | None, mask: Tensor | None, parts: Parts, how: Attending) -> Tensor:
    """The same along each row of m `[*, S, N, C]`. All rows share the bias from z `[*, N, N, C]`."""
    bias = pair_bias(z, parts).unsqueeze(-4) if z is not None and "pair_bias" in parts else None
    mask = None if mask is None else mask.expand(*mask.shape[:-2], *m.shape[-3:-1])

    def update(rows: slice) -> Tensor:
        y, kept = after_norm(m[..., rows, :, :], None, parts, "norm"), None if mask is None else mask[..., rows, :]
        linears = Linears(parts, y.dtype, ("q", "k", "v", "gate"), ("out",))
        return linears.of(_gated_heads(y, None, bias, kept, linears, how), "out")[0]

    return in_slices(update, m.shape[-3], 4 * m.shape[:-3].numel() * m.shape[-2] * len(parts["q"].weight), -3)


def _bias(z: Tensor | None, parts: Parts, how: Attending) -> Tensor | None:
    if z is None:
        return None
    if "pair_bias" not in parts:
        bias = z.movedim(-1, -3)
    else:
        bias = bias_of_normalized(z, parts) if how.normalized and how.window is None else pair_bias(z, parts)
    return bias.repeat_interleave(how.repeats, 0) if how.repeats > 1 and len(bias) > 1 else bias


def _gated_heads(
    y: Tensor, keys: Tensor | None, bias: Tensor | None, mask: Tensor | None, linears: Linears, how: Attending
) -> Tensor:
    if keys is None:
        q, k, v, gate = linears.of(y, "q", "k", "v", "gate")
    else:
        (q, gate), (k, v) = linears.of(y, "q", "gate"), linears.of(keys, "k", "v")
    key_bias = None if mask is None else how.inf * (at_least_fp32(mask) - 1)
    if how.window is None:
        return sigmoid_gate(gate, _attend(q, k, v, key_bias, bias, how))

    atoms, (block, seen) = q.shape[-2], how.window
    before, spare = (seen - block) // 2, -atoms % block
    if key_bias is None:
        key_bias = q.new_zeros(atoms, dtype=torch.promote_types(q.dtype, torch.float32))
    key_bias = F.pad(key_bias, (before, before + spare), value=_NO_ATOM).unfold(-1, seen, block)
    k, v = (F.pad(each, (0, 0, before, before + spare)).unfold(-2, seen, block).mT for each in (k, v))
    q = (F.pad(q, (0, 0, 0, spare)) if spare else q).unflatten(-2, (-1, block))
    heads = _attend(q, k, v, key_bias, bias, how).flatten(-3, -2)
    return sigmoid_gate(gate, heads[..., :atoms, :] if spare else heads)


def _attend(q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, bias: Tensor | None, how: Attending) -> Tensor:
    """On `[*, tokens, heads * width]`. The kernels read and write that layout in place."""
    dtype = q.dtype
    q, k, v = (each.unflatten(-1, (how.heads, -1)).transpose(-2, -3) for each in (q, k, v))
    key_bias = None if key_bias is None else key_bias[..., None, None, :]
    with in_own_dtype(q) if how.in_fp32 else nullcontext():
        qkv = map(at_least_fp32, (q, k, v)) if how.in_fp32 else (q, k, v)
        heads = attention_core(*qkv, key_bias, bias, scale=q.shape[-1] ** -0.5)  # type: ignore[call-arg]
    return heads.transpose(-2, -3).flatten(-2).to(dtype)


class _Heads(nn.Module):
    def __init__(self, width: int, starts_at_zero: bool) -> None:
        super().__init__()
        self.linear_q = LecunLinear(width, width)
        self.linear_k = LecunLinear(width, width, bias=False)
        self.linear_v = LecunLinear(width, width, bias=False)
        self.linear_o = (ZeroLinear if starts_at_zero else LecunLinear)(width, width, bias=False)
        self.linear_g = ZeroLinear(width, width, bias=False)


class AttentionPairBias(nn.Module):
    """Gated attention over tokens, with Protenix's keys. With y = layernorm_a(a) and D = c_a / n_heads:

        logit[h,i,j] = q[i,h].k[j,h] / sqrt(D) + linear_nobias_z(layernorm_z(z))[i,j,h]
        out[i] = linear_o(concat_h(sigmoid(linear_g(y))[i,h] * sum_j softmax_j(logit) * v[j,h]))

    With `has_s`, the norm is adaptive and out is gated by sigmoid(linear_a_last(s)). With `cross_attention_mode`, k and
    v come from layernorm_kv(y).
    """

    def __init__(
        self,
        has_s: bool = True,
        create_offset_ln_z: bool = False,
        n_heads: int = 16,
        c_a: int = 768,
        c_s: int = 384,
        c_z: int = 128,
        *,
        cross_attention_mode: bool = False,
    ) -> None:
        super().__init__()
        sizes = check_sizes(self, n_heads=n_heads, c_a=c_a, c_s=c_s, c_z=c_z)
        self.n_heads, self.c_a, self.c_s, self.c_z = n_heads, c_a, c_s, c_z = sizes
        if c_a % n_heads:
            raise InputError(f"AttentionPairBias: c_a={c_a} must be a multiple of n_heads={n_heads}")
        self.has_s = has_s
        self.layernorm_a = AdaptiveLayerNorm(c_a, c_s) if has_s else LayerNorm(c_a)
        self.layernorm_kv = None
        if cross_attention_mode:
            self.layernorm_kv = AdaptiveLayerNorm(c_a, c_s) if has_s else LayerNorm(c_a)
        self.attention = _Heads(c_a, starts_at_zero=not has_s)
        self.layernorm_z = LayerNorm(c_z, bias=create_offset_ln_z)
        self.linear_nobias_z = LecunLinear(c_z, n_heads, bias=False)
        self.linear_a_last = OutputGate(c_s, c_a) if has_s else None

    def parts(self) -> Parts:
        heads = self.attention
        parts = {"q": heads.linear_q, "k": heads.linear_k, "v": heads.linear_v, "gate": heads.linear_g}
        parts |= {"out": heads.linear_o, "pair_norm": self.layernorm_z, "pair_bias": self.linear_nobias_z}
        optional = {"norm": self.layernorm_a, "key_norm": self.layernorm_kv, "output_gate": self.linear_a_last}
        for role, part in optional.items():
            if part is not None:
                parts.update(nested(role, part.parts()) if isinstance(part, AdaptiveLayerNorm) else {role: part})  # type: ignore[arg-type]
        return parts

    def checked(
        self, a: Tensor, s: Tensor | None, z: Tensor, n_queries: int | None, n_keys: int | None, mask: Tensor | None
    ) -> Attending:
        """The settings of a call with these arguments, which it checks."""
        check_input(self, "a", a, "N", self.c_a)
        tokens = a.shape[-2]
        if self.has_s:
            check_input(self, "s", s, tokens, self.c_s)
        if mask is not None:
            check_input(self, "mask", mask, tokens, mask=True)
        if n_queries is None and n_keys is None:
            check_input(self, "z", z, tokens, tokens, self.c_z)
            return Attending(self.n_heads)
        block, seen = check_sizes(self, n_queries=n_queries, n_keys=n_keys)
        if seen < block or (seen - block) % 2:
            raise InputError(f"AttentionPairBias: n_keys={seen} must be n_queries={block} plus an even number")
        check_input(self, "z", z, -(-tokens // block), block, seen, self.c_z)
        return Attending(self.n_heads, window=(block, seen))

    def forward(
        self,
        a: Tensor,
        s: Tensor | None,
        z: Tensor,
        n_queries: int | None = None,
        n_keys: int | None = None,
        *,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The update of a `[*, N, c_a]`, given s `[*, N, c_s]` and z `[*, N, N, c_z]`, whose leading axes may be 1.

        With `n_queries` and `n_keys`, each block of queries sees the keys around it, and z is
        `[*, blocks, n_queries, n_keys, c_z]`. In the mask `[*, N]`, 1 keeps a key.
        """
        how = self.checked(a, s, z, n_queries, n_keys, mask)
        return as_layer(biased_attention, [a, None, s if self.has_s else None, z, mask], self.parts(), how)
