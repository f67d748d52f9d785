"""Scalar operations and reductions along a row. Equal nodes are one object, and each is simplified as it is made."""

import math
import operator
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

REDUCTIONS = frozenset(("sum", "mean", "variance", "max"))  # the variance is divided by the width
CONDITIONS = frozenset(("lt", "le", "eq", "ne", "and", "or", "not", "isnan", "isinf"))

Operand: TypeAlias = "Node | float"


@dataclass(frozen=True, eq=False)
class Node:
    """A leaf is a "tensor" or a "scalar" with its name as `value`, the "width", or a "constant"."""

    op: str
    args: tuple["Node", ...]
    value: Any
    varies: bool  # along the row. In an element-wise formula every tensor does.
    has_tensor: bool

    @property
    def is_condition(self) -> bool:
        return self.op in CONDITIONS

    def equals(self, number: float) -> bool:
        return self.op == "constant" and self.value == number

    def __add__(self, other: Operand) -> "Node":
        return make("add", self, other)

    def __radd__(self, other: Operand) -> "Node":
        return make("add", other, self)

    def __sub__(self, other: Operand) -> "Node":
        return make("sub", self, other)

    def __rsub__(self, other: Operand) -> "Node":
        return make("sub", other, self)

    def __mul__(self, other: Operand) -> "Node":
        return make("mul", self, other)

    def __rmul__(self, other: Operand) -> "Node":
        return make("mul", other, self)

    def __truediv__(self, other: Operand) -> "Node":
        return make("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Node":
        return make("div", other, self)

    def __pow__(self, other: Operand) -> "Node":
        return make("pow", self, other)

    def __neg__(self) -> "Node":
        return make("neg", self)

    def __lt__(self, other: Operand) -> "Node":
        return make("lt", self, other)

    def __le__(self, other: Operand) -> "Node":
        return make("le", self, other)

    def __gt__(self, other: Operand) -> "Node":
        return make("lt", other, self)

    def __ge__(self, other: Operand) -> "Node":
        return make("le", other, self)

    def __and__(self, other: "Node") -> "Node":
        return make("and", self, other)

    def __or__(self, other: "Node") -> "Node":
        return make("or", self, other)

    def __invert__(self) -> "Node":
        return make("not", self)


_nodes: WeakValueDictionary[object, Node] = WeakValueDictionary()
_lock = threading.Lock()


def _interned(op: str, args: tuple[Node, ...], value: Any, varies: bool, has_tensor: bool) -> Node:
    with _lock:
        return _nodes.setdefault((op, args, repr(value), varies), Node(op, args, value, varies, has_tensor))


def tensor(name: str, varies: bool = True) -> Node:
    return _interned("tensor", (), name, varies, True)


def scalar(name: str) -> Node:
    return _interned("scalar", (), name, False, False)


def as_node(operand: Operand) -> Node:
    return operand if isinstance(operand, Node) else _interned("constant", (), float(operand), False, False)


WIDTH = _interned("width", (), "width", False, False)
ZERO, ONE = as_node(0), as_node(1)


def make(op: str, *operands: Operand) -> Node:
    args = tuple(map(as_node, operands))
    if op not in ("and", "or", "not", "real"):  # elsewhere a condition counts as 0 or 1
        args = tuple(make("real", a) if a.is_condition and (op, i) != ("where", 0) else a for i, a in enumerate(args))
    if (simpler := _simplified(op, *args)) is not None:
        return as_node(simpler)
    varies = op not in REDUCTIONS and any(arg.varies for arg in args)
    return _interned(op, args, None, varies, any(arg.has_tensor for arg in args))


def where(condition: Node, chosen: Operand, other: Operand) -> Node:
    return make("where", condition, chosen, other)


_FOLDED: dict[str, Callable[..., float]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(math, name) for name in ("sqrt", "exp", "log")},
    "div": operator.truediv,
}


