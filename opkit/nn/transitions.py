"""The feed-forward layers of structure models."""

import torch
from torch import Tensor, nn

from opkit import relu, sigmoid_gate, swiglu, transition
from opkit.nn.adaptive_norm import AdaptiveLayerNorm, after_norm
from opkit.nn.glue import gated_sum, masked_sum, normed, triple_swiglu
from opkit.nn.layer_inputs import check_input
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_layers import LecunLinear, ZeroLinear, check_sizes
from opkit.nn.parts import Linears, Parts, as_layer, nested
from opkit.nn.precision import product_dtype

_FUSED_WIDTHS = 64, 128, 256  # of `opkit.transition`, for 16-bit products


def feed_forward(x: Tensor, mask: Tensor | None, parts: Parts, residual: bool = False) -> Tensor:
    """mask * update, plus x if `residual`. The parts are norm, up, out and, for SwiGLU, gate."""
    if mask is not None:
        update, factor = feed_forward(x, None, parts), mask[..., None]
        dtype = torch.promote_types(product_dtype(x), factor.dtype)
        factor = factor if factor.is_floating_point() else factor.to(update.dtype)
        return masked_sum(x, factor, update) if residual else (update * factor).to(dtype)
    # The op's backward repeats a product, which pays only where its kernels are fused.
    if torch.is_grad_enabled() and not (product_dtype(x).itemsize == 2 and x.shape[-1] in _FUSED_WIDTHS):
        y, inner = normed(x, parts["norm"]), ("gate", "up") if "gate" in parts else ("up",)
        linears = Linears(parts, y.dtype, inner, ("out",))
        (update,) = linears.of((swiglu if "gate" in parts else relu)(*linears.of(y, *inner)), "out")  # type: ignore[operator]
        return x + update if residual else update
    norm, up, out = parts["norm"], parts["up"], parts["out"]
    weights = up.weight, out.weight, parts["gate"].weight if "gate" in parts else None
    return transition(x, norm.weight, norm.bias, *weights, up.bias, out.bias, eps=norm.eps, residual=residual)


def conditioned_feed_forward(x: Tensor, conditioning: Tensor, parts: Parts, residual: bool = False) -> Tensor:
    """The parts are an adaptive norm, up, out, output_gate, and gate or a Linear `third_and_gate` that gives two."""
    y, inner = after_norm(x, conditioning, parts, "norm"), ("gate" if "gate" in parts else "third_and_gate", "up")
    linears = Linears(parts, y.dtype, inner, ("out",), ("output_gate",))
    gate, up = linears.of(y, *inner)
    hidden = swiglu(gate, up) if "gate" in parts else triple_swiglu(*reversed(gate.chunk(2, -1)), up)
    return gated_output(x if residual else None, hidden, conditioning, linears)


def gated_output(x: Tensor | None, hidden: Tensor, conditioning: Tensor, linears: Linears) -> Tensor:
    """sigmoid(output_gate(conditioning)) * out(hidden), plus x if there is one."""
    (update,), (gate,) = linears.of(hidden, "out"), linears.of(conditioning.to(hidden.dtype), "output_gate")
    return sigmoid_gate(gate, update) if x is None else gated_sum(x, gate, update)


class OutputGate(nn.Linear):
    """It starts nearly shut, whatever its input."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.bias, -2.0)


class Transition(nn.Module):
    """With y = layernorm1(x): linear_no_bias(silu(linear_no_bias_a(y)) * linear_no_bias_b(y)). It has Protenix's keys.

    The hidden width is `n * c_in`.
    """

    def __init__(self, c_in: int, n: int) -> None:
        super().__init__()
        self.c_in, self.n = c_in, n = check_sizes(self, c_in=c_in, n=n)
        self.layernorm1 = LayerNorm(c_in)
        self.linear_no_bias_a = LecunLinear(c_in, n * c_in, bias=False)
        self.linear_no_bias_b = LecunLinear(c_in, n * c_in, bias=False)
        self.linear_no_bias = ZeroLinear(n * c_in, c_in, bias=False)

    def parts(self) -> Parts:
        inner = {"gate": self.linear_no_bias_a, "up": self.linear_no_bias_b}
        return {"norm": self.layernorm1, **inner, "out": self.linear_no_bias}

    def forward(self, x: Tensor, *, residual: bool = False) -> Tensor:
        """The update of x `[*, c_in]`, in x's dtype. With `residual`, x is added in the same kernel."""
        check_input(self, "x", x, self.c_in)
        return as_layer(feed_forward, [x, None], self.parts(), residual).to(x.dtype)


class ConditionedTransition(nn.Module):
    """A SwiGLU layer on y = adaln(a, s), with the keys of Protenix's `ConditionedTransitionBlock`:

    sigmoid(linear_s(s)) * linear_nobias_b(silu(linear_nobias_a1(y)) * linear_nobias_a2(y))
    """

    def __init__(self, c_a: int, c_s: int, n: int = 2) -> None:
        super().__init__()
        self.c_a, self.c_s, self.n = c_a, c_s, n = check_sizes(self, c_a=c_a, c_s=c_s, n=n)
        self.adaln = AdaptiveLayerNorm(c_a, c_s)
        self.linear_nobias_a1 = LecunLinear(c_a, n * c_a, bias=False)
        self.linear_nobias_a2 = LecunLinear(c_a, n * c_a, bias=False)
        self.linear_nobias_b = LecunLinear(n * c_a, c_a, bias=False)
        self.linear_s = OutputGate(c_s, c_a)

    def parts(self) -> Parts:
        linears = {"gate": self.linear_nobias_a1, "up": self.linear_nobias_a2, "out": self.linear_nobias_b}
        return {**nested("norm", self.adaln.parts()), **linears, "output_gate": self.linear_s}

    def forward(self, a: Tensor, s: Tensor) -> Tensor:
        """The update of a `[*, c_a]`, given s `[*, c_s]`. Their leading axes broadcast."""
        check_input(self, "a", a, self.c_a)
        check_input(self, "s", s, self.c_s)
        return as_layer(conditioned_feed_forward, [a, s], self.parts())
