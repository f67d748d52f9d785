"""The operations of a graph, in one table: each one's Python, its C++, and its derivative."""

import math
from collections.abc import Callable
from typing import NamedTuple

from opkit.backends.torch_versions import SHARES_TIES
from opkit.core.graph.nodes import WIDTH, Node, Operand, make, where


class Gated(NamedTuple):
    """A slope that counts only where `condition` holds. Elsewhere it stops even an infinite or NaN gradient."""

    condition: Node
    slope: Operand = 1.0


class Divided(NamedTuple):
    """A slope of 1 / `by`, which saves a product."""

    by: Node


Slope = Node | float | Gated | Divided | None


class Primitive(NamedTuple):
    python: str
    cxx: str
    slopes: Callable[..., Slope | tuple[Slope, ...]] | None = None  # from the result and the arguments; by default 0
    binds: int = 9  # in Python. The higher, the fewer parentheses it needs.
    takes_numbers: bool = False  # in Python, as long as one argument is a tensor


def _infix(sign: str, binds: int, slopes: Callable[..., tuple[Slope, ...]] | None = None) -> Primitive:
    return Primitive(f"{{}} {sign} {{}}", f"{{}} {sign} {{}}", slopes, binds, takes_numbers=True)


def _function(
    name: str, slopes: Callable[..., Slope | tuple[Slope, ...]] | None = None, cxx: str = "", count: int = 1
) -> Primitive:
    arguments = ", ".join(["{}"] * count)
    return Primitive(f"torch.{name}({arguments})", f"{cxx or name}({arguments})", slopes)


def _power_slopes(y: Node, base: Node, exponent: Node) -> tuple[Slope, ...]:
    by_base = exponent * base ** (exponent - 1)
    by_exponent: Slope = (growth := y * make("log", base))
    if base.op != "constant" or base.value == 0:
        by_exponent = Gated(make("ne", base, 0) | (exponent < 0), growth)
    return by_base if exponent.op == "constant" else Gated(make("ne", exponent, 0), by_base), by_exponent


def _extreme_slopes(first_loses: Node, second_loses: Node, a: Node, b: Node) -> tuple[Slope, ...]:
    share = where(make("eq", a, b), 0.5, 1)
    return Gated(~first_loses, share), Gated(~second_loses, share)


def _older_clamp_slopes(y: Node, x: Node, low: Node, high: Node) -> tuple[Slope, ...]:
    if high.equals(math.inf) or low.equals(-math.inf):
        return Gated(x >= low if high.equals(math.inf) else x <= high), Gated(x < low), Gated(x > high)
    return Gated((x >= low) & (x <= high)), Gated((x < low) & (low < high)), Gated((x > high) | (high < low))


def _clamp_slopes(y: Node, x: Node, low: Node, high: Node) -> tuple[Slope, ...]:
    no_low, no_high = low.equals(-math.inf), high.equals(math.inf)
    if not (low.has_tensor or high.has_tensor):
        return Gated(x > low if no_high else x < high if no_low else (x > low) & (x < high)), None, None
    if no_high:
        return *_extreme_slopes(x < low, x > low, x, low), None
    if no_low:
        by_x, by_high = _extreme_slopes(x > high, x < high, x, high)
        return by_x, None, by_high
    ties_low, ties_high = (make("eq", x, bound) & (low < high) for bound in (low, high))
    return (
        Gated(~((x < low) | (x > high)), where(ties_low | ties_high, 0.5, 1)),
        Gated(((x < low) & (low <= high)) | ties_low, where(ties_low, 0.5, 1)),
        Gated((x > high) | (high < low) | ties_high, where(ties_high, 0.5, 1)),
    )


def _angle_slopes(y: Node, a: Node, b: Node) -> tuple[Slope, ...]:
    square = a * a + b * b
    return Gated(make("ne", square, 0), b / square), Gated(make("ne", square, 0), -(a / square))


def _bell(x: Node) -> Node:
    return 2 / math.sqrt(math.pi) * make("exp", -(x * x))


def _shared_among_ties(y: Node, x: Node) -> Slope:
    return make("eq", x, y) / make("sum", make("real", make("eq", x, y)))


