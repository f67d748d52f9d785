"""What a formula may call: torch's functions, by name, as graphs. Each takes torch's own parameters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from opkit.backends.torch_versions import SHARES_TIES
from opkit.core.graph.nodes import Node, Operand, as_node, make, where


class Refusal(BaseException):
    """Why a formula cannot be traced, and what to do. A formula's own `except Exception` must not hide it."""


def require(holds: bool, problem: str) -> None:
    if not holds:
        raise Refusal(problem)


def truth(x: Node) -> Node:
    return x if x.is_condition else make("ne", x, 0)


def _logical(combine: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    return lambda input, other: combine(truth(as_node(input)), truth(as_node(other)))


def _are_conditions(*operands: Operand) -> bool:
    return all(isinstance(each, Node) and each.is_condition for each in operands)


def _add(input: Node, other: Operand, alpha: Operand = 1) -> Node:
    return input | as_node(other) if _are_conditions(input, other) else input + as_node(alpha) * other


def _where(condition: Node, input: Operand, other: Operand) -> Node:
    chosen = where(truth(condition), input, other)
    return truth(chosen) if _are_conditions(input, other) else chosen


def _div(input: Node, other: Operand, rounding_mode: str | None = None) -> Node:
    require(rounding_mode in (None, "trunc", "floor"), 'rounding_mode must be None, "trunc" or "floor"')
    if rounding_mode == "floor":
        return make("floor_divide", input, other)
    return make("trunc", input / other) if rounding_mode else input / other


def _remainder(input: Node, other: Operand) -> Node:
    rest, other = make("fmod", input, other), as_node(other)
    return where(make("ne", rest, 0) & make("ne", rest < 0, other < 0), rest + other, rest)


def clamp(input: Node, min: "Operand | None" = None, max: "Operand | None" = None) -> Node:
    return make("clamp", input, -math.inf if min is None else min, math.inf if max is None else max)


def _ignoring_nan(extreme: str, first_wins: Node, input: Node, other: Node) -> Node:
    chosen = where(first_wins | make("isnan", other), input, other)
    return where(make("eq", input, other), make(extreme, input, other), chosen) if SHARES_TIES else chosen


def _hardtanh(input: Node, min_val: Operand = -1, max_val: Operand = 1) -> Node:
    return where(input <= min_val, min_val, where(input >= max_val, max_val, input))


def _elu(input: Node, alpha: Operand = 1) -> Node:
    return where(input <= 0, alpha * make("expm1", input), input)


def _softplus(input: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    return where(input * beta > threshold, input, -make("logsigmoid", -(input * beta)) / beta)


def _gelu(input: Node, approximate: str = "none") -> Node:
    require(approximate in ("none", "tanh"), 'approximate must be "none" or "tanh"')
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
    share = input if eps is None else where(input < eps, eps, where(input > 1 - eps, 1 - eps, input))
    return make("log", share) - make("log1p", -share)


def _lerp(input: Node, end: Node, weight: Operand) -> Node:
    """From the nearer end, so that both ends are exact."""
    early, late = input + weight * (end - input), end - (end - input) * (1 - weight)
    if isinstance(weight, Node):
        return where(make("abs", weight) < 0.5, early, late)
    return early if abs(weight) < 0.5 else late


def _sinc(input: Node) -> Node:
    """Near 0 the quotient's derivatives would cancel, so its series stands in."""
    angle = math.pi * input
    square, series = angle * angle, as_node(1)
    for order in (10, 8, 6, 4, 2):
        series = 1 - square * series * (1 / (order * (order + 1)))
    return where(square < 0.04, series, make("sin", angle) / angle)


def _times_log(input: Node, other: Operand, log: str = "log") -> Node:
    factor = make(log, other)
    return where(make("eq", input, 0) & ~_is_finite(factor) & ~make("isnan", other), 0, input * factor)


def _loss(formula: Callable[..., Node]) -> Callable[..., Node]:
    def loss(*args: Any, reduction: str = "mean", weight: "Node | None" = None, **options: Any) -> Node:
        require(reduction == "none", 'a loss needs reduction="none"; reduce it outside the formula')
        value = formula(*args, **{name: option for name, option in options.items() if option is not None})
        return value if weight is None else value * weight

    return loss


def _binary_cross_entropy(input: Node, target: Node, pos_weight: "Node | None" = None) -> Node:
    weight = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    return (1 - target) * input - weight * make("logsigmoid", input)


def _huber(input: Node, target: Node, delta: Operand = 1) -> Node:
    size = make("abs", gap := input - target)
    return where(size <= delta, 0.5 * (gap * gap), delta * (size - 0.5 * delta))


def _smooth_l1(input: Node, target: Node, beta: Operand = 1) -> Node:
    size = make("abs", gap := input - target)
    return where(size < beta, 0.5 * (gap * gap) / beta, size - 0.5 * beta)


def _cross_entropy_of_shares(input: Node, target: Node) -> Node:
    return (target - 1) * clamp(make("log1p", -input), -100) - target * clamp(make("log", input), -100)


def _kl_div(input: Node, target: Node, log_target: bool = False) -> Node:
    return make("exp", target) * (target - input) if log_target else _times_log(target, target) - target * input


def _primitive(name: str) -> Callable[..., Node]:
    return lambda input, other=None: make(name, input) if other is None else make(name, input, other)


_SAME_NAME = (
    "neg exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan atan2 hypot sinh cosh tanh asinh acosh atanh "
    "erf erfc erfinv sigmoid logaddexp abs copysign sign floor ceil trunc round floor_divide fmod maximum minimum "
    "lt le eq ne isnan isinf"
)

POINTWISE: dict[str, Callable[..., Operand]] = {
    **{name: _primitive(name) for name in _SAME_NAME.split()},
    "detach": lambda input: input if input.is_condition else make("detach", input),
    "add": _add,
    "mul": lambda input, other: input & other if _are_conditions(input, other) else input * other,
    "sub": lambda input, other, alpha=1: input - as_node(alpha) * other,
    "rsub": lambda input, other, alpha=1: other - alpha * input,
    "div": _div,
    "rdiv": lambda input, other: other / input,
    "pow": lambda input, exponent: make("pow", input, exponent),
    "rpow": lambda input, other: make("pow", other, input),
    "remainder": _remainder,
    "rmod": lambda input, other: _remainder(as_node(other), input),
    "rfloordiv": lambda input, other: make("floor_divide", other, input),
    "fmax": lambda input, other: _ignoring_nan("maximum", input >= other, input, other),
    "fmin": lambda input, other: _ignoring_nan("minimum", input <= other, input, other),
    "deg2rad": lambda input: input * (math.pi / 180),
    "rad2deg": lambda input: input * (180 / math.pi),
    "sinc": _sinc,
    "reciprocal": lambda input: 1 / input,
    "square": lambda input: input * input,
    "frac": lambda input: input - make("trunc", input),
    "exp2": lambda input: make("pow", 2, input),
    "log2": lambda input: make("log", input) * math.log2(math.e),
    "log10": lambda input: make("log", input) * math.log10(math.e),
    "xlogy": lambda input, other: _times_log(input, other),
    "xlog1py": lambda input, other: _times_log(input, other, "log1p"),
    "logit": _logit,
    "ndtr": _normal_cdf,
    "lerp": _lerp,
    "addcmul": lambda input, tensor1, tensor2, value=1: input + value * tensor1 * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2,
    "gt": lambda input, other: input > other,
    "ge": lambda input, other: input >= other,
    "isfinite": _is_finite,
    "isposinf": lambda input: make("eq", input, math.inf),
    "isneginf": lambda input: make("eq", input, -math.inf),
    "logical_and": _logical(Node.__and__),
    "logical_or": _logical(Node.__or__),
    "logical_xor": _logical(partial(make, "ne")),
    "logical_not": lambda input: ~truth(input),
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(mask, value, input),
    "clamp": clamp,
    "clamp_min": lambda input, min: clamp(input, min),
    "clamp_max": lambda input, max: clamp(input, None, max),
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
    "smooth_l1_loss": _loss(_smooth_l1),
    "binary_cross_entropy": _loss(_cross_entropy_of_shares),
    "kl_div": _loss(_kl_div),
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
    **{"absolute": "abs", "sgn": "sign", "clip": "clamp", "expit": "sigmoid", "fix": "trunc", "data": "detach"},
    **{"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne"},
    **{"sym_max": "maximum", "sym_min": "minimum"},
}
