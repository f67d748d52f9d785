"""`opkit.nn.PairBlock` and its attention in plain torch, or on cuEquivariance's two kernels, to compare them with."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from opkit.nn import PairBlock, TriangleAttention, TriangleAttentionStartingNode
from opkit.nn.libraries import call_cuequivariance
from opkit.nn.precision import product_dtype

_FP64_ROWS = 64


def randomize(module: nn.Module) -> None:
    """Give the gates and output projections, which start at zero, and the norms values that a wrong kernel shows in."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)


class PlainPairBlock(nn.Module):
    """It has the same sizes and keys, and random weights. No opkit kernel runs."""

    def __init__(self, *sizes: int) -> None:
        super().__init__()
        block = PairBlock(*sizes)
        randomize(block)
        self.tri_mul_out, self.tri_mul_in = block.tri_mul_out, block.tri_mul_in
        self.tri_att_start, self.tri_att_end = block.tri_att_start, block.tri_att_end
        self.transition = block.transition
        self.kernels = "torch"  # or "cuequivariance"

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        for multiplication in (self.tri_mul_out, self.tri_mul_in):
            z = z + _run(partial(multiplication, triangle_multiplicative=self.kernels), z, mask)
        z = z + _run(partial(_attention, self.tri_att_start, self.kernels), z, mask)
        z = z + _run(partial(_attention, self.tri_att_end, self.kernels), z.transpose(1, 2), mask.mT).transpose(1, 2)
        return z + _run(self._transition, z)

    def _transition(self, z: Tensor) -> Tensor:
        module = self.transition
        y = _normed(z, module.layer_norm)
        out: Tensor = module.linear_out(F.silu(module.linear_gate(y)) * module.linear_up(y))
        return out


class PlainAttentionNode(nn.Module):
    """z plus a starting node's update. It has the keys of `AttentionNode`, and random weights."""

    def __init__(self, c_in: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.node = TriangleAttentionStartingNode(c_in, c_hidden, no_heads)
        randomize(self.node)
        self.kernels = "torch"  # or "cuequivariance"

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        return z + _attention(self.node, self.kernels, z, mask)


class AttentionNode(nn.Module):
    """The same on opkit's kernels."""

    def __init__(self, c_in: int, c_hidden: int, no_heads: int) -> None:
        super().__init__()
        self.node = TriangleAttentionStartingNode(c_in, c_hidden, no_heads)

    def forward(self, z: Tensor, mask: Tensor) -> Tensor:
        return self.node.add_to(z, mask)


def _attention(module: TriangleAttention, kernels: str, z: Tensor, mask: Tensor) -> Tensor:
    y, mha = _normed(z, module.layer_norm), module.mha
    linears = mha.linear_q, mha.linear_k, mha.linear_v
    q, k, v = (linear(y).unflatten(3, (module.no_heads, -1)).transpose(2, 3) for linear in linears)
    bias, kept = module.linear(y).permute(0, 3, 1, 2)[:, None].contiguous(), mask.bool()[:, :, None, None]
    if kernels == "cuequivariance":
        heads = call_cuequivariance("triangle_attention", q, k, v, bias.float(), mask=kept.contiguous())
    elif z.dtype == torch.float64:
        chunks = zip(*(tensor.split(_FP64_ROWS, 1) for tensor in (q, k, v, kept)), strict=True)
        heads = torch.cat([_run(_attend, *chunk, bias) for chunk in chunks], 1)
    else:
        heads = _attend(q, k, v, kept, bias)
    out: Tensor = mha.linear_o(mha.linear_g(y).sigmoid() * heads.transpose(2, 3).flatten(3))
    return out


def _run(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """The fp64 copy, which results are checked against, fits a GPU only if its backward recomputes. It is not timed."""
    if tensors[0].dtype == torch.float64 and torch.is_grad_enabled():
        out: Tensor = checkpoint(function, *tensors, use_reentrant=False)
        return out
    return function(*tensors)


def _normed(z: Tensor, norm: nn.LayerNorm) -> Tensor:
    # Cast once: autocast would make, and keep, a copy for each Linear.
    return F.layer_norm(z, norm.normalized_shape, norm.weight, norm.bias, norm.eps).to(product_dtype(z))


def _attend(q: Tensor, k: Tensor, v: Tensor, kept: Tensor, bias: Tensor) -> Tensor:
    logits = torch.where(kept, (q * q.shape[-1] ** -0.5) @ k.mT + bias, -1e9)
    return logits.softmax(-1, dtype=v.dtype) @ v  # autocast would keep the scores in fp32