# At kinks and ties the slopes are torch's.
PRIMITIVES: dict[str, Primitive] = {
    "add": _infix("+", 5, lambda y, a, b: (1, 1)),
    "sub": _infix("-", 5, lambda y, a, b: (1, -1)),
    "mul": _infix("*", 6, lambda y, a, b: (b, a)),
    "div": _infix("/", 6, lambda y, a, b: (Divided(b), -(y / b))),
    "neg": Primitive("-{}", "-{}", lambda y, x: -1, 7, takes_numbers=True),
    "pow": Primitive("torch.pow({}, {})", "opkit::power({}, {})", _power_slopes, takes_numbers=True),
    "exp": _function("exp", lambda y, x: y),
    "expm1": _function("expm1", lambda y, x: y + 1),
    "log": _function("log", lambda y, x: Divided(x)),
    "log1p": _function("log1p", lambda y, x: Divided(x + 1)),
    "sqrt": _function("sqrt", lambda y, x: Divided(2 * y)),
    "rsqrt": _function("rsqrt", lambda y, x: -(0.5 * y**3)),
    "sin": _function("sin", lambda y, x: make("cos", x)),
    "cos": _function("cos", lambda y, x: -make("sin", x)),
    "tan": _function("tan", lambda y, x: 1 + y * y),
    "asin": _function("asin", lambda y, x: make("rsqrt", 1 - x * x)),
    "acos": _function("acos", lambda y, x: -make("rsqrt", 1 - x * x)),
    "atan": _function("atan", lambda y, x: Divided(1 + x * x)),
    "atan2": _function("atan2", _angle_slopes, count=2),
    "hypot": _function("hypot", lambda y, a, b: (a / y, b / y), count=2),
    "sinh": _function("sinh", lambda y, x: make("cosh", x)),
    "cosh": _function("cosh", lambda y, x: make("sinh", x)),
    "tanh": _function("tanh", lambda y, x: 1 - y * y),
    "asinh": _function("asinh", lambda y, x: make("rsqrt", x * x + 1)),
    "acosh": _function("acosh", lambda y, x: make("rsqrt", x * x - 1)),
    "atanh": _function("atanh", lambda y, x: Divided(1 - x * x)),
    "erf": _function("erf", lambda y, x: _bell(x)),
    "erfc": _function("erfc", lambda y, x: -_bell(x)),
    "erfinv": _function("erfinv", lambda y, x: math.sqrt(math.pi) / 2 * make("exp", y * y)),
    "sigmoid": _function("sigmoid", lambda y, x: y * (1 - y), "opkit::sigmoid"),
    "logsigmoid": _function("nn.functional.logsigmoid", lambda y, x: make("sigmoid", -x), "opkit::log_sigmoid"),
    "logaddexp": _function(
        "logaddexp", lambda y, a, b: (make("sigmoid", a - b), make("sigmoid", b - a)), "opkit::log_add_exp", 2
    ),
    "abs": _function("abs", lambda y, x: make("sign", x), "fabs"),
    "copysign": _function("copysign", lambda y, a, b: (Gated(make("ne", a, 0), y / a), None), count=2),
    "sign": _function("sign", cxx="opkit::sign"),
    "floor": _function("floor"),
    "ceil": _function("ceil"),
    "trunc": _function("trunc"),
    "round": _function("round", cxx="rint"),
    "floor_divide": _function("floor_divide", cxx="opkit::floor_divide", count=2),
    "fmod": _function("fmod", lambda y, a, b: (1, -make("trunc", a / b)), count=2),
    "maximum": _function("maximum", lambda y, a, b: _extreme_slopes(a < b, b < a, a, b), "opkit::maximum", 2),
    "minimum": _function("minimum", lambda y, a, b: _extreme_slopes(a > b, b > a, a, b), "opkit::minimum", 2),
    "clamp": _function("clamp", _clamp_slopes if SHARES_TIES else _older_clamp_slopes, "opkit::clamp", 3),
    "where": Primitive(
        "torch.where({}, {}, {})", "{} ? {} : {}", lambda y, c, a, b: (None, Gated(c), Gated(~c)), takes_numbers=True
    ),
    "lt": _infix("<", 2),
    "le": _infix("<=", 2),
    "eq": _infix("==", 2),
    "ne": _infix("!=", 2),
    "and": Primitive("{} & {}", "{} && {}", binds=3),
    "or": Primitive("{} | {}", "{} || {}", binds=3),
    "not": Primitive("~{}", "!{}", binds=7),
    "isnan": _function("isnan"),
    "isinf": _function("isinf"),
    "real": Primitive("{}.to({like}.dtype)", "T({})"),
    "detach": Primitive("{}.detach()", "{}"),
    "rounded": Primitive("rounded({})", "row.rounded({})", lambda y, x: 1),
    # Only kernels hold these, so they have no slopes.
    "stored_div": _function("div", cxx="opkit::stored_quotient", count=2),
    "stored_sin": _function("sin", cxx="opkit::stored_sin"),
    "stored_cos": _function("cos", cxx="opkit::stored_cos"),
    # The writer of C++ groups the reductions itself.
    "sum": Primitive("{}.sum(-1, keepdim=True)", "", lambda y, x: 1),
    "mean": Primitive("{}.mean(-1, keepdim=True)", "", lambda y, x: Divided(WIDTH)),
    "variance": Primitive(
        "({0} - {0}.mean(-1, keepdim=True)).square().mean(-1, keepdim=True)",
        "",
        lambda y, x: 2 / WIDTH * (x - make("mean", x)),
    ),
    "max": Primitive(  # torch refuses an empty row
        "{0}.amax(-1, keepdim=True) if {0}.shape[-1] else {0}.sum(-1, keepdim=True)", "", _shared_among_ties, binds=0
    ),
}
