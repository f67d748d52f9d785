"""Triangle attention, with the constructors and state-dict keys of Protenix, RNAPro and OpenFold."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opkit import attention_inputs, gated_linear, norm_linear
from opkit.core import random_like, surely
from opkit.errors import InputError
from opkit.nn.attention_kernels import KERNELS, OWN_KERNELS
from opkit.nn.carrying import can_carry, inputs_carrying
from opkit.nn.norms import LayerNorm
from opkit.nn.one_node import as_one_node
from opkit.nn.pair_layers import (
    LecunLinear,
    ZeroLinear,
    check_pair,
    check_sizes,
    checked_dropout,
    torch_linear,
    torch_norm,
    with_residual,
)
from opkit.nn.plain_numbers import PlainNumbers
from opkit.nn.projections import Weights, in_pairs, weights_of
from opkit.nn.switches import ATTENTION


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
        update = self._compute(x, mask, chunk_size, ATTENTION.choose(triangle_attention), transpose_bias=False)
        return update.contiguous()  # callers view it, whatever the layout of x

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
        transpose_bias: bool = False,
    ) -> Tensor:
        """x + dropout(update), with one dropout mask for all places along `shared_axis` of x.

        With `transposed`, the update is the transpose of that of the transposed x and mask. This is how a block of
        Protenix or OpenFold makes an ending node of a starting one. OpenFold3's also sets `transpose_bias`, which swaps
        the two token axes of the pair bias.
        """
        kernel, dropout = ATTENTION.choose(kernel), checked_dropout(self, dropout, shared_axis)
        if dropout > 0 and (kernel == "torch" or chunk_size is not None or shared_axis not in (-3, -2)):
            update = self._compute(x, mask, chunk_size, kernel, transpose_bias, transposed)
            return with_residual(update, x, dropout, shared_axis)
        return self._compute(x, mask, chunk_size, kernel, transpose_bias, transposed, dropout, shared_axis)

    def _parts(self) -> Sequence[Any]:
        """The norm and the Linears. A patched module has them under its host's names."""
        mha = self.mha
        return self.layer_norm, self.linear, mha.linear_q, mha.linear_k, mha.linear_v, mha.linear_g, mha.linear_o

    def _compute(
        self,
        x: Tensor,
        mask: Tensor | None,
        chunk_size: int | None,
        kernel: str,
        transpose_bias: bool,
        transposed: bool = False,
        dropout: float | None = None,
        shared_axis: int = -3,
    ) -> Tensor:
        """The update, or with a number for `dropout` its sum with x."""
        norm, to_bias, *others = self._parts()
        weights = weights_of(norm, *others, to_bias)
        check_pair(self, "x", x, mask, weights[-2])
        if chunk_size is not None:
            (chunk_size,) = check_sizes(self, chunk_size=chunk_size)
        key = random_like(x.new_empty(())) if dropout else None
        tensors: list[Any] = [x, mask, key, *weights]
        starting = bool(self.starting) != bool(transposed)
        settings = kernel, self.no_heads, starting, transpose_bias, self.inf, norm.eps, dropout, shared_axis
        if chunk_size is not None and chunk_size < x.shape[-2]:
            return _Attending(*tensors, *settings).in_chunks(chunk_size)
        if kernel in OWN_KERNELS:
            return as_one_node(_attend_at_once, tensors, *settings)
        return _attend_at_once(*tensors, *settings)


def _attend_at_once(*arguments: Any) -> Tensor:
    return _Attending(*arguments).at_once()


