"""Calls cpu_kernel.py's functions for any family. The results are on the inputs' device, and differentiable."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends.selection import Backend, backend
from opkit.backends.torch_private import is_transformed, nobody_watches, version_of
from opkit.core.declare.declaration import Gradients, Scalars, Tensors, Wanted
from opkit.core.declare.dtypes import stored_as
from opkit.core.declare.rule import Frame, ShapeRule
from opkit.core.formula.rounding import evaluating
from opkit.errors import FolderError


class Formula:
    def __init__(self, rule: ShapeRule) -> None:
        self._rule, self._declaration, source = rule, rule.declaration, rule.declaration.source
        source.cpu_function("forward", rule.forward_takes)
        if rule.declaration.has_backward:
            self._backward = source.cpu_function(rule.backward_name, rule.backward_takes)

    def results(self, tensors: Tensors, scalars: Scalars, function: Callable[..., Any] | None = None) -> list[Tensor]:
        """The outputs and then the statistics, by `forward` or by another function that takes its arguments."""
        frame = self._rule.forward(tensors, scalars, any_floats=True)
        arguments = self._arguments(self._rule.forward_takes, list(self._declaration.tensors), frame, tensors, scalars)
        return self._run("forward", function or self._declaration.source.cpu.forward, arguments, frame, tensors)

    def gradients(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        frame = self._rule.backward(reads, wanted, scalars)
        arguments = self._arguments(self._rule.backward_takes, self._declaration.backward_reads, frame, reads, scalars)
        function = self._rule.narrowed(self._backward, reads, wanted)
        return self._run(self._rule.backward_name, function, arguments, frame, reads)

    def differentiable_gradients(self, chosen: Backend, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients:
        """By the other ops that mod.py's `backward=` calls, or without one by the formula."""
        delegate = self._declaration.delegate
        if delegate is None and not (is_dynamo_compiling() or is_transformed(reads)):  # vmap would loop over the ops
            delegate = self._rule.differentiable_backward
        if delegate is None:
            return self.gradients(reads, wanted, scalars)
        return self.delegated(delegate, chosen, self._rule.backward(reads, wanted, scalars), reads, scalars)

    def delegated(
        self, delegate: Callable[..., Any], chosen: Backend, frame: Frame, reads: Tensors, scalars: Scalars
    ) -> Gradients:
        """The gradients by a function that calls other ops. One `frame` serves all reads of a layout."""
        names = self._declaration.backward_reads
        arguments = self._arguments(self._rule.backward_takes, names, frame, reads, scalars, as_stored=True)
        with backend(chosen.name):
            return self._run("backward", delegate, arguments, frame, reads)

    def _arguments(
        self,
        takes: Sequence[str],
        names: Sequence[str],
        frame: Frame,
        reads: Tensors,
        scalars: Scalars,
        as_stored: bool = False,
    ) -> dict[str, Any]:
        tensors = dict(zip(names, reads, strict=False))
        numbers = dict(zip(self._declaration.scalars, scalars, strict=True))
        seen = frame.stored if as_stored else frame.argument
        return {
            n: seen(n, tensors[n]) if n in tensors else numbers[n] if n in numbers else frame.sizes[n] for n in takes
        }

    def _run(
        self, what: str, function: Callable[..., Any], arguments: dict[str, Any], frame: Frame, reads: Tensors
    ) -> list[Any]:
        with evaluating(frame.dtype):
            values = self.listed(what, self._read_only(function, arguments), list(frame.results))
            frame = frame.fitted(values)
            return [
                spec and stored_as(frame.result(name, value, spec[0], reads), spec[1])
                for (name, spec), value in zip(frame.results.items(), values, strict=True)
            ]

    def listed(self, what: str, returned: Any, names: Sequence[str]) -> Sequence[Any]:
        values = returned if isinstance(returned, (tuple, list)) else [returned]
        op = self._declaration
        if what != "forward" and len(values) == len(op.variables):  # it need not give None for the others
            return list(map(dict(zip(op.variables, values, strict=True)).get, op.tensors))
        if len(values) != len(names):
            each = "partial" if what == "derivative" else "value"
            names = names if what == "forward" else op.variables
            raise FolderError(
                f"{self._declaration.source.cpu.__file__}: {what} must return one {each} for each of {names}, "
                f"but it returned {len(values)}"
            )
        return values

    def _read_only(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if is_dynamo_compiling():  # compiled autograd
            return function(*arguments.values())
        if torch.is_inference_mode_enabled() and nobody_watches(()):  # outside it, torch refuses such writes
            with torch.inference_mode(False), torch.no_grad():
                return self._read_only(function, arguments)
        before = [version_of(argument) for argument in arguments.values()]
        returned = function(*arguments.values())
        for (name, argument), version in zip(arguments.items(), before, strict=True):
            if version_of(argument) != version:
                file = self._declaration.source.cpu.__file__
                raise FolderError(f"{file}: it changed {name} in place, which it may only read")
        return returned
