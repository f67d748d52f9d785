"""What a formula may call: torch's functions, by name, as graphs. Each takes torch's own parameters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from opkit.core.graph.nodes import Node, Operand, as_node, make, where


class Refusal(Exception):
    """Why a formula cannot be traced, and what to do."""


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise Refusal(problem)


def _truth(x: Node) -> Node:
    return x if x.is_condition else make("ne", x, 0)


def _logical(combine: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    return lambda input, other: combine(_truth(as_node(input)), _truth(as_node(other)))


def _add(input: Node, other: Operand, alpha: Operand = 1) -> Node:
    both_conditions = all(isinstance(each, Node) and each.is_condition for each in (input, other))
    return input | as_node(other) if both_conditions else input + as_node(alpha) * other


def _div(input: Node, other: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return make("floor_divide", input, other)
    return make("trunc", input / other) if rounding_mode else input / other


def _remainder(input: Node, other: Operand) -> Node:
    rest, other = make("fmod", input, other), as_node(other)
    return where(make("ne", rest, 0) & make("ne", rest < 0, other < 0), rest + other, rest)


def _clamp(input: Node, min: "Operand | None" = None, max: "Operand | None" = None) -> Node:
    return make("clamp", input, -math.inf if min is None else min, math.inf if max is None else max)


def _hardtanh(input: Node, min_val: Operand = -1, max_val: Operand = 1) -> Node:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def _elu(input: Node, alpha: Operand = 1) -> Node:
    return where(input <= 0, alpha * make("expm1", input), input)


def _softplus(input: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    return where(input * beta > threshold, input, -make("logsigmoid", -(input * beta)) / beta)


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        return input * make("sigmoid", math.sqrt(8 / math.pi) * (input + 0.044715 * input**3))
    return input * _normal_cdf(input)


def _normal_cdf(input: Node) -> Node:
    return 0.5 + 0.5 * make("erf", input * math.sqrt(0.5))


def _is_finite(input: Node) -> Node:
    return make("abs", input) < math.inf


def _nan_to_num(
    input: Node, nan: Operand = 0, posinf: "Operand | None" = None, neginf: "Operand | None" = None
) -> Node:
    if posinf is None or neginf is None:
        raise Refusal("nan_to_num needs posinf= and neginf=, whose defaults depend on the dtype")
    return where(_is_finite(input), input, where(input > 0, posinf, where(input < 0, neginf, nan)))


def _logit(input: Node, eps: "Operand | None" = None) -> Node:
    share = input if eps is None else _clamp(input, eps, 1 - eps)
    return make("log", share / (1 - share))


def _loss(formula: Callable[..., Node]) -> Callable[..., Node]:
    def loss(*args: Any, reduction: str = "mean", weight: "Node | None" = None, **options: Any) -> Node:
        _require(reduction == "none", 'a loss needs reduction="none"; reduce it outside the formula')
        value = formula(*args, **{name: option for name, option in options.items() if option is not None})
        return value if weight is None else value * weight

    return loss


def _binary_cross_entropy(input: Node, target: Node, pos_weight: "Node | None" = None) -> Node:
    weight = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    return (1 - target) * input - weight * make("logsigmoid", input)


def _huber(input: Node, target: Node, delta: Operand = 1) -> Node:
    size = make("abs", gap := input - target)
    return where(size <= delta, 0.5 * (gap * gap), delta * (size - 0.5 * delta))


def _primitive(name: str) -> Callable[..., Node]:
    return lambda input, other=None: make(name, input) if other is None else make(name, input, other)


_SAME_NAME = (
    "mul neg exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan atan2 hypot sinh cosh tanh asinh acosh atanh "
    "erf erfc erfinv sigmoid logaddexp abs copysign sign floor ceil trunc round floor_divide fmod maximum minimum "
    "lt le eq ne isnan isinf detach"
)

POINTWISE: dict[str, Callable[..., Operand]] = {
    **{name: _primitive(name) for name in _SAME_NAME.split()},
    "add": _add,
    "sub": lambda input, other, alpha=1: input - as_node(alpha) * other,
    "rsub": lambda input, other: other - input,
    "div": _div,
    "rdiv": lambda input, other: other / input,
    "pow": lambda input, exponent: make("pow", input, exponent),
    "rpow": lambda input, other: make("pow", other, input),
    "remainder": _remainder,
    "reciprocal": lambda input: 1 / input,
    "square": lambda input: input * input,
    "frac": lambda input: input - make("trunc", input),
    "exp2": lambda input: make("pow", 2, input),
    "log2": lambda input: make("log", input) * math.log2(math.e),
    "log10": lambda input: make("log", input) * math.log10(math.e),
    "xlogy": lambda input, other: where(make("eq", input, 0) & (other <= 0), 0, input * make("log", other)),
    "logit": _logit,
    "ndtr": _normal_cdf,
    "lerp": lambda input, end, weight: input + weight * (end - input),
    "addcmul": lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2,
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "isfinite": _is_finite,
    "logical_and": _logical(Node.__and__),
    "logical_or": _logical(Node.__or__),
    "logical_xor": _logical(partial(make, "ne")),
    "logical_not": lambda input: ~_truth(input),
    "where": lambda condition, input, other: where(_truth(condition), input, other),
    "masked_fill": lambda input, mask, value: where(_truth(mask), value, input),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "nan_to_num": _nan_to_num,
    "clone": lambda input: input,
    "zeros_like": lambda input: 0,
    "ones_like": lambda input: 1,
    "full_like": lambda input, fill_value: fill_value,
    "relu": lambda input: where(input <= 0, 0, input),
    "relu6": lambda input: _hardtanh(input, 0, 6),
    "leaky_relu": lambda input, negative_slope=0.01: where(input > 0, input, input * negative_slope),
    "threshold": lambda input, threshold, value: where(input <= threshold, value, input),
    "hardtanh": _hardtanh,
    "hardsigmoid": lambda input: _hardtanh(input + 3, 0, 6) / 6,
    "hardswish": lambda input: input * _hardtanh(input + 3, 0, 6) / 6,
    "hardshrink": lambda input, lambd=0.5: where(make("abs", input) <= lambd, 0, input),
    "softshrink": lambda input, lambd=0.5: where(make("abs", input) <= lambd, 0, input - make("sign", input) * lambd),
    "elu": _elu,
    "celu": lambda input, alpha=1: where(input <= 0, alpha * make("expm1", input / alpha), input),
    "selu": lambda input: 1.0507009873554805 * _elu(input, 1.6732632423543772),
    "silu": lambda input: input * make("sigmoid", input),
    "gelu": _gelu,
    "softplus": _softplus,
    "mish": lambda input: input * make("tanh", -make("logsigmoid", -input)),
    "log_sigmoid": lambda input: make("logsigmoid", input),
    "softsign": lambda input: input / (make("abs", input) + 1),
    "tanhshrink": lambda input: input - make("tanh", input),
    "binary_cross_entropy_with_logits": _loss(_binary_cross_entropy),
    "mse_loss": _loss(lambda input, target: (input - target) ** 2),
    "l1_loss": _loss(lambda input, target: make("abs", input - target)),
    "huber_loss": _loss(_huber),
}

SYNONYMS = {
    "radd": "add",
    **dict.fromkeys(("rmul", "multiply"), "mul"),
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    **dict.fromkeys(("contiguous", "pos", "positive"), "clone"),
    **dict.fromkeys(("and", "bitwise_and"), "logical_and"),
    **dict.fromkeys(("or", "bitwise_or"), "logical_or"),
    **dict.fromkeys(("xor", "bitwise_xor"), "logical_xor"),
    **dict.fromkeys(("invert", "bitwise_not"), "logical_not"),
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"rtruediv": "rdiv", "floordiv": "floor_divide", "mod": "remainder", "subtract": "sub", "negative": "neg"},
    **{
        "absolute": "abs",
        "sgn": "sign",
        "clip": "clamp",
        "expit": "sigmoid",
        "sym_max": "maximum",
        "sym_min": "minimum",
    },
}


class Row:
    """The functions along the last axis, for a tensor with `width` columns. The tracer has checked the axis."""

    REDUCING = frozenset(("sum", "mean", "var", "std", "amax", "amin", "norm", "vector_norm", "logsumexp"))
    SPREADING = frozenset(("softmax", "log_softmax", "softmin", "normalize"))
    NORMS = frozenset(("layer_norm", "rms_norm"))

    def __init__(self, width: Node) -> None:
        self._width = width

    def sum(self, input: Node) -> Node:
        return make("sum", input) if input.varies else input * self._width

    def mean(self, input: Node) -> Node:
        return make("mean", input)

    def var(self, input: Node, unbiased: bool | None = None, correction: "Operand | None" = None) -> Node:
        lost = as_node(float(unbiased is not False) if correction is None else correction)
        variance = make("variance", input)
        return variance if lost.equals(0) else variance * self._width / _clamp(self._width - lost, 0)

    def std(self, input: Node, **options: Any) -> Node:
        return _root(self.var(input, **options))

    def amax(self, input: Node) -> Node:
        return make("max", input)

    def amin(self, input: Node) -> Node:
        return -make("max", -input)

    def norm(self, input: Node, p: Any = 2) -> Node:
        _require(not isinstance(p, Node) and p != 0, "a norm's order must be a constant other than 0")
        if p in (2, "fro", None):
            return _root(self.sum(input * input))
        size = make("abs", input)
        if math.isinf(p):
            return self.amax(size) if p > 0 else self.amin(size)
        total = self.sum(size**p)
        return total if p == 1 else where(make("eq", total, 0), 0, total ** (1 / p))

    def vector_norm(self, input: Node, ord: Any = 2) -> Node:
        return self.norm(input, ord)

    def logsumexp(self, input: Node) -> Node:
        top = make("detach", self.amax(input))
        shift = where(make("isinf", top), 0, top)
        return shift + make("log", self.sum(make("exp", input - shift)))

    def softmax(self, input: Node) -> Node:
        powers = make("exp", input - make("detach", self.amax(input)))
        return powers / self.sum(powers)

    def softmin(self, input: Node) -> Node:
        return self.softmax(-input)

    def log_softmax(self, input: Node) -> Node:
        shifted = input - make("detach", self.amax(input))
        return shifted - make("log", self.sum(make("exp", shifted)))

    def normalize(self, input: Node, p: Any = 2, eps: Operand = 1e-12) -> Node:
        return input / _clamp(self.norm(input, p), eps)

    def layer_norm(
        self, input: Node, weight: "Node | None" = None, bias: "Node | None" = None, eps: Operand = 1e-5
    ) -> Node:
        normed = (input - make("mean", input)) * make("rsqrt", make("variance", input) + eps)
        return normed * (1 if weight is None else weight) + (0 if bias is None else bias)

    def rms_norm(self, input: Node, weight: "Node | None" = None, eps: "Operand | None" = None) -> Node:
        if eps is None:
            raise Refusal("rms_norm needs eps=, whose default depends on the dtype")
        return input * make("rsqrt", make("mean", input * input) + eps) * (1 if weight is None else weight)


def _root(square: Node) -> Node:
    """With the slope 0 at 0, as torch's norms have."""
    return where(make("eq", square, 0), 0, make("sqrt", square))
