"""Valid inputs for a custom op, from the layouts that it declares."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from hypothesis import strategies as st

from opkit.core.custom import Custom
from opkit.core.custom.signature import Sizes
from opkit.core.declare.domains import Choice, Integers
from opkit.core.declare.random import Random
from opkit.core.declare.tensors import Indices, TensorSpec, allowed_dtypes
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
from opkit.testing.gpu_checks import HUGE_ELEMENTS

_USUAL_SIZES = (5, 8, 3, 6, 4, 7)  # they differ, so that one axis is not taken for another
_LEADING_SIZES = (1, 2, 3, 0, 5)
_MOST_DERIVED = 20 * MOST_ELEMENTS  # in a tensor whose size a scalar decides
_SOME_INTEGERS = Integers(0, 9)


class CustomInputs(Inputs):
    def __init__(self, op: Custom) -> None:
        self.op, self.signature = op, op.signature
        self.specs = list(op.signature.inputs.values())
        self.has_leading = any(spec.leading for spec in self.specs)
        free = [axis for axis in op.signature.axes if axis not in op.signature.derived]
        self.candidates = {axis: self._candidates(axis) for axis in free}
        self.usual_sizes = {
            axis: self._usual_size(axis, size) for axis, size in zip(free, itertools.cycle(_USUAL_SIZES))
        }

    def _candidates(self, axis: str) -> list[int]:
        bound = self.signature.bounds.get(axis)
        if axis in self.op.drawn:
            return list(self.op.drawn[axis])
        if isinstance(bound, Choice):
            return list(map(int, bound.options))
        sizes = list(SIZES)
        if bound:
            ends = [bound.low, *([bound.high] if bound.high <= max(SIZES) else [])]
            sizes = [size for size in dict.fromkeys((*SIZES, *ends)) if bound.low <= size <= bound.high]
        indexed = any(spec.values == Indices(axis) for spec in self.specs)  # no index points into an empty axis
        return [size for size in sizes if size or not indexed]

    def _usual_size(self, axis: str, wished: int) -> int:
        if axis in self.op.drawn:
            return self.candidates[axis][0]
        bound = self.signature.bounds.get(axis)
        if isinstance(bound, Choice):
            return self.candidates[axis][0]
        return min(max(wished, bound.low), bound.high) if bound else wished

    def _sizes(self, free: Mapping[str, int], leading: Sequence[int], scalars: Sequence[Any]) -> Sizes:
        leading = tuple(leading) if self.has_leading else ()
        known = {**free, "leading": leading, "batch": math.prod(leading)}
        return self.signature.with_derived(known, dict(zip(self.op.scalars, scalars, strict=True)))

    def _small(self, free: dict[str, int], leading: Sequence[int], scalars: Sequence[Any], kept: str = "") -> Sizes:
        """Shrink the longest axes but `kept`, until no tensor is large or nothing is left to shrink."""
        sizes = self._sizes(free, leading, scalars)
        if all(
            math.prod(n or 1 for n in sizes.shape_of(spec)) <= MOST_ELEMENTS
            for spec in self.op.declaration.specs.values()
        ):
            return sizes
        smaller = {
            axis: max(below)
            for axis, size in free.items()
            if axis != kept and (below := [n for n in self.candidates[axis] if 0 < n < size])
        }
        if smaller:
            longest = max(smaller, key=free.__getitem__)
            return self._small(free | {longest: smaller[longest]}, leading, scalars, kept)
        return self._small(free, leading[1:], scalars, kept) if leading else sizes

    def _granted(self, wish: Wish) -> Wish:
        """An expanded tensor repeats its first row, which could undo a fix-up."""
        return replace(wish, layouts=tuple(n for n in wish.layouts if n != "expanded")) if self.op.fix_up else wish

    def _dtypes(self, spec: TensorSpec, own: torch.dtype, wish: Wish) -> list[torch.dtype]:
        return [own, *wish.dtypes] if spec.dtype == "any" else list(allowed_dtypes(spec.dtype, own))

    def _plain(self, spec: TensorSpec, sizes: Sizes, dtype: torch.dtype, wish: Wish, **details: Any) -> Drawn:
        shape, values = sizes.shape_of(spec), spec.values
        if isinstance(values, Random):
            return Drawn(shape, dtype)
        if dtype.is_floating_point:
            # A check of fp64 gradients cannot use one whose dtype is fixed at less.
            precise = wish.dtypes != (torch.float64,) or dtype == torch.float64
            return plain(spec.reals, shape, dtype, requires_grad=precise, **details)
        if isinstance(values, Indices):
            count, padding = sizes[values.axis], values.padding
            if padding is None or (count and padding != -1):
                return Drawn(shape, dtype, low=0, high=count - 1, planted=() if padding is None else (padding,))
            return Drawn(shape, dtype, low=padding, high=count - 1 if count else padding)
        bounds = values or (Integers(0, 1) if dtype == torch.bool else _SOME_INTEGERS)
        return Drawn(shape, dtype, low=bounds.low, high=bounds.high)

    def _case(self, sizes: Sizes, scalars: tuple[Any, ...], own: torch.dtype, wish: Wish, **details: Any) -> Case:
        tensors = [self._plain(spec, sizes, self._dtypes(spec, own, wish)[0], wish, **details) for spec in self.specs]
        return Case(tuple(tensors), scalars)

    def draw(self, draw: st.DrawFn, wish: Wish) -> Case:
        wish = self._granted(wish)
        scalars = tuple(draw(scalar_strategy(domain, wish.edges)) for domain in self.op.scalars.values())
        free = {axis: draw(st.sampled_from(candidates)) for axis, candidates in self.candidates.items()}
        sizes = self._small(free, draw(st.lists(st.sampled_from(_LEADING_SIZES), max_size=3)), scalars)
        own = draw(st.sampled_from(wish.dtypes))
        tensors: list[Drawn | None] = []
        for spec in self.specs:
            if spec.optional and not draw(st.booleans()):
                tensors.append(None)
                continue
            drawn = self._plain(spec, sizes, draw(st.sampled_from(self._dtypes(spec, own, wish))), wish)
            shape = tuple(draw_broadcast(draw, drawn.shape)) if spec.broadcasts else drawn.shape
            if drawn.dtype.is_floating_point:
                floats = draw_floats(draw, spec.reals, shape, drawn.dtype, scalars, wish)
                tensors.append(replace(floats, requires_grad=floats.requires_grad and drawn.requires_grad))
            else:
                tensors.append(replace(drawn, shape=shape, layout=draw(st.sampled_from(wish.layouts))))
        unused = draw(st.sampled_from([(), *self._unused_outputs()]))
        return Case(tuple(tensors), scalars, draw(st.sampled_from(wish.layouts)), unused, draw(st.integers(0, 999)))

    def _unused_outputs(self) -> list[tuple[int, ...]]:
        floating = [name for name, spec in self.op.declaration.outputs.items() if spec.differentiable]
        return [(self.op.outputs.index(name),) for name in floating if len(floating) > 1]

    def usual(self, wish: Wish) -> Case:
        scalars = scalar_rows(self.op)[0]
        return self._case(self._sizes(self.usual_sizes, (2,), scalars), scalars, wish.dtypes[0], wish)

    def fixed(self, wish: Wish) -> Iterator[Case]:
        wish = self._granted(wish)
        usual, own = self.usual(wish), wish.dtypes[0]
        for leading in ((), (0,), (2, 3)) if self.has_leading else ((),):
            yield self._case(self._sizes(self.usual_sizes, leading, usual.scalars), usual.scalars, own, wish)
        for axis, candidates in self.candidates.items():
            for size in candidates if axis in self.op.drawn else sorted({*sorted(candidates)[:2], max(candidates)}):
                sizes = self._small(self.usual_sizes | {axis: size}, (2,), usual.scalars, kept=axis)
                yield self._case(sizes, usual.scalars, own, wish)
        yield from each_layout(usual, replace(wish, dtypes=(own,)))  # one tensor's dtype may not change alone
        if self.has_leading and "rotated" in wish.layouts:  # leading axes that no view can fold
            sizes = self._sizes(self.usual_sizes, (2, 3), usual.scalars)
            yield self._case(sizes, usual.scalars, own, wish, layout="rotated")
        yield from self._each_option(usual, own, wish)
        for scalars, dtype in itertools.product(scalar_rows(self.op), wish.dtypes):
            yield self._case(self._sizes(self.usual_sizes, (2,), scalars), scalars, dtype, wish, scale=3.0)
        for index, spec in enumerate(self.specs if wish.edges else ()):
            for value in edge_values(spec.reals, (), wish) if spec.is_floating else ():
                if value == 0 or not math.isfinite(value) or value in spec.reals.edges:
                    yield with_tensor(usual, index, planted=(value,))
        if wish.edges:
            yield from telling_cases(self.op, lambda dtype: self._many(dtype, wish), wish)
            for scalars in telling_scalar_rows(self.op):
                sizes = self._sizes(self.usual_sizes, (2,), scalars)
                if max(self._counts(sizes)) <= _MOST_DERIVED:
                    yield self._case(sizes, scalars, own, wish, scale=3.0)

    def _counts(self, sizes: Sizes) -> list[int]:
        return [math.prod(sizes.shape_of(spec)) for spec in self.op.declaration.specs.values()]

    def _many(self, dtype: torch.dtype, wish: Wish) -> Case:
        """The usual case with more of its leading axis, or without one, of the axes of its outputs."""
        scalars = scalar_rows(self.op)[0]
        if self.has_leading:
            counts = [count or 1 for count in self._counts(self._sizes(self.usual_sizes, (1,), scalars))]
            batch = max(1, min(math.ceil(MANY / min(counts)), MOST_ELEMENTS // max(counts)))
            return self._case(self._sizes(self.usual_sizes, (batch,), scalars), scalars, dtype, wish)
        axes = {axis for spec in self.op.declaration.outputs.values() for axis in spec.axes}
        longer = {axis: max(sizes) for axis, sizes in self.candidates.items() if axis in axes}
        return self._case(self._small(self.usual_sizes | longer, (), scalars), scalars, dtype, wish)

    def _each_option(self, usual: Case, own: torch.dtype, wish: Wish) -> Iterator[Case]:
        """Each output unused, and each input absent, broadcast or in another of its dtypes."""
        for unused in self._unused_outputs():
            yield replace(usual, unused_outputs=unused)
        for index, (spec, drawn) in enumerate(zip(self.specs, usual.tensors, strict=True)):
            assert drawn is not None
            if spec.optional:
                yield replace(usual, tensors=(*usual.tensors[:index], None, *usual.tensors[index + 1 :]))
            for axis in range(len(drawn.shape) if spec.broadcasts else 0):
                yield with_tensor(usual, index, shape=(*drawn.shape[:axis], 1, *drawn.shape[axis + 1 :]))
                yield with_tensor(usual, index, shape=drawn.shape[axis + 1 :])
            for dtype in self._dtypes(spec, own, wish):
                if dtype != drawn.dtype:
                    yield with_tensor(usual, index, dtype=dtype)

    def axes(self) -> dict[str, Axis]:
        leading = {"leading": Axis(2)} if self.has_leading else {}
        return leading | {axis: self._axis(axis) for axis in self.candidates}

    def _axis(self, name: str) -> Axis:
        bound, drawn = self.signature.bounds.get(name), [size for size in self.op.drawn.get(name, ()) if size]
        axis = Axis(self.usual_sizes[name], telling=(16, 32, 64, 128, 256, 1024))
        if isinstance(bound, Choice):
            return replace(axis, only=(options := tuple(map(int, bound.options))), telling=options)
        if bound:
            axis = replace(axis, low=max(bound.low, 1), high=bound.high)
        # The drawn sizes may be all that says that an axis is never short, or holds whole packs.
        return replace(axis, low=min(drawn), step=math.gcd(*drawn)) if drawn else axis

    def sized(self, sizes: Mapping[str, int], scalars: tuple[Any, ...], dtype: torch.dtype) -> Case:
        free = {axis: sizes[axis] for axis in self.candidates}
        return self._case(self._sizes(free, (sizes.get("leading", 1),), scalars), scalars, dtype, Wish((dtype,)))

    def _one_row(self) -> tuple[Sizes, Case]:
        scalars, dtype = scalar_rows(self.op)[0], min(self.op.declaration.dtypes, key=lambda dtype: dtype.itemsize)
        longest = {axis: max(candidates) for axis, candidates in self.candidates.items()}
        sizes = self._small(longest, (1,), scalars)
        sizes.leading = (1,)
        return sizes, self._case(sizes, scalars, dtype, Wish((dtype,)))

    def huge(self) -> tuple[Case, list[bool]] | None:
        independent = all(spec.leading for spec in self.signature.results.values())
        if not independent or not any(map(_grows, self.specs)) or self.op.canonical or not self.op.declaration.incoming:
            return None
        return self._one_row()[1], list(map(_grows, self.specs))

    def huge_bytes(self) -> int:
        """Each tensor, its gradient, and half as much again for scratch."""
        sizes, _ = self._one_row()
        own = min(self.op.declaration.dtypes, key=lambda dtype: dtype.itemsize)
        specs = [spec for spec in (*self.specs, *self.signature.results.values()) if _grows(spec)]
        row = sum(math.prod(sizes.shape_of(spec)) * allowed_dtypes(spec.dtype, own)[0].itemsize for spec in specs)
        rows = HUGE_ELEMENTS // max(math.prod(sizes.shape_of(spec)) for spec in self.specs if _grows(spec))
        return 3 * rows * row


def _grows(spec: TensorSpec) -> bool:
    """In the huge case. An input that broadcasts stays one row, or a bias would dwarf the tensors that it goes with."""
    return spec.leading and not spec.broadcasts
