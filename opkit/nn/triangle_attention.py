"""Triangle attention, with the constructors and state-dict keys of Protenix, RNAPro and OpenFold."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opkit import layer_norm, sigmoid_gate
from opkit.errors import InputError
from opkit.nn.attention_kernels import KERNELS, OWN_KERNELS
from opkit.nn.norms import LayerNorm
from opkit.nn.one_node import as_one_node
from opkit.nn.pair_layers import (
    LecunLinear,
    ZeroLinear,
    check_pair,
    check_sizes,
    torch_linear,
    torch_norm,
    with_residual,
)
from opkit.nn.plain_numbers import PlainNumbers
from opkit.nn.precision import autocasted
from opkit.nn.projections import Projection, in_pairs, project, side_by_side, weights_of
from opkit.nn.switches import ATTENTION

_ALIGNED_WIDTH = 8  # cuBLAS's fast kernels need rows of whole 16-byte packs


class _GatedHeads(nn.Module):
    def __init__(self, c_in: int, width: int, bias: bool) -> None:
        super().__init__()
        self.linear_q = LecunLinear(c_in, width, bias=False)
        self.linear_k = LecunLinear(c_in, width, bias=False)
        self.linear_v = LecunLinear(c_in, width, bias=False)
        self.linear_o = ZeroLinear(width, c_in, bias=bias)
        self.linear_g = ZeroLinear(c_in, width, bias=bias)


class TriangleAttention(PlainNumbers):
    """Gated attention along each row of a pair representation, or each column if not `starting`. With y = LN(x):

        logit[i,h,j,k] = q[i,j,h].k[i,k,h] / sqrt(c_hidden) + inf * (mask[i,k] - 1) + linear(y)[j,k,h]
        out[i,j] = linear_o(concat_h(sigmoid(linear_g(y))[i,j,h] * sum_k softmax_k(logit) * v[i,k,h]))

    `c_hidden` is the width of one head. `bias=True` gives `linear_g` and `linear_o` the biases of OpenFold's.
    """

    def __init__(
        self, c_in: int, c_hidden: int, no_heads: int, starting: bool = True, inf: float = 1e9, *, bias: bool = False
    ) -> None:
        super().__init__()
        c_in, c_hidden, no_heads = check_sizes(self, c_in=c_in, c_hidden=c_hidden, no_heads=no_heads)
        if not inf >= 0:
            raise InputError(f"{type(self).__name__}: inf is taken off a masked logit, so it cannot be {inf}")
        self.c_in, self.c_hidden, self.no_heads, self.starting, self.inf = c_in, c_hidden, no_heads, starting, inf
        self.layer_norm = LayerNorm(c_in)
        self.linear = LecunLinear(c_in, no_heads, bias=False)
        self.mha = _GatedHeads(c_in, no_heads * c_hidden, bias)

    def extra_repr(self) -> str:
        return f"no_heads={self.no_heads}, starting={self.starting}, inf={self.inf:g}"

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        chunk_size: int | None = None,
        triangle_attention: str | None = None,
        inplace_safe: bool = False,
    ) -> Tensor:
        """The update of x `[*, N, N, c_in]`. In the mask `[*, N, N]`, 1 keeps a key.

        `chunk_size` is the most rows to attend at once, and `triangle_attention` names the kernel. x is never
        changed, whatever `inplace_safe` allows.
        """
        return self._compute(x, mask, chunk_size, ATTENTION.choose(triangle_attention), transpose_bias=False)

    def add_to(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        dropout: float = 0.0,
        shared_axis: int = -3,
        transposed: bool = False,
        chunk_size: int | None = None,
        kernel: str | None = None,
    ) -> Tensor:
        """x + dropout(update), with one dropout mask for all places along `shared_axis` of x.

        With `transposed`, the update is the transpose of that of the transposed x and mask. This is how a block of
        Protenix or OpenFold makes an ending node of a starting one.
        """
        seen, seen_mask = x, mask
        if transposed:
            seen, seen_mask = x.transpose(-2, -3), None if mask is None else mask.transpose(-1, -2)
        update = self._compute(seen, seen_mask, chunk_size, ATTENTION.choose(kernel), transpose_bias=False)
        return with_residual(update.transpose(-2, -3) if transposed else update, x, dropout, shared_axis)

    def _parts(self) -> Sequence[Any]:
        """The norm and the Linears. A patched module has them under its host's names."""
        mha = self.mha
        return self.layer_norm, self.linear, mha.linear_q, mha.linear_k, mha.linear_v, mha.linear_g, mha.linear_o

    def _compute(
        self, x: Tensor, mask: Tensor | None, chunk_size: int | None, kernel: str, transpose_bias: bool
    ) -> Tensor:
        norm, to_bias, *others = self._parts()
        check_pair(self, "x", x, mask, to_bias.weight)
        if chunk_size is not None:
            (chunk_size,) = check_sizes(self, chunk_size=chunk_size)
        weights = weights_of(norm, to_bias, *others)
        settings = kernel, self.no_heads, self.starting, transpose_bias, self.inf, norm.eps
        if chunk_size is not None and chunk_size < x.shape[-2]:
            return _Attending(x, mask, *weights, *settings).in_chunks(chunk_size)
        if kernel in OWN_KERNELS:
            return as_one_node(_attend_at_once, [x, mask, *weights], *settings)
        return _attend_at_once(x, mask, *weights, *settings)


