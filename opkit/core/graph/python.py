"""Writes graphs as a function of torch's tensors."""

import keyword
import math
from collections.abc import Mapping, Sequence
from typing import Any

from opkit.core.graph.nodes import WIDTH, Node
from opkit.core.graph.primitives import PRIMITIVES
from opkit.core.graph.tracing import Graph
from opkit.core.graph.writing import Block, Names, indented

_RESERVED = frozenset((*keyword.kwlist, "torch", "Tensor", "rounded"))


def _is_number(node: Node) -> bool:
    """Whether Python holds it as a number. Python's own division and functions would raise where torch's do not."""
    if node.has_tensor:
        return False
    plain = node.op in ("add", "sub", "mul", "neg") or (
        node.op == "div" and node.args[1].op == "constant" and node.args[1].value
    )
    return not node.args or (bool(plain) and all(map(_is_number, node.args)))


def identifier(name: str) -> str:
    return f"{name}_" if name in _RESERVED else name


class _Python(Block):
    like: str  # a tensor, which lends numbers its dtype and device

    def leaf(self, node: Node) -> str:
        if node.op != "constant":
            return identifier(node.value)
        if not math.isfinite(node.value):
            return repr(node.value).replace("inf", "torch.inf").replace("nan", "torch.nan")
        return repr(node.value)

    def as_tensor(self, node: Node, text: str) -> str:
        return f"{self.like}.new_full((), {text})" if _is_number(node) else text

    def expression(self, node: Node) -> str:
        primitive, args = PRIMITIVES[node.op], node.args
        if "{0}" in primitive.python and not self.operand(args[0], 0).isidentifier():  # it is written more than once
            self.give_name(args[0])
        texts, floats = self.operands(node, primitive.python), [i for i, arg in enumerate(args) if not arg.is_condition]
        if node.op == "clamp":
            texts = [self.as_tensor(args[0], texts[0]), *texts[1:]]
            if all(map(_is_number, args[1:])):
                return primitive.python.format(*texts)
            bounds = map(self.as_tensor, args[1:], texts[1:])  # torch's backward fails on bounds of a higher rank
            return f"torch.clamp(*torch.broadcast_tensors({', '.join([texts[0], *bounds])}))"
        if primitive.takes_numbers:
            floats = floats[:1] if all(_is_number(args[i]) for i in floats) and not _is_number(node) else []
        texts = [self.as_tensor(args[i], text) if i in floats else text for i, text in enumerate(texts)]
        return self.filled(node, primitive.python, texts, like=self.like)

    def assignment(self, node: Node, name: str, text: str) -> str:
        return f"{name} = {text}"


def function(
    name: str,
    parameters: Mapping[str, str],
    graphs: Sequence[tuple[Mapping[str, Any], Graph]],
    row: str | None = None,
    numbers: bool = False,
) -> str:
    """`parameters` has each one's annotation. Each graph comes with the options that choose it.

    `row` names a tensor that tells the width, where that is no parameter. With `numbers` a result may be a number.
    """
    tensors = [identifier(each) for each, kind in parameters.items() if kind == "Tensor"]
    like = tensors[0] if tensors else "torch.zeros((), dtype=torch.float64)"
    body: list[str] = []
    for index, (options, graph) in enumerate(graphs):
        known = {WIDTH: f"{identifier(row)}.shape[-1]"} if row else {}
        block = _Python(Names(graph.names, {*_RESERVED, *map(identifier, parameters)}), known)
        block.like = like
        results = block.write_listed(graph.results)
        results = results if numbers else list(map(block.as_tensor, graph.results, results))
        lines = [*block.lines, f"return {', '.join(results)}"]
        condition = " and ".join(f"{identifier(key)} == {value!r}".replace("'", '"') for key, value in options.items())
        body += [f"if {condition}:", *indented(lines, 4)] if index + 1 < len(graphs) else lines
    found = zip(*(graph.results for _, graph in graphs), strict=True)
    kinds = ["Tensor | float" if numbers and any(map(_is_number, each)) else "Tensor" for each in found]
    returns = kinds[0] if len(kinds) == 1 else f"tuple[{', '.join(kinds)}]"
    signature = ", ".join(f"{identifier(each)}: {kind}" for each, kind in parameters.items())
    return "\n".join([f"def {name}({signature}) -> {returns}:", *indented(body, 4), ""])


def imports(text: str) -> list[str]:
    """The lines that a function from here needs."""
    needed = {"import torch": "torch." in text, "from torch import Tensor": True}
    needed["from opkit.core import rounded"] = "rounded(" in text
    return [line for line, is_needed in needed.items() if is_needed]
