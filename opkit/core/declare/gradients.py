"""Which gradients a call wants, what it saves for them, and which need no work because they exist already."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.core.declare.declaration import Alias, Declaration, Gradients, Scalars, Spec, Tensors, Wanted
from opkit.core.declare.layout import same_shape
from opkit.core.folder.source import Source


def same_gradients(source: Source, tensors: Mapping[str, Any], pairs: Mapping[str, str] | None) -> dict[str, Alias]:
    if unknown := {name for pair in (pairs or {}).items() for name in pair} - set(tensors):
        raise source.mistake(f"same_gradient names {sorted(unknown)}, which is no input")
    return {name: Alias(other) for name, other in (pairs or {}).items()}


def is_alike(grad: Tensor | None, spec: Spec, scalars: Scalars) -> bool:
    """Whether an incoming gradient has an input's dtype and shape, so that the input was not cast or broadcast."""
    return grad is not None and grad.dtype == spec[1] and same_shape(grad.shape, spec[0])


def by_slope_of_one(source: Source, output: str, index: int, unread: int) -> Alias:
    """The incoming gradient is an input's own where its partial, which reads no tensor, is the number 1."""

    def holds(grad: Tensor, spec: Spec, scalars: Scalars) -> bool:
        slopes = source.cpu.derivative(*[torch.ones((), device="cpu") for _ in range(unread)], *scalars)
        slopes = slopes if isinstance(slopes, (tuple, list)) else (slopes,)
        slope = slopes[index] if index < len(slopes) else None  # the formula reports a missing one
        return isinstance(slope, (int, float)) and slope == 1 and is_alike(grad, spec, scalars)

    return Alias(output, holds)


class Saving:
    """Picks what backward reads, in every call that is laid out as `tensors`."""

    def __init__(self, declaration: Declaration, tensors: Tensors, wanted: Wanted) -> None:
        names, kept = [*declaration.tensors, *declaration.results], [*declaration.saves, *declaration.statistics]
        needed = set(kept)
        if needs := declaration.needs:
            needed = {
                name for own, spec in zip(declaration.tensors, wanted, strict=True) if spec for name in needs[own]
            }
        # A stand-in has no memory: its shape is the input's, with one more axis that is empty.
        unsaved = [tensors[names.index(name)] for name in declaration.stand_ins]
        self._constants = *[t if t is None else t.new_empty((*t.shape, 0)) for t in unsaved], None
        self._places = [names.index(name) if name in needed else -1 for name in kept]
        self._places += range(len(names), len(names) + len(unsaved))

    def pick(self, tensors: Tensors, results: Sequence[Tensor]) -> list[Any]:
        everything = (*tensors, *results, *self._constants)
        return [everything[place] for place in self._places]


class Routing:
    """The declaration's aliases, applied to one backward. `computed` holds the gradients that are left to compute."""

    def __init__(self, declaration: Declaration, grads: Tensors, wanted: Wanted, scalars: Scalars) -> None:
        inputs, outputs = list(declaration.tensors), list(declaration.outputs)
        self.computed, self._scalars = list(wanted), scalars
        self.routes: list[tuple[int, int, Any, Any]] = []
        for name, alias in declaration.aliases.items():
            index = inputs.index(name)
            if (spec := wanted[index]) is None:
                continue
            if alias.source in outputs:
                place = outputs.index(alias.source)
                applies = alias.holds is None or alias.holds(grads[place], spec, scalars)
                place += len(inputs)
            else:
                place = inputs.index(alias.source)
                applies = spec == self.computed[place]
            if applies:
                self.computed[index] = None
                self.routes.append((index, place, alias.view, spec))

    def completed(self, computed: Tensors, grads: Tensors) -> Gradients:
        found = [*computed, *grads]
        for index, place, view, spec in self.routes[::-1]:
            found[index] = found[place] if view is None else view(found[place], spec, self._scalars)
        return found[: len(computed)]
