"""Pair-weighted averaging, by which the pairs update an MSA."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opkit import sigmoid_gate
from opkit.errors import InputError
from opkit.nn.glue import masked_softmax, normed
from opkit.nn.layer_inputs import ALIGNED, at_least_fp32, check_input, for_each_example
from opkit.nn.linears import Linears
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_bias import pair_bias
from opkit.nn.pair_layers import LecunLinear, ZeroLinear, check_sizes
from opkit.nn.parts import Parts, as_layer, in_slices
from opkit.nn.precision import product_dtype


def pair_weighted_average(m: Tensor, z: Tensor, mask: Tensor | None, parts: Parts, inf: float) -> Tensor:
    """The parts are norm, v, gate, out, pair_norm and pair_bias. No Linear has a bias."""
    dtype, tokens = product_dtype(m), m.shape[-2]
    linears, spare = Linears(parts, dtype), -tokens % ALIGNED
    to_v, to_gate, to_out = (linears.weight(role) for role in ("v", "gate", "out"))
    kept = None if mask is None else at_least_fp32(mask).unsqueeze(-3)
    weights = masked_softmax(pair_bias(z, parts["pair_norm"], parts["pair_bias"]), kept, inf, dtype)

    def of_sequences(m: Tensor, weights: Tensor) -> Tensor:
        # With their channels first, the values of a head are one matrix, so nothing is copied to average them.
        y = normed(m, parts["norm"])
        y = (F.pad(y, (0, 0, 0, spare)) if spare else y).flatten(0, 1).T
        heads, padded = weights.shape[:2]
        averages = torch.bmm((to_v @ y).view(heads, len(to_v) // heads * len(m), padded), weights.mT)
        hidden = sigmoid_gate(to_gate @ y, averages.view(len(to_v), y.shape[1]))
        return (hidden.T @ to_out.T).view(len(m), padded, len(to_out))[:, :tokens]

    def of_example(m: Tensor, weights: Tensor) -> Tensor:
        return in_slices(lambda rows: of_sequences(m[rows], weights), len(m), len(to_v) * tokens).contiguous()

    return for_each_example(of_example, (m, 3), (F.pad(weights, (0, spare, 0, spare)) if spare else weights, 3))


class PairWeightedAveraging(nn.Module):
    """With y = layernorm_m(m) and w = softmax_j(linear_no_bias_z(layernorm_z(z))):

        out[s,i] = linear_no_bias_out(sigmoid(linear_no_bias_mg(y))[s,i] * sum_j w[i,j,h] * linear_no_bias_mv(y)[s,j,h])

    `c` is the width of one head. It has the keys of Protenix's `MSAPairWeightedAveraging`.
    """

    def __init__(self, c_m: int = 64, c: int = 32, c_z: int = 128, n_heads: int = 8) -> None:
        super().__init__()
        sizes = check_sizes(self, c_m=c_m, c=c, c_z=c_z, n_heads=n_heads)
        self.c_m, self.c, self.c_z, self.n_heads = c_m, c, c_z, n_heads = sizes
        self.layernorm_m = LayerNorm(c_m)
        self.linear_no_bias_mv = LecunLinear(c_m, c * n_heads, bias=False)
        self.layernorm_z = LayerNorm(c_z)
        self.linear_no_bias_z = LecunLinear(c_z, n_heads, bias=False)
        self.linear_no_bias_mg = ZeroLinear(c_m, c * n_heads, bias=False)
        self.linear_no_bias_out = ZeroLinear(c * n_heads, c_m, bias=False)

    def forward(self, m: Tensor, z: Tensor, mask: Tensor | None = None) -> Tensor:
        """The update of m `[*, S, N, c_m]`, given z `[*, N, N, c_z]`. In the mask `[*, N, N]`, 1 keeps a pair."""
        check_input(self, "m", m, "S", "N", self.c_m)
        tokens = m.shape[-2]
        check_input(self, "z", z, tokens, tokens, self.c_z, within=m.shape[:-3])
        if mask is not None:
            check_input(self, "mask", mask, tokens, tokens, within=m.shape[:-3], mask=True)
        parts: dict[str, Any] = {"norm": self.layernorm_m, "v": self.linear_no_bias_mv, "gate": self.linear_no_bias_mg}
        parts |= {"out": self.linear_no_bias_out, "pair_norm": self.layernorm_z, "pair_bias": self.linear_no_bias_z}
        if biased := [role for role in ("v", "gate", "out") if parts[role].bias is not None]:
            raise InputError(f"PairWeightedAveraging: its Linear for {biased[0]} has a bias, which it cannot add")
        return as_layer(pair_weighted_average, [m, z, mask], parts, 1e9)
