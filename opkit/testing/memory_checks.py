"""Checks of what a kernel touches, and of the order in which its threads run."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkit.backends.emulator import emulator
from opkit.backends.replay import recording_after
from opkit.backends.torch_private import EagerMode
from opkit.core.declare.gradients import Saving
from opkit.core.elementwise.kernels import takes_lists
from opkit.testing.accuracy import Mismatch
from opkit.testing.cases import laid_out
from opkit.testing.trial import Trial, deterministic

_BAND = 512  # bytes on each side, which keeps torch's alignment
_POISONS = (0xFF, 0x7B)  # NaN in every float type, and a large number
_ALLOCATORS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "zeros", "zeros_like")


def _bytes_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _gaps(tensor: Tensor) -> Tensor:
    """Its storage's bytes, with zeros in place of its own values."""
    raw, size = _bytes_of(tensor).clone(), tensor.itemsize
    strides = *(stride * size for stride in tensor.stride()), 1
    raw.as_strided((*tensor.shape, size), strides, tensor.storage_offset() * size).zero_()
    return raw


class _Guarded(EagerMode):
    """Puts each new tensor between two bands of poison, and fills it with poison unless it is to hold zeros."""

    def __init__(self, poison: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.poison = poison
        self._buffers: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if name not in _ALLOCATORS or result.is_meta:
            return result
        moved = self.moved(result)
        return moved.zero_() if name.startswith("zeros") else moved

    def moved(self, like: Tensor) -> Tensor:
        size = like.untyped_storage().nbytes() + 2 * _BAND
        buffer = torch.full((size,), self.poison, dtype=torch.uint8, device=like.device)
        offset = _BAND // like.itemsize + like.storage_offset()
        tensor = like.new_empty(0).set_(buffer.untyped_storage(), offset, like.shape, like.stride())
        self._buffers.append((buffer, tensor))
        return tensor

    def copy_of(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        copy = self.moved(tensor.detach())
        _bytes_of(copy)[_BAND:-_BAND] = _bytes_of(tensor)
        return copy

    def check_bands(self, stage: str) -> None:
        bands = [band for buffer, _ in self._buffers for band in (buffer[:_BAND], buffer[-_BAND:])]
        if len({band.device for band in bands}) == 1 and (torch.cat(bands) == self.poison).all():
            return  # all at once, since on a GPU each comparison is a wait
        for buffer, tensor in self._buffers:
            for side, band in (("before", buffer[:_BAND]), ("past", buffer[-_BAND:])):
                if count := int((band != self.poison).sum()):
                    raise Mismatch(
                        f"{stage} wrote {count} bytes {side} a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
                    )

    def untouched(self, tensor: Tensor) -> Tensor:
        raw = tensor.reshape(-1, 1).clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return (raw == self.poison).all(1).view(tensor.shape)


def _guarded_stage(stage: str, guard: _Guarded, reads: dict[str, Any], run: Any) -> list[Any]:
    present = {name: tensor for name, tensor in reads.items() if tensor is not None}
    before = {name: _bytes_of(tensor).clone() for name, tensor in present.items()}
    with guard:
        results: list[Any] = list(run())
    guard.check_bands(stage)
    for name, tensor in present.items():
        if not torch.equal(_bytes_of(tensor), before[name]):
            raise Mismatch(f"{stage} changed {name}, which it may only read")
        if any(r is not None and r.numel() and r.untyped_storage() is tensor.untyped_storage() for r in results):
            raise Mismatch(f"a result of {stage} shares memory with {name}")
    return results


@torch.no_grad()
def _unwritten(trial: Trial, wanted: Any, poison: int) -> dict[str, Tensor]:
    op, backend, scalars, guard = trial.op, trial.backend, trial.scalars, _Guarded(poison)
    tensors = [guard.copy_of(tensor) for tensor in trial.tensors]
    inputs = {name: t for name, t in zip(op.tensors, tensors, strict=True) if name not in op.declaration.mutates}
    gaps = [(name, t, _gaps(t)) for name, t in zip(op.tensors, tensors, strict=True) if name not in inputs]
    results = _guarded_stage("forward", guard, inputs, lambda: op.runner.forward(backend, tensors, scalars))
    for name, tensor, before in gaps:
        if not torch.equal(_gaps(tensor), before):
            raise Mismatch(f"forward wrote between the values of {name}")
    made = dict(zip(op.declaration.results, results[: len(results) - len(gaps)], strict=False))
    grads = [guard.copy_of(grad) for grad in trial.case.upstream(results[: len(op.outputs)])]
    if any(wanted) and any(grad is not None for grad in grads):
        incoming = {f"the incoming gradient of {name}": grad for name, grad in zip(op.outputs, grads, strict=True)}
        reads = *grads, *Saving(op.declaration, tensors, wanted).pick(tensors, results)
        gradients = _guarded_stage(
            "backward", guard, inputs | made | incoming, lambda: op.runner.backward(backend, reads, wanted, scalars)
        )
        made |= trial.named_gradients(gradients)
    return {name: guard.untouched(tensor) for name, tensor in made.items()}


def memory(trial: Trial) -> None:
    """An element was not written if it holds the poison in two runs with different ones."""
    _in_lists(trial)
    first = _unwritten(trial, trial.wanted, _POISONS[0])
    if any(mask.any() for mask in first.values()):
        for name, mask in _unwritten(trial, trial.wanted, _POISONS[1]).items():
            if (left := mask & first[name]).any():
                raise Mismatch(
                    f"{name}{left.nonzero()[0].tolist()} was not written ({int(left.sum())} of {left.numel()} values)"
                )


def saved(trial: Trial) -> None:
    """A hook that offloads or compresses saved tensors may hand back the same values in any layout."""
    for layout in ("misaligned", "transposed"):
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, partial(_moved, layout)):
            trial.check_backward()


def _moved(layout: str, tensor: Tensor) -> Tensor:
    return laid_out(tensor.cpu(), layout, tensor.device)


def replay(trial: Trial) -> None:
    """The launches are recorded on other tensors of the same layout, which stay alive so that no address is reused."""
    if not trial.op.declaration.replay:
        return
    other = trial.with_other_values()
    with deterministic():
        fresh = trial.everything()
    try:
        with recording_after(0):
            other.everything()
            trial.check_forward()
            trial.check_backward()
            with deterministic():
                other.everything()
                trial.hold_same(trial.everything(), fresh, "unlike a fresh run")
                with torch.no_grad():
                    other.outputs()
                    outputs = trial.named_outputs(trial.outputs())
                trial.hold_same(outputs, {name: fresh[name] for name in outputs}, "unlike a fresh run")
    except Mismatch as mismatch:
        trial.check_forward()  # so that the replay is not blamed for what a fresh run gets wrong too
        trial.check_backward()
        raise Mismatch(
            f"in a replay: {mismatch}\nWith replay=True, the launches may depend only on layouts and scalars."
        ) from None


def _in_lists(trial: Trial) -> None:
    """For an op that takes lists: this case among entries of other sizes and values, in one call."""
    op, count = trial.op, len(trial.tensors)
    if op.family != "elementwise" or not takes_lists(op.declaration):
        return
    entries, written = [trial.with_other_values().spare(), trial.spare()], list(op.declaration.written.values())
    if all(t.shape == trial.tensors[written[0]].shape for t in trial.tensors if t.dim()):
        entries += [[t.flatten().repeat(times) if t.dim() else t.clone() for t in trial.tensors] for times in (0, 9)]
    is_number = [spec.is_number for spec in op.tensors.values()]
    entries = [[trial.tensors[k] if is_number[k] else entry[k] for k in range(count)] for entry in entries]
    before = [trial.spare(entry) for entry in entries]
    op(*[trial.tensors[k] if is_number[k] else [entry[k] for entry in entries] for k in range(count)], *trial.scalars)
    for index, (entry, inputs) in enumerate(zip(entries, before, strict=True)):
        try:
            trial.hold_outputs([entry[position] for position in written], inputs)
        except Mismatch as mismatch:
            raise Mismatch(f"in entry {index} of {len(entries)} in lists: {mismatch}") from None


def _reversed_threads(trial: Trial) -> AbstractContextManager[None]:
    return emulator().thread_order("reversed") if trial.device == "cpu" else nullcontext()


def races(trial: Trial) -> None:
    why = "with the threads in reverse order" if trial.device == "cpu" else "in a second run"
    with deterministic():
        first = trial.everything()
        with _reversed_threads(trial):
            trial.hold_same(trial.everything(), first, f"a race, or atomics under deterministic algorithms: {why}")


def sanitizer(trial: Trial) -> None:
    """The emulator raises for what it finds. A custom op may have other kernels for deterministic algorithms."""
    trial.everything()
    _in_lists(trial)
    with _reversed_threads(trial):
        trial.everything()
    if trial.op.planner.runs_authors_code:
        with deterministic():  # `races` tries this mode in both orders
            trial.everything()
