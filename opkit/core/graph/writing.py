"""What the writers of Python and C++ share: which values get a line and a name, and where parentheses go."""

import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from opkit.core.graph.nodes import Node, ordered
from opkit.core.graph.primitives import PRIMITIVES

_LONGEST = 64  # characters of an expression that is written into another
_ATOM = 9
_STEMS = {
    **dict.fromkeys(("add", "sub", "neg"), "term"),
    **dict.fromkeys(("mul", "div"), "factor"),
    **dict.fromkeys(("lt", "le", "eq", "ne", "and", "or", "not", "isnan", "isinf"), "holds"),
    **{"exp": "power", "sum": "total", "max": "top", "sigmoid": "share", "sqrt": "root", "rsqrt": "scale"},
    **{"mean": "mean", "variance": "variance"},
}


class Names:
    """Gives each value one name within a function: the formula's if it has one, and else one for its operation."""

    def __init__(self, wished: Mapping[Node, str], taken: Collection[str]) -> None:
        self.wished = {node: name for node, name in wished.items() if re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)}
        self._taken, self._given = set(taken), dict[Node, str]()

    def of(self, node: Node) -> str:
        if node not in self._given:
            self._given[node] = self.fresh(self.wished.get(node) or _STEMS.get(node.op, "value"))
        return self._given[node]

    def fresh(self, stem: str) -> str:
        names = itertools.chain([stem], (f"{stem}{number}" for number in itertools.count(2)))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name


class Block(ABC):
    """Straight-line code. `known` holds the text of the values that it can already use."""

    def __init__(self, names: Names, known: Mapping[Node, str]) -> None:
        self.names, self.lines = names, list[str]()
        self._texts = {node: (text, _ATOM) for node, text in known.items()}

    def learn(self, node: Node, text: str) -> None:
        self._texts[node] = text, _ATOM

    def write(self, roots: Sequence[Node], named: bool = False) -> list[str]:
        """Adds the lines that the roots need, and returns their expressions, or with `named` their names."""
        nodes = ordered(roots, self._texts.__contains__)
        uses = Counter(roots) + Counter(arg for node in nodes if node not in self._texts for arg in node.args)
        for node in nodes:
            if node in self._texts:
                continue
            if not node.args:
                text = self.leaf(node)
                self._texts[node] = text, 7 if text.startswith("-") else _ATOM
                continue
            text, binds = self.expression(node), PRIMITIVES[node.op].binds
            is_root = node in roots
            if (
                uses[node] > 1
                or (named and is_root)
                or (not is_root and (node in self.names.wished or len(text) > _LONGEST))
            ):
                self.lines.append(self.assignment(node, self.names.of(node), text))
                text, binds = self.names.of(node), _ATOM
            self._texts[node] = text, binds
        return [self._texts[root][0] for root in roots]

    def operands(self, node: Node, template: str) -> list[str]:
        binds, texts = PRIMITIVES[node.op].binds, []
        for index, arg in enumerate(node.args):
            text, own = self._texts[arg]
            # Nothing is regrouped, since floating-point arithmetic is not associative.
            loose = (
                own < binds + (index > 0 or binds < 5 or binds == 7)
                if binds < _ATOM
                else own < _ATOM and "}." in template
            )
            texts.append(f"({text})" if loose else text)
        return texts

    @abstractmethod
    def leaf(self, node: Node) -> str: ...

    @abstractmethod
    def expression(self, node: Node) -> str: ...

    @abstractmethod
    def assignment(self, node: Node, name: str, text: str) -> str: ...


def indented(lines: Sequence[str], spaces: int) -> list[str]:
    return [" " * spaces + line if line else line for line in lines]
