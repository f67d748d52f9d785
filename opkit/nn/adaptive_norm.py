"""The adaptive LayerNorm of diffusion transformers."""

import torch
from torch import Tensor, nn

from opkit.nn.glue import normed, scaled_norm
from opkit.nn.layer_inputs import check_input
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_layers import ZeroLinear, check_sizes
from opkit.nn.parts import Linears, Part, Parts, as_layer, within
from opkit.nn.precision import autocasted, product_dtype


def adaptive_norm(x: Tensor, conditioning: Tensor, parts: Parts, dtype: torch.dtype | None = None) -> Tensor:
    """The parts are norm, conditioning_norm, scale and shift. The result's dtype is by default what torch's gives."""
    y = normed(conditioning, parts["conditioning_norm"])
    # Without its bias, which the kernel adds, the scale shares one product with the shift.
    both = {"scale": Part(parts["scale"].weight, None), "shift": parts["shift"]}
    scale, shift = Linears(both, y.dtype, ("scale", "shift")).of(y, "scale", "shift")
    dtype = dtype or torch.promote_types(x.dtype, y.dtype)
    out: Tensor = scaled_norm(x, scale, parts["scale"].bias, shift, parts["norm"].eps, dtype)
    return out


def after_norm(x: Tensor, conditioning: Tensor | None, parts: Parts, role: str) -> Tensor:
    """x in the dtype of the products, after the plain or adaptive norm of this role if there is one."""
    if role in parts:
        return normed(x, parts[role])
    if conditioning is not None and (inner := within(parts, role)):
        return adaptive_norm(x, conditioning, inner, product_dtype(x))
    return autocasted(x)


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
        """a is `[*, c_a]`, and s `[*, c_s]`. Their leading axes broadcast."""
        check_input(self, "a", a, self.c_a)
        check_input(self, "s", s, self.c_s)
        return as_layer(adaptive_norm, [a, s], self.parts())
