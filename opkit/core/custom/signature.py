"""The shapes and dtypes of a custom op: what its inputs must be, and what its results then are.

Sizes may be symbolic.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import prod
from types import SimpleNamespace
from typing import Any

import torch

from opkit.core.declare.counted import Counted
from opkit.core.declare.declaration import Declaration, Spec
from opkit.core.declare.domains import Choice, Integers
from opkit.core.declare.dtypes import FLOATS, dtype_names
from opkit.core.declare.layout import Shape, surely
from opkit.core.declare.tensors import Indices, TensorSpec, allowed_dtypes, is_dtype_declaration
from opkit.core.folder.source import is_op_name
from opkit.errors import InputError

SizeRule = Integers | Choice | Callable[[Any], int] | Counted
Given = Mapping[str, Spec]  # the inputs that are present


class Sizes(SimpleNamespace):
    """The size of each axis by its name. `leading` is the shape of "...", and `batch` its product.

    An axis that is yet to be counted is None, and stands as 1 in a shape.
    """

    def __getitem__(self, axis: str) -> Any:
        return vars(self)[axis]

    def shape_of(self, spec: TensorSpec) -> tuple[int, ...]:
        named = [self[axis] if isinstance(axis, str) else axis for axis in spec.axes]
        named = [1 if size is None else size for size in named]
        return (*self.leading, *named) if spec.leading else tuple(named)


class Signature:
    def __init__(self, op: Declaration, axes: Mapping[str, SizeRule]) -> None:
        self._op, self.inputs, self.results = op, op.tensors, op.results
        self.derived = {axis: rule for axis, rule in axes.items() if callable(rule)}
        self.bounds = {axis: rule for axis, rule in axes.items() if not callable(rule)}
        self.counted = [axis for axis, rule in axes.items() if isinstance(rule, Counted)]
        self.axes = list(dict.fromkeys(a for spec in op.specs.values() for a in spec.named_axes))

    def problems(self, taken: Sequence[str]) -> Iterator[str]:
        """What is wrong with the declaration. `taken` holds the names that an axis may not have."""
        deciding = {name: spec for name, spec in self.inputs.items() if not (spec.optional or spec.broadcasts)}
        known = {*self.derived, *(axis for spec in deciding.values() for axis in spec.named_axes)}
        for axis in self.axes:
            if not is_op_name(axis) or axis in (*taken, "leading", "batch", "shape_of"):
                yield f'{axis!r} cannot name an axis: use an ASCII name that is not taken, and "..." only first'
        for axis in {*self.bounds, *self.derived} - set(self.axes):
            yield f"axes names {axis}, which is in no layout"
        for axis, bound in self.bounds.items():
            if not isinstance(bound, Integers | Choice):
                yield f"describe the axis {axis} with integers(), one_of() or a function"
        for name, spec in {**self.inputs, **self.results}.items():
            is_result = name in self.results
            if not is_dtype_declaration(spec.dtype) and not (is_result and callable(spec.dtype)):
                yield f'the dtype of {name} must be "any", "real" or torch dtypes, not {spec.dtype!r}'
            needed = spec.named_axes if is_result or spec.broadcasts else []
            for axis in {*needed, *([spec.values.axis] if isinstance(spec.values, Indices) else [])} - known:
                yield f"no input always gives the size {axis} of {name}: derive it in axes="
            if spec.leading and not any(other.leading for other in deciding.values()):
                yield f'no input always gives the "..." of {name}'
            if (spec.optional or spec.broadcasts) if is_result else spec.like:
                yield f"{name}: optional= and broadcasts= are for inputs, and like= is for results"
            like = deciding.get(spec.like or "")
            if spec.like and not (like and (like.leading, len(like.axes)) == (spec.leading, len(spec.axes))):
                yield f"{name} is like {spec.like}, which must be an input with as many axes that is always whole"
            if is_result and not (like or callable(spec.dtype)) and len(allowed_dtypes(spec.dtype, torch.float32)) > 1:
                yield f"{name} needs one dtype, or like= to take that input's"

    def own_dtype(self, given: Given) -> torch.dtype:
        """That of the first input with the op's own dtype, or else of the first with any float."""
        names = [name for declared in (None, "any") for name in given if self.inputs[name].dtype == declared]
        if not names:
            return torch.float32
        self._op.check_dtype(names[0], given[names[0]][1], FLOATS)
        return given[names[0]][1]

    def check_dtypes(self, given: Given, own: torch.dtype, *, any_floats: bool = False) -> None:
        for name, (_, dtype) in given.items():
            spec = self.inputs[name]
            if any_floats and spec.is_floating:
                self._op.check_dtype(name, dtype, FLOATS)
            else:
                why = f", as the op's dtype is {dtype_names((own,))}" if spec.dtype in (None, "real") else ""
                self._op.check_dtype(name, dtype, allowed_dtypes(spec.dtype, own), why)

    def sizes(self, given: Given, scalars: Mapping[str, Any]) -> Sizes:
        """Raises InputError unless the shapes fit their layouts and each other."""
        found: dict[str, Any] = {}
        origins: dict[str, str] = {}
        for name, (shape, _) in given.items():
            spec = self.inputs[name]
            if spec.broadcasts:
                continue
            extra = len(shape) - len(spec.axes)
            if extra < 0 or (extra and not spec.leading):
                count = f"{'at least ' if spec.leading else ''}{len(spec.axes)}"
                raise self._misfit(name, shape, f"which has {count} axes")
            own = {"leading": tuple(shape[:extra])} if spec.leading else {}
            for axis, size in (*own.items(), *zip(spec.axes, shape[extra:], strict=True)):
                if isinstance(axis, str) and axis not in found and axis not in self.derived:
                    found[axis], origins[axis] = size, name
                    self._check_bound(name, shape, axis, size)
        found["batch"] = prod(found.setdefault("leading", ()))
        sizes = self.with_derived(found, scalars)
        for name, (shape, _) in given.items():
            spec = self.inputs[name]
            if not _fits(shape, expected := sizes.shape_of(spec), spec.broadcasts):
                others = dict.fromkeys(origins.get(a, name) for a in ["leading"] * spec.leading + spec.named_axes)
                cause = " and ".join(f"{other} {tuple(given[other][0])}" for other in others if other != name)
                relation = "broadcast to" if spec.broadcasts else "be"
                raise self._misfit(
                    name, shape, f"so {f'beside {cause} ' if cause else ''}it must {relation} {expected}"
                )
        return sizes

    def with_derived(self, free: Mapping[str, Any], scalars: Mapping[str, Any]) -> Sizes:
        sizes = Sizes(**free)
        for axis, rule in self.derived.items():
            size = rule(Sizes(**vars(sizes), **scalars))
            if size is not None and surely(size < 0):
                raise InputError(f"{self._op.name}: these arguments give the axis {axis} the size {size}")
            setattr(sizes, axis, size)
        return sizes

    def _check_bound(self, name: str, shape: Shape, axis: str, size: Any) -> None:
        bound = self.bounds.get(axis)
        if isinstance(bound, Choice) and all(surely(size != option) for option in bound.options):
            raise self._misfit(name, shape, f"where {axis} must be one of {', '.join(map(str, bound.options))}")
        if isinstance(bound, Integers) and bound.strict and (surely(size < bound.low) or surely(size > bound.high)):
            raise self._misfit(name, shape, f"where {axis} must lie in [{bound.low}, {bound.high}]")

    def _misfit(self, name: str, shape: Shape, detail: str) -> InputError:
        layout = self.inputs[name].layout
        return InputError(
            f'{self._op.name}: {name} has the shape {tuple(shape)}, but its layout is "{layout}", {detail}'
        )

    def result(
        self, spec: TensorSpec, given: Given, sizes: Sizes, own: torch.dtype, scalars: Mapping[str, Any]
    ) -> Spec:
        if callable(spec.dtype):
            return sizes.shape_of(spec), spec.dtype(SimpleNamespace(**scalars, dtype=own))
        first, *others = allowed_dtypes(spec.dtype, own)
        return sizes.shape_of(spec), given[spec.like][1] if others and spec.like else first


def _fits(shape: Shape, expected: Shape, broadcasts: bool) -> bool:
    if len(shape) > len(expected) or (len(shape) < len(expected) and not broadcasts):
        return False
    pairs = zip(reversed(shape), reversed(expected), strict=False)
    return not any(surely(size != full) and not (broadcasts and surely(size == 1)) for size, full in pairs)
