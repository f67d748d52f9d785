"""An op's cases as points: a size for each axis, and a seed for all else. One point can so be run at many sizes."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from opkit.core import ceil_div
from opkit.core.declare.domains import Choice, Domain, Flag, Integers
from opkit.core.declare.tensors import TensorSpec
from opkit.core.op import Op
from opkit.testing.cases import LAYOUTS, Case, Drawn
from opkit.testing.draw import Axis, Wish, edge_values
from opkit.testing.draw_scalars import notable_scalars
from opkit.testing.families import inputs_for

# Each is a little over a power of four, where blocks, tiles and grids tend to end.
LADDER = (67, 259, 1031, 4099, 16411, 65599, 262147, 1048583, 4194319)

_FEW_INTEGERS = 8  # a scalar with no more values than this is likely a switch


@dataclass(frozen=True)
class Point:
    dtype: torch.dtype
    backend: str
    sizes: Mapping[str, int] = field(default_factory=dict)  # the other axes have their usual ones
    variation: int = 0  # seeds the options, layouts and settings; 0 is the plain call
    edges: bool = False  # the variation changes the values too

    def resized(self, sizes: Mapping[str, int]) -> "Point":
        return replace(self, sizes={**self.sizes, **sizes})


class Space:
    def __init__(self, op: Op) -> None:
        self.op, self.inputs = op, inputs_for(op)
        self.axes = self.inputs.axes()

    def climb(self, point: Point, axis: str, ladder: tuple[int, ...], others: int) -> Iterator[Point]:
        """`point` with ever more of one axis. The axes that it does not name are as near to `others` as they may be."""
        small = {name: min(_nearest(each, others), each.usual) for name, each in self.axes.items()}
        start = replace(point, sizes={**small, **point.sizes})
        for size in dict.fromkeys(_nearest(self.axes[axis], rung) for rung in ladder):
            if size > self.axes[axis].usual:
                yield start.resized({axis: size})

    def likely_sizes(self) -> list[Mapping[str, int]]:
        """Those at which ops tend to choose another variant."""
        wished = [{name: size} for name, axis in self.axes.items() for size in axis.telling]
        if self.op.family == "custom":
            wished += [dict.fromkeys(set(self.axes) - {"leading"}, size) for size in (16, 32, 64)]
        return [{}, *({name: _nearest(self.axes[name], size) for name, size in each.items()} for each in wished)]

    def case(self, point: Point) -> Case:
        sizes = {name: axis.usual for name, axis in self.axes.items()} | dict(point.sizes)
        if not point.variation:
            usual = tuple(notable_scalars(domain)[0] for domain in self.op.scalars.values())
            return self.inputs.sized(sizes, usual, point.dtype)
        rng = random.Random(point.variation)
        scalars = tuple(_some_scalar(rng, domain, point.edges) for domain in self.op.scalars.values())
        case = self.inputs.sized(sizes, scalars, point.dtype)
        pairs = enumerate(zip(self.op.tensors.values(), case.tensors, strict=True))
        tensors = [drawn and self._varied(rng, spec, drawn, is_first=index == 0) for index, (spec, drawn) in pairs]
        if point.edges:
            specs = zip(self.op.tensors.values(), tensors, strict=True)
            tensors = [drawn and _with_edges(rng, spec, drawn, scalars) for spec, drawn in specs]
        case = replace(case, tensors=tuple(tensors), seed=point.variation % 1000)
        if not self.op.planner.runs_authors_code:  # no family reads torch's settings
            return case
        tf32, deterministic = rng.random() < 1 / 2 and point.dtype == torch.float32, rng.random() < 1 / 3
        return replace(case, tf32=tf32, deterministic=deterministic)

    def _varied(self, rng: random.Random, spec: TensorSpec, drawn: Drawn, is_first: bool) -> Drawn | None:
        if spec.optional and rng.random() < 1 / 4:
            return None
        if spec.broadcasts and drawn.shape and not is_first:
            odds = [1 / 2] * (len(drawn.shape) - 1) + [1 / 8]  # a whole last axis tells more
            shape = [1 if rng.random() < odd else size for size, odd in zip(drawn.shape, odds, strict=True)]
            drawn = replace(drawn, shape=tuple(shape))
        may_differ = spec.dtype == "any" or self.op.family != "custom"
        if may_differ and not is_first and drawn.dtype in (torch.float16, torch.bfloat16) and rng.random() < 1 / 3:
            drawn = replace(drawn, dtype=torch.float32)
        if rng.random() < 1 / 5:  # an expanded tensor could undo a fix-up
            drawn = replace(drawn, layout=rng.choice([layout for layout in LAYOUTS if layout != "expanded"]))
        frozen = not is_first and rng.random() < (1 / 3 if spec.optional or spec.broadcasts else 1 / 10)
        return replace(drawn, requires_grad=False) if frozen else drawn


def _nearest(axis: Axis, wished: int) -> int:
    """The least size from `wished` up that the axis may have, or else its largest."""
    if axis.only:
        return min((size for size in axis.only if size >= wished), default=max(axis.only))
    size = ceil_div(max(wished, axis.low), axis.step) * axis.step
    return size if size <= axis.high else int(axis.high) // axis.step * axis.step


def _some_scalar(rng: random.Random, domain: Domain, edges: bool) -> Any:
    if isinstance(domain, Flag):
        return rng.random() < 1 / 2
    if isinstance(domain, Integers) and domain.high - domain.low < _FEW_INTEGERS:
        return rng.randint(domain.low, domain.high)
    notable = notable_scalars(domain)
    return rng.choice(notable) if edges or isinstance(domain, Choice) else notable[0]


def _with_edges(rng: random.Random, spec: TensorSpec, drawn: Drawn, scalars: tuple[Any, ...]) -> Drawn:
    if not drawn.dtype.is_floating_point or not math.prod(drawn.shape):
        return drawn
    planted = rng.choices(edge_values(spec.reals, scalars, Wish()), k=rng.randint(0, 2))
    return replace(drawn, planted=tuple(planted), scale=rng.choice([1.0, 0.01, 5.0]))
