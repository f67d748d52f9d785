"""The adaptive LayerNorm of diffusion transformers."""

import torch
from torch import Tensor, nn

from opkit.nn.glue import normed, scaled_norm
from opkit.nn.layer_inputs import check_input
from opkit.nn.linears import Linears
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_layers import ZeroLinear, check_sizes
from opkit.nn.parts import Parts, as_layer
from opkit.nn.precision import product_dtype


def adaptive_norm(x: Tensor, conditioning: Tensor, parts: Parts) -> Tensor:
    """The parts are norm, conditioning_norm, scale and shift. The result has the dtype that torch would give it."""
    linears = Linears(parts, product_dtype(conditioning))
    return _adapted(x, conditioning, parts, linears, "", torch.promote_types(x.dtype, linears.dtype))


def after_norm(x: Tensor, conditioning: Tensor | None, parts: Parts, linears: Linears, role: str) -> Tensor:
    """x in the dtype of the products, after the plain or adaptive norm of this role if there is one."""
    if role in parts:
        return normed(x, parts[role])
    if conditioning is not None and f"{role}.scale" in parts:
        return _adapted(x, conditioning, parts, linears, f"{role}.", linears.dtype)
    return x.to(linears.dtype)


def _adapted(x: Tensor, conditioning: Tensor, parts: Parts, linears: Linears, at: str, dtype: torch.dtype) -> Tensor:
    y = normed(conditioning, parts[f"{at}conditioning_norm"])
    scale, shift = linears.of(f"{at}scale", y), linears.of(f"{at}shift", y)
    out: Tensor = scaled_norm(x, scale, parts[f"{at}scale"].bias, shift, parts[f"{at}norm"].eps, dtype)
    return out


class AdaptiveLayerNorm(nn.Module):
    """With y = layernorm_s(s): sigmoid(linear_s(y)) * LN(a) + linear_nobias_s(y). It has Protenix's keys."""

    def __init__(self, c_a: int = 768, c_s: int = 384) -> None:
        super().__init__()
        self.c_a, self.c_s = c_a, c_s = check_sizes(self, c_a=c_a, c_s=c_s)
        self.layernorm_a = LayerNorm(c_a, elementwise_affine=False)
        self.layernorm_s = LayerNorm(c_s, bias=False)
        self.linear_s = ZeroLinear(c_s, c_a)
        self.linear_nobias_s = ZeroLinear(c_s, c_a, bias=False)

    def parts(self) -> Parts:
        norms = {"norm": self.layernorm_a, "conditioning_norm": self.layernorm_s}
        return {**norms, "scale": self.linear_s, "shift": self.linear_nobias_s}

    def forward(self, a: Tensor, s: Tensor) -> Tensor:
        """a is `[*, c_a]`, and s `[*, c_s]`. The leading axes of s broadcast to a's."""
        check_input(self, "a", a, self.c_a)
        check_input(self, "s", s, self.c_s, within=a.shape[:-1])
        return as_layer(adaptive_norm, [a, s], self.parts())
