"""An op that only mutates takes lists of tensors. Its dense entries share launches, and each other gets its own."""

import struct
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from opkit.backends import torch_private
from opkit.backends.debugging import debugging
from opkit.backends.device import Device
from opkit.backends.replay import address, issue
from opkit.backends.selection import BACKENDS, Backend, chosen
from opkit.backends.torch_versions import is_exporting
from opkit.core.binding import registry
from opkit.core.binding.mutating import Writes
from opkit.core.declare.declaration import Scalars, Tensors
from opkit.core.declare.dtypes import IMMEDIATE
from opkit.core.declare.layout import layout_key
from opkit.core.declare.sharding import any_dtensor
from opkit.core.elementwise import kernels
from opkit.core.elementwise.planner import Launch
from opkit.core.kernel import abi
from opkit.core.op import Op
from opkit.core.recent import Recent
from opkit.errors import InputError, InputTypeError

Step = Callable[[Tensors, Scalars], Any]  # gets the tensors of all entries, one entry after another


class Lists:
    def __init__(self, op: Op) -> None:
        self._op, self._count, declared = op, len(op.tensors), op.declaration
        self._listed = [not spec.is_number for spec in op.tensors.values()]
        self._plans: Recent[tuple[Writes, list[Step]]] = Recent(most=16)
        arguments = [
            f"{registry.tensor_type(declared, name)}{'[]' * listed} {name}"
            for name, listed in zip(op.tensors, self._listed, strict=True)
        ]
        self._operator = op.binding.define_private("_lists", arguments, "()", registry.Kernels(self._run, self._fake))

    def __call__(self, args: Sequence[Any]) -> None:
        op, count = self._op, self._count
        op.check_count(args)
        columns, scalars = self._columns(args[:count]), op.declaration.accepted(args[count:])
        if not (tensors := self._flat(columns)):
            return
        if is_dynamo_compiling() and not (is_exporting() or torch_private.transforms_active() or any_dtensor(tensors)):
            self._writes(len(tensors)).refuse_gradients(tensors)
            self._operator(*columns, *scalars, chosen.backend.name)
        elif not is_dynamo_compiling() and torch_private.nobody_watches(tensors, profiler_counts=False):
            self._run(*columns, *scalars, chosen.backend.name, above_autograd=True)
        else:  # whoever watches knows the public operator
            self._writes(len(tensors)).refuse_gradients(tensors)
            if not is_dynamo_compiling():
                self._check_entries(tensors, scalars)
            for start in range(0, len(tensors), count):
                op(*tensors[start : start + count], *scalars)

    def _columns(self, given: Sequence[Any]) -> list[Any]:
        op, lengths = self._op.declaration, {}
        for name, listed, column in zip(op.tensors, self._listed, given, strict=True):
            if listed:
                if not isinstance(column, (list, tuple)):
                    raise InputTypeError(
                        f"{op.name}: beside a list, {name} must be a list too, not {type(column).__name__}"
                    )
                for index, tensor in enumerate(column):
                    if type(tensor) is not Tensor or tensor.is_nested or tensor.layout != torch.strided:
                        op.check_dense(f"{name}[{index}]", tensor)
                lengths[name] = len(column)
        if len(set(lengths.values())) > 1:
            found = ", ".join([f"{name} has {length}" for name, length in lengths.items()])
            raise InputError(f"{op.name}: the lists must be equally long, but {found}")
        if not max(lengths.values()):
            return list(given)
        first = op.with_numbers(
            [column[0] if listed else column for column, listed in zip(given, self._listed, strict=True)]
        )
        return [list(column) if listed else one for column, one, listed in zip(given, first, self._listed, strict=True)]

    def _flat(self, columns: Sequence[Any]) -> list[Any]:
        entries = len(columns[self._listed.index(True)])
        filled = [
            column if listed else [column] * entries for column, listed in zip(columns, self._listed, strict=True)
        ]
        return [tensor for entry in zip(*filled, strict=True) for tensor in entry]

    def _writes(self, total: int) -> Writes:
        op, entries = self._op.declaration, total // self._count
        names = [
            f"{name}[{i}]" if listed else name
            for i in range(entries)
            for name, listed in zip(op.tensors, self._listed, strict=True)
        ]
        return Writes(op, names, [name in op.mutates for name in op.tensors] * entries)

    def _check_entries(self, tensors: Tensors, scalars: Scalars) -> list[Any]:
        frames = []
        for index, start in enumerate(range(0, len(tensors), self._count)):
            try:
                frames.append(self._op.runner.rule.forward(tensors[start : start + self._count], scalars))
            except (InputError, InputTypeError) as error:
                raise type(error)(f"{error} (in entry {index} of the lists)") from None
        return frames

    def _fake(self, *args: Any) -> None:
        self._check_entries(self._flat(args[: self._count]), args[self._count : -1])

    def _run(self, *args: Any, above_autograd: bool = False) -> None:
        op, tensors, scalars = self._op.declaration, self._flat(args[: self._count]), args[self._count : -1]
        key = args[-1], layout_key(tensors), op.chosen_options(scalars), debugging.on
        writes, steps = self._plans.get(key) or self._plans.keep(key, self._plan(BACKENDS[args[-1]], tensors, scalars))
        if above_autograd:
            writes.refuse_gradients(tensors)
        if any(t.dtype != torch.float64 for t in tensors[min(op.written.values()) :: self._count]):
            op.runtime_scalars(scalars, torch.float32)  # it refuses what a later launch would
        writes.guarded(lambda tensors: [step(tensors, scalars) for step in steps], tensors)

    def _plan(self, backend: Backend, tensors: Tensors, scalars: Scalars) -> tuple[Writes, list[Step]]:
        op, count, steps = self._op, self._count, list[Step]()
        groups: dict[tuple[Any, ...], list[tuple[int, int]]] = {}
        for index, frame in enumerate(self._check_entries(tensors, scalars)):
            if not (size := torch.Size(frame.shape).numel()):
                continue
            device, start = backend.kernel_device(op.name, frame.device), index * count
            entry = tensors[start : start + count]
            alone = device and not debugging.on and Launch(op.planner, "FORWARD", device, frame, entry, scalars)
            if alone and (alone.is_dense or size == 1):
                groups.setdefault((device, alone.precision, tuple(alone.kinds)), []).append((start, size))
            else:
                steps.append(self._alone(backend, start))
        most = kernels.most_listed(op.declaration)
        for (device, precision, kinds), entries in groups.items():
            for first in range(0, len(entries), most):
                steps.append(self._together(device, precision, kinds, entries[first : first + most], scalars))
        return self._writes(len(tensors)), steps

    def _alone(self, backend: Backend, start: int) -> Step:
        return lambda tensors, scalars: self._op.runner.forward(backend, tensors[start : start + self._count], scalars)

    def _together(
        self,
        device: Device,
        precision: abi.Precision,
        kinds: Sequence[int],
        entries: Sequence[tuple[int, int]],
        scalars: Scalars,
    ) -> Step:
        """One launch. Each entry has the position of its first tensor, and its count of values."""
        op, most = self._op.declaration, kernels.most_listed(self._op.declaration)
        starts, sizes = zip(*entries, strict=True)
        *first_blocks, blocks = accumulate((kernels.dense_blocks(size, precision) for size in sizes), initial=0)
        unused = most - len(entries)
        fields = *sizes, *[0] * unused, *first_blocks, *[blocks] * unused, *kinds
        layout = struct.pack(kernels.lists_record(len(kinds), most).format, *fields)
        codes = "".join("d" if kind == IMMEDIATE else "Q" for kind in kinds)
        record = abi.scalars_record(abi.scalar_codes(op.scalars, precision.real))
        slots = codes * len(entries) + f"{8 * len(kinds) * unused}x"
        launcher = device.launcher(
            self._op.planner.unit(precision, op.chosen_options(scalars)),
            kernels.symbol(op, "FORWARD", "lists", precision),
            abi.packer_for([(slots, 8), (record.format, record.align), (f"{len(layout)}s", 8)]),
            (blocks, 1, 1),
            (kernels.DENSE_THREADS, 1, 1),
        )
        own = list(zip((*range(self._count), *op.written.values()), kinds, strict=True))
        places = [(start + position, kind == IMMEDIATE) for start in starts for position, kind in own]

        def run(tensors: Tensors, scalars: Scalars) -> None:
            values = [tensors[place].item() if by_value else address(tensors[place]) for place, by_value in places]
            issue(launcher, *values, *op.runtime_scalars(scalars, precision.real), layout)

        return run
