"""The feed-forward layers of structure models."""

import torch
from torch import Tensor, nn

from opkit import relu, sigmoid_gate, swiglu, transition
from opkit.kernels.projections.launches import FUSED_WIDTHS, TILE
from opkit.nn.adaptive_norm import AdaptiveLayerNorm, after_norm
from opkit.nn.glue import masked_sum, normed, triple_swiglu
from opkit.nn.layer_inputs import as_factor, check_input
from opkit.nn.linears import Linears
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_layers import LecunLinear, ZeroLinear, check_sizes
from opkit.nn.parts import Parts, as_layer, nested
from opkit.nn.precision import product_dtype

_MOST_HIDDEN_VALUES = 2**25


def feed_forward(x: Tensor, mask: Tensor | None, parts: Parts, residual: bool = False) -> Tensor:
    """mask * update, plus x if `residual`. The parts are norm, up, out and, for SwiGLU, gate."""
    if mask is not None:
        update, dtype = feed_forward(x, None, parts), torch.promote_types(product_dtype(x), mask.dtype)
        factor = as_factor(mask, update)
        return masked_sum(x, factor, update) if residual else (update * factor).to(dtype)
    if not _suits_the_op(x, parts):
        update = after_its_norm(normed(x, parts["norm"]), parts)
        return x + update if residual else update
    norm, up, out = parts["norm"], parts["up"], parts["out"]
    weights = up.weight, out.weight, parts["gate"].weight if "gate" in parts else None
    return transition(x, norm.weight, norm.bias, *weights, up.bias, out.bias, eps=norm.eps, residual=residual)


def after_its_norm(y: Tensor, parts: Parts) -> Tensor:
    """The update from the normalized x, in torch's products."""
    linears = Linears(parts, product_dtype(y))
    up = linears.of("up", y)
    return linears.of("out", swiglu(linears.of("gate", y), up) if "gate" in parts else relu(up))


def _suits_the_op(x: Tensor, parts: Parts) -> bool:
    """Where it is not fused, the op has more launches and repeats a product in backward. But it bounds the memory."""
    if "gate" in parts and parts["gate"].bias is not None:  # the op has no such bias
        return False
    hidden, products = len(parts["up"].weight), product_dtype(x)
    sixteen_bits = products == (torch.float16 if x.dtype == torch.float16 else torch.bfloat16)
    is_fused = sixteen_bits and x.shape[-1] in FUSED_WIDTHS and hidden % TILE == 0
    return is_fused or (not torch.is_grad_enabled() and x.numel() // x.shape[-1] * hidden > _MOST_HIDDEN_VALUES)


def conditioned_feed_forward(x: Tensor, conditioning: Tensor, parts: Parts) -> Tensor:
    """The parts are an adaptive norm, up, out, output_gate, and gate or a Linear `third_and_gate` that gives two."""
    linears = Linears(parts, product_dtype(x))
    update = conditioned_update(x, conditioning, parts, linears)
    return sigmoid_gate(linears.of("output_gate", conditioning), update)


def conditioned_update(x: Tensor, conditioning: Tensor, parts: Parts, linears: Linears, at: str = "") -> Tensor:
    """The same before its output gate. `at` starts each of its roles."""
    y = after_norm(x, conditioning, parts, linears, f"{at}norm")
    if f"{at}gate" in parts:
        hidden = swiglu(linears.of(f"{at}gate", y), linears.of(f"{at}up", y))
    else:
        third, gate = linears.of(f"{at}third_and_gate", y).chunk(2, -1)
        hidden = triple_swiglu(gate, linears.of(f"{at}up", y), third)
    return linears.of(f"{at}out", hidden)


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
        """The update of a `[*, c_a]`, given s `[*, c_s]`. The leading axes of s broadcast to a's."""
        check_input(self, "a", a, self.c_a)
        check_input(self, "s", s, self.c_s, within=a.shape[:-1])
        return as_layer(conditioned_feed_forward, [a, s], self.parts())
