"""Row-wise ops: the author gives the maths of one row, and this maps rows to threads and sums over them."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from opkit.core.declare.declaration import Alias, Autocast, Declaration, Scalars, Spec, as_listed, as_returned
from opkit.core.declare.domains import Domain, Integers
from opkit.core.declare.effects import with_effects
from opkit.core.declare.gradients import same_gradients
from opkit.core.declare.tensors import TensorSpec, row, shaped
from opkit.core.declare.workload import Workload
from opkit.core.folder.source import Source
from opkit.core.graph.formulas import Formulas
from opkit.core.graph.orders import Specs
from opkit.core.op import Op
from opkit.core.rowwise import axes, kernels
from opkit.core.rowwise.planner import RowwisePlanner
from opkit.core.rowwise.rule import AlongRows, is_whole_row
from opkit.core.rowwise.workloads import default_workloads
from opkit.errors import InputTypeError


class Rowwise(Op):
    """An op that treats each row along one axis on its own. Call it through `along` or `over`.

    Args:
        file: `__file__` of the op's mod.py.
        tensors: each input's name and role: row(), column(), per_row() or number(). The first is a row(), and sets
            the shape and the dtype of the results.
        scalars: each scalar's name and domain.
        outputs: each output's name and role, row() or per_row(); by default one row() named "y".
        statistics: names of per-row values that forward keeps, in fp32 or fp64, for the backward kernel.
        saves: the inputs and outputs that backward reads; by default every input.
        same_gradient: inputs whose gradient is that of another input, and is not written twice.
        passes_gradient: the only input's gradient is the incoming one, spread along the row, as for a sum.
        ignores_order: no result depends on the order of the columns, so several axes are joined as they lie.
        least_width: narrower rows are refused.
        constants, surrogate, mutates, autocast, baseline, workloads: as for Elementwise.
    """

    family = "rowwise"

    def __init__(
        self,
        file: str | os.PathLike[str] | Source,
        tensors: Mapping[str, TensorSpec],
        scalars: Mapping[str, Domain] | None = None,
        *,
        outputs: Mapping[str, TensorSpec] | None = None,
        statistics: Sequence[str] = (),
        saves: Sequence[str] | None = None,
        same_gradient: Mapping[str, str] | None = None,
        passes_gradient: bool = False,
        ignores_order: bool = False,
        least_width: int = 0,
        constants: Sequence[str] = (),
        surrogate: bool = False,
        mutates: Sequence[str] = (),
        autocast: Autocast = None,
        baseline: Callable[..., Any] | None = None,
        workloads: Sequence[Workload] = (),
    ) -> None:
        source, outputs = Source.around(file), ({} if mutates else {"y": row()}) if outputs is None else outputs
        for name, spec in (*tensors.items(), *outputs.items()):
            if not (isinstance(spec, TensorSpec) and spec.extent) or (name in outputs and spec.extent == "column"):
                raise source.mistake(f"describe {name} with row(), per_row() or, for an input, column()")
        tensors, outputs = with_effects(source, tensors, outputs, constants, mutates)
        aliases = same_gradients(source, tensors, same_gradient)
        if passes_gradient:
            if (len(tensors), len(outputs)) != (1, 1):
                raise source.mistake("passes_gradient is for an op with one input and one output")
            aliases = {name: Alias(next(iter(outputs)), view=_spread) for name in tensors}
        if "dim" in (scalars or {}):
            raise source.mistake("the names ['dim'] are the family's own")
        declaration = Declaration(
            source,
            self.family,
            dict(tensors),
            {**(scalars or {}), "dim": Integers(-1, -1, static=True)},
            outputs,
            saves=tuple(tensors if saves is None else saves),
            statistics=dict.fromkeys(statistics, shaped("...", dtype="real")),
            aliases=aliases,
            autocast=autocast,
            surrogate=surrogate,
            mutates=tuple(mutates),
        )
        if problem := next(_problems(declaration, ignores_order), None):
            raise source.mistake(problem)
        declaration = (formulas := Formulas(declaration)).complete()
        self.least_width, self._axes = least_width, axes.NamedAxes(declaration, ignores_order)
        super().__init__(AlongRows(declaration, least_width), RowwisePlanner(declaration), baseline, workloads)
        self.derive_with(formulas, _derived)

    def along(
        self,
        dim: int | Sequence[int] | None,
        *args: Any,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        needs_dim: bool = False,
    ) -> Any:
        """Call the op on the rows along `dim`. Several axes count as one, and None or () means all, unless the
        op `needs_dim`.

        As in torch, `dtype` casts the first tensor, and then overrides autocast.
        """
        if needs_dim and (dim is None or (isinstance(dim, Sequence) and not dim)):
            raise InputTypeError(f"{self.name}: dim must name an axis, not {dim}")
        if not (dtype is None or isinstance(dtype, torch.dtype)):
            raise InputTypeError(f"{self.name}: dtype must be one of torch's, not {dtype!r}")
        if dtype is None or not isinstance(args[0], (Tensor, Proxy)):
            return self._axes.along(self, dim, args, keepdim)
        self.declaration.refuse_copy("dtype= casts its first tensor")
        results = self._axes.along(self, dim, (args[0].to(dtype), *args[1:]), keepdim)
        listed = zip(as_listed(results), self.declaration.outputs.values(), strict=False)
        return as_returned([t.to(dtype) if spec.dtype is None else t for t, spec in listed])

    def over(self, normalized_shape: int | Sequence[int], *args: Any) -> Any:
        """Call the op on rows made of the last axes, whose shape is `normalized_shape`, as are the column inputs'."""
        return self._axes.over(self, normalized_shape, args)

    def workloads(self, function: Callable[..., Any]) -> Sequence[Workload]:
        return self._workloads or default_workloads(self)


