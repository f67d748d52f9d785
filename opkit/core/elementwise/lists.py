"""An op that only mutates takes lists of tensors. Its dense entries share launches, and each other gets its own."""

import struct
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

import torch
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

Step = Callable[[Tensors, Scalars], Any]  # gets the tensors of all lists, one list after another


class _Plan(NamedTuple):
    writes: Writes
    steps: list[Step]
    all_fp64: bool


class Lists:
    def __init__(self, op: Op) -> None:
        self._op, self._count, declared = op, len(op.tensors), op.declaration
        self._listed = [not spec.is_number for spec in op.tensors.values()]
        self._plans: Recent[_Plan] = Recent(most=16)
        self._unwatched: Recent[_Plan] = Recent(most=16)  # by the keys of calls that passed every check
        arguments = [
            f"{registry.tensor_type(declared, name)}{'[]' * listed} {name}"
            for name, listed in zip(op.tensors, self._listed, strict=True)
        ]
        self._operator = op.binding.define_private("_lists", arguments, "()", registry.Kernels(self._run, self._fake))

    def __call__(self, args: Sequence[Any]) -> None:
        op, count = self._op, self._count
        op.check_count(args)
        columns, scalars = self._columns(args[:count]), op.declaration.accepted(args[count:])
        if not columns:
            return
        tensors, key = self._flat(columns), None
        if not is_dynamo_compiling() and not debugging.on:
            settings = chosen.backend, op.declaration.chosen_options(scalars)
            key = torch_private.call_key(tensors, settings, False, profiler_counts=False)
            if known := self._unwatched.get(key):
                return self._follow(known, tensors, scalars)
        for name, tensor in zip(self._names(tensors), tensors, strict=True):
            op.declaration.check_dense(name, tensor)
        self._writes(tensors).refuse_gradients(tensors)
        if is_dynamo_compiling() and not (is_exporting() or torch_private.transforms_active() or any_dtensor(tensors)):
            self._operator(*columns, *scalars, chosen.backend.name)
        elif not is_dynamo_compiling() and torch_private.nobody_watches(tensors, profiler_counts=False):
            plan = self._plan_for(chosen.backend, tensors, scalars)
            self._follow(plan if key is None else self._unwatched.keep(key, plan), tensors, scalars)
        else:  # whoever watches knows the public operator
            if not is_dynamo_compiling():
                self._check_entries(tensors, scalars)
            for entry in self._entries(tensors):
                op(*[tensors[place] for place in entry], *scalars)

    def _columns(self, given: Sequence[Any]) -> list[Any]:
        """With tensors for the numbers; none if the lists are empty."""
        op, lengths = self._op.declaration, {}
        for name, listed, column in zip(op.tensors, self._listed, given, strict=True):
            if listed:
                if not isinstance(column, (list, tuple)):
                    raise InputTypeError(
                        f"{op.name}: beside a list, {name} must be a list too, not {type(column).__name__}"
                    )
                if column:
                    op.check_dense(f"{name}[0]", column[0])
                lengths[name] = len(column)
        if len(set(lengths.values())) > 1:
            found = ", ".join([f"{name} has {length}" for name, length in lengths.items()])
            raise InputError(f"{op.name}: the lists must be equally long, but {found}")
        if not max(lengths.values()):
            return []
        first = op.with_numbers(
            [column[0] if listed else column for column, listed in zip(given, self._listed, strict=True)]
        )
        return [list(column) if listed else one for column, one, listed in zip(given, first, self._listed, strict=True)]

    def _flat(self, columns: Sequence[Any]) -> list[Any]:
        tensors: list[Any] = []
        for column, listed in zip(columns, self._listed, strict=True):
            tensors += column if listed else [column]
        return tensors

    def _length(self, tensors: Tensors) -> int:
        lists = sum(self._listed)
        return (len(tensors) - (self._count - lists)) // lists

    def _for_each(self, tensors: Tensors, value: Callable[[str, str], Any]) -> list[Any]:
        """A value for each of the flat tensors, from its argument's name and its index there, such as "[2]"."""
        indices = [f"[{index}]" for index in range(self._length(tensors))]
        named = zip(self._op.tensors, self._listed, strict=True)
        return [value(name, index) for name, listed in named for index in (indices if listed else [""])]

    def _names(self, tensors: Tensors) -> list[str]:
        return self._for_each(tensors, lambda name, index: name + index)

    def _writes(self, tensors: Tensors) -> Writes:
        op = self._op.declaration
        return Writes(op, self._names(tensors), self._for_each(tensors, lambda name, index: name in op.mutates))

    def _entries(self, tensors: Tensors) -> list[list[int]]:
        """For each entry, the places of its tensors."""
        length = self._length(tensors)
        starts = [sum([length if listed else 1 for listed in self._listed[:k]]) for k in range(self._count)]
        return [[start + i * listed for start, listed in zip(starts, self._listed, strict=True)] for i in range(length)]

    def _check_entries(self, tensors: Tensors, scalars: Scalars) -> list[Any]:
        frames = []
        for index, entry in enumerate(self._entries(tensors)):
            try:
                frames.append(self._op.runner.rule.forward([tensors[place] for place in entry], scalars))
            except (InputError, InputTypeError) as error:
                raise type(error)(f"{error} (in entry {index} of the lists)") from None
        return frames

    def _fake(self, *args: Any) -> None:
        self._check_entries(self._flat(args[: self._count]), args[self._count : -1])

    def _run(self, *args: Any) -> None:
        tensors, scalars = self._flat(args[: self._count]), args[self._count : -1]
        self._follow(self._plan_for(BACKENDS[args[-1]], tensors, scalars), tensors, scalars)

    def _follow(self, plan: _Plan, tensors: Tensors, scalars: Scalars) -> None:
        if not plan.all_fp64:
            self._op.declaration.runtime_scalars(scalars, torch.float32)  # it refuses what a later launch would
        plan.writes.guarded(lambda tensors: [step(tensors, scalars) for step in plan.steps], tensors)

    def _plan_for(self, backend: Backend, tensors: Tensors, scalars: Scalars) -> _Plan:
        key = backend, layout_key(tensors), self._op.declaration.chosen_options(scalars), debugging.on
        return self._plans.get(key) or self._plans.keep(key, self._plan(backend, tensors, scalars))

    def _plan(self, backend: Backend, tensors: Tensors, scalars: Scalars) -> _Plan:
        op, entries, steps = self._op, self._entries(tensors), list[Step]()
        groups: dict[tuple[Any, ...], list[tuple[list[int], int]]] = {}
        for entry, frame in zip(entries, self._check_entries(tensors, scalars), strict=True):
            if not (size := torch.Size(frame.shape).numel()):
                continue
            device, own = backend.kernel_device(op.name, frame.device), [tensors[place] for place in entry]
            alone = device and not debugging.on and Launch(op.planner, "FORWARD", device, frame, own, scalars)
            if alone and (alone.is_dense or size == 1):
                groups.setdefault((device, alone.precision, tuple(alone.kinds)), []).append((entry, size))
            else:
                steps.append(self._alone(backend, entry))
        most = kernels.most_listed(op.declaration)
        for (device, precision, kinds), alike in groups.items():
            for first in range(0, len(alike), most):
                steps.append(self._together(device, precision, kinds, alike[first : first + most], scalars))
        lead = min(op.declaration.written.values())
        all_fp64 = all(tensors[entry[lead]].dtype == torch.float64 for entry in entries)
        return _Plan(self._writes(tensors), steps, all_fp64)

    def _alone(self, backend: Backend, entry: list[int]) -> Step:
        return lambda tensors, scalars: self._op.runner.forward(backend, [tensors[place] for place in entry], scalars)

    def _together(
        self,
        device: Device,
        precision: abi.Precision,
        kinds: Sequence[int],
        entries: Sequence[tuple[list[int], int]],
        scalars: Scalars,
    ) -> Step:
        """One launch. Each entry has the places of its tensors, and its count of values."""
        op, most = self._op.declaration, kernels.most_listed(self._op.declaration)
        places, sizes = zip(*entries, strict=True)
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
        passed = [(entry[position], kind == IMMEDIATE) for entry in places for position, kind in own]
        distinct = {source: index for index, source in enumerate(dict.fromkeys(passed))}
        in_slots = itemgetter(*map(distinct.get, passed))

        def run(tensors: Tensors, scalars: Scalars) -> None:
            values = [tensors[place].item() if by_value else address(tensors[place]) for place, by_value in distinct]
            issue(launcher, *in_slots(values), *op.runtime_scalars(scalars, precision.real), layout)

        return run
