"""Calls that are differentiated further than one plain backward, on the kernels of derived ops."""

from typing import Any

import torch
from torch import Tensor

from opkit.backends import torch_private
from opkit.backends.selection import Backend, backend
from opkit.core.binding.autograd import Call, at_one_level, with_tangents
from opkit.core.declare.declaration import Gradients, Scalars, Tensors, Wanted, as_listed
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.declare.tensors import TensorSpec
from opkit.core.graph.orders import Derived, Orders, Whole


def _placed(gradients: list[Tensor], wanted: Wanted) -> Gradients:
    remaining = iter(gradients)
    return [next(remaining) if want else None for want in wanted]


class Higher:
    """Each method gives None where the formula must serve."""

    def __init__(self, passes: Any, orders: Orders) -> None:
        self._passes, self._declaration, self.orders = passes, passes.runner.declaration, orders

    def gradients(self, chosen: Backend, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Gradients | None:
        """Gradients that can be differentiated in turn."""
        if not self.orders.apply_to(chosen, reads) or (derived := self.orders.backward(reads, wanted, scalars)) is None:
            return None
        statistics = reads[len(reads) - len(self._declaration.statistics) :]
        if any(t is None for t in statistics) or not torch_private.nobody_watches(reads):
            return self.by_derived_op(derived, chosen, reads, wanted, scalars)

        # The op's own kernel gives the values, and the derived op's backward gives their gradients.
        def values(_: Tensors = ()) -> list[Any]:
            return [each for each in self._passes.runner.backward(chosen, reads, wanted, scalars) if each is not None]

        tensors = derived.tensors(reads)
        if not (further := derived.op.declaration.wanted(tensors)):
            with torch.no_grad():
                return _placed(values(), wanted)
        call = _OfGradients(derived.op.binding, chosen, tensors, further, derived.scalars(scalars))
        call.forward, call.whole, call.specs = values, self._whole(reads, wanted, scalars), self._specs(wanted)
        found = as_listed(call.apply(tensors))
        del call.forward  # it holds the tensors, which only the node may
        return _placed(found, wanted)

    def by_derived_op(
        self, derived: Derived, chosen: Backend, reads: Tensors, wanted: Wanted, scalars: Scalars
    ) -> Gradients:
        """The same by a call that every transform can see."""
        whole, tensors = self._whole(reads, wanted, scalars), derived.tensors(reads)
        targets = list(zip(filter(None, wanted), self._specs(wanted), strict=True))
        widen = any(whole.is_summed(shape, spec) or dtype != whole.dtype for (shape, dtype), spec in targets)
        with backend(chosen.name):  # no term is rounded before it is summed
            tensors[0] = tensors[0].to(compute_dtype(whole.dtype) if widen else whole.dtype)
            terms = as_listed(derived.op(*tensors, *derived.scalars(scalars)))
        found = [
            whole.summed(t, shape, spec).to(dtype) for t, ((shape, dtype), spec) in zip(terms, targets, strict=True)
        ]
        return _placed(found, wanted)

    def _whole(self, reads: Tensors, wanted: Wanted, scalars: Scalars) -> Whole:
        frame = self._passes.runner.rule.backward(reads, wanted, scalars)
        return Whole(frame.shape, frame.dtype, getattr(frame, "dim", None))

    def _specs(self, wanted: Wanted) -> list[TensorSpec]:
        return [spec for spec, want in zip(self._declaration.tensors.values(), wanted, strict=True) if want]

    def transformed(self, chosen: Backend, tensors: Tensors, scalars: Scalars) -> Any:
        """The outputs of a call under forward mode or torch.func, from within one level of that."""
        if not self.orders.apply_to(chosen, tensors):
            return None
        primals, moves = zip(*map(torch_private.primal_and_tangent, tensors), strict=True)
        if any(move is not None for move in moves):
            # A backward within this dual level needs the tangents of what was saved, which only torch's nodes keep.
            if self._declaration.wanted(tensors) or not torch_private.run_eagerly(moves):
                return None
            if (derived := self.orders.forward_mode(moves, scalars)) is None:
                return None
            results = as_listed(
                derived.op.binding.public(*derived.tensors((*primals, *moves)), *derived.scalars(scalars))
            )
            count = len(self._declaration.outputs)
            return with_tangents(self._declaration, results[:count], results[count:])
        return at_one_level(self._passes, lambda *own: self._passes.public(*own, *scalars), chosen, tensors, scalars)


class _OfGradients(Call):
    """Its outputs are another op's gradients, some of which are sums of the derived op's outputs."""

    whole: Whole
    specs: list[TensorSpec]

    def backward(self, reads: Tensors) -> Gradients:
        grads = [
            None if grad is None else self.whole.spread(grad, spec)
            for grad, spec in zip(reads, self.specs, strict=False)
        ]
        return super().backward((*grads, *reads[len(grads) :]))
