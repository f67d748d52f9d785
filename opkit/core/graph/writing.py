"""What the writers of Python and C++ share: which values get a line and a name, and where parentheses go."""

import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from opkit.core.graph.nodes import Node, ordered
from opkit.core.graph.primitives import PRIMITIVES

ATOM, UNARY = 9, 7  # how tightly a name and a sign bind
_LONGEST = 72  # characters of an expression that is written into another
_LONGEST_LISTED = 32  # and of one among several results
_STEMS = {
    **dict.fromkeys(("add", "sub", "neg"), "term"),
    **dict.fromkeys(("lt", "le", "eq", "ne", "and", "or", "not", "isnan", "isinf"), "holds"),
    **{"mul": "product", "div": "ratio", "exp": "power", "pow": "power", "sum": "total", "max": "top", "abs": "size"},
    **{"sigmoid": "share", "sqrt": "root", "rsqrt": "scale", "where": "chosen", "real": "mask", "clamp": "clamped"},
    **{"mean": "mean", "variance": "variance", "stored_div": "ratio"},
}
_MIRRORED = {"lt": "{} > {}", "le": "{} >= {}"}


class Names:
    """Gives each value one name within a function: the formula's if it has one, and else one for its operation."""

    def __init__(self, wished: Mapping[Node, str], taken: Collection[str]) -> None:
        self.wished = {node: name for node, name in wished.items() if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)}
        self._taken, self._given = set(taken), dict[Node, str]()

    def of(self, node: Node) -> str:
        if node not in self._given:
            self._given[node] = self.fresh(self.wished.get(node) or self._stem(node), node in self.wished)
        return self._given[node]

    def _stem(self, node: Node) -> str:
        first = node.args[0]
        of = self.wished.get(first) if first.args else first.op == "tensor" and first.value
        if of and of.isidentifier() and node.op == "mul" and node.args[1] is first:
            return f"{of}_squared"
        if of and of.isidentifier() and len(node.args) == 1 and node.op not in ("real", "detach"):
            return f"{node.op.removeprefix('stored_')}_{of}"
        return _STEMS.get(node.op, "value")

    def fresh(self, stem: str, is_wished: bool = False) -> str:
        numbered = (f"{stem.rstrip('0123456789')}{number}" for number in itertools.count(2))
        promised = set(self.wished.values()) - ({stem} if is_wished else set())
        name = next(n for n in itertools.chain([stem], numbered) if n not in self._taken and n not in promised)
        self._taken.add(name)
        return name


class Block(ABC):
    """Straight-line code. `known` holds the text of the values that it can already use."""

    def __init__(self, names: Names, known: Mapping[Node, str]) -> None:
        self.names, self.lines = names, list[str]()
        self._texts = {node: (text, ATOM) for node, text in known.items()}

    def learn(self, node: Node, text: str) -> None:
        self._texts[node] = text, ATOM

    def write(self, roots: Sequence[Node], named: bool = False) -> list[str]:
        """Adds the lines that the roots need, and returns their expressions, or with `named` their names."""
        nodes = ordered(roots, self._texts.__contains__)
        uses = Counter(roots) + Counter(arg for node in nodes if node not in self._texts for arg in node.args)
        for node in nodes:
            if node in self._texts:
                continue
            if not node.args:
                text = self.leaf(node)
                self._texts[node] = text, UNARY if text.startswith("-") else ATOM
                continue
            text = self.expression(node)
            self._texts[node] = text, self.binds(node)
            if uses[node] > 1 or (named if node in roots else node in self.names.wished or len(text) > _LONGEST):
                self.give_name(node)
        for root in roots:
            if named and self._texts[root][1] < ATOM:  # it was written into another expression before
                self.give_name(root)
        return [self._texts[root][0] for root in roots]

    def write_listed(self, roots: Sequence[Node]) -> list[str]:
        """The same for results that will share a line."""
        for root, text in dict(zip(roots, self.write(roots), strict=True)).items():
            if len(roots) > 1 and root.args and len(text) > _LONGEST_LISTED and not text.isidentifier():
                self.give_name(root)
        return [self._texts[root][0] for root in roots]

    def give_name(self, node: Node) -> None:
        self.lines.append(self.assignment(node, self.names.of(node), self._texts[node][0]))
        self.learn(node, self.names.of(node))

    def operand(self, node: Node, least: int) -> str:
        """In parentheses, if it binds less tightly than `least`."""
        text, binds = self._texts[node]
        return f"({text})" if binds < least else text

    def operands(self, node: Node, template: str) -> list[str]:
        binds = self.binds(node)
        if binds == ATOM:
            return [self.operand(arg, ATOM if "}." in template else 0) for arg in node.args]
        # Nothing is regrouped, since floating-point arithmetic is not associative.
        first, *others = node.args
        chains = binds in (5, 6) or (node.op == first.op and node.op in ("and", "or"))
        return [self.operand(first, binds + (not chains)), *(self.operand(arg, binds + 1) for arg in others)]

    def filled(self, node: Node, template: str, texts: Sequence[str], **fields: str) -> str:
        if node.op in _MIRRORED and not node.args[0].has_tensor and node.args[1].op != "constant":
            return _MIRRORED[node.op].format(*reversed(texts))
        return template.format(*texts, **fields)

    def binds(self, node: Node) -> int:
        return PRIMITIVES[node.op].binds

    @abstractmethod
    def leaf(self, node: Node) -> str: ...

    @abstractmethod
    def expression(self, node: Node) -> str: ...

    @abstractmethod
    def assignment(self, node: Node, name: str, text: str) -> str: ...


def indented(lines: Sequence[str], spaces: int) -> list[str]:
    return [" " * spaces + line if line else line for line in lines]