def _attend_at_once(*arguments: Any) -> Tensor:
    return _Attending(*arguments).at_once()


class _Attending:
    """One call. It takes x, the mask, the parameters, and then the settings."""

    def __init__(self, x: Tensor, mask: Tensor | None, *others: Any) -> None:
        self._kernel, self._heads, self._starting, self._transpose_bias, self._inf, eps = others[-6:]
        norm, self._to_bias, q, k, v, gate, self._to_out = in_pairs(others[:-6])
        if self._kernel == "torch":
            self._y = torch_norm(x, norm, eps)
        else:
            self._y = autocasted(layer_norm(x, x.shape[-1:], norm.weight, norm.bias, eps))
        self._mask = None if mask is None else self._by_row(mask[..., None]).transpose(-1, -2).unsqueeze(-2)
        self._to_qkvg = side_by_side(self._y.dtype, q, k, v, gate)

    def at_once(self) -> Tensor:
        *qkvg, pair_bias = project(self._y, *self._to_qkvg, self._to_pair_bias())
        return self._attend(qkvg, pair_bias, self._mask)

    def in_chunks(self, size: int) -> Tensor:
        y, mask = self._y, self._mask
        (pair_bias,) = project(y, self._to_pair_bias())
        axis, updates = -3 if self._starting else -2, []
        for index, rows in enumerate(y.split(size, axis)):
            rows_mask = None if mask is None else mask[..., index * size : (index + 1) * size, :, :, :]
            update = self._attend(list(project(rows.contiguous(), *self._to_qkvg)), pair_bias, rows_mask)
            if torch.is_grad_enabled():
                updates.append(update)
            else:  # nothing reads these rows of y again, so the result needs no memory of its own
                rows.copy_(update)
        return torch.cat(updates, axis) if updates else y

    def _to_pair_bias(self) -> Projection:
        (weight, bias), spare, dtype = self._to_bias, -self._heads % _ALIGNED_WIDTH, self._y.dtype
        return Projection(
            F.pad(weight, (0, 0, 0, spare)).to(dtype), None if bias is None else F.pad(bias, (0, spare)).to(dtype)
        )

    def _by_row(self, pairs: Tensor) -> Tensor:
        """`[*, I, J, C]` as `[*, row, token, C]`, and back."""
        return pairs if self._starting else pairs.transpose(-2, -3)

    def _attend(self, qkvg: list[Tensor], pair_bias: Tensor, mask: Tensor | None) -> Tensor:
        # Only views swap the axes. opkit's kernel reads them in place and writes in q's order, so every tensor and
        # gradient of either node lies in memory as y does.
        *qkv, gate = qkvg
        q, k, v = (self._by_row(part).unflatten(-1, (self._heads, -1)).transpose(-2, -3) for part in qkv)
        bias = self._by_row(pair_bias[..., : self._heads]).movedim(-1, -3).unsqueeze(-4)
        if self._transpose_bias:
            bias = bias.transpose(-1, -2)
        heads = self._by_row(KERNELS[self._kernel](q, k, v, bias, mask, self._inf).transpose(-2, -3).flatten(-2))
        gated = gate.sigmoid() * heads if self._kernel == "torch" else sigmoid_gate(gate, heads)
        return torch_linear(gated, self._to_out)


class TriangleAttentionStartingNode(TriangleAttention):
    """Pair (i, j) attends to the pairs (i, k). As in Protenix and OpenFold, it has its base's constructor."""


class TriangleAttentionEndingNode(TriangleAttention):
    """Pair (i, j) attends to the pairs (k, j)."""

    def __init__(self, c_in: int, c_hidden: int, no_heads: int, *, inf: float = 1e9, bias: bool = False) -> None:
        super().__init__(c_in, c_hidden, no_heads, False, inf, bias=bias)
