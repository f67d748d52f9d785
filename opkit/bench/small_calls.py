"""Derives a small call for an op that declares none: from its first workload, or else from its declaration."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from opkit.bench.calls import make_calls, map_arguments
from opkit.bench.peers import EAGER
from opkit.bench.subjects import Subject
from opkit.core import Sample, Workload, reals
from opkit.core.declare.domains import Integers, Reals
from opkit.core.discovery import OpFolder
from opkit.errors import OpkitError, describe_error

SMALL = 32  # the length of a shortened axis, which gives a matrix 1,024 elements
DECLARED_LENGTH = 8  # of every named axis, of which a declaration may have many
DECLARED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class NoSmallCallError(OpkitError):
    """The op or its baseline refuses every small call that can be derived."""


def small_call_peers(subject: Subject) -> tuple[str, ...]:
    """Eager torch, unless the workload leaves it out: its baseline is then only good for checking."""
    first = _first_workload(subject.workloads)
    return (EAGER.name,) if first is None or first.peers is None or EAGER.name in first.peers else ()


def small_call(subject: Subject, device: torch.device) -> Workload:
    """The smallest candidate that both the op and its baseline take. Whether they agree is checked later."""
    refusals = []
    for candidate in _candidates(subject):
        try:
            with torch.set_grad_enabled(candidate.backward):
                outputs, _ = (call.outputs(device) for call in make_calls(candidate, device))
        except Exception as error:
            refusals.append(describe_error(error).splitlines()[0])
            continue
        backward = candidate.backward and any(output.requires_grad for output in outputs)
        peers = small_call_peers(subject)
        return replace(candidate, label="", backward=backward, peers=peers, peers_in_target=None, host_target=None)
    reason = refusals[0] if refusals else "it has no workload of a function"
    raise NoSmallCallError(f"no small call could be derived ({reason}); declare one as a Workload with chained=True")


def _first_workload(workloads: Sequence[Workload]) -> Workload | None:
    """A module's parameters would not shrink with its arguments."""
    return next((workload for workload in workloads if workload.module_dtype is None), None)


def _candidates(subject: Subject) -> Iterator[Workload]:
    if first := _first_workload(subject.workloads):
        lengths: set[int] = set()
        map_arguments(lambda x: lengths.update(x.shape if isinstance(x, Sample) else ()), first.args, first.kwargs)
        # Lengths may be tied, as when one is twice another. So each further candidate leaves more of them alone.
        for shortest in [SMALL + 1, *sorted(length for length in lengths if length > SMALL)[1:]]:
            yield _shrunk(first, shortest, lengths)
    if subject.folder and subject.folder.op.family == "custom":  # the other families have default workloads
        yield from (_declared(subject.folder, dtype) for dtype in DECLARED_DTYPES)


def _shrunk(workload: Workload, shortest: int, lengths: set[int]) -> Workload:
    """Every axis of at least `shortest` gets the length SMALL, and so does a constant that repeats its length."""

    def shortened(shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(SMALL if length >= shortest else length for length in shape)

    def corner(tensor: Tensor) -> Tensor:
        part = tensor.detach()[tuple(map(slice, shortened(tensor.shape)))].clone(memory_format=torch.contiguous_format)
        if part.dtype in (torch.int32, torch.int64):
            part.clamp_(max=SMALL - 1)  # they may be positions along a shortened axis
        return part.requires_grad_(tensor.requires_grad)

    def shrink(value: Any) -> Any:
        if isinstance(value, Sample):
            return replace(value, shape=shortened(value.shape))
        if isinstance(value, torch.Size):
            return torch.Size(shortened(value))
        if callable(value):
            return lambda device: corner(made) if isinstance(made := value(device), Tensor) else made
        return SMALL if type(value) is int and value in lengths and value >= shortest else value

    args, kwargs = map_arguments(shrink, workload.args, workload.kwargs)
    return replace(workload, args=args, kwargs=kwargs)


def _declared(folder: OpFolder, dtype: torch.dtype) -> Workload:
    op = folder.op
    tensors = (_declared_tensor(spec, dtype) for spec in op.tensors.values())
    return Workload("", (*tensors, *(domain.example for domain in op.scalars.values())), {}, op, op.baseline)


def _declared_tensor(spec: Any, own_dtype: torch.dtype) -> object:
    """`spec` is what `shaped` gives."""
    shape = (DECLARED_LENGTH,) * spec.leading + tuple(n if isinstance(n, int) else DECLARED_LENGTH for n in spec.axes)
    named = spec.dtype[0] if isinstance(spec.dtype, tuple) else spec.dtype
    general = torch.promote_types(own_dtype, torch.float32) if named == "real" else own_dtype
    dtype = named if isinstance(named, torch.dtype) else general
    if dtype.is_floating_point:
        return Sample(shape, dtype, spec.values if isinstance(spec.values, Reals) else reals())
    value = spec.values.example if isinstance(spec.values, Integers) else 1  # a valid index, and True in a mask
    return lambda device: torch.full(shape, value, dtype=dtype, device=device)
