"""The pair half of a Pairformer block."""

import torch
from torch import Tensor, nn

from opkit.backends.torch_private import runs_only_forward
from opkit.core import reals
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_layers import LecunLinear, ZeroLinear, check_sizes, with_residual
from opkit.nn.parts import as_layer
from opkit.nn.precision import autocasted
from opkit.nn.transitions import after_its_norm, feed_forward
from opkit.nn.triangle_attention import TriangleAttention, TriangleAttentionEndingNode, TriangleAttentionStartingNode
from opkit.nn.triangle_multiplication import (
    TriangleMultiplicationIncoming,
    TriangleMultiplicationOutgoing,
    TriangleMultiplicativeUpdate,
)


class _Transition(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.layer_norm = LayerNorm(width)
        self.linear_gate = LecunLinear(width, hidden, bias=False)
        self.linear_up = LecunLinear(width, hidden, bias=False)
        self.linear_out = ZeroLinear(hidden, width, bias=False)

    def forward(self, z: Tensor, residual: bool = False) -> Tensor:
        linears = {"gate": self.linear_gate, "up": self.linear_up, "out": self.linear_out}
        if _may_skip_call(self.layer_norm, LayerNorm):
            out = as_layer(feed_forward, [z, None], {"norm": self.layer_norm, **linears}, residual)
            return out if residual else autocasted(out)
        update = as_layer(after_its_norm, [self.layer_norm(z)], linears)
        return z + update if residual else update


class PairBlock(nn.Module):
    """Five residual updates of z `[*, N, N, c_z]`: both multiplications, both attentions, and a SwiGLU transition.

    In training, `dropout` drops from the first four as AlphaFold does: all rows share a mask, or for the ending node
    all columns.
    """

    dropout = 0.0  # for a pickle that has none

    def __init__(
        self,
        c_z: int = 128,
        c_hidden_mul: int = 128,
        c_hidden_att: int = 32,
        no_heads: int = 4,
        expansion: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        c_z, c_hidden_mul, c_hidden_att, no_heads, expansion = check_sizes(
            self, c_z=c_z, c_hidden_mul=c_hidden_mul, c_hidden_att=c_hidden_att, no_heads=no_heads, expansion=expansion
        )
        self.dropout = reals(0, 1).accept(dropout, "PairBlock: dropout")
        self.tri_mul_out = TriangleMultiplicationOutgoing(c_z, c_hidden_mul)
        self.tri_mul_in = TriangleMultiplicationIncoming(c_z, c_hidden_mul)
        self.tri_att_start = TriangleAttentionStartingNode(c_z, c_hidden_att, no_heads)
        self.tri_att_end = TriangleAttentionEndingNode(c_z, c_hidden_att, no_heads)
        self.transition = _Transition(c_z, expansion * c_z)

    def forward(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        chunk_size: int | None = None,
        triangle_attention: str | None = None,
        triangle_multiplicative: str | None = None,
    ) -> Tensor:
        """`chunk_size` is the most rows that an attention or the transition works on at once."""
        if chunk_size is not None:
            (chunk_size,) = check_sizes(self, chunk_size=chunk_size)
        dropout = self.dropout if self.training else 0.0
        for multiplication in (self.tri_mul_out, self.tri_mul_in):
            if _may_skip_call(multiplication, TriangleMultiplicativeUpdate):
                z = multiplication.add_to(z, mask, dropout=dropout, kernel=triangle_multiplicative)
            else:
                update = multiplication(z, mask, triangle_multiplicative=triangle_multiplicative)
                z = with_residual(update, z, dropout, -3)
        for attention, axis in ((self.tri_att_start, -3), (self.tri_att_end, -2)):
            if _may_skip_call(attention, TriangleAttention):
                z = attention.add_to(
                    z, mask, dropout=dropout, shared_axis=axis, chunk_size=chunk_size, kernel=triangle_attention
                )
            else:
                z = with_residual(attention(z, mask, chunk_size, triangle_attention), z, dropout, axis)
        if chunk_size is None:
            return self._add_transition(z)
        return torch.cat([self._add_transition(rows) for rows in z.split(chunk_size, -3)], -3)

    def _add_transition(self, z: Tensor) -> Tensor:
        layer = self.transition
        out: Tensor = layer(z, residual=True) if _may_skip_call(layer, _Transition) else z + layer(z)
        return out


def _may_skip_call(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether calling the module would run this class's `forward` and nothing else."""
    return type(module).forward is kind.forward and runs_only_forward(module)
