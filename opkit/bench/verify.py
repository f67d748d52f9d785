"""Checks a result before it is timed. It catches a wrong kernel; holding one to the last place is for the tests."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from opkit.backends.device import launch_counts
from opkit.bench.calls import Call, Step, StepResult, tf32
from opkit.errors import OpkitError

T = TypeVar("T")

# opkit's error may be this many times that of eager torch at the same precision, plus a few units in the last place.
EAGER_ERRORS = 8
LAST_PLACES_16_BIT = 2
LAST_PLACES = 128  # sums over many rows, taken in another order, differ by tens of units
SIGMAS = 10  # by which a statistic of random results may differ


class WrongResultError(OpkitError):
    """A workload must not be timed."""


def launching(run: Callable[[], T]) -> T:
    """Call `run`, which must launch one of opkit's kernels."""
    before = launch_counts.total()
    result = run()
    if launch_counts.total() == before:
        raise WrongResultError("no opkit kernel was launched")
    return result


def verify(step: Step, baseline: Call, tolerance: float | None = None) -> None:
    """Run `step` and hold its outputs and gradients to the baseline in higher precision."""
    backward = bool(step.leaves)
    ours = _named(step, launching(step))
    eager_step = Step(baseline, step.device, backward, step.upstream)
    eager = _named(eager_step, eager_step())
    with tf32(False):
        # Autograd casts the upstream gradients to the wider outputs' dtype.
        wide_step = Step(baseline.widened(), step.device, backward, step.upstream)
        truth = _named(wide_step, wide_step())
    if ours.keys() != truth.keys():
        raise WrongResultError(f"it gives {', '.join(ours)}, but the baseline gives {', '.join(truth)}")
    for name in ours:
        _compare(name, ours[name], eager[name], truth[name], tolerance)


def verify_search(step: Step, baseline: Call, canonical: Callable[..., Any]) -> None:
    found = launching(step)[0], Step(baseline, step.device, backward=False)()[0]
    for index, (ours, theirs) in enumerate(zip(*(canonical(*outputs) for outputs in found), strict=True)):
        if ours.shape != theirs.shape or not ours.isclose(theirs, 0, 0, equal_nan=True).all():
            raise WrongResultError(f"output {index} differs from the baseline")


def verify_random(step: Step, baseline: Call) -> None:
    ours, eager_step = _named(step, launching(step)), Step(baseline, step.device, bool(step.leaves), step.upstream)
    for name, theirs in _named(eager_step, eager_step()).items():
        found, expected = (torch.stack(torch.std_mean(t.float())) for t in (ours[name], theirs))
        if not (found - expected).abs().max() <= SIGMAS * expected[0] / math.sqrt(theirs.numel()):
            raise WrongResultError(f"{name} has the spread and mean {found.tolist()}, not {expected.tolist()}")


def verify_mutation(step: Step, baseline: Call) -> None:
    def results(call: Call) -> list[Tensor]:
        copied = call.on_copies()
        outputs, pairs = (
            Step(copied, step.device, backward=False)()[0],
            zip(copied.arguments, call.arguments, strict=True),
        )
        return [*outputs, *(new.detach() for new, old in pairs if new.dim() and not torch.equal(new, old))]

    found, expected = launching(lambda: results(step.call)), results(baseline)
    if len(found) != len(expected):
        raise WrongResultError(f"it gives or changes {len(found)} tensors, and the baseline {len(expected)}")
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        _compare(f"result {index}", ours, theirs, theirs, None)


def _named(step: Step, result: StepResult) -> dict[str, Tensor]:
    outputs, gradients = result
    named = {f"output {index}": output for index, output in enumerate(outputs)}
    for index, (leaf, gradient) in enumerate(zip(step.leaves, gradients, strict=True)):
        named[f"gradient {index}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return named


def _compare(name: str, ours: Tensor, eager: Tensor, truth: Tensor, tolerance: float | None) -> None:
    if ours.shape != truth.shape:
        raise WrongResultError(f"{name} has shape {tuple(ours.shape)}, not {tuple(truth.shape)}")
    if not ours.is_floating_point() or ours.numel() == 0:
        if not torch.equal(ours, eager.to(ours.dtype)):
            raise WrongResultError(f"{name} differs from the baseline")
        return
    rounded = truth.to(ours.dtype)
    finite = rounded.isfinite()
    if not torch.where(finite, ours.isfinite(), (ours == rounded) | (ours.isnan() & rounded.isnan())).all():
        raise WrongResultError(f"{name} has NaN or infinity in other places than the baseline")
    if tolerance is not None:
        if beyond := int((finite & ((ours - truth).abs() > tolerance * (1 + truth.abs()))).sum()):
            raise WrongResultError(f"{name} is wrong: {beyond} values are beyond atol = rtol = {tolerance:g}")
        return

    def size(values: Tensor, order: float) -> float:
        return float(torch.linalg.vector_norm(torch.where(finite, values, 0).nan_to_num_(0, 0, 0), order))

    slack = torch.finfo(ours.dtype).eps * (LAST_PLACES_16_BIT if ours.element_size() < 4 else LAST_PLACES)
    # The largest error finds a few bad elements; the 2-norm finds small errors everywhere.
    for order, measure in ((math.inf, "largest error"), (2, "error's 2-norm")):
        error = size(ours - truth, order)
        allowed = EAGER_ERRORS * size(eager - truth, order) + slack * size(truth, order)
        if not error <= allowed:
            raise WrongResultError(f"{name} is wrong: its {measure} is {error:.3g}, and {allowed:.3g} is allowed")
