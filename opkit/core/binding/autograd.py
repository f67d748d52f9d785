"""The autograd node of a call. Its backward is the fused kernel, unless a transform must see inside that."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends.debugging import debugging
from opkit.backends.selection import Backend
from opkit.backends.torch_private import (
    SingleLevelFunction,
    bare_apply,
    below_autograd,
    call_key,
    is_transformed,
    nobody_watches,
    node_at_one_level,
    with_tangent,
)
from opkit.core.declare.declaration import Declaration, Gradients, Scalars, Tensors, Wanted, as_listed, as_returned
from opkit.core.declare.gradients import Routing, Saving
from opkit.core.recent import Recent
from opkit.core.runner import Run, Runner


class Passes(Protocol):
    """An op's passes through the dispatcher, where a mode or a tracer can see them."""

    runner: Runner
    returned: Sequence[str]
    record: Callable[..., Any]  # `apply` of a Node that has the op's name
    record_at_one_level: Callable[..., Any]  # and of such a NodeAtOneLevel
    higher: Any  # a Higher, for the families whose derivatives opkit can generate

    def forward(self, backend: Backend, tensors: Tensors, scalars: Scalars) -> list[Tensor]: ...

    def backward(self, backend: Backend, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients: ...


class Call:
    """All that a node knows of its call, but for the tensors."""

    always_differentiable = False

    def __init__(self, passes: Passes, backend: Backend, tensors: Tensors, wanted: Wanted, scalars: Scalars) -> None:
        self.passes, self.backend, self.wanted, self.scalars = passes, backend, wanted, scalars
        self.declaration = declaration = passes.runner.declaration
        self.outputs, self.returned = len(declaration.outputs), len(passes.returned)
        self.constant = [i for i, name in enumerate(passes.returned) if f"grad_{name}" not in declaration.incoming]
        self.saving = Saving(declaration, tensors, wanted)
        self.forward: Run = lambda tensors: passes.forward(backend, tensors, scalars)

    def apply(self, tensors: Tensors) -> Any:
        return self.passes.record(self, *tensors)

    def backward(self, reads: Tensors) -> Gradients:
        grads, runner = reads[: self.outputs], self.passes.runner
        if all(grad is None for grad in grads):
            return [None] * len(self.wanted)
        routing = Routing(self.declaration, grads, self.wanted, self.scalars)
        compute: Callable[..., Gradients] = self.passes.backward
        if (
            torch.is_grad_enabled()
            or self.always_differentiable
            or (not is_dynamo_compiling() and is_transformed(reads))
        ):
            compute = self._differentiable
        elif not is_dynamo_compiling() and nobody_watches(reads):
            compute = runner.backward
        wanted = routing.computed
        return routing.completed(compute(self.backend, reads, wanted, self.scalars) if any(wanted) else wanted, grads)

    def _differentiable(self, *call: Any) -> Gradients:
        higher = None if is_dynamo_compiling() else self.passes.higher
        return (higher and higher.gradients(*call)) or self.passes.runner.formula.differentiable_gradients(*call)


class PlainCall(Call):
    """A call that nobody watches. It serves all later ones of its layout, and so remembers its backwards too."""

    def __init__(self, passes: Passes, backend: Backend, tensors: Tensors, wanted: Wanted, scalars: Scalars) -> None:
        super().__init__(passes, backend, tensors, wanted, scalars)
        self.forward = passes.runner.prepare(backend, tensors, None, scalars)
        self._with_values = len(self.declaration.backward_reads)
        self._backwards: Recent[Run] = Recent(most=16)

    def backward(self, reads: Tensors) -> Gradients:
        # The saved tensors are in the key, because a hook may hand them back in any layout.
        if is_dynamo_compiling() or debugging.on or (key := call_key(reads[: self._with_values], None, False)) is None:
            return super().backward(reads)
        if (known := self._backwards.get(key)) is None:
            grads = reads[: self.outputs]
            by_formula = torch.is_grad_enabled() and not self.declaration.delegate
            if by_formula or not nobody_watches(reads) or all(grad is None for grad in grads):
                return super().backward(reads)
            known = self._backwards.keep(key, self._prepared(reads))
        return known(reads)

    def _prepared(self, reads: Tensors) -> Run:
        routing = Routing(self.declaration, reads, self.wanted, self.scalars)
        if not any(routing.computed):
            return lambda reads: routing.completed(routing.computed, reads)
        runner, delegate = self.passes.runner, self.declaration.delegate
        if delegate and torch.is_grad_enabled():
            frame = runner.rule.backward(reads, routing.computed, self.scalars)
            run: Run = partial(runner.formula.delegated, delegate, self.backend, frame, scalars=self.scalars)
        else:
            run = runner.prepare(self.backend, reads, routing.computed, self.scalars)
        return (lambda reads: routing.completed(run(reads), reads)) if routing.routes else run


class _Transformed(Call):
    """It may have no statistics, since the public operator that carries it through the transforms returns none."""

    always_differentiable = True

    def apply(self, tensors: Tensors) -> Any:
        return self.passes.record_at_one_level(self, *tensors)


def at_one_level(
    passes: Passes, operator: Callable[..., Any], backend: Backend, tensors: Tensors, scalars: Scalars
) -> Any:
    """`operator(*tensors)` from within one level of torch.func, with the op's own backward at that level."""
    op = passes.runner.declaration

    def below(tensors: Tensors) -> list[Any]:
        with below_autograd():
            return as_listed(operator(*tensors))

    if not (wanted := op.wanted(tensors)):
        return as_returned(below(tensors))
    call = _Transformed(passes, backend, tensors, wanted, scalars)
    missing = [None] * (len(op.results) - len(passes.returned))
    with node_at_one_level() as as_outside:
        call.forward = lambda tensors: [*as_outside(below, tensors), *missing]
        return call.apply(tensors)


def with_tangents(op: Declaration, results: Sequence[Tensor], tangents: Sequence[Tensor]) -> Any:
    """There is a tangent for each output that has a gradient."""
    moves = dict(zip(op.incoming, tangents, strict=True))
    named = zip((f"grad_{name}" for name in op.results), results, strict=False)
    return as_returned([with_tangent(t, moves[name].to(t.dtype)) if name in moves else t for name, t in named])


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Any) -> Any:
        ctx.call = call
        results = call.forward(tensors)
        ctx.save_for_backward(*call.saving.pick(tensors, results))
        if call.returned == 1:
            return results[0]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[index] for index in call.constant])
        return tuple(results[: call.returned])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        return None, *call.backward((*grads[: call.outputs], *ctx.saved_tensors))


class NodeAtOneLevel(SingleLevelFunction):
    """The same, which torch.func does not take through all of its levels."""

    forward, backward = staticmethod(Node.forward), staticmethod(Node.backward)


def recorder(node: type, name: str) -> Any:
    """`apply` of such a node that has this name."""
    return bare_apply.__get__(None, type(name, (node,), {}))
