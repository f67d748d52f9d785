"""Checks that only a GPU can make."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.backends.replay import recording_after
from opkit.testing.counted import require_refusal
from opkit.testing.trial import Trial, deterministic

HUGE_ELEMENTS = 2**31
HUGE_BYTES = 25 * 2**30
_DELAY_CYCLES = 50_000_000


def _fresh_and_replayed(check: Callable[[Trial], None]) -> Callable[[Trial], None]:
    def both(trial: Trial) -> None:
        check(trial)
        with recording_after(0):
            check(trial)

    return both


def _refill(trial: Trial, other: Trial) -> None:
    for tensor, source in zip(trial.tensors, other.tensors, strict=True):
        if tensor is not None:
            distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())  # a random key is expanded
            tensor.detach()[distinct].copy_(source.detach()[distinct])


@_fresh_and_replayed
@deterministic()
def streams(trial: Trial) -> None:
    other, side = trial.with_other_values(), torch.cuda.Stream()
    grads = other.case.upstream(other.outputs())
    expected = other.everything(grads=grads)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(_DELAY_CYCLES)  # a kernel on any other stream would start before its input is there
        _refill(trial, other)
        found = trial.everything(grads=grads)
    torch.cuda.synchronize()
    other.hold_same(found, expected, "on a side stream")


@_fresh_and_replayed
@deterministic()
def graph(trial: Trial) -> None:
    other, captured = trial.with_other_values(), torch.cuda.CUDAGraph()
    grads = other.case.upstream(other.outputs())
    expected = other.everything(grads=grads)
    if trial.counts:
        with torch.cuda.graph(captured):
            _refill(trial, other)  # torch warns of an empty graph
            return require_refusal(trial.outputs, "in a CUDA graph's capture")
    with torch.cuda.graph(captured):
        found = trial.everything(grads=grads)
    captured.replay()  # twice, which shows scratch memory that is zeroed only once
    _refill(trial, other)
    captured.replay()
    other.hold_same(found, expected, "in a CUDA graph's replay")


def huge(trial: Trial, repeated: Sequence[bool]) -> None:
    """The trial is the last row of tensors with over 2^31 elements, whose other rows hold other values."""
    rows = HUGE_ELEMENTS // max(t.numel() for t, repeat in zip(trial.tensors, repeated, strict=True) if repeat) + 1

    def grown(last: Tensor, others: Tensor) -> Tensor:
        tensor = others.detach().expand(rows, *last.shape[1:]).contiguous()
        tensor[-1:] = last.detach()
        return tensor

    other = trial.with_other_values()
    for tensor, repeat in zip(trial.tensors, repeated, strict=True):
        if tensor is not None and not repeat:
            tensor.requires_grad_(False)  # its gradient would be a sum over all rows
    tensors = [
        grown(t, filler).requires_grad_(t.requires_grad) if repeat else t
        for t, filler, repeat in zip(trial.tensors, other.tensors, repeated, strict=True)
    ]
    try:
        outputs = trial.outputs(tensors=tensors)
        ends = [out[-1:].clone() for out in outputs]
        trial.hold_outputs(ends)
        grads = trial.case.upstream(ends)
        node: Any = next((out.grad_fn for out in outputs if out.grad_fn), None)
        if node is None:
            return
        saved = [t[-1:].clone() if t is not None and t.shape[:1] == (rows,) else t for t in node.saved_tensors]
        gradients = trial.gradients(outputs, [g if g is None else grown(g, -g) for g in grads], tensors)
        trial.hold_gradients([g if g is None else g[-1:] for g in gradients], ends, grads, saved)
    finally:
        tensors = outputs = gradients = node = None  # type: ignore[assignment]
        torch.cuda.empty_cache()
