"""The outer product mean, by which an MSA updates the pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opkit.nn.glue import mean_with_bias, normed
from opkit.nn.layer_inputs import ALIGNED, at_least_fp32, check_input, for_each_example, in_own_dtype
from opkit.nn.linears import Linears
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_layers import LecunLinear, ZeroLinear, check_sizes
from opkit.nn.parts import Parts, as_layer, in_slices
from opkit.nn.plain_numbers import PlainNumbers
from opkit.nn.precision import product_dtype, under_autocast


def outer_product_mean(m: Tensor, mask: Tensor | None, parts: Parts, eps: float | None) -> Tensor:
    """out(sum) / (count + eps), or without eps out(sum / max(count, 1)). The parts are norm, a, b and out."""
    if under_autocast(m) and product_dtype(m) == torch.float16:  # the sums may pass fp16's largest value
        with in_own_dtype(m):
            return outer_product_mean(m.float(), mask, parts, eps)
    linears = Linears(parts, product_dtype(m))
    weight, bias = linears.weight("out"), parts["out"].bias

    def of_example(m: Tensor, mask: Tensor | None) -> Tensor:
        y = normed(m, parts["norm"])
        a, b = linears.of("a", y), linears.of("b", y)
        del y
        count: Tensor | float = len(m) + eps if eps is not None else max(len(m), 1)
        if mask is not None:
            factor = mask[..., None].to(a.dtype)
            a, b, count = a * factor, b * factor, _counts(mask, eps)
        mean: Tensor = mean_with_bias(_projected_sums(a, b, weight), bias, count, eps is not None, a.dtype)
        return mean.contiguous()

    return for_each_example(of_example, (m, 3), (mask, 2))


def _counts(mask: Tensor, eps: float | None) -> Tensor:
    kept = at_least_fp32(mask)
    with in_own_dtype(kept):
        counts = (kept.T @ kept)[..., None]
    return counts.clamp(min=1) if eps is None else counts + eps


def _projected_sums(a: Tensor, b: Tensor, weight: Tensor) -> Tensor:
    """`[N, N, c_z]` from a and b `[S, N, C]`.

    With b's tokens last, one product gives the sums as `[i, (c, d), j]`. The next reads that as it lies, so the
    largest tensor of the model is never copied.
    """
    tokens = a.shape[1]
    padded = tokens + -tokens % ALIGNED
    a, b = a.contiguous(), F.pad(b.mT, (0, padded - tokens)).flatten(1)

    def of_rows(rows: slice) -> Tensor:
        some = a[:, rows]
        sums = (some.flatten(1).T @ b).view(some.shape[1], weight.shape[1], padded)
        weights = weight.expand(len(sums), -1, -1)
        # A batched product's gradient is contiguous, so where one is needed, the sums must not come transposed.
        return torch.bmm(weights, sums).mT if torch.is_grad_enabled() else torch.bmm(sums.mT, weights.mT)

    return in_slices(of_rows, tokens, weight.shape[1] * padded)[:, :tokens]


class OuterProductMean(PlainNumbers):
    """With y = layer_norm(m), a = mask * linear_1(y) and b = mask * linear_2(y):

        out[i,j] = linear_out(flatten(sum_s outer(a[s,i], b[s,j]))) / (sum_s mask[s,i] * mask[s,j] + eps)

    It has Protenix's keys. `bias=True` gives `linear_1` and `linear_2` the biases of OpenFold's.
    """

    def __init__(self, c_m: int, c_z: int, c_hidden: int, eps: float = 1e-3, *, bias: bool = False) -> None:
        super().__init__()
        self.c_m, self.c_z, self.c_hidden = c_m, c_z, c_hidden = check_sizes(self, c_m=c_m, c_z=c_z, c_hidden=c_hidden)
        self.eps = eps
        self.layer_norm = LayerNorm(c_m)
        self.linear_1 = LecunLinear(c_m, c_hidden, bias=bias)
        self.linear_2 = LecunLinear(c_m, c_hidden, bias=bias)
        self.linear_out = ZeroLinear(c_hidden**2, c_z)

    def forward(self, m: Tensor, mask: Tensor | None = None) -> Tensor:
        """The update `[*, N, N, c_z]` from m `[*, S, N, c_m]`. In the mask `[*, S, N]`, 1 keeps a place."""
        check_input(self, "m", m, "S", "N", self.c_m)
        if mask is not None:
            check_input(self, "mask", mask, *m.shape[-3:-1], within=m.shape[:-3], mask=True)
        parts = {"norm": self.layer_norm, "a": self.linear_1, "b": self.linear_2, "out": self.linear_out}
        return as_layer(outer_product_mean, [m, mask], parts, self.eps)
