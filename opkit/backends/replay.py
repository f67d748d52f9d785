"""Makes a plan cheap: after a few runs, one is recorded and written out as a function with nothing left to decide.

That function only allocates, adds offsets to addresses, and launches. It is no CUDA graph: it takes new tensors at
each call, and runs on the current stream.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from opkit.backends import torch_private
from opkit.backends.recording import Address, Buffer, Recorder, Step
from opkit.backends.recording import inlined as inlined

Plan = Callable[[Sequence[Any], Sequence[Any]], list[Any]]
Run = Callable[[Sequence[Any]], list[Any]]

# Recording costs as much as tens of runs, which a layout that comes only once or twice would never win back.
_policy = SimpleNamespace(after=3)
_SMALL_BYTES = 2**20  # scratch up to this size shares one allocation
_GAP = 512  # torch's own alignment on a GPU


class _Recording(threading.local):
    recorder: Recorder | None = None


_now = _Recording()


@contextmanager
def recording_after(runs: int | None) -> Iterator[None]:
    """For tests, on every thread: record a plan after so many plain runs. With None, nothing is replayed."""
    previous, _policy.after = _policy.after, runs
    try:
        yield
    finally:
        _policy.after = previous


def address(tensor: Tensor | None) -> int:
    """What a launch passes for a tensor. A recording and the emulator must see where each address came from."""
    if tensor is None:
        return 0
    start = tensor.data_ptr()
    return Address.within(tensor, start) if start and (_now.recorder is not None or tensor.is_cpu) else start


def issue(function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    """Call a function that queues work out of torch's sight, as a launch does. A replay calls it again."""
    if _now.recorder is None:
        function(*args, **kwargs)
        return
    _now.recorder.note(function, args, kwargs)
    with torch_private.without_dispatch_modes():
        function(*args, **kwargs)


def is_recording() -> bool:
    return _now.recorder is not None


def abandon() -> None:
    """Say that what runs now must run afresh each time."""
    if _now.recorder is not None:
        _now.recorder.complete = False


def replaying(
    plan: Plan, scalars: Sequence[Any], settings: Callable[[], object], kept: int | None, *, frees_reads: bool = False
) -> Run:
    """`plan` for reads of one layout, recorded once for each value of `settings()`.

    It may return only the first `kept` results. With `frees_reads` it empties their list, to free each when it can.
    """
    replays: dict[object, Run] = {}
    runs: Counter[object] = Counter()
    modes = torch_private.dispatch_mode_count

    def fresh(reads: Sequence[Any]) -> list[Any]:
        return plan(reads, scalars)

    def run(reads: Sequence[Any]) -> list[Any]:
        if _policy.after is None or modes():
            return plan(reads, scalars)
        if (replay := replays.get(state := settings())) is not None:
            return replay(reads)
        runs[state] += 1
        if runs[state] <= _policy.after:
            return plan(reads, scalars)
        results, replay = record(fresh, reads, kept, frees_reads)
        replays[state] = replay or fresh
        return results

    return run


def record(fresh: Run, reads: Any, kept: int | None = None, frees_reads: bool = False) -> tuple[list[Any], Run | None]:
    """The results of one run, and its replay if there can be one."""
    devices = [t.device for t in reads if t is not None]
    recorder = Recorder(next((device for device in devices if device.type != "cpu"), devices[0]))
    apart = [t if t is None else _apart(t) for t in reads]
    inputs = [t if t is None else recorder.add(t) for t in apart]
    if frees_reads:
        reads.clear()
    previous, _now.recorder = _now.recorder, recorder
    try:
        with torch_private.pushed(recorder):
            results = fresh(apart)
    finally:
        _now.recorder = previous
    uses: list[Buffer] = []
    returning = Step(f"return {recorder.written(results[:kept], uses)}", uses, [])
    return results, _compiled(recorder, inputs, returning, frees_reads) if recorder.complete else None


def _apart(tensor: Tensor) -> Tensor:
    """The same memory under a storage of its own. Inputs that share one in this call need not in the next."""
    empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return empty.set_(tensor.untyped_storage()[:], tensor.storage_offset(), tensor.shape, tensor.stride())


def _compiled(recorder: Recorder, inputs: Sequence[Buffer | None], returning: Step, frees_reads: bool) -> Run:
    lines = ["".join(f"t{buffer.number}, " if buffer else "_, " for buffer in inputs) + "= reads"]
    lines += ["reads.clear()"] * frees_reads
    lines += _body(recorder, [buffer for buffer in inputs if buffer], [*recorder.steps, returning])
    if recorder.calls_torch:  # what was recorded is what autocast had left
        lines = ["with without_autocast():", *_indented(lines)]
    if recorder.place.type == "cuda" and torch.cuda.device_count() > 1:  # the allocator takes the current device
        index = recorder.place.index
        lines = [f"if current() != {index}:", f"    with device({index}):", "        return replay(reads)", *lines]
    names = recorder.constants | torch_private.fast_tensor_functions(recorder.place.type)
    names |= {"without_autocast": torch_private.without_autocast, "device": torch.cuda.device}
    names["address"] = address if recorder.place.type == "cpu" else Tensor.data_ptr
    exec(compile("\n".join(["def replay(reads):", *_indented(lines)]), "<opkit replay>", "exec"), names)
    replay: Run = names["replay"]
    return replay


def _body(recorder: Recorder, inputs: list[Buffer], steps: list[Step]) -> list[str]:
    """Each buffer is allocated just before its first use and freed after its last, so memory peaks no higher."""
    last_use = {buffer: index for index, step in enumerate(steps) for buffer in (*step.makes, *step.uses)}
    small = [b for b in last_use if b.to_allocate and not b.as_tensor and b.nbytes <= _SMALL_BYTES]
    lines, size = _addresses(inputs), 0
    if small:
        offsets = []
        for buffer in small:
            offsets.append(f"p{buffer.number} = start + {size}")
            size += -(-buffer.nbytes // _GAP) * _GAP
        lines += [f"shared = empty(({size},), (1,), {recorder.constant(torch.uint8)})", "start = address(shared)"]
        lines += offsets
    there = {*inputs, *small}
    for index, step in enumerate(steps):
        new = [buffer for buffer in dict.fromkeys(step.uses) if buffer not in there]
        for buffer in new:
            shape, strides, dtype = buffer.layout
            lines.append(f"t{buffer.number} = empty({shape}, {strides}, {recorder.constant(dtype)})")
        lines += [*_addresses(new), step.line, *_addresses(step.makes)]
        there.update(new, step.makes)
        lines += [f"del t{b.number}" for b, last in last_use.items() if last == index and b not in small]
    return lines[: lines.index(steps[-1].line) + 1]


def _addresses(buffers: Sequence[Buffer]) -> list[str]:
    return [f"p{buffer.number} = address(t{buffer.number})" for buffer in buffers if buffer.as_address]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
