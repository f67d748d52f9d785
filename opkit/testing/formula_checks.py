"""Checks of cpu_kernel.py against itself, and of the op under torch's transforms."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkit.backends.torch_private import tracing_counted_sizes
from opkit.core.declare.gradients import Saving
from opkit.core.declare.rule import empties
from opkit.testing.accuracy import SAMPLES, Mismatch, Values, hold_to_formula
from opkit.testing.cases import Drawn
from opkit.testing.counted import shapes
from opkit.testing.noise import Rounding
from opkit.testing.trial import Trial, deterministic, in_dtype

_STEPS = (1e-6, 1e-4, 1e-8)  # of each value; any one may agree, since a step can straddle a kink or drown in rounding
_DIFFERENCE_TOLERANCE = 1e-5


def _directions(trial: Trial, seed: int) -> list[Any]:
    """A random tensor for each input that needs a gradient."""
    return [
        Drawn(tuple(spec[0]), spec[1]).values(seed + index).to(trial.device) if spec else None
        for index, spec in enumerate(trial.wanted)
    ]


def _dot(tensors: Sequence[Any], weights: Sequence[Any]) -> Tensor:
    terms = [(t * w).sum() for t, w in zip(tensors, weights, strict=True) if t is not None and w is not None]
    return torch.stack(terms).sum() if terms else torch.zeros(())


def _size(tensors: Sequence[Any], weights: Sequence[Any]) -> Tensor:
    """What `_dot` would be if none of its terms cancelled."""
    return _dot([t if t is None else t.abs() for t in tensors], [w if w is None else w.abs() for w in weights])


def _where_finite(values: Sequence[Any], references: Sequence[Any]) -> list[Any]:
    """Where the op is NaN or infinite, as a root of a negative number is, there is no slope to compare."""
    return [
        v if v is None or r is None else v.where(r.isfinite().to(v.device), 0)
        for v, r in zip(values, references, strict=True)
    ]


def _coarsest(grads: Sequence[Any]) -> float:
    """The unit in the last place of the outputs that have these gradients. One may be declared in less than fp64."""
    return max((torch.finfo(grad.dtype).eps for grad in grads if grad is not None), default=0.0)


def derivative(trial: Trial) -> None:
    outputs = trial.outputs()
    grads = trial.case.upstream(outputs)
    found = trial.named_gradients(trial.gradients(outputs, grads))

    evaluate = partial(trial.by_autograd, grads)

    # Where autograd overflows, or divides 0 by 0, a derivative written by hand may know the limit.
    truths = evaluate(torch.float64)
    found = {name: value.where(truths[name].isfinite(), truths[name]) for name, value in found.items()}
    try:
        hold_to_formula(found, evaluate, torch.float32, run_working=False)
    except Mismatch as mismatch:
        raise Mismatch(
            f"cpu_kernel.py disagrees with autograd of its own forward: {mismatch}", mismatch.index
        ) from None


def _changes(above: Sequence[Tensor], below: Sequence[Tensor], grads: Sequence[Any]) -> list[Any]:
    return [None if g is None else (a - b).nan_to_num(0) for a, b, g in zip(above, below, grads, strict=True)]


def _own_error(trial: Trial, inputs: Sequence[Any], grads: Sequence[Any]) -> float:
    """What fp64 does to the weighted outputs. Where the formula cancels, that is far more than their last place."""
    truths, errors = trial.outputs(trial.op.formula, inputs), []
    for seed in range(SAMPLES):
        with Rounding(torch.float64, seed):
            rounded = trial.outputs(trial.op.formula, inputs)
        if shapes(rounded) == shapes(truths):
            errors.append(_size(_changes(rounded, truths, grads), grads).item())
    return max(errors, default=0.0)


def finite_differences(trial: Trial) -> None:
    outputs = trial.outputs()
    grads = trial.case.upstream(outputs)
    gradients = trial.gradients(outputs, grads)
    inputs = in_dtype(trial.tensors, torch.float64)
    directions, gradients = _where_finite(_directions(trial, 1), gradients), _where_finite(gradients, gradients)
    for index, (name, direction) in enumerate(zip(trial.op.tensors, directions, strict=True)):
        if direction is None:
            continue
        direction = direction * inputs[index].abs().nan_to_num(0, 0)
        terms = gradients[index] * direction
        estimates, misses = [], []
        for step in _STEPS:
            above, below = (
                trial.outputs(trial.op.formula, [*inputs[:index], inputs[index] + h * direction, *inputs[index + 1 :]])
                for h in (step, -step)
            )
            if not shapes(above) == shapes(below) == shapes(outputs):  # the step has moved a count
                continue
            estimate = _dot(_changes(above, below, grads), grads) / (2 * step)
            size = _size([a.double().nan_to_num(0) for a in above], grads)
            rounding = 4 * _coarsest(grads) * size / step
            excess = (estimate - terms.sum()).abs() - _DIFFERENCE_TOLERANCE * terms.abs().sum()
            if excess <= rounding:
                break
            estimates.append(estimate.item())
            misses.append(excess.item() * step)
        else:
            if not estimates or min(misses) <= _own_error(trial, inputs, grads):
                continue
            raise Mismatch(
                f"along a random change of {name} the derivative is {terms.sum().item()!r}, "
                f"and finite differences of forward give {estimates[0]!r}"
            )


def second_order(trial: Trial) -> None:
    outputs = trial.outputs()
    grads = [grad if grad is None else grad.requires_grad_() for grad in trial.case.upstream(outputs)]
    directions = _directions(trial, 2)

    def second(function: Any, leaves: Sequence[Any], grads: Sequence[Any], directions: Sequence[Any]) -> Values:
        first = trial.gradients(trial.outputs(function, leaves), grads, leaves, create_graph=True)
        used = [index for index, gradient in enumerate(first) if gradient is not None]
        found = trial.gradients([first[i] for i in used], [directions[i] for i in used], [*leaves, *grads])
        found = [*found[: len(leaves)], *_where_finite(found[len(leaves) :], outputs)]
        names = [*trial.op.tensors, *(f"the incoming gradient of {name}" for name in trial.op.outputs)]
        return {
            f"the second derivative by {n}": value for n, value in zip(names, found, strict=True) if value is not None
        }

    def evaluate(dtype: torch.dtype) -> Values:
        seeds = [grad if grad is None else grad.requires_grad_() for grad in in_dtype(grads, dtype)]
        return second(trial.op.formula, trial.leaves(dtype), seeds, in_dtype(directions, dtype))

    hold_to_formula(second(trial.op, trial.tensors, grads, directions), evaluate, torch.float32, run_working=False)


def forward_mode(trial: Trial) -> None:
    """<w, J v> by forward mode must equal <J'w, v> by backward."""
    directions = _directions(trial, 3)
    moving = [index for index, direction in enumerate(directions) if direction is not None]
    outputs = trial.outputs()
    floating = [index for index, out in enumerate(outputs) if out.requires_grad]
    if not moving or not floating:
        return

    def function(*moved: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(moving, moved, strict=True))
        results = trial.outputs(tensors=[given.get(index, t) for index, t in enumerate(trial.tensors)])
        return tuple(results[index] for index in floating)

    grads = _where_finite(trial.case.upstream(outputs), outputs)
    gradients = trial.gradients(outputs, grads)
    directions, gradients = _where_finite(directions, gradients), _where_finite(gradients, gradients)
    primals, tangents = (tuple(group[i].detach() for i in moving) for group in (trial.tensors, directions))
    pushed = torch.func.jvp(function, primals, tangents)[1]
    forward = _dot(_where_finite(pushed, [outputs[i] for i in floating]), [grads[i] for i in floating])
    backward = _dot(gradients, directions)
    size = _size(gradients, directions)
    if not (forward - backward).abs() <= max(1e-8, 4 * _coarsest(grads)) * size + 1e-12:
        raise Mismatch(f"forward mode gives the derivative {forward.item()!r}, and backward gives {backward.item()!r}")


