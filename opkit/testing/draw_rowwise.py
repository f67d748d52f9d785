"""Valid inputs for a row-wise op."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st

from opkit.core.rowwise import Rowwise
from opkit.core.rowwise.rule import shape_of
from opkit.testing.cases import Case, Drawn
from opkit.testing.draw import (
    MOST_ELEMENTS,
    SIZES,
    Axis,
    Inputs,
    Wish,
    draw_broadcast,
    draw_floats,
    each_layout,
    edge_values,
    plain,
    with_tensor,
)
from opkit.testing.draw_scalars import scalar_rows, scalar_strategy, telling_scalar_rows
from opkit.testing.draw_telling import MANY, telling_cases

# One for each way of mapping rows to threads: shape and dim.
_MAPPINGS = (
    ((3, 1), 1),
    ((70, 3), 1),
    ((33, 16), 1),
    ((19, 101), 1),
    ((5, 833), 1),
    ((9, 768), 1),
    ((3, 1025), 1),
    ((3, 2560), 1),
    ((2, 9001), 1),
    ((37, 5), 0),
    ((2, 300, 33), 1),
)


class RowwiseInputs(Inputs):
    def __init__(self, op: Rowwise) -> None:
        self.op = op
        self.specs = list(op.tensors.values())

    def _case(
        self, shape: Sequence[int], dim: int, dtype: torch.dtype, scalars: Sequence[Any] = (), **details: Any
    ) -> Case:
        tensors = [
            Drawn(shape_of(spec, shape, dim), torch.int64, low=0, high=max(shape[dim] - 1, 0))
            if spec.is_index
            else plain(spec.reals, shape_of(spec, shape, dim), dtype, **details)
            for spec in self.specs
        ]
        return Case(tuple(tensors), (*(scalars or scalar_rows(self.op)[0])[:-1], dim - len(shape)))

    def draw(self, draw: st.DrawFn, wish: Wish) -> Case:
        width = draw(st.sampled_from([size for size in SIZES if size >= self.op.least_width] or [self.op.least_width]))
        shape = draw(st.lists(st.sampled_from(SIZES), max_size=3))
        while shape and math.prod(size or 1 for size in (*shape, width)) > MOST_ELEMENTS:
            shape.pop(0)
        dim = len(shape) - draw(st.integers(0, len(shape)))
        shape.insert(dim, width)
        scalars = tuple(draw(scalar_strategy(domain, wish.edges)) for domain in self.op.scalars.values())
        dtype = draw(st.sampled_from(wish.dtypes))
        case, tensors = self._case(shape, dim, dtype, scalars), list[Drawn | None]()
        for spec, drawn in zip(self.specs, case.tensors, strict=True):
            if spec.default is not None and draw(st.sampled_from([False, False, True])):
                tensors.append(None)
            elif drawn is None or spec.is_index:
                tensors.append(drawn)
            else:
                own = draw(st.sampled_from([dtype, dtype, *wish.dtypes])) if tensors else dtype
                own_shape = draw_broadcast(draw, drawn.shape) if spec.broadcasts else drawn.shape
                tensors.append(draw_floats(draw, spec.reals, own_shape, own, scalars, wish))
        count = len(self.op.outputs)
        unused = draw(st.sets(st.integers(0, count - 1), max_size=count - 1))
        grad_layout = draw(st.sampled_from(wish.layouts))
        return Case(tuple(tensors), case.scalars, grad_layout, tuple(sorted(unused)), draw(st.integers(0, 999)))

    def usual(self, wish: Wish) -> Case:
        return self._case((3, 5, max(16, self.op.least_width)), 2, wish.dtypes[0])

    def fixed(self, wish: Wish) -> Iterator[Case]:
        usual = self.usual(wish)
        for shape, dim in (((0, 4), 1), ((2, 0), 1), *_MAPPINGS):
            if shape[dim] >= self.op.least_width:
                yield from (self._case(shape, dim, dtype) for dtype in wish.dtypes[:2])
        yield from each_layout(usual, wish)
        yield replace(
            usual,
            tensors=tuple(None if r.default is not None else t for r, t in zip(self.specs, usual.tensors, strict=True)),
        )
        width = max(16, self.op.least_width)
        for index in (index for index, spec in enumerate(self.specs) if spec.broadcasts):
            yield from (with_tensor(usual, index, shape=s) for s in ((3, 1, width), (width,), (5, 1), ()))
        for index in range(len(self.op.outputs) * (len(self.op.outputs) > 1)):
            yield replace(usual, unused_outputs=(index,))
        width = max(8, self.op.least_width)
        for scalars in scalar_rows(self.op):
            yield from (self._case((4, width), 1, dtype, scalars, scale=3.0) for dtype in wish.dtypes)
        if wish.edges:
            yield self._edge_rows(self._case((1, width), 1, wish.dtypes[0]), width, wish)
            yield from telling_cases(self.op, lambda dtype: self._case((MANY, width), 1, dtype), wish)
            for scalars in telling_scalar_rows(self.op):
                yield self._case((4, width), 1, wish.dtypes[0], scalars, scale=3.0)

    def _edge_rows(self, case: Case, width: int, wish: Wish) -> Case:
        """For each edge value: a row of it alone, a row with it twice among others, and a row around it."""
        domain, rows = self.specs[0].reals, list[float]()
        others = [min(max(-0.1 * (index + 1), domain.low), domain.high) for index in range(width)]
        for value in edge_values(domain, case.scalars, wish):
            around = [min(max(value + index, domain.low), domain.high) for index in range(width)]
            rows += [*[value] * width, *others[:-2], value, value, *around]
        grown = self._case((len(rows) // width, width), 1, wish.dtypes[0])
        return with_tensor(grown, 0, planted=tuple(rows))

    def axes(self) -> dict[str, Axis]:
        least = max(self.op.least_width, 1)
        width = Axis(max(16, least), least, telling=(101, 768, 833, 1024))
        return {"rows": Axis(5), "width": width, "inner": Axis(1, telling=(33,))}

    def sized(self, sizes: Mapping[str, int], scalars: tuple[Any, ...], dtype: torch.dtype) -> Case:
        inner = [sizes["inner"]] if sizes["inner"] > 1 else []
        return self._case((sizes["rows"], sizes["width"], *inner), 1, dtype, scalars)

    def huge(self) -> tuple[Case, list[bool]] | None:
        return self._case((1, 4096), 1, torch.bfloat16), [
            spec.extent in ("row", "per_row") and not spec.broadcasts for spec in self.specs
        ]
