"""Gated attention with a bias from a pair representation: over tokens, over windows of atoms, or along an MSA."""

from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor, nn

from opkit import attention_core, sigmoid_gate
from opkit.errors import InputError
from opkit.nn.adaptive_norm import AdaptiveLayerNorm, after_norm
from opkit.nn.glue import normed
from opkit.nn.layer_inputs import at_least_fp32, check_input, in_own_dtype
from opkit.nn.linears import Linears
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_bias import bias_of_normalized, pair_bias
from opkit.nn.pair_layers import LecunLinear, ZeroLinear, check_sizes
from opkit.nn.parts import Parts, as_layer, in_slices, nested
from opkit.nn.precision import product_dtype
from opkit.nn.transitions import OutputGate
from opkit.nn.windows import Windows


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
) -> Tensor:
    """The update of x `[*, N, C]`. k and v come from `keys`, if there are any.

    The parts are q, k, v, gate and out. A layer may also have a plain or adaptive norm and key_norm, an output_gate,
    a pair_norm and a pair_bias. Without the last, z `[*, N, K, H]` is the bias itself.
    """
    linears = Linears(parts, product_dtype(x), keyed=keys is not None or has_own_keys(parts, how))
    update = attention_update(x, keys, conditioning, z, mask, parts, linears, how)
    if conditioning is None or "output_gate" not in parts:
        return update
    return sigmoid_gate(linears.of("output_gate", conditioning), update)


def has_own_keys(parts: Parts, how: Attending) -> bool:
    """Whether k and v come from another tensor than q does: a padded one, or one with a norm of its own."""
    return how.window is not None or any("key_norm" in role for role in parts)


def attention_update(
    x: Tensor,
    keys: Tensor | None,
    conditioning: Tensor | None,
    z: Tensor | None,
    mask: Tensor | None,
    parts: Parts,
    linears: Linears,
    how: Attending,
    at: str = "",
) -> Tensor:
    """The same before its output gate. `at` starts each of its roles."""
    bias = None if z is None else _bias(z, parts.get(f"{at}pair_norm"), parts.get(f"{at}pair_bias"), how)
    y = after_norm(x, conditioning, parts, linears, f"{at}norm")
    keys = after_norm(y, conditioning, parts, linears, f"{at}key_norm") if keys is None else keys
    return _attended(y, keys, bias, mask, linears, how, at)


def msa_attention(m: Tensor, z: Tensor | None, mask: Tensor | None, parts: Parts, how: Attending) -> Tensor:
    """The same along each row of m `[*, S, N, C]`. All rows share the bias from z `[*, N, N, C]`."""
    linears, bias = Linears(parts, product_dtype(m)), None
    if z is not None and "pair_bias" in parts:
        bias = pair_bias(z, parts["pair_norm"], parts["pair_bias"]).unsqueeze(-4)
    mask = None if mask is None else mask.expand(*mask.shape[:-2], *m.shape[-3:-1])

    def update(rows: slice) -> Tensor:
        y = normed(m[..., rows, :, :], parts["norm"])
        return _attended(y, y, bias, None if mask is None else mask[..., rows, :], linears, how)

    return in_slices(update, m.shape[-3], 4 * m.shape[:-3].numel() * m.shape[-2] * len(parts["q"].weight), -3)


def _bias(z: Tensor, norm: Any, linear: Any, how: Attending) -> Tensor:
    if linear is None:
        bias = z.movedim(-1, -3)
    else:
        bias = (bias_of_normalized if how.normalized and how.window is None else pair_bias)(z, norm, linear)
    return bias.repeat_interleave(how.repeats, 0) if how.repeats > 1 and len(bias) > 1 else bias


def _attended(
    y: Tensor, keys: Tensor, bias: Tensor | None, mask: Tensor | None, linears: Linears, how: Attending, at: str = ""
) -> Tensor:
    key_bias = None if mask is None else how.inf * (at_least_fp32(mask) - 1)
    windows = how.window and Windows(y.shape[-2], *how.window)
    keys = windows.padded_keys(keys) if windows else keys
    q, k, v = linears.of(f"{at}q", y), linears.of(f"{at}k", keys), linears.of(f"{at}v", keys)
    if windows:
        biases = windows.key_bias(key_bias, q), bias
        heads = windows.joined(_attend(windows.queries(q), windows.keys(k), windows.keys(v), *biases, how))
    else:
        heads = _attend(q, k, v, key_bias, bias, how)
    del q, k, v
    return linears.of(f"{at}out", sigmoid_gate(linears.of(f"{at}gate", y), heads))


def _attend(q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor | None, bias: Tensor | None, how: Attending) -> Tensor:
    """On `[*, tokens, heads * width]`. The kernels read and write that layout in place."""
    dtype = q.dtype
    q, k, v = (each.unflatten(-1, (how.heads, -1)).transpose(-2, -3) for each in (q, k, v))
    key_bias = None if key_bias is None else key_bias[..., None, None, :]
    with in_own_dtype(q) if how.in_fp32 else nullcontext():
        q, k, v = map(at_least_fp32, (q, k, v)) if how.in_fp32 else (q, k, v)
        heads = attention_core(q, k, v, key_bias, bias, scale=q.shape[-1] ** -0.5)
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
        parts: dict[str, Any] = {"q": heads.linear_q, "k": heads.linear_k, "v": heads.linear_v, "gate": heads.linear_g}
        parts |= {"out": heads.linear_o, "pair_norm": self.layernorm_z, "pair_bias": self.linear_nobias_z}
        optional = {"norm": self.layernorm_a, "key_norm": self.layernorm_kv, "output_gate": self.linear_a_last}
        for role, part in optional.items():
            if part is not None:
                parts.update(nested(role, part.parts()) if isinstance(part, AdaptiveLayerNorm) else {role: part})
        return parts

    def checked(
        self, a: Tensor, s: Tensor | None, z: Tensor, n_queries: int | None, n_keys: int | None, mask: Tensor | None
    ) -> Attending:
        """The settings of a call with these arguments, which it checks."""
        check_input(self, "a", a, "N", self.c_a)
        leading, tokens = a.shape[:-2], a.shape[-2]
        if self.has_s:
            check_input(self, "s", s, tokens, self.c_s, within=leading)
        if mask is not None:
            check_input(self, "mask", mask, tokens, within=leading, mask=True)
        if n_queries is None and n_keys is None:
            check_input(self, "z", z, tokens, tokens, self.c_z, within=leading)
            return Attending(self.n_heads)
        block, seen = check_sizes(self, n_queries=n_queries, n_keys=n_keys)
        if seen < block or (seen - block) % 2:
            raise InputError(f"AttentionPairBias: n_keys={seen} must be n_queries={block} plus an even number")
        check_input(self, "z", z, -(-tokens // block), block, seen, self.c_z, within=leading)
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