class _Attending:
    """One call. It takes x, the mask, dropout's key, the parameters, and then the settings."""

    def __init__(self, x: Tensor, mask: Tensor | None, key: Tensor | None, *others: Any) -> None:
        self._norm, *self._to_qkvg, self._to_out, self._to_bias = in_pairs(others[:-8])
        self._kernel, self._heads, starting, self._transpose_bias, self._inf, self._eps, *adding = others[-8:]
        self._key, (self._dropout, shared_axis) = key, adding
        # One node on a transposed view is the other node on the tensor as it lies.
        self._swapped = surely(x.stride(-3) < x.stride(-2))
        self._x, self._starting = self._as_given(x), starting != self._swapped
        self._shared_axis = (-5 - shared_axis if self._swapped else shared_axis) if self._dropout else None
        self._mask = None if mask is None else (mask if starting else mask.mT)[..., None, None, :]

    def at_once(self) -> Tensor:
        *qkvg, pair_bias, x = self._projected(self._x, [*self._to_qkvg, self._to_bias])
        return self._as_given(self._attend(qkvg, pair_bias, self._mask, x))

    def in_chunks(self, size: int) -> Tensor:
        x, mask, axis, updates = self._x, self._mask, -3 if self._starting else -2, []
        if self._kernel == "torch":
            pair_bias, _ = self._projected(x, [self._to_bias])
        else:
            pair_bias = norm_linear(x, *self._norm, *self._to_bias, eps=self._eps)
        for index, rows in enumerate(x.split(size, axis)):
            first, count = index * size, rows.shape[axis]
            *qkvg, rows = self._projected(rows.contiguous(), self._to_qkvg)
            update = self._attend(qkvg, pair_bias, None if mask is None else mask.narrow(-4, first, count), rows)
            if torch.is_grad_enabled():
                updates.append(update)
            else:  # a `cat` would hold the result twice
                updates = updates or [update.new_empty(x.shape)]
                updates[0].narrow(axis, first, count).copy_(update)
        return self._as_given(torch.cat(updates, axis) if torch.is_grad_enabled() else updates[0])

    def _projected(self, x: Tensor, linears: Sequence[Weights]) -> Sequence[Tensor]:
        """Each Linear of the norm of x, and then x to add the update to."""
        if self._kernel == "torch":
            y = torch_norm(x, self._norm, self._eps)
            return *(torch_linear(y, linear) for linear in linears), x
        if self._dropout is not None and len(linears) == 5 and can_carry(x):
            return inputs_carrying(x, self._norm, linears, self._eps)
        weights, biases = [linear.weight for linear in linears], [linear.bias for linear in linears]
        return *attention_inputs(x, *self._norm, weights, biases, eps=self._eps), x

    def _as_given(self, pairs: Tensor) -> Tensor:
        return pairs.transpose(-2, -3) if self._swapped else pairs

    def _by_row(self, pairs: Tensor) -> Tensor:
        """`[*, I, J, C]` as `[*, row, token, C]`, and back."""
        return pairs if self._starting else pairs.transpose(-2, -3)

    def _attend(self, qkvg: list[Tensor], pair_bias: Tensor, mask: Tensor | None, x: Tensor) -> Tensor:
        # Only views swap the axes. opkit's kernel reads them in place and writes in q's order, so every tensor and
        # gradient of either node lies in memory as x does.
        *qkv, gate = qkvg
        q, k, v = (self._by_row(part).unflatten(-1, (self._heads, -1)).transpose(-2, -3) for part in qkv)
        bias = self._by_row(pair_bias).movedim(-1, -3).unsqueeze(-4)
        if self._transpose_bias:
            bias = bias.transpose(-1, -2)
        heads = self._by_row(KERNELS[self._kernel](q, k, v, bias, mask, self._inf).transpose(-2, -3).flatten(-2))
        residual = None if self._dropout is None else x
        if self._kernel == "torch":
            update = torch_linear(gate.sigmoid() * heads, self._to_out)
            return update if residual is None else residual + update
        dropout = self._dropout or 0.0
        return gated_linear(
            gate, heads, *self._to_out, residual, dropout=dropout, shared_dim=self._shared_axis, key=self._key
        )


class TriangleAttentionStartingNode(TriangleAttention):
    """Pair (i, j) attends to the pairs (i, k). As in Protenix and OpenFold, it has its base's constructor."""


class TriangleAttentionEndingNode(TriangleAttention):
    """Pair (i, j) attends to the pairs (k, j)."""

    def __init__(self, c_in: int, c_hidden: int, no_heads: int, *, inf: float = 1e9, bias: bool = False) -> None:
        super().__init__(c_in, c_hidden, no_heads, False, inf, bias=bias)
