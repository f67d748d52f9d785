"""An op's call. One that is like an earlier call skips every check, and goes straight to what that one ran."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from opkit.backends.debugging import debugging
from opkit.backends.selection import chosen
from opkit.backends.torch_private import any_autocast, call_key, nobody_watches
from opkit.backends.torch_versions import is_exporting
from opkit.core.binding.autograd import PlainCall
from opkit.core.binding.higher import Higher
from opkit.core.binding.mutating import Mutating
from opkit.core.binding.operators import Binding
from opkit.core.binding.surrogate import ByFormula
from opkit.core.declare.declaration import Tensors, as_returned
from opkit.core.declare.domains import as_number
from opkit.core.declare.rule import ShapeRule
from opkit.core.declare.workload import Workload
from opkit.core.graph.formulas import Formulas
from opkit.core.graph.orders import MakeOp, Orders
from opkit.core.kernel.planner import Planner
from opkit.core.recent import Recent
from opkit.core.runner import Runner
from opkit.errors import InputError, InputTypeError


class Op:
    """One op. Calling it with its tensors and then its scalars, in the declared order, runs it."""

    family: ClassVar[str]
    fix_up: Callable[[Any], None] | None = None  # for tests: makes drawn tensors satisfy a joint condition
    canonical: Callable[..., Any] | None = None  # for tests: sorts outputs whose order is free

    def __init__(
        self, rule: ShapeRule, planner: Planner, baseline: Callable[..., Any] | None, workloads: Sequence[Workload]
    ) -> None:
        self.declaration = declared = rule.declaration
        self.name, self.source = declared.name, declared.source
        self.tensors, self.scalars, self.outputs = declared.tensors, declared.scalars, tuple(declared.outputs)
        self.planner, self.runner = planner, Runner(rule, planner)
        self.binding = (Mutating if declared.mutates else Binding)(self.runner, self.name, declared.returned)
        self.baseline, self._workloads = baseline or self._plain_outputs, tuple(workloads)
        self._count, self._autocasts = len(self.tensors), declared.autocast is not None
        self._has_numbers = any(spec.is_number for spec in self.tensors.values())
        self.calls: Recent[Callable[[Tensors], Any]] = Recent()

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():
            return self.checked_call(args, self.binding)
        key = call_key(args, chosen.backend, self._autocasts and any_autocast())
        known = self.calls.get(key)
        if known is None or debugging.on:
            return self.checked_call(args, self.binding, key)
        return known(args[: self._count])

    def checked_call(self, args: Sequence[Any], binding: Binding, key: object = None) -> Any:
        """If nobody watches this call, later ones with the same `key` will repeat it."""
        declaration = self.declaration
        self.check_count(args)
        if any(isinstance(arg, Proxy) for arg in args):
            return binding.exportable()(*[as_number(arg) for arg in args])
        tensors, scalars = args[: self._count], declaration.accepted(args[self._count :])
        if self._has_numbers:
            given, tensors = tensors, declaration.with_numbers(tensors)
            key = key if all(new is old for new, old in zip(tensors, given, strict=True)) else None
        for (name, spec), tensor in zip(self.tensors.items(), tensors, strict=True):
            if tensor is not None or not spec.optional:
                declaration.check_dense(name, tensor)
        if is_dynamo_compiling():
            if is_exporting():
                return binding.exportable()(*tensors, *scalars)
            return binding.pinned(*tensors, *scalars, chosen.backend.name)
        if binding is not self.binding or not nobody_watches(tensors):
            return binding.dispatch(tensors, scalars)

        cast = declaration.autocasted(tensors) if self._autocasts and any_autocast() else tensors
        if any(new is not old for new, old in zip(cast, tensors, strict=True)):
            self._remember(key, lambda tensors: self(*declaration.autocasted(tensors), *scalars))
            return self(*cast, *scalars)
        return self._remember(key, self._prepared(tensors, scalars))(tensors)

    def check_count(self, args: Sequence[Any]) -> None:
        if len(args) != self._count + len(self.scalars):
            names = ", ".join((*self.tensors, *self.scalars))
            raise InputTypeError(f"{self.name}: expected the arguments ({names}), but got {len(args)}")

    def _prepared(self, tensors: Tensors, scalars: Sequence[Any]) -> Callable[[Tensors], Any]:
        if wanted := self.declaration.wanted(tensors):
            return PlainCall(self.binding, chosen.backend, tensors, wanted, scalars).apply
        count = len(self.declaration.returned)
        run = self.runner.prepare(chosen.backend, tensors, None, scalars, kept=count)
        if isinstance(self.binding, Mutating):
            (writes := self.binding.writes).refuse_gradients(tensors)
            return lambda tensors: as_returned(writes.guarded(run, tensors)[:count])
        return (lambda tensors: run(tensors)[0]) if count == 1 else (lambda tensors: tuple(run(tensors)[:count]))

    def _remember(self, key: object, call: Callable[[Tensors], Any]) -> Callable[[Tensors], Any]:
        # What is made in inference mode cannot be saved for a later backward.
        unfit = key is None or debugging.on or (torch.is_inference_mode_enabled() and torch.is_grad_enabled())
        return call if unfit else self.calls.keep(key, call)

    def derive_with(self, formulas: Formulas, make_op: MakeOp) -> None:
        """Run higher orders on the kernels of ops that `make_op` makes."""
        self.binding.higher = Higher(self.binding, Orders(formulas, make_op))

    def formula(self, *args: Any) -> Any:
        """The outputs by cpu_kernel.py, on the inputs' device, differentiable to any order. It mutates nothing."""
        tensors, scalars = self.declaration.with_numbers(args[: self._count]), args[self._count :]
        if self.declaration.surrogate and (wanted := self.declaration.wanted(tensors)):
            results = ByFormula.apply(self.runner, wanted, scalars, *tensors)  # type: ignore[no-untyped-call]
        else:
            results = self.runner.formula.results(tensors, scalars)
        return as_returned(results[: len(self.outputs)])

    def _plain_outputs(self, *args: Any) -> Any:
        """cpu_kernel.py's `forward` as it is, in the arguments' own dtypes, unless opkit must convert some."""
        declared = [*self.tensors.values(), *self.declaration.outputs.values()]
        if any(spec.random or spec.is_number or (spec.dtype and self.family != "custom") for spec in declared):
            return self.formula(*args)
        results = self.source.cpu.forward(*args)
        return results if isinstance(results, Tensor) else as_returned(results[: len(self.outputs)])

    def workloads(self, function: Callable[..., Any]) -> Sequence[Workload]:
        """What `opkit bench` measures for the folder whose public function is `function`."""
        return self._workloads

    def not_a_tensor(self, name: str, value: object) -> InputTypeError:
        return self.declaration.not_a_tensor(name, value)

    def refuse(self, **options: object) -> None:
        """Raise if any of these options, which torch's function has and this op lacks, is set."""
        for name, value in options.items():
            if value is not None and value is not False:
                raise InputError(f"{self.name}: {name}={value!r} is not supported")
