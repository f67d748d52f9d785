"""Row-wise ops: the author gives the maths of one row, and this maps rows to threads and sums over them."""

import inspect
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.fx import Proxy

from opkit.backends.selection import kernel_device
from opkit.build.unit import Unit
from opkit.core import abi, layout, reference
from opkit.core.domains import Domain, Integers
from opkit.core.op import Gradients, Plan, Scalars, Tensors, Wanted
from opkit.core.rowwise import axes, kernels
from opkit.core.rowwise.formula import Formula
from opkit.core.rowwise.launch import plan_launch
from opkit.core.rowwise.operands import Target
from opkit.core.rowwise.passes import LOOPS, make_passes
from opkit.core.rowwise.roles import Role, per_row, row
from opkit.core.rowwise.workloads import default_workloads
from opkit.core.sharding import Labels
from opkit.core.structured import Structured
from opkit.core.workload import Workload
from opkit.errors import FolderError, InputError, InputTypeError


class Rowwise(Structured):
    """An op that treats each row along one axis on its own. Call it through `along` or `over`.

    Args:
        file: `__file__` of the op's mod.py.
        tensors: each input's name and role: row(), column() or per_row(). The first is a row(), and sets the shape
            and the dtype of the results.
        scalars: each scalar's name and domain.
        outputs: each output's name and role, row() or per_row(); by default one row() named "y".
        statistics: names of per-row values that forward keeps, in fp32 or fp64, for the backward kernel.
        saves: the inputs and outputs that backward reads; by default every input.
        same_gradient: inputs whose gradient is that of another input, and is not written twice.
        passes_gradient: the only input's gradient is the incoming one, spread along the row, as for a sum.
        ignores_order: no result depends on the order of the columns, so several axes are joined as they lie.
        least_width: narrower rows are refused.
        autocast, baseline, workloads: as for Elementwise.
    """

    family = "rowwise"

    def __init__(
        self,
        file: str | os.PathLike[str],
        tensors: Mapping[str, Role],
        scalars: Mapping[str, Domain] | None = None,
        *,
        outputs: Mapping[str, Role] | None = None,
        statistics: Sequence[str] = (),
        saves: Sequence[str] | None = None,
        same_gradient: Mapping[str, str] | None = None,
        passes_gradient: bool = False,
        ignores_order: bool = False,
        least_width: int = 0,
        autocast: Literal["float32", "lower"] | None = None,
        baseline: Callable[..., Any] | None = None,
        workloads: Sequence[Workload] = (),
    ) -> None:
        self.output_roles = dict({"y": row()} if outputs is None else outputs)
        self.outputs, self.statistics = tuple(self.output_roles), tuple(statistics)
        self.saves = tuple(tensors if saves is None else saves)
        self.optional = tuple(name for name, role in tensors.items() if getattr(role, "default", None) is not None)
        self.same_gradient, self.passes_gradient = dict(same_gradient or {}), passes_gradient
        self.ignores_order, self.least_width = ignores_order, least_width
        self.kernel_scalars = dict(scalars or {})
        with_dim = self.kernel_scalars | {"dim": Integers(-1, -1, static=True)}
        super().__init__(file, tensors, with_dim, autocast, baseline, workloads)

    def _check_declaration(self) -> None:
        super()._check_declaration()
        self.roles: dict[str, Role] = self.tensors | self.output_roles | dict.fromkeys(self.statistics, per_row())
        for name, role in self.roles.items():
            if not isinstance(role, Role) or (name in self.outputs and role.extent == "column"):
                raise self.declaration_error(f"describe {name} with row(), per_row() or, for an input, column()")
            if not math.isfinite(role.default or 0):
                raise self.declaration_error(f"the default of {name} must be finite")
            if not role.values.low <= role.values.high:
                raise self.declaration_error(f"the domain of {name} holds no valid value")
        first = next(iter(self.tensors.values()))
        if first.extent != "row" or first.default is not None:
            raise self.declaration_error("the first tensor must be a row() that is not optional")
        gradients = [f"grad_{name}" for name in (*self.tensors, *self.outputs)]
        if taken := {*self.roles, *self.kernel_scalars} & {*kernels.RESERVED, *gradients}:
            raise self.declaration_error(f"the names {sorted(taken)} are the family's own")
        self._check_options()
        reductions = getattr(self.source.cuda, "REDUCTIONS", None)
        if not (isinstance(reductions, tuple) and [type(n) for n in reductions] == [int, int] and min(reductions) >= 0):
            raise FolderError(
                f"{self.source.declared_at('REDUCTIONS')}: REDUCTIONS must say how many row reductions forward and "
                "backward make, as in `REDUCTIONS = 1, 1`"
            )
        self.passes = make_passes(self, reductions)
        self.source.cpu_function("forward", [*self.tensors, *self.kernel_scalars])
        self.backward_takes_width = "width" in inspect.signature(self.source.cpu_function("backward")).parameters
        incoming = [f"grad_{name}" for name, role in self.output_roles.items() if not role.integer]
        width = ["width"] if self.backward_takes_width else []
        self.source.cpu_function("backward", [*incoming, *self.saves, *self.kernel_scalars, *width])

    def _check_options(self) -> None:
        def all_rows(roles: Iterable[Role]) -> bool:
            return all(role.extent == "row" for role in roles if not role.integer)

        if self.passes_gradient and (len(self.tensors), len(self.outputs)) != (1, 1):
            raise self.declaration_error("passes_gradient is for an op with one input and one output")
        if self.ignores_order and any(role.extent == "column" or role.integer for role in self.roles.values()):
            raise self.declaration_error(
                "ignores_order is for an op with no column() and no integer, which name columns"
            )
        for name, other in self.same_gradient.items():
            if self.tensors[name].extent != self.tensors[other].extent:
                raise self.declaration_error(f"same_gradient pairs {name} and {other}, whose roles differ")
        # Any one incoming or wanted gradient may be all that backward has beside what was saved.
        saves_a_row = any(self.roles[name].extent == "row" and name not in self.optional for name in self.saves)
        if not (saves_a_row or all_rows(self.tensors.values()) or all_rows(self.output_roles.values())):
            raise self.declaration_error("saves must name a row() that is not optional, to tell backward the shape")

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
            return axes.along(self, dim, args, keepdim)
        results = axes.along(self, dim, (args[0].to(dtype), *args[1:]), keepdim)
        listed, roles = results if isinstance(results, tuple) else (results,), self.output_roles.values()
        return self.visible([t.to(dtype) if not role.integer else t for t, role in zip(listed, roles, strict=True)])

    def over(self, normalized_shape: int | Sequence[int], *args: Any) -> Any:
        """Call the op on rows made of the last axes, whose shape is `normalized_shape`, as are the column inputs'."""
        return axes.over(self, normalized_shape, args)

    def units(self) -> list[Unit]:
        precisions = [*abi.PRECISIONS[:3], kernels.DOUBLE]
        if sum(role.extent != "column" and not role.integer for role in self.tensors.values()) > 1:
            precisions.append(abi.MIXED)
        has_columns = any(role.extent == "column" for role in self.tensors.values())
        return [
            self.unit(precision, loop, wide, options)
            for precision, loop, options in itertools.product(precisions, LOOPS, self.option_combinations())
            for wide in ((False, True) if has_columns and precision.pack_width == 8 else (False,))
        ]

    def _make_unit(self, *variant: Any) -> Unit:
        return kernels.make_unit(self, *variant)

    @staticmethod
    def shape_of(role: Role, shape: Sequence[int], dim: int) -> tuple[int, ...]:
        if role.extent == "row":
            return tuple(shape)
        return (shape[dim],) if role.extent == "column" else (*shape[:dim], *shape[dim + 1 :])

    def _targets(self, tensors: Tensors, scalars: Scalars) -> list[Target]:
        """Check the arguments, and give the shape and dtype of each result."""
        first, first_name = tensors[0], next(iter(self.tensors))
        dim = axes.checked_dim(self.name, scalars[-1], first.shape, first.dim())
        for (name, role), tensor in zip(self.tensors.items(), tensors, strict=True):
            if tensor is None:
                continue
            if not role.integer:
                self.check_float(name, tensor)
            elif tensor.dtype != torch.int64:
                raise InputTypeError(f"{self.name}: {name} must be int64, not {tensor.dtype}")
            if tensor.device != first.device:
                raise self.mixed_devices(first_name, first, name, tensor)
            if not layout.same_shape(tensor.shape, expected := self.shape_of(role, first.shape, dim)):
                raise InputError(
                    f"{self.name}: {name} has the shape {tuple(tensor.shape)}, but with {first_name} of shape "
                    f"{tuple(first.shape)} and dim={scalars[-1]} it must have {expected}"
                )
        if self.least_width and first.shape[dim] < self.least_width:
            raise InputError(
                f"{self.name}: dim={scalars[-1]} of the shape {tuple(first.shape)} must have a size of at least "
                f"{self.least_width}"
            )
        targets: list[Target] = []
        for role in self.output_roles.values():
            targets.append((self.shape_of(role, first.shape, dim), torch.int64 if role.integer else first.dtype))
        statistic = self.shape_of(per_row(), first.shape, dim), abi.compute_dtype(first.dtype)
        return targets + [statistic] * len(self.statistics)

    def empty_results(self, tensors: Tensors, scalars: Scalars) -> Sequence[Tensor]:
        return [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in self._targets(tensors, scalars)]

    def formula_results(self, function: Callable[..., Any], tensors: Tensors, scalars: Scalars) -> list[Tensor]:
        targets, first = self._targets(tensors, scalars), tensors[0]
        return Formula(self, first.shape, first, scalars).results(function, tensors, targets)

    def _rows_shape(self, grads: Tensors, saved: Tensors, wanted: Wanted) -> tuple[Sequence[int], Tensor]:
        """The shape of the rows, and an incoming gradient, which has the op's dtype and device."""
        named = zip((*self.outputs, *self.saves), (*grads, *saved), strict=False)
        shapes = [t.shape for name, t in named if t is not None and self.roles[name].extent == "row"]
        shapes += [s[0] for role, s in zip(self.tensors.values(), wanted, strict=True) if s and role.extent == "row"]
        return shapes[0], next(grad for grad in grads if grad is not None)

    def formula_gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        shape, like = self._rows_shape(grads, saved, wanted)
        return Formula(self, shape, like, scalars).gradients(grads, saved, wanted)

    def gradients(
        self, compute: Callable[[Wanted], Gradients], grads: Tensors, wanted: Wanted, scalars: Scalars
    ) -> Gradients:
        if self.passes_gradient and wanted[0]:
            spread = grads[0] if self.roles[self.outputs[0]].extent == "row" else grads[0].unsqueeze(scalars[-1])
            return [spread.expand(wanted[0][0])]
        return super().gradients(compute, grads, wanted, scalars)

    def empty_gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        like = next(grad for grad in grads if grad is not None)
        return [like.new_empty(spec[0], dtype=spec[1]) if spec else None for spec in wanted]

    def _plan_forward(self, backend: str, tensors: Tensors, scalars: Scalars) -> Plan:
        targets, first = self._targets(tensors, scalars), tensors[0]
        if (device := kernel_device(self.name, backend, first.device)) is None:
            return reference.forward_plan(self, tensors, scalars)
        return plan_launch(self, self.passes[0], device, first.shape, first, tensors, targets, scalars)

    def _plan_backward(self, backend: str, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Plan:
        shape, like = self._rows_shape(reads[: len(self.outputs)], reads[len(self.outputs) :], wanted)
        if (device := kernel_device(self.name, backend, like.device)) is None:
            return reference.backward_plan(self, reads, wanted, scalars)
        return plan_launch(self, self.passes[1], device, shape, like, reads, wanted, scalars)

    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        rank = tensors[0].dim()
        dim = scalars[-1] % rank
        by_extent: dict[str, Labels] = {
            "row": [None if axis == dim else axis for axis in range(rank)],
            "per_row": [axis for axis in range(rank) if axis != dim],
            "column": [None],
        }
        return [by_extent[role.extent] for role in self.roles.values()]

    def batched(
        self, call: Callable[..., Any], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Any:
        described = list(zip(self.tensors.values(), tensors, dims, strict=True))
        if any(role.extent == "column" and dim is not None for role, _, dim in described):  # weights for each sample
            if size > 0:
                return self.looped(call, size, tensors, dims, scalars)
            example = [tensor if dim is None else tensor.sum(dim) for _, tensor, dim in described]
            return self.visible([t.new_empty(0, *t.shape) for t in self.empty_results(example, scalars)])
        moved = []
        for role, tensor, dim in described:
            if tensor is not None and role.extent != "column":
                tensor = tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            moved.append(tensor)
        row_dim = axes.checked_dim(self.name, scalars[-1], moved[0].shape[1:], moved[0].dim() - 1)
        return call(*moved, *scalars[:-1], row_dim + 1)

    def workloads(self, function: Callable[..., Any]) -> Sequence[Workload]:
        return self._workloads or default_workloads(self)
