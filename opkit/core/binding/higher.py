"""Calls that are differentiated further than one plain backward, on the kernels of derived ops."""

from typing import Any

import torch
from torch import Tensor

from opkit.backends import torch_private
from opkit.backends.selection import Backend, backend
from opkit.core.binding.autograd import Call
from opkit.core.declare.declaration import Gradients, Scalars, Tensors, Wanted, as_returned
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.declare.gradients import wanted_gradients
from opkit.core.graph.orders import Orders, Whole


def _listed(results: Any) -> list[Tensor]:
    return list(results) if isinstance(results, tuple) else [results]


class Higher:
    """Each method gives None where the formula must serve."""

    def __init__(self, passes: Any, orders: Orders) -> None:
        self._passes, self.orders = passes, orders

    def gradients(self, chosen: Backend, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients | None:
        """Gradients that can be differentiated in turn."""
        runner = self._passes.runner
        if not self.orders.apply_to(chosen, reads) or (derived := self.orders.backward(reads, wanted, scalars)) is None:
            return None
        frame: Any = runner.rule.backward(reads, wanted, scalars)
        whole, tensors = Whole(frame.shape, frame.dtype, getattr(frame, "dim", None)), derived.tensors(reads)
        targets = [(want, spec) for want, spec in zip(wanted, runner.declaration.tensors.values(), strict=True) if want]
        has_statistics = all(t is not None for t in reads[len(reads) - len(runner.declaration.statistics) :])
        if has_statistics and torch_private.nobody_watches(reads):
            # The op's own kernel gives the values, and the derived op's backward gives their gradients.
            def values(_: Tensors = ()) -> list[Any]:
                return [each for each in runner.backward(chosen, reads, wanted, scalars) if each is not None]

            if further := wanted_gradients(tensors):
                call = _OfGradients(derived.op.binding, chosen, tensors, further, derived.scalars(scalars))
                call.forward, call.whole, call.specs = values, whole, [spec for _, spec in targets]
                found = _listed(call.apply(tensors))
                del call.forward  # it holds the tensors, which only the node may
            else:
                with torch.no_grad():
                    found = values()
        else:
            widen = any(whole.is_summed(want[0], spec) or want[1] != whole.dtype for want, spec in targets)
            dtype = compute_dtype(whole.dtype) if widen else whole.dtype  # no term is rounded before it is summed
            with backend(chosen.name):
                terms = _listed(derived.op(tensors[0].to(dtype), *tensors[1:], *derived.scalars(scalars)))
            found = [whole.summed(t, want[0], spec).to(want[1]) for t, (want, spec) in zip(terms, targets, strict=True)]
        remaining = iter(found)
        return [next(remaining) if want else None for want in wanted]

    def transformed(self, chosen: Backend, tensors: Tensors, scalars: Scalars) -> Any:
        """The outputs of a call under forward mode or torch.func, from within one level of that."""
        if not self.orders.apply_to(chosen, tensors):
            return None
        primals, moves = zip(*map(torch_private.primal_and_tangent, tensors), strict=True)
        if any(move is not None for move in moves):
            # A backward within this dual level needs the tangents of what was saved, which only torch's nodes keep.
            if wanted_gradients(tensors) or not torch_private.run_eagerly(moves):
                return None
            if (derived := self.orders.forward_mode(moves, scalars)) is None:
                return None
            primals = tuple(t if move is None else p for t, p, move in zip(tensors, primals, moves, strict=True))
            results = _listed(
                derived.op.binding.public(*derived.tensors((*primals, *moves)), *derived.scalars(scalars))
            )
            half = len(results) // 2
            return as_returned(list(map(torch_private.with_tangent, results[:half], results[half:])))

        def below(tensors: Tensors) -> list[Any]:
            with torch_private.below_autograd():
                return _listed(self._passes.public(*tensors, *scalars))

        if not (wanted := wanted_gradients(tensors)):
            return as_returned(below(tensors))
        call, missing = (
            _Transformed(self._passes, chosen, tensors, wanted, scalars),
            [None] * len(self._passes.runner.declaration.statistics),
        )
        with torch_private.node_at_one_level() as as_outside:
            call.forward = lambda tensors: [*as_outside(below, tensors), *missing]
            return call.apply(tensors)


class _OfGradients(Call):
    """Its outputs are another op's gradients, some of which are sums of the derived op's outputs."""

    whole: Whole
    specs: list[Any]

    def backward(self, reads: Tensors) -> Gradients:
        grads = [
            None if grad is None else self.whole.spread(grad, spec)
            for grad, spec in zip(reads, self.specs, strict=False)
        ]
        return super().backward((*grads, *reads[len(grads) :]))


class _Transformed(Call):
    """It has no statistics, since the operator that carries it through the transforms returns none."""

    always_differentiable = True
