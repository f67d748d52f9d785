"""The operators behind `Custom.with_statistics`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from opkit.core import reference
from opkit.core.binding import Binding, Node
from opkit.core.custom import batching

if TYPE_CHECKING:
    from opkit.core.custom.op import Custom
    from opkit.core.op import Op, Plan, Scalars, Tensors, Wanted


class BindingWithStatistics(Binding):
    """The op as `<name>_with_statistics`, which returns the statistics, as constants, after the outputs."""

    op: Custom

    def _form(self) -> tuple[str, Sequence[str], type[Node]]:
        return f"{self.op.name}_with_statistics", (*self.op.outputs, *self.op.statistics), _NodeWithStatistics

    def _run_all(self, *args: Any) -> list[Tensor]:
        with reference.formula_only():  # those of native_forward serve native_backward alone
            return super()._run_all(*args)

    def _run(self, *args: Any) -> Any:
        return tuple(self._run_all(*args))

    def _fake(self, *args: Any) -> Any:
        return tuple(self._fake_all(*args))

    def _formula(self, tensors: Tensors, scalars: Scalars) -> Any:
        results, count = self.op.formula_results(self.op.source.cpu.forward, tensors, scalars), len(self.op.outputs)
        return *results[:count], *(statistic.detach() for statistic in results[count:])

    def _batched(self, *args: Any) -> Any:
        return batching.batched(self.op, (*self.op.outputs, *self.op.statistics), *args)


class _NodeWithStatistics(Node):
    @staticmethod
    def forward(ctx: Any, call: tuple[Op, Plan, str, Scalars, Wanted], *tensors: Any) -> Any:
        op, plan, _, scalars, wanted = ctx.call = call
        results = plan(tensors, scalars)
        ctx.save_for_backward(*op.saved(tensors, results, wanted))
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[len(op.outputs) :])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return Node.backward(ctx, *grads[: len(ctx.call[0].outputs)])
