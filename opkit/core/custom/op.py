"""Custom ops: the author gives layouts, whole kernels and their launches, and this gives everything about torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

from opkit.backends.selection import backend as use_backend
from opkit.backends.selection import kernel_device
from opkit.backends.torch_private import without_autocast
from opkit.build.unit import Unit
from opkit.core import abi, layout, reference, rounding
from opkit.core.binding import registering
from opkit.core.custom import batching, plans, sharding
from opkit.core.custom.call import RESERVED_NAMES
from opkit.core.custom.gpu import Gpu
from opkit.core.custom.kernels import Kernels
from opkit.core.custom.signature import Axis, Given, Resolved, Signature, Target
from opkit.core.custom.spec import Shaped, dtype_names
from opkit.core.custom.statistics import BindingWithStatistics
from opkit.core.domains import Domain
from opkit.core.op import Gradients, Plan, Scalars, Tensors, Wanted
from opkit.core.sharding import Labels
from opkit.core.structured import Structured
from opkit.core.workload import Workload
from opkit.errors import FolderError, InputError, InputTypeError, UsageError


class Custom(Structured):
    """An op with kernels of its own design. docs/custom.md has the details.

    Args:
        file: `__file__` of the op's mod.py.
        tensors, scalars: each input's name and description.
        outputs, statistics: the same for forward's results. The statistics serve the backward kernels.
        saves: the inputs, outputs and axis sizes that backward receives; by default all inputs.
        axes: for an axis, the sizes that it may have, or a function that derives it from the others and the scalars.
        independent: the axes, beside "...", along which the op works independently, and so keeps DTensors sharded.
        check: raises for further bad arguments. It gets them and `sizes` by name, and may not read tensors' values.
        backward: computes the gradients with other ops, from the arguments of cpu_kernel.py's `backward`.
        same_gradient: maps an input to another that has the same gradient.
        passes_gradient: maps an input to an output whose incoming gradient is the input's too, and is not copied.
        dtypes: those that the kernels are built for.
        drawn: for an axis, the sizes that tests try, the usual one first.
        fix_up: gets drawn arguments by name, and assigns tensors that satisfy a joint condition.
        canonical: sorts outputs whose order is free, so that tests can compare them.
        flops: from the sizes by name, the operations of forward and of backward, for torch's FlopCounterMode.
        autocast, baseline, workloads: as for `Elementwise`.
    """

    family = "custom"

    def __init__(
        self,
        file: str | os.PathLike[str],
        tensors: Mapping[str, Shaped],
        scalars: Mapping[str, Domain] | None = None,
        *,
        outputs: Mapping[str, Shaped],
        statistics: Mapping[str, Shaped] | None = None,
        saves: Sequence[str] | None = None,
        axes: Mapping[str, Axis] | None = None,
        independent: Sequence[str] = (),
        check: Callable[[Any], None] | None = None,
        backward: Callable[..., Any] | None = None,
        same_gradient: Mapping[str, str] | None = None,
        passes_gradient: Mapping[str, str] | None = None,
        dtypes: Sequence[torch.dtype] = abi.FLOATS,
        drawn: Mapping[str, Sequence[int]] | None = None,
        fix_up: Callable[[Any], None] | None = None,
        canonical: Callable[..., Any] | None = None,
        flops: Callable[[Any], tuple[int, int]] | None = None,
        autocast: Literal["float32", "lower"] | None = None,
        baseline: Callable[..., Any] | None = None,
        workloads: Sequence[Workload] = (),
    ) -> None:
        self.outputs, self.statistics = tuple(outputs), tuple(statistics or ())
        self._results, self._axes = {**outputs, **(statistics or {})}, axes or {}
        self._backward_reads = tuple(tensors if saves is None else saves)
        self._check, self._delegate, self.same_gradient = check, backward, same_gradient or {}
        self.passes_gradient, self.independent = passes_gradient or {}, tuple(independent)
        self.dtypes, self.drawn, self.fix_up, self.canonical = tuple(dtypes), drawn or {}, fix_up, canonical
        self.flops = flops
        self._gpus: dict[object, Gpu] = {}
        super().__init__(file, tensors, scalars, autocast, baseline or self._plain_outputs, workloads)
        if check or self.signature.derived or any(callable(s.dtype) for s in self._results.values()):
            # These functions may read any scalar.
            self._discrete_indices = list(range(len(self.scalars)))
        with registering:
            self._statistics_binding = BindingWithStatistics(self) if self.statistics else None

    def with_statistics(self, *args: Any) -> tuple[Tensor, ...]:
        """Call the op, and get its outputs and then its statistics, which carry no gradient."""
        if self._statistics_binding is None:
            raise UsageError(f"{self.name} declares no statistics")
        results: tuple[Tensor, ...] = self._first_call(args, None, self._statistics_binding)
        return results

    def _check_declaration(self) -> None:
        declared = {**self.tensors, **self._results}
        for name, spec in declared.items():
            if not isinstance(spec, Shaped):
                raise self.declaration_error(f"describe the tensor {name} with shaped()")
        self.specs: dict[str, Shaped] = declared | {f"grad_{name}": spec for name, spec in declared.items()}
        self.signature = Signature(self.name, self.tensors, self._results, self._axes)
        self.optional = tuple(name for name, spec in self.tensors.items() if spec.optional)
        self.saves = tuple(name for name in self._backward_reads if name not in self.signature.axes)
        self._unsaved = [(index, name) for index, name in enumerate(self.tensors) if name not in self.saves]
        if self._delegate:
            self.symbols = ("FORWARD",)
        super()._check_declaration()
        names = [*declared, *self.scalars]
        if problem := next(self.signature.problems(names), None):
            raise self.declaration_error(problem)
        if problem := next(sharding.problems(self.signature, self.outputs, self.independent), None):
            raise self.declaration_error(problem)
        if taken := set(names) & {*RESERVED_NAMES, "leading", *(f"grad_{name}" for name in declared)}:
            raise self.declaration_error(f"opkit needs the names {sorted(taken)} for itself")
        if not self.dtypes or not set(self.dtypes) <= set(abi.FLOATS):
            raise self.declaration_error(f"dtypes must be some of {abi.FLOATS}")
        for name, output in self.passes_gradient.items():
            pair = (declared[name], declared[output]) if name in self.tensors and output in self.outputs else ()
            if len({(spec.layout, spec.dtype, spec.broadcasts) for spec in pair}) != 1:
                raise self.declaration_error(
                    f"passes_gradient must map an input to an output of its layout and dtype, not {name} to {output}"
                )
        free = set(self.signature.axes) - set(self.signature.derived)
        if not all(axis in free and sizes for axis, sizes in self.drawn.items()):
            raise self.declaration_error(f"drawn must map some of the axes {sorted(free)} to sizes")
        self.differentiable = [name for name in self.outputs if self.specs[name].is_floating]
        self.source.cpu_function("forward", [*self.tensors, *self.scalars])
        incoming = [f"grad_{name}" for name in self.differentiable]
        self._backward = self.source.cpu_function("backward", [*incoming, *self._backward_reads, *self.scalars])
        self.kernels = Kernels(self.source, [symbol.lower() for symbol in self.symbols])

    def _plain_outputs(self, *args: Any) -> Any:
        return self.visible(self.listed("forward", self.source.cpu.forward(*args), list(self._results)))

    def units(self) -> list[Unit]:
        return [
            self.unit(dtype, options, name)
            for dtype in self.dtypes
            for options in self.option_combinations()
            for name, variant in self.kernels.variants(dtype).items()
            if variant.in_default_build
        ]

    def _make_unit(self, *variant: Any) -> Unit:
        dtype, options, name = variant
        return self.kernels.unit(dtype, self.choices, options, name)

    def autocasted(self, tensors: Tensors) -> tuple[Any, ...]:
        """Only the tensors of the op's own dtype are cast."""
        own = [t if spec.dtype is None else None for t, spec in zip(tensors, self.tensors.values(), strict=True)]
        return tuple(t if cast is None else cast for t, cast in zip(tensors, super().autocasted(own), strict=True))

    def resolve(self, tensors: Tensors, scalars: Scalars, *, any_floats: bool = False) -> Resolved:
        """Check the arguments. The formula takes `any_floats`, because tests run it in other precisions."""
        named = dict(zip(self.tensors, tensors, strict=True))
        present = {name: t for name, t in named.items() if t is not None}
        if len(devices := {t.device for t in present.values()}) != 1:
            places = ", ".join(f"{name} is on {t.device}" for name, t in present.items())
            raise InputError(f"{self.name}: all tensors must be on the same device, but {places or 'none is given'}")
        resolved = self._resolved({name: (t.shape, t.dtype) for name, t in present.items()}, scalars, devices.pop())
        self.signature.check_dtypes(resolved.given, resolved.dtype, any_floats=any_floats)
        if self._check:
            self._check(SimpleNamespace(**named, **dict(zip(self.scalars, scalars, strict=True)), sizes=resolved.sizes))
        return resolved

    def _resolved(self, given: Given, scalars: Scalars, device: torch.device) -> Resolved:
        named = dict(zip(self.scalars, scalars, strict=True))
        return Resolved(given, self.signature.sizes(given, named), self.signature.own_dtype(given), device, named)

    def _targets(self, tensors: Tensors, resolved: Resolved) -> dict[str, Target]:
        named, targets = dict(zip(self.tensors, tensors, strict=True)), {}
        for name, spec in self._results.items():
            shape, dtype = self.signature.result(name, resolved)
            targets[name] = Target(
                shape, layout.strides_like(shape, named.get(spec.like or "")), dtype, resolved.device
            )
        return targets

    def empty_results(self, tensors: Tensors, scalars: Scalars) -> Sequence[Tensor]:
        return [target.empty() for target in self._targets(tensors, self.resolve(tensors, scalars)).values()]

    def formula_results(self, function: Callable[..., Any], tensors: Tensors, scalars: Scalars) -> list[Tensor]:
        resolved = self.resolve(tensors, scalars, any_floats=True)
        with rounding.evaluating(resolved.dtype):
            returned = self.evaluate(function, list(self.tensors), *_widened(tensors, resolved.dtype), *scalars)
        results = []
        for name, value in zip(self._results, self.listed("forward", returned, list(self._results)), strict=True):
            shape, dtype = self.signature.result(name, resolved)
            if not isinstance(value, Tensor) or not layout.same_shape(value.shape, shape):
                found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise FolderError(f"{self.source.cpu.__file__}: forward gave {found} as {name}, whose shape is {shape}")
            results.append(value.to(dtype))
        return results

    def _gpu(self, backend: str, resolved: Resolved, scalars: Scalars) -> Gpu | None:
        if (device := kernel_device(self.name, backend, resolved.device)) is None:
            return None
        if resolved.dtype not in self.dtypes:
            raise InputTypeError(
                f"{self.name}: there is no kernel for {resolved.dtype}; use {dtype_names(self.dtypes)}, "
                'or run the formula `with opkit.backend("reference"):`'
            )
        key = device, resolved.device, resolved.dtype, self.chosen_options(scalars)
        if key not in self._gpus:
            self._gpus[key] = Gpu(self, *key)
        return self._gpus[key]

    def _plan_forward(self, backend: str, tensors: Tensors, scalars: Scalars) -> Plan:
        resolved = self.resolve(tensors, scalars)
        if gpu := self._gpu(backend, resolved, scalars):
            return plans.forward_plan(self, gpu, resolved.sizes, tensors, self._targets(tensors, resolved))
        return self.scalars_checked(reference.forward_plan(self, tensors, scalars), abi.compute_dtype(resolved.dtype))

    def saved(self, tensors: Tensors, results: Sequence[Tensor], wanted: Wanted) -> Tensors:
        """An input that is not saved leaves a stand-in without memory, which keeps its shape and dtype."""
        unsaved = [tensors[index] for index, _ in self._unsaved]
        stand_ins = [t if t is None else t.new_empty((*t.shape, 0)) for t in unsaved]
        return [*super().saved(tensors, results, wanted), *stand_ins]

    def _resolve_saved(self, saved: Tensors, scalars: Scalars) -> Resolved:
        named = dict(zip((*self.saves, *self.statistics, *(name for _, name in self._unsaved)), saved, strict=True))
        present = {name: named[name] for name in self.tensors if named[name] is not None}
        given = {name: (t.shape if name in self.saves else t.shape[:-1], t.dtype) for name, t in present.items()}
        return self._resolved(given, scalars, next(iter(present.values())).device)

    def count_flops(self, backward: bool, tensors: Tensors, scalars: Scalars) -> int:
        """`tensors` are the inputs, or for backward what was saved."""
        resolved = self._resolve_saved(tensors, scalars) if backward else self.resolve(tensors, scalars)
        return self.flops(resolved.sizes)[backward] if self.flops else 0

    def incoming(self, grads: Tensors, resolved: Resolved) -> list[Any]:
        """The incoming gradients, with zeros that take no memory for a floating output that was not used."""
        filled = list(grads)
        for index, name in enumerate(self.outputs):
            if filled[index] is None and name in self.differentiable:
                shape, dtype = self.signature.result(name, resolved)
                filled[index] = torch.zeros((), dtype=dtype, device=resolved.device).expand(shape)
        return filled

    def _backward_arguments(self, grads: Tensors, saved: Tensors, resolved: Resolved) -> list[Any]:
        incoming = dict(zip(self.outputs, self.incoming(grads, resolved), strict=True))
        known = vars(resolved.sizes) | dict(zip(self.saves, saved, strict=False))
        return [*(incoming[name] for name in self.differentiable), *map(known.get, self._backward_reads)]

    def _summed(self, returned: Any, wanted: Wanted, device: torch.device) -> Gradients:
        gradients: Gradients = []
        values = self.listed("backward", returned, list(self.tensors))
        for name, value, spec in zip(self.tensors, values, wanted, strict=True):
            if spec is None or value is None:
                gradients.append(spec and torch.zeros(spec[0], dtype=spec[1], device=device))
            elif layout.same_shape(layout.broadcast_shape([value.shape, spec[0]]) or (-1,), value.shape):
                gradients.append(value.sum_to_size(spec[0]).to(spec[1]))
            else:
                shapes = f"{tuple(value.shape)} as the gradient of {name}, whose shape is {tuple(spec[0])}"
                raise FolderError(f"{self.source.folder}: backward gave {shapes}")
        return gradients

    def formula_gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        resolved = self._resolve_saved(saved, scalars)
        with rounding.evaluating(resolved.dtype):
            arguments = _widened(self._backward_arguments(grads, saved, resolved), resolved.dtype)
            names = [*(f"grad_{name}" for name in self.differentiable), *self._backward_reads]
            return self._summed(self.evaluate(self._backward, names, *arguments, *scalars), wanted, resolved.device)

    def differentiable_gradients(
        self, backend: str, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars
    ) -> Gradients:
        if self._delegate is None:
            return self.formula_gradients(grads, saved, wanted, scalars)
        resolved = self._resolve_saved(saved, scalars)
        with use_backend(backend), without_autocast():
            returned = self._delegate(*self._backward_arguments(grads, saved, resolved), *scalars)
            return self._summed(returned, wanted, resolved.device)

    def gradients(
        self, compute: Callable[[Wanted], Gradients], grads: Tensors, wanted: Wanted, scalars: Scalars
    ) -> Gradients:
        if not self.passes_gradient:
            return super().gradients(compute, grads, wanted, scalars)
        specs = dict(zip(self.tensors, wanted, strict=True))
        passed = {name: grads[self.outputs.index(out)] for name, out in self.passes_gradient.items() if specs[name]}
        others = [None if name in passed else spec for name, spec in specs.items()]
        found = super().gradients(compute, grads, others, scalars)
        return [passed.get(name, gradient) for name, gradient in zip(specs, found, strict=True)]

    def _gradient_targets(self, saved: Tensors, wanted: Wanted) -> dict[str, Target]:
        named, device = dict(zip(self.saves, saved, strict=False)), next(t.device for t in saved if t is not None)
        return {
            f"grad_{name}": Target(spec[0], layout.strides_like(spec[0], named.get(name)), spec[1], device)
            for name, spec in zip(self.tensors, wanted, strict=True)
            if spec
        }

    def empty_gradients(self, grads: Tensors, saved: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        targets = iter(self._gradient_targets(saved, wanted).values())
        return [spec and next(targets).empty() for spec in wanted]

    def _plan_backward(self, backend: str, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Plan:
        saved = reads[len(self.outputs) :]
        resolved, targets = self._resolve_saved(saved, scalars), self._gradient_targets(saved, wanted)
        if self._delegate:
            return plans.delegated_plan(self, backend, wanted, targets)
        if gpu := self._gpu(backend, resolved, scalars):
            return plans.backward_plan(self, gpu, resolved, reads, targets, self._misplaced(saved))
        return reference.backward_plan(self, reads, wanted, scalars)

    def _misplaced(self, saved: Tensors) -> dict[int, Target]:
        """The saved results that no longer lie as forward made them. A hook on saved tensors may return any layout."""
        named = dict(zip(self.saved_names, saved, strict=False))
        misplaced = {}
        for index, (name, tensor) in enumerate(named.items(), len(self.outputs)):
            if name in self._results:
                like = self._results[name].like
                # Where its model was not saved, nothing says in which order the axes lay.
                strides = layout.strides_like(tensor.shape, named.get(like, tensor) if like else None)
                axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
                if tensor.data_ptr() % abi.ALIGNMENT or any(size > 1 and has != wanted for size, has, wanted in axes):
                    misplaced[index] = Target(tensor.shape, strides, tensor.dtype, tensor.device)
        return misplaced

    def axis_labels(self, tensors: Tensors, scalars: Scalars) -> Sequence[Labels]:
        specs = *self.tensors.values(), *self._results.values()
        return [sharding.axis_labels(spec, t, self.independent) for spec, t in zip(specs, tensors, strict=True)]

    def batched(
        self, call: Callable[..., Any], size: int, tensors: Tensors, dims: Sequence[int | None], scalars: Scalars
    ) -> Any:
        return batching.batched(self, self.outputs, call, size, tensors, dims, scalars)


def _widened(values: Sequence[Any], own: torch.dtype) -> list[Any]:
    real = abi.compute_dtype(own)
    return [v.to(real) if isinstance(v, Tensor) and v.is_floating_point() else v for v in values]
