"""An op whose written derivative is its definition. No transform may differentiate its `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opkit.backends.selection import Backend
from opkit.backends.torch_private import as_leaf, primal_and_tangent
from opkit.core.binding.autograd import Passes, at_one_level, with_tangents
from opkit.core.declare.declaration import Scalars, Tensors, Wanted, as_listed, as_returned
from opkit.core.declare.gradients import Saving
from opkit.core.runner import Runner
from opkit.errors import UsageError


def transformed(
    passes: Passes, operator: Callable[..., Any], backend: Backend, tensors: Tensors, scalars: Scalars, traced: bool
) -> Any:
    """`operator(*tensors)` under torch.func or forward mode."""
    op, formula = passes.runner.declaration, passes.runner.formula
    primals, moves = zip(*(primal_and_tangent(tensor, traced) for tensor in tensors), strict=True)
    if all(move is None for move in moves):
        return at_one_level(passes, operator, backend, tensors, scalars)
    if op.wanted(tensors):  # its node would save the primals, and so drop their tangents from a backward
        raise UsageError(
            f"{op.name} has a surrogate gradient, so it cannot take a dual tensor of forward_ad while an input "
            "requires a gradient; use torch.func.jvp, or torch.no_grad()"
        )
    results = as_listed(operator(*primals))
    wanted: Wanted = [None if move is None else (move.shape, move.dtype) for move in moves]
    outputs = dict(zip((f"grad_{name}" for name in op.outputs), results, strict=False))
    unread: list[Any] = [None] * (len(op.results) - len(results))  # the formula takes no statistics
    saved = Saving(op, primals, wanted).pick(primals, results + unread)
    # Backward is linear in its incoming gradients, so its own backward by them is forward mode.
    seeds = {name: as_leaf(torch.zeros_like(outputs[name])) for name in op.incoming}
    with torch.enable_grad():
        gradients = formula.gradients([*map(seeds.get, outputs), *saved], wanted, scalars)
    used = [(t, move) for t, move in zip(gradients, moves, strict=True) if t is not None and t.requires_grad]
    if not used:
        return as_returned(results)
    roots, weights = zip(*used, strict=True)
    found = torch.autograd.grad(roots, list(seeds.values()), weights, create_graph=True, materialize_grads=True)
    return with_tangents(op, results, found)


class ByFormula(torch.autograd.Function):
    """cpu_kernel.py's forward, with its derivative as the backward."""

    @staticmethod
    def forward(ctx: Any, runner: Runner, wanted: Wanted, scalars: Scalars, *tensors: Any) -> tuple[Tensor, ...]:
        op, results = runner.declaration, [t.clone() for t in runner.formula.results(tensors, scalars)]
        ctx.call = runner, wanted, scalars
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(t for n, t in zip(op.results, results, strict=True) if f"grad_{n}" not in op.incoming)
        )
        ctx.save_for_backward(*Saving(op, tensors, wanted).pick(tensors, results))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        runner, wanted, scalars = ctx.call
        reads = *grads[: len(runner.declaration.outputs)], *ctx.saved_tensors
        return None, None, None, *runner.formula.gradients(reads, wanted, scalars)