def _derived(source: Source, tensors: Specs, scalars: Mapping[str, Domain], outputs: Specs) -> Rowwise | None:
    # The strides of more would not fit a kernel's parameters.
    return Rowwise(source, tensors, scalars, outputs=outputs) if 2 * len(tensors) + len(outputs) <= 60 else None


def _spread(grad: Tensor, spec: Spec, scalars: Scalars) -> Tensor:
    return (grad if grad.dim() == len(spec[0]) else grad.unsqueeze(scalars[-1])).expand(spec[0])


def _problems(op: Declaration, ignores_order: bool) -> Iterator[str]:
    def all_rows(specs: Iterable[TensorSpec]) -> bool:
        return all(is_whole_row(spec) for spec in specs if spec.differentiable)

    declared, first = {**op.tensors, **op.results}, next(iter(op.tensors.values()))
    for name, spec in declared.items():
        if not math.isfinite(spec.default or 0):
            yield f"the default of {name} must be finite"
        if spec.broadcasts and (spec.extent != "row" or name not in list(op.tensors)[1:]):
            yield f"{name} cannot broadcast: only a row() input after the first can"
        if spec.random and (spec.extent != "row" or spec.broadcasts or spec.optional):
            yield f"{name} is random, so it must be a whole row()"
        if spec.extent == "column" and (name in op.results or spec.dtype is not None):
            yield f"{name}: a column() can neither be mutated nor have a dtype of its own"
        if spec.broadcasts and name in op.mutates:
            yield f"{name} is mutated, so it cannot broadcast"
    if first.extent != "row" or first.optional or first.random:
        yield "the first tensor must be a row() that is neither optional nor random"
    gradients = [f"grad_{name}" for name in (*op.tensors, *op.outputs)]
    if taken := {*declared, *list(op.scalars)[:-1]} & {*kernels.RESERVED, *gradients}:
        yield f"the names {sorted(taken)} are the family's own"
    if ignores_order and any(spec.extent == "column" or spec.is_index for spec in declared.values()):
        yield "ignores_order is for an op with no column() and no integer, which name columns"
    for name, alias in op.aliases.items():
        if alias.source in op.tensors and declared[name].extent != declared[alias.source].extent:
            yield f"same_gradient pairs {name} and {alias.source}, whose roles differ"
    # Any one incoming or wanted gradient may be all that backward has beside what was saved.
    saves_a_row = any(is_whole_row(declared[name]) and not declared[name].optional for name in op.saves)
    if op.has_backward and not (saves_a_row or all_rows(op.tensors.values()) or all_rows(op.outputs.values())):
        yield "saves must name a row() that is not optional and does not broadcast, to tell backward the shape"