def _simplified(op: str, a: Node, b: Node = ZERO, c: Node = ZERO) -> "Operand | None":
    """No rule drops a factor or a term that may be infinite or NaN."""
    if op in _FOLDED and a.op == b.op == "constant":
        try:
            return _FOLDED[op](*(a.value, b.value)[: 1 + (op in ("add", "sub", "mul", "div"))])
        except (ArithmeticError, ValueError):
            return None
    if op in REDUCTIONS:
        return _reduced(op, a)
    match op:
        case "add" if a is ZERO or b is ZERO:
            return b if a is ZERO else a
        case "add" if a is b:
            return 2 * a
        case "add" if "neg" in (a.op, b.op):
            return a - b.args[0] if b.op == "neg" else b - a.args[0]
        case "add" if a.op == b.op == "mean" and b.args[0] is a.args[0] - a:  # a mean and its own rounding error
            return a
        case "sub" if b is ZERO or b.op == "neg":
            return a if b is ZERO else a + b.args[0]
        case "mul" | "div" if _is_unit(b):
            return a if b is ONE else -a
        case "mul" if _is_unit(a):
            return b if a is ONE else -b
        case "mul" | "div" if "neg" in (a.op, b.op):
            return -make(op, a.args[0], b) if a.op == "neg" else -make(op, a, b.args[0])
        case "div" if a.op == "sum" and b is WIDTH:
            return make("mean", a.args[0])
        case "neg" | "not" if a.op == op:
            return a.args[0]
        case "and" | "or" if a is b:
            return a
        case "where" if b is c:
            return b
        case "where" if b is ONE and c is ZERO:
            return make("real", a)
        case "where" if a.op == "not":
            return where(a.args[0], c, b)
        case "detach" if a.op == "detach" or not a.has_tensor:
            return a
        case "pow" if b.op == "constant":
            return _constant_power(a, b.value)
    return None


def _is_unit(node: Node) -> bool:
    return node.equals(1) or node.equals(-1)


def _constant_power(base: Node, exponent: float) -> "Operand | None":
    if exponent in (0.5, -0.5):
        return make("sqrt" if exponent > 0 else "rsqrt", base)
    if exponent in (-1, -2):
        return (1 / base) ** -exponent
    if exponent in (0, 1):
        return base if exponent else ONE
    if exponent in range(2, 9):
        return base * base ** (exponent - 1) if exponent % 2 else base ** (exponent / 2) * base ** (exponent / 2)
    return None


def _reduced(op: str, term: Node) -> "Operand | None":
    if not term.varies:
        return {"sum": term * WIDTH, "variance": term - term}.get(op, term)
    if op not in ("sum", "mean"):
        return None
    if term.op == "neg":
        return -make(op, term.args[0])
    left, right = (*term.args, ZERO)[:2] if term.args else (ZERO, ZERO)
    if term.op == "mul" and left is right and left.op == "sub" and left.args[1] is make("mean", left.args[0]):
        return make("variance", left.args[0]) * (WIDTH if op == "sum" else ONE)
    # A factor that is taken out need not be known before the reduction, which can then share a pass with others.
    if term.op in ("mul", "div") and not right.varies:
        return make(term.op, make(op, left), right)
    return left * make(op, right) if term.op == "mul" and not left.varies else None


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda node: False) -> list[Node]:
    """Every node that the roots read, each after its arguments. It does not look into those that `stop` picks."""
    done: dict[Node, None] = {}
    waiting = [(root, False) for root in reversed(list(roots))]
    while waiting:
        node, ready = waiting.pop()
        if ready or stop(node):
            done[node] = None
        elif node not in done:
            waiting += [(node, True), *((arg, False) for arg in reversed(node.args))]
    return list(done)


def rewritten(roots: Iterable[Node], change: Callable[[Node, Node], Node]) -> Mapping[Node, Node]:
    """Each node's new form. `change` gets the old node, and the same with new arguments."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        new[node] = change(node, make(node.op, *(new[arg] for arg in node.args)) if node.args else node)
    return new


def tensors_in(roots: Iterable[Node]) -> list[str]:
    return [node.value for node in ordered(roots) if node.op == "tensor"]
