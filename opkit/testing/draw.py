"""Valid inputs for an op, from the domains that it declares: fixed ones that always run, and hypothesis's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from hypothesis import strategies as st

from opkit.core.declare.domains import Reals
from opkit.core.declare.dtypes import FLOATS
from opkit.testing.cases import LAYOUTS, Case, Drawn

_MAGNITUDES = (0.0, 1.0, 0.5, 2.0, 3.0, 1e-3, 1e-30, 10.0, 20.0, 100.0, 1e4, 1e20, math.inf)
_FLOAT16_LIMITS = (65504.0, 2.0**-24)
SIZES = (1, 2, 3, 0, 4, 8, 6, 31, 32, 33, 127, 129, 256, 1025)
MOST_ELEMENTS = 5000


@dataclass(frozen=True)
class Wish:
    """What kind of inputs a check can use."""

    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    edges: bool = True  # kinks and extreme values
    finite: bool = False
    layouts: tuple[str, ...] = LAYOUTS


def edge_values(domain: Reals, scalars: Sequence[Any], wish: Wish) -> list[float]:
    """The scalars are among them, because kinks tend to lie there."""
    magnitudes = [*_MAGNITUDES, *_FLOAT16_LIMITS, *(value for value in scalars if type(value) is float)]
    values = [*(signed for m in magnitudes for signed in (m, -m)), *domain.edges, domain.low, domain.high]
    distinct = {repr(float(value)): float(value) for value in values if domain.low <= value <= domain.high}.values()
    if domain.finite or wish.finite:
        return [value for value in distinct if math.isfinite(value)]
    return [*distinct, math.nan]


def plain(domain: Reals, shape: Sequence[int], dtype: torch.dtype, **details: Any) -> Drawn:
    return Drawn(tuple(shape), dtype, low=domain.low, high=domain.high, **details)


def draw_floats(
    draw: st.DrawFn, domain: Reals, shape: Sequence[int], dtype: torch.dtype, scalars: Sequence[Any], wish: Wish
) -> Drawn:
    planted = draw(st.lists(st.sampled_from(edge_values(domain, scalars, wish)), max_size=3)) if wish.edges else ()
    return plain(
        domain,
        shape,
        dtype,
        layout=draw(st.sampled_from(wish.layouts)),
        planted=tuple(planted),
        scale=draw(st.sampled_from([1.0, 0.01, 5.0])),
        requires_grad=draw(st.sampled_from([True, True, False])),
    )


def draw_broadcast(draw: st.DrawFn, shape: Sequence[int]) -> list[int]:
    """A shape that broadcasts to `shape`."""
    return [1 if draw(st.booleans()) else size for size in shape[draw(st.integers(0, len(shape))) :]]


def with_tensor(case: Case, index: int, **changes: Any) -> Case:
    tensors = [drawn and (replace(drawn, **changes) if i == index else drawn) for i, drawn in enumerate(case.tensors)]
    return replace(case, tensors=tuple(tensors))


def each_layout(case: Case, wish: Wish) -> Iterator[Case]:
    """Each layout on each tensor in turn and on the incoming gradient; then each gradient on its own."""
    for layout in wish.layouts[1:]:
        yield replace(case, grad_layout=layout)
        for index in range(len(case.tensors)):
            yield with_tensor(case, index, layout=layout)
    if len(case.tensors) > 1:
        frozen = replace(case, tensors=tuple(t and replace(t, requires_grad=False) for t in case.tensors))
        for index, drawn in enumerate(case.tensors):
            yield with_tensor(frozen, index, requires_grad=drawn is not None and drawn.requires_grad)
            if set(wish.dtypes) == set(FLOATS) and getattr(case.tensors[index], "dtype", None) in FLOATS:
                yield with_tensor(case, index, dtype=torch.bfloat16)


@dataclass(frozen=True)
class Axis:
    """The sizes that an axis may grow to."""

    usual: int
    low: int = 1
    high: float = math.inf
    step: int = 1
    only: tuple[int, ...] = ()  # these, if there are any
    telling: tuple[int, ...] = ()  # those that may choose another variant


class Inputs(ABC):
    """How one family's cases are made."""

    @abstractmethod
    def draw(self, draw: st.DrawFn, wish: Wish) -> Case:
        """Any valid case. Simpler draws should give smaller ones, since hypothesis shrinks towards those."""

    @abstractmethod
    def usual(self, wish: Wish) -> Case:
        """One small, ordinary case."""

    @abstractmethod
    def fixed(self, wish: Wish) -> Iterator[Case]:
        """The cases that always run."""

    @abstractmethod
    def axes(self) -> dict[str, Axis]:
        """Those that `sized` takes."""

    @abstractmethod
    def sized(self, sizes: Mapping[str, int], scalars: tuple[Any, ...], dtype: torch.dtype) -> Case:
        """An ordinary case with a size for each axis."""

    def narrowed(self, case: Case, index: tuple[int, ...]) -> Case | None:
        """A smaller case that holds the wrong value at `index`."""
        return None

    def huge(self) -> tuple[Case, list[bool]] | None:
        """A case of one row, and which of its tensors are to be repeated along their first axis."""
        return None

    def huge_bytes(self) -> int:
        """The GPU memory that this takes, if it may be more than an element-wise op's."""
        return 0