def traced(trial: Trial) -> None:
    """Higher orders run on kernels made from a trace of the formula. The trace must do what the formula does."""
    op, scalars, wanted = trial.op, trial.scalars, trial.wanted
    if (higher := op.binding.higher) is None or not any(wanted):
        return
    if moved := higher.orders.forward_mode(directions := _directions(trial, 3), scalars):
        both = moved.op(*moved.tensors((*trial.tensors, *directions)), *moved.scalars(scalars))
        trial.hold_outputs(both[: len(op.outputs)])
    with torch.no_grad():
        results = op.runner.forward(trial.backend, trial.tensors, scalars)
    grads = trial.case.upstream(results[: len(op.outputs)])
    saved = Saving(op.declaration, trial.tensors, wanted).pick(trial.tensors, results)
    reads = *grads, *saved
    if any(grad is not None for grad in grads) and (derived := higher.orders.backward(reads, wanted, scalars)):
        found = higher.by_derived_op(derived, trial.backend, reads, wanted, scalars)
        trial.hold_gradients(found, results, grads, saved)


def fake(trial: Trial) -> None:
    op, scalars, wanted = trial.op, trial.scalars, trial.wanted
    with torch.no_grad():
        results = op.runner.forward(trial.backend, trial.spare(), scalars)
        promised = empties(op.runner.rule.forward(trial.tensors, scalars).fitted(results), trial.tensors)
        pairs = list(zip(op.declaration.results, results, promised, strict=True))
        del pairs[len(pairs) - len(op.declaration.mutates) :]
        grads = trial.case.upstream(results[: len(op.outputs)])
        if any(wanted) and any(grad is not None for grad in grads):
            reads = *grads, *Saving(op.declaration, trial.tensors, wanted).pick(trial.tensors, results)
            real = trial.named_gradients(op.runner.backward(trial.backend, reads, wanted, scalars))
            told_of = trial.named_gradients(empties(op.runner.rule.backward(reads, wanted, scalars), reads))
            pairs += [(name, value, told_of[name]) for name, value in real.items()]
    for name, *both in pairs:
        found, told = (f"{t.dtype} on {t.device}, shape {tuple(t.shape)}, strides {t.stride()}" for t in both)
        if found != told:
            raise Mismatch(f"{name} is {found}; torch.compile is told {told}")
    if trial.counts:  # meta tensors cannot, and `compiled` traces the count
        return
    metas = [
        t if t is None else torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")
        for t in trial.tensors
    ]
    for name, real_output, meta in zip(op.outputs, results, trial.outputs(tensors=metas), strict=False):
        if real_output.shape != meta.shape:
            raise Mismatch(f"{name} has the shape {tuple(real_output.shape)}, but {tuple(meta.shape)} on meta tensors")


def compiled(trial: Trial) -> None:
    op, scalars = trial.op, trial.scalars
    torch.compiler.reset()
    function = torch.compile(lambda *tensors: op(*tensors, *scalars), fullgraph=True, dynamic=True, backend="aot_eager")
    with deterministic(), tracing_counted_sizes():
        found = trial.everything(partial(trial.call, function=lambda *args: function(*args[: len(op.tensors)])))
        trial.hold_same(found, trial.everything(), "under torch.compile")
