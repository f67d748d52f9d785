"""Differentiates a graph. The result is another graph, so this gives every order, in both modes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from opkit.core.graph.nodes import REDUCTIONS, ZERO, Node, make, ordered, tensor, where
from opkit.core.graph.primitives import PRIMITIVES, Divided, Gated, Slope


class _Share(NamedTuple):
    """A part of a gradient. The condition travels with it to the inputs, so an unused branch can give no NaN."""

    value: Node
    condition: Node | None = None

    def settled(self) -> Node:
        return self.value if self.condition is None else where(self.condition, self.value, 0)


def _joined(shares: Sequence[_Share]) -> _Share:
    totals: dict[Node | None, Node] = {}
    for (value, condition), count in Counter(shares).items():
        totals[condition] = totals.get(condition, ZERO) + count * value
    if len(totals) == 1:
        return _Share(*next(iter(totals.items()))[::-1])
    conditions = [condition for condition in totals if condition is not None]
    total = reduce(Node.__add__, (_Share(value, condition).settled() for condition, value in totals.items()))
    everywhere = None in totals or any(~condition in totals for condition in conditions)
    return _Share(total, None if everywhere else reduce(Node.__or__, conditions))


def _scaled(share: _Share, slope: Slope) -> _Share:
    assert slope is not None
    if isinstance(slope, Gated):
        condition = slope.condition if share.condition is None else share.condition & slope.condition
        return _Share(share.value * slope.slope, condition)
    return share._replace(value=share.value / slope.by if isinstance(slope, Divided) else share.value * slope)


def _summed_over_row(share: _Share) -> _Share:
    if share.condition is not None and share.condition.varies:
        return _Share(make("sum", share.settled()))
    return share._replace(value=make("sum", share.value))


def gradients(
    outputs: Sequence[Node],
    seeds: Sequence[Node],
    inputs: Sequence[Node],
    wide: Sequence[bool],
    names: dict[Node, str] | None = None,
) -> list[Node]:
    """The gradient of each input, given that of each output. A `wide` output has a value for each column.

    For each value in `names`, that gets a name for its gradient.
    """
    nodes, moving = ordered(outputs), set(inputs)
    for node in nodes:
        if node.args and PRIMITIVES[node.op].slopes and moving.intersection(node.args):
            moving.add(node)
    shares: defaultdict[Node, list[_Share]] = defaultdict(list)

    def give(node: Node, share: _Share, from_wide: bool) -> None:
        shares[node].append(_summed_over_row(share) if from_wide and not node.varies else share)

    for output, seed, is_wide in zip(outputs, seeds, wide, strict=True):
        if output in moving:
            give(output, _Share(seed), is_wide)
    for node in reversed(nodes):
        if node in shares and node.args and (rule := PRIMITIVES[node.op].slopes):
            share, slopes = _joined(shares[node]), rule(node, *node.args)
            if names and node in names and share.value.args:
                names.setdefault(share.value, f"grad_{names[node]}")
            listed: Sequence[Any] = slopes if type(slopes) is tuple else (slopes,)  # a Gated is one slope
            for arg, slope in zip(node.args, listed, strict=True):
                if arg in moving and slope is not None:
                    give(arg, _scaled(share, slope), node.varies or node.op in REDUCTIONS)
    return [_joined(shares[each]).settled() if each in shares else ZERO for each in inputs]


def tangents(
    outputs: Sequence[Node], inputs: Sequence[Node], moves: Sequence[Node], wide: Sequence[bool]
) -> list[Node]:
    """Forward mode. Gradients are linear in their seeds, so differentiating them by the seeds transposes them."""
    seeds = [tensor(f" seed {index}", is_wide) for index, is_wide in enumerate(wide)]
    return gradients(gradients(outputs, seeds, inputs, wide), moves, seeds, [each.varies for each in inputs])
