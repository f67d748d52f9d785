"""A transformer block whose norms, biases, GELU and residual sums take as few passes over memory as they can."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opkit import add, add_bias, add_bias_layer_norm, bias_gelu, split_bf16x3
from opkit.errors import InputError, InputTypeError
from opkit.kernels.products import unrounded_mm
from opkit.nn.norms import LayerNorm
from opkit.nn.plain_numbers import PlainNumbers, plain
from opkit.nn.qkv import project_qkv


class _Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_attn = nn.Linear(width, 3 * width)
        self.c_proj = nn.Linear(width, width)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(f"{prefix}bias", None)  # minGPT's causal mask; torch hands over a copy of the caller's dict
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.c_fc = nn.Linear(width, 4 * width)
        self.c_proj = nn.Linear(4 * width, width)


class GPTBlock(PlainNumbers):
    """minGPT's block, from `[batch, tokens, n_embd]` to the same:

        x = x + drop(attn.c_proj(causal_attention(attn.c_attn(ln_1(x)))))
        x = x + drop(mlp.c_proj(gelu_tanh(mlp.c_fc(ln_2(x)))))

    `precision="bf16x3"` is for fp32 inference: each Linear becomes one bf16 product, with about 16 bits of precision.
    """

    def __init__(
        self,
        n_embd: int,
        n_head: int,
        attn_pdrop: float,
        resid_pdrop: float,
        max_seqlen: int,
        *,
        precision: Literal["bf16x3"] | None = None,
    ) -> None:
        super().__init__()
        n_embd, n_head = plain(n_embd), plain(n_head)
        if n_embd < 1 or n_head < 1 or n_embd % n_head:
            raise InputError(f"GPTBlock: n_embd={n_embd} must be a positive multiple of n_head={n_head}")
        if not (0 <= attn_pdrop <= 1 and 0 <= resid_pdrop <= 1):
            raise InputError(f"GPTBlock: attn_pdrop={attn_pdrop} and resid_pdrop={resid_pdrop} must lie in [0, 1]")
        self.n_embd, self.n_head, self.max_seqlen = n_embd, n_head, max_seqlen
        self.attn_pdrop, self.resid_pdrop = attn_pdrop, resid_pdrop
        self.precision = precision
        self._check_precision()
        # In minGPT's order, so that one seed gives the same weights.
        self.ln_1 = LayerNorm(n_embd)
        self.attn = _Attention(n_embd)
        self.ln_2 = LayerNorm(n_embd)
        self.mlp = _MLP(n_embd)

    def extra_repr(self) -> str:
        names = "n_head", "attn_pdrop", "resid_pdrop", "max_seqlen", "precision"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 3 or x.shape[1] > self.max_seqlen or x.shape[2] != self.n_embd:
            wanted = f"(batch, at most {self.max_seqlen} tokens, {self.n_embd})"
            raise InputError(f"GPTBlock: x has the shape {tuple(x.shape)}, and must be {wanted}")
        if self.precision is not None:
            self._check_bf16x3(x)
            return self._forward_bf16x3(x)
        # Three Linears leave their biases to the fused op that follows, whose backward sums their gradients for free.
        attn, mlp = self.attn, self.mlp
        heads = self._attend(*project_qkv(self.ln_1(x), attn.c_attn.weight, attn.c_attn.bias))
        x, normed = self._add_and_norm(x, *self._residual_terms(heads, attn.c_proj))
        hidden = bias_gelu(*_product_and_bias(normed, mlp.c_fc))
        return add_bias(x, *self._residual_terms(hidden, mlp.c_proj))

    def _attend(self, *qkv: Tensor) -> Tensor:
        # SDPA's fused kernels read these views in place, and their output keeps the heads of a token side by side.
        q, k, v = (part.unflatten(2, (self.n_head, -1)).transpose(1, 2) for part in qkv)
        dropout = self.attn_pdrop if self.training else 0.0
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True).transpose(1, 2).flatten(2)

    def _residual_terms(self, x: Tensor, linear: nn.Linear) -> tuple[Tensor, Tensor]:
        """A tensor and a bias that add up to drop(linear(x))."""
        if not self.training or self.resid_pdrop == 0:
            return _product_and_bias(x, linear)
        dropped = F.dropout(F.linear(x, linear.weight, linear.bias), self.resid_pdrop)
        return dropped, dropped.new_zeros(self.n_embd)

    def _add_and_norm(self, x: Tensor, y: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        return add_bias_layer_norm(x, y, bias, self.ln_2.weight, self.ln_2.bias, self.ln_2.eps)

    def _forward_bf16x3(self, x: Tensor) -> Tensor:
        attn, mlp = self.attn, self.mlp
        q, k, v = _split_product(split_bf16x3(self.ln_1(x)), attn.c_attn).chunk(3, -1)
        # Only q's bias needs a pass. k's shifts all of a query's logits alike, which softmax ignores, and v's comes
        # through attention unchanged, since a query's weights sum to 1.
        q_bias, _, v_bias = attn.c_attn.bias.chunk(3)
        heads = split_bf16x3(self._attend(add(q, q_bias), k, v), v_bias)
        del q, k, v  # before the MLP, where memory peaks
        x, normed = self._add_and_norm(x, _split_product(heads, attn.c_proj), attn.c_proj.bias)
        del heads
        hidden = split_bf16x3(_split_product(split_bf16x3(normed), mlp.c_fc), mlp.c_fc.bias, activation="gelu_tanh")
        return add_bias(x, _split_product(hidden, mlp.c_proj), mlp.c_proj.bias)

    def _check_precision(self) -> None:
        if self.precision not in (None, "bf16x3"):
            raise InputError(f'GPTBlock: precision must be None or "bf16x3", not {self.precision!r}')

    def _check_bf16x3(self, x: Tensor) -> None:
        self._check_precision()  # the attribute may have been set since
        mode, tensors = 'GPTBlock: precision="bf16x3"', [x, *self.parameters()]
        for tensor in tensors:
            if tensor.dtype != torch.float32:
                raise InputTypeError(f"{mode} needs float32 input and parameters, not {tensor.dtype}")
        if x.device.type != "meta" and torch.is_autocast_enabled(x.device.type):
            raise InputError(f"{mode} is for float32, so it cannot run under autocast")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            raise InputError(f"{mode} gives no gradients: call it under torch.no_grad(), or set precision=None")
        if self.training and (self.attn_pdrop or self.resid_pdrop):
            raise InputError(f"{mode} has no dropout: call eval() first, or set precision=None")


def _product_and_bias(x: Tensor, linear: nn.Linear) -> tuple[Tensor, Tensor]:
    product = F.linear(x, linear.weight)
    return product, linear.bias.to(product.dtype)  # under autocast, an fp32 bias would promote the sum


def _split_product(split: Tensor, linear: nn.Linear) -> Tensor:
    """The Linear without its bias, in fp32. Its weight is split on each call: no test for a change is watertight."""
    left, right = split.flatten(0, -2), split_bf16x3(linear.weight, side="right").T
    return unrounded_mm(left, right).view(*split.shape[:-1], linear.out_features)
