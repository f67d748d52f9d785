"""What a formula may call along its last axis."""

import math
from typing import Any

from opkit.core.graph.nodes import Node, Operand, as_node, make, where
from opkit.core.graph.vocabulary import Refusal, clamp, require, truth


class Row:
    """The functions along the last axis, for a tensor with `width` columns. The tracer has checked the axis."""

    REDUCING = frozenset(("sum", "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "any", "all"))
    REDUCING |= {"norm", "vector_norm", "logsumexp", "vecdot", "cosine_similarity"}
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
        return variance if lost.equals(0) else variance * self._width / clamp(self._width - lost, 0)

    def std(self, input: Node, **options: Any) -> Node:
        return _root(self.var(input, **options))

    def var_mean(self, input: Node, **options: Any) -> tuple[Node, Node]:
        return self.var(input, **options), self.mean(input)

    def std_mean(self, input: Node, **options: Any) -> tuple[Node, Node]:
        return self.std(input, **options), self.mean(input)

    def any(self, input: Node) -> Node:
        return self.sum(make("real", truth(input))) > 0

    def all(self, input: Node) -> Node:
        return ~self.any(~truth(input))

    def vecdot(self, input: Node, other: Node) -> Node:
        return self.sum(input * other)

    def cosine_similarity(self, input: Node, other: Node, eps: Operand = 1e-8) -> Node:
        return self.vecdot(self.normalize(input, eps=eps), self.normalize(other, eps=eps))

    def amax(self, input: Node) -> Node:
        return make("max", input)

    def amin(self, input: Node) -> Node:
        return -make("max", -input)

    def norm(self, input: Node, p: Any = 2) -> Node:
        require(not isinstance(p, Node) and p != 0, "a norm's order must be a constant other than 0")
        if p in (2, "fro", None):
            return _root(self.sum(input * input))
        size = make("abs", input)
        if math.isinf(p):
            return self.amax(size) if p > 0 else self.amin(size)
        total = self.sum(size**p)
        return total if p == 1 else where(make("eq", total, 0), 0, total ** (1 / p))

    vector_norm = norm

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
        return input / clamp(self.norm(input, p), eps)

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
