"""Runs an op's two passes, below autograd. A plan is worked out once for each layout, and then kept."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from opkit.backends import replay
from opkit.backends.debugging import debugging, leaving_alone
from opkit.backends.device import Pass
from opkit.backends.selection import Backend
from opkit.backends.torch_private import without_dispatch_modes
from opkit.core.declare.counted import outside_graphs
from opkit.core.declare.declaration import Plan, Scalars, Tensors, Wanted
from opkit.core.declare.domains import Reals
from opkit.core.declare.layout import layout_key
from opkit.core.declare.rule import ShapeRule
from opkit.core.formula import reference
from opkit.core.formula.formula import Formula
from opkit.core.kernel.planner import Planner
from opkit.core.recent import Recent

Run = Callable[[Tensors], list[Any]]  # a plan with its scalars


class _Kept(NamedTuple):
    plan: Plan
    replays: Recent[Run] | None  # by the scalars, if the plan may be replayed


class Runner:
    def __init__(self, rule: ShapeRule, planner: Planner) -> None:
        self.declaration, self.rule, self.planner, self.formula = rule.declaration, rule, planner, Formula(rule)
        domains = enumerate(self.declaration.scalars.values())
        self._deciding = [i for i, domain in domains if rule.reads_real_scalars or not isinstance(domain, Reals)]
        self.plans: Recent[_Kept] = Recent()

    def forward(self, backend: Backend, tensors: Tensors, scalars: Scalars) -> list[Any]:
        """The outputs, then the statistics. Mutated inputs are written to, and are the last outputs."""
        return self.prepare(backend, tensors, None, scalars)(tensors)

    def backward(self, backend: Backend, reads: Tensors, wanted: Wanted, scalars: Scalars) -> list[Any]:
        """The wanted gradients, each a fresh tensor."""
        return self.prepare(backend, reads, wanted, scalars)(reads)

    def prepare(
        self, backend: Backend, reads: Tensors, wanted: Wanted | None, scalars: Scalars, kept: int | None = None
    ) -> Run:
        """Forward, or with `wanted` backward, for all reads of this layout. It may return only `kept` results."""
        key = backend, layout_key(reads), tuple([scalars[i] for i in self._deciding]), wanted and tuple(wanted)
        if (known := self.plans.get(key)) is None:
            with without_dispatch_modes():  # planning is no part of what a recording should repeat
                known = self.plans.keep(key, self._plan(backend, reads, wanted, scalars))
        plan, replays = known
        if debugging.on:
            return partial(self._debugged, plan, wanted is None, scalars)
        if replays is None:
            replay.abandon()  # another op may be recording this one
            return lambda reads: plan(reads, scalars)
        exact = repr(scalars), kept  # 0.0 equals -0.0
        return replays.get(exact) or replays.keep(exact, replay.replaying(plan, scalars, self.planner.settings, kept))

    def _plan(self, backend: Backend, reads: Tensors, wanted: Wanted | None, scalars: Scalars) -> _Kept:
        rule, declaration = self.rule, self.declaration
        frame = rule.forward(reads, scalars) if wanted is None else rule.backward(reads, wanted, scalars)
        device = backend.kernel_device(declaration.name, frame.device)
        if wanted is not None and declaration.delegate:
            plan = reference.delegated_plan(self.formula, declaration.delegate, backend, frame, reads)
        elif device is not None:
            plan = self.planner.plan("FORWARD" if wanted is None else "BACKWARD", device, frame, reads, scalars)
            plan = device.watched(self._pass(wanted is None), plan)
        elif wanted is None:
            plan = reference.forward_plan(rule, self.formula, frame, reads, scalars)
        else:
            plan = reference.backward_plan(rule, self.formula, frame, reads, wanted, scalars)
        if declaration.mutates:
            plan = partial(_in_place, declaration.written, plan)
        if frame.uncounted:  # a replay would repeat the sizes of the call that it recorded
            return _Kept(outside_graphs(declaration.name, frame.uncounted, frame.device, plan), None)
        return _Kept(plan, Recent(most=16) if device is not None and declaration.replay else None)

    def _pass(self, forward: bool) -> Pass:
        op, by_author = self.declaration, self.planner.runs_authors_code
        if forward:
            return Pass(op.name, tuple(op.tensors), tuple(op.results), by_author, op.mutates)
        reads = *(f"the incoming gradient of {name}" for name in op.outputs), *op.saves, *op.statistics
        return Pass(op.name, reads, [f"the gradient of {name}" for name in op.tensors], by_author)

    def _debugged(self, plan: Plan, forward: bool, scalars: Scalars, reads: Tensors) -> list[Any]:
        where = f"{self.declaration.name}: {'forward' if forward else 'backward'}"
        named = dict(zip(self._pass(forward).reads, reads, strict=False))
        return leaving_alone(where, named, partial(plan, reads, scalars), self.declaration.mutates)


def _in_place(written: dict[int, int], plan: Plan, reads: Tensors, scalars: Scalars) -> list[Any]:
    """Each mutated input gets its new value, unless the plan has written straight to it."""
    results = plan(reads, scalars)
    for result, position in written.items():
        if results[result] is not reads[position]:
            results[result] = reads[position].detach().copy_(results[result])
    return results
