"""Valid inputs for an element-wise op."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st

from opkit.core.op import Op
from opkit.testing.cases import Case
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

_MOST_COMBINATIONS = 2000


class ElementwiseInputs(Inputs):
    def __init__(self, op: Op) -> None:
        self.op = op
        self.domains = [spec.reals for spec in op.tensors.values()]

    def draw(self, draw: st.DrawFn, wish: Wish) -> Case:
        shape = draw(st.lists(st.sampled_from(SIZES), max_size=4))
        while math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
            shape.pop(0)
        scalars = tuple(draw(scalar_strategy(domain, wish.edges)) for domain in self.op.scalars.values())
        dtype, tensors = draw(st.sampled_from(wish.dtypes)), []
        for domain in self.domains:
            odd = len(self.domains) > 1 and draw(st.booleans())
            own_dtype = draw(st.sampled_from([dtype, dtype, *wish.dtypes])) if odd else dtype
            tensors.append(
                draw_floats(draw, domain, draw_broadcast(draw, shape) if odd else shape, own_dtype, scalars, wish)
            )
        case = Case(tuple(tensors), scalars, draw(st.sampled_from(wish.layouts)), seed=draw(st.integers(0, 999)))
        if (count := len(self.op.outputs)) == 1:
            return case
        return replace(case, unused_outputs=tuple(sorted(draw(st.sets(st.integers(0, count - 1), max_size=count - 1)))))

    def usual(self, wish: Wish) -> Case:
        return Case(tuple(plain(domain, (5, 16), wish.dtypes[0]) for domain in self.domains), scalar_rows(self.op)[0])

    def fixed(self, wish: Wish) -> Iterator[Case]:
        usual = self.usual(wish)
        for shape in ((), (0, 4), (3,), (4099,)):
            yield replace(usual, tensors=tuple(plain(domain, shape, wish.dtypes[0]) for domain in self.domains))
        yield from each_layout(usual, wish)
        for index in range(len(self.op.outputs) * (len(self.op.outputs) > 1)):
            yield replace(usual, unused_outputs=(index,))
        for index, smaller in itertools.product(
            range(len(self.domains) * (len(self.domains) > 1)), [(16,), (5, 1), ()]
        ):
            yield with_tensor(usual, index, shape=smaller)
        for scalars, dtype in itertools.product(scalar_rows(self.op), wish.dtypes):
            yield Case(tuple(plain(domain, (512,), dtype, scale=3.0) for domain in self.domains), scalars)
            if wish.edges:
                yield self._edge_grid(scalars, dtype, wish)
        if wish.edges:
            yield from telling_cases(self.op, self._many, wish)
            yield from (self._edge_grid(scalars, wish.dtypes[0], wish) for scalars in telling_scalar_rows(self.op))

    def _many(self, dtype: torch.dtype) -> Case:
        return Case(tuple(plain(domain, (MANY,), dtype) for domain in self.domains), scalar_rows(self.op)[0])

    def _edge_grid(self, scalars: tuple[Any, ...], dtype: torch.dtype, wish: Wish) -> Case:
        edges = [edge_values(domain, scalars, wish) for domain in self.domains]
        if math.prod(map(len, edges)) <= _MOST_COMBINATIONS:
            rows = list(itertools.product(*edges))
        else:
            rng = random.Random(0)
            rows = [tuple(map(rng.choice, edges)) for _ in range(_MOST_COMBINATIONS)]
        columns = zip(self.domains, zip(*rows, strict=True), strict=True)
        return Case(tuple(plain(domain, (len(rows),), dtype, planted=column) for domain, column in columns), scalars)

    def axes(self) -> dict[str, Axis]:
        return {"rows": Axis(5), "columns": Axis(16)}

    def sized(self, sizes: Mapping[str, int], scalars: tuple[Any, ...], dtype: torch.dtype) -> Case:
        return Case(tuple(plain(domain, (sizes["rows"], sizes["columns"]), dtype) for domain in self.domains), scalars)

    def narrowed(self, case: Case, index: tuple[int, ...]) -> Case | None:
        values = torch.broadcast_tensors(*case.values())
        if len(index) != values[0].dim():
            return None
        tensors = [
            drawn and replace(drawn, shape=(), layout="contiguous", planted=(value[index].item(),))
            for drawn, value in zip(case.tensors, values, strict=True)
        ]
        return Case(tuple(tensors), case.scalars, unused_outputs=case.unused_outputs)

    def huge(self) -> tuple[Case, list[bool]] | None:
        dtype, count = torch.bfloat16, len(self.domains)
        case = Case(tuple(plain(domain, (1, 4096), dtype) for domain in self.domains), scalar_rows(self.op)[0])
        return case, [index == 0 or index in self.op.declaration.written.values() for index in range(count)]
