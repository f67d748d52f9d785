"""Writes graphs as the functions of an op.cu, for the families' loops."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from opkit.core.graph.nodes import REDUCTIONS, WIDTH, ZERO, Node, as_node, make, ordered, rewritten, where
from opkit.core.graph.primitives import PRIMITIVES
from opkit.core.graph.tracing import Graph
from opkit.core.graph.writing import UNARY, Block, Names, indented

_KEYWORDS = (
    "alignas alignof and asm auto bool break case catch char class compl const constexpr continue decltype default "
    "delete do double else enum explicit export extern false float for friend goto if inline int long mutable "
    "namespace new noexcept not nullptr operator or private protected public register return short signed sizeof "
    "static struct switch template this throw true try typedef typeid typename union unsigned using virtual void "
    "volatile while xor assert NULL INFINITY NAN"
)
_RESERVED = frozenset((*_KEYWORDS.split(), "T", "e", "v", "row", "opkit", "variant", "Row", "Values", "fabs", "rint"))
_RESERVED |= {"pow", "linux", "unix", "threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize"}
_RESERVED |= {name for name, primitive in PRIMITIVES.items() if primitive.cxx.startswith(f"{name}(")}
HEADERS = {
    "formula": ("sign", "log_sigmoid", "log_add_exp", "floor_divide", "power"),
    "stored_maths": ("stored_quotient", "stored_sin", "stored_cos"),
}
# A small error in an argument of these stays small. Any other operation may have a jump, or an edge of its domain.
_FORGIVING = "add", "sub", "mul", "div", "neg", "where", "sum", "mean", "variance"
# Where C++ differs from Python. && and || count as equal, so that a mix of them gets parentheses.
_BINDS = {"where": 0, "and": 1, "or": 1}
_MOST_SUMS = 4  # in one reduction


def identifier(name: str) -> str:
    return f"{name}_" if name in _RESERVED else name


class _Cxx(Block):
    def __init__(self, names: Names, known: Mapping[Node, str], in_row: bool, integers: Collection[str]) -> None:
        super().__init__(names, known)
        self._in_row, self._integers = in_row, integers

    def leaf(self, node: Node) -> str:
        if node.op == "constant":
            return _constant(node.value)
        text = f"{'e' if node.varies else 'v'}.{node.value}" if self._in_row else identifier(node.value)
        return f"T({text})" if node is WIDTH or node.value in self._integers else text

    def expression(self, node: Node) -> str:
        template = (
            "opkit::stored_exp({})" if node.op == "exp" and self._in_row and node.varies else PRIMITIVES[node.op].cxx
        )
        if node.op == "pow" and node.args[1].has_tensor:  # torch has special cases only for a number as the exponent
            template = "pow({}, {})"
        texts = self.operands(node, template)
        if self.binds(node) < UNARY and node.op not in ("and", "or"):
            for index, other in ((-1, -2), (-2, -1)):  # beside a T, a small whole number converts exactly
                if _is_whole(node.args[index]) and node.args[other].op != "constant":
                    texts[index] = str(int(node.args[index].value))
        return self.filled(node, template, texts)

    def binds(self, node: Node) -> int:
        return _BINDS.get(node.op, super().binds(node))

    def assignment(self, node: Node, name: str, text: str) -> str:
        return f"const {'bool' if node.is_condition else 'T'} {name} = {text};"


def _is_whole(node: Node) -> bool:
    return node.op == "constant" and repr(node.value) != "-0.0" and abs(node.value) < 2**24 and node.value % 1 == 0


def _constant(number: float) -> str:
    if math.isnan(number):
        return "opkit::not_a_number<T>()"
    if math.isinf(number):
        return f"{'-' * (number < 0)}opkit::infinity<T>()"
    return f"T({int(number) if _is_whole(as_node(number)) else number!r})"


def _has_safe_reciprocal(node: Node) -> bool:
    """Whether it is never subnormal, as the width, a root, a count, or a sum of powers whose largest is 1."""
    is_count = node.op == "sum" and node.args[0].op == "real"
    return node is WIDTH or node.op == "sqrt" or is_count or _exponentials_of(node) is not None


def _exponentials_of(total: Node) -> Node | None:
    """x, if `total` is the sum of exp(x - max(x)), where an infinite maximum may count as 0."""
    if total.op == "sum" and total.args[0].op == "exp" and (shifted := total.args[0].args[0]).op == "sub":
        top = make("max", shifted.args[0])
        if shifted.args[1] in (top, where(make("isinf", top), ZERO, top)):
            return shifted.args[0]
    return None


def for_kernel(graph: Graph, known: Mapping[Node, Node] | None = None) -> Graph:
    """Without `detach`, with each of `known` replaced, and with cheaper divisions and waves where those are safe."""
    plain = rewritten(
        graph.results, lambda old, new: (known or {}).get(old) or (new.args[0] if new.op == "detach" else new)
    )
    nodes = ordered(plain[each] for each in graph.results)
    exact = set(ordered(arg for node in nodes if node.op not in _FORGIVING for arg in node.args))

    def cheaper(old: Node, new: Node) -> Node:
        if new.op == "div" and new.varies and not new.args[1].varies and _has_safe_reciprocal(old.args[1]):
            return new.args[0] * (1 / new.args[1])
        if new.op in ("div", "sin", "cos") and new.varies and old not in exact:
            return make(f"stored_{new.op}", *new.args)
        return new

    final = rewritten([plain[each] for each in graph.results], cheaper)
    names = {final[plain[node]]: name for node, name in graph.names.items() if plain.get(node) in final}
    return replace(graph, results=tuple(final[plain[each]] for each in graph.results), names=names)


def elementwise_body(graph: Graph, parameters: Collection[str], integers: Collection[str], several: str) -> list[str]:
    """`several` is the function that returns more than one value."""
    block = _Cxx(Names(graph.names, {*_RESERVED, *map(identifier, parameters)}), {}, False, integers)
    results = block.write_listed(graph.results)
    return [*block.lines, f"return {results[0] if len(results) == 1 else f'{several}({_listed(results)})'};"]


def _listed(texts: Sequence[str]) -> str:
    return ", ".join(texts)


class RowBody:
    """The lines of a row-wise `forward` or `backward`. `targets` says what each result sets, such as "e.y"."""

    def __init__(self, graph: Graph, targets: Sequence[str], integers: Collection[str]) -> None:
        self._names, self._integers = Names(graph.names, _RESERVED), integers
        self._outer, self.reductions = _Cxx(self._names, {}, True, integers), 0
        self._done: dict[Node, str] = {}
        waiting = [node for node in ordered(graph.results) if node.op in REDUCTIONS]
        while waiting := [node for node in waiting if node not in self._done]:
            self._reduce([node for node in waiting if self._is_ready(node)], waiting)
        results = list(zip(targets, graph.results, strict=True))
        per_row = {target: node for target, node in results if target.startswith("v.")}
        columns = {target: node for target, node in results if target.startswith("e.")}
        lines, column_texts = self._for_each_column(list(columns.values()))
        texts = self._outer.write(list(per_row.values()))
        self._outer.lines += map("{} = {};".format, per_row, texts)
        if columns:
            self._add("row.each(", [_lambda("auto& e", [*lines, *map("{} = {};".format, columns, column_texts)])], ");")
        self.lines = self._outer.lines

    def _is_ready(self, reduction: Node) -> bool:
        inner = ordered(reduction.args, self._done.__contains__)
        return all(node.op not in REDUCTIONS or node in self._done for node in inner)

    def _reduce(self, ready: list[Node], waiting: list[Node]) -> None:
        """Writes one reduction, which gives as many of the waiting values as it can."""
        totals = {_exponentials_of(node): node for node in waiting}
        if node := next((node for node in ready if node.op == "variance"), None):
            name = self._call("moments", "moments", node.args)
            self._learn({node: f"{name}.variance", make("mean", *node.args): f"{name}.mean"})
        elif node := next((node for node in ready if node.op == "max" and node.args[0] in totals), None):
            name, total = self._call("exponentials", "exponentials", node.args), totals[node.args[0]]
            # Where the formula subtracts an infinite maximum, its sum is NaN.
            spoilt = f"({name}.total + ({name}.top - {name}.top))" if total.args[0].args[0].args[1] is node else None
            self._learn({node: f"{name}.top", total: spoilt or f"{name}.total"})
        elif len(sums := [node for node in ready if node.op in ("sum", "mean")][:_MOST_SUMS]) > 1:
            kind = "means" if all(node.op == "mean" for node in sums) else "sums"
            name = self._call(kind, kind, [node.args[0] for node in sums])
            for index, node in enumerate(sums):
                self._learn({node: f"({name}[{index}] / T(v.width))" if node.op != kind[:-1] else f"{name}[{index}]"})
        else:
            node = ready[0]
            self._learn({node: self._call(self._names.of(node), node.op, node.args, is_named=True)})

    def _learn(self, texts: Mapping[Node, str]) -> None:
        for node, text in texts.items():
            if node not in self._done:
                self._done[node] = text
                self._outer.learn(node, text)

    def _call(self, stem: str, function: str, terms: Sequence[Node], is_named: bool = False) -> str:
        functions = []
        for term in terms:
            lines, (text,) = self._for_each_column([term])
            functions.append(_lambda("auto e", [*lines, f"return {text};"]))
        name = stem if is_named else self._names.fresh(stem)
        self._add(f"const auto {name} = row.{function}(", functions, ");")
        self.reductions += 1
        return name

    def _for_each_column(self, roots: Sequence[Node]) -> tuple[list[str], list[str]]:
        """What is the same for a whole row is worked out once, ahead of them."""
        fixed = [node for node in ordered(roots, lambda node: not node.varies) if node.args and not node.varies]
        known = dict(zip(fixed, self._outer.write(fixed, named=True), strict=True))
        inner = _Cxx(self._names, known, True, self._integers)
        texts = inner.write(roots)
        return inner.lines, texts

    def _add(self, start: str, functions: Sequence[list[str]], end: str) -> None:
        lines = [start]
        for index, function in enumerate(functions):
            lines[-1] += ", " * bool(index) + function[0]
            lines += function[1:]
        self._outer.lines += [*lines[:-1], lines[-1] + end]


def _lambda(parameter: str, lines: Sequence[str]) -> list[str]:
    if len(lines) == 1:
        return [f"[&]({parameter}) {{ {lines[0]} }}"]
    return [f"[&]({parameter}) {{", *indented(lines, 2), "}"]
