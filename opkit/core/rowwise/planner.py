"""The launches of a row-wise op, worked out once for a layout."""

import itertools
import struct
from functools import partial
from math import prod
from typing import Any

import torch

from opkit.backends.device import Device, Launcher
from opkit.backends.replay import address, issue
from opkit.build.unit import Unit
from opkit.core.declare.declaration import Declaration, Plan, Scalars, Tensors
from opkit.core.declare.dtypes import DTYPES, IMMEDIATE
from opkit.core.kernel import abi
from opkit.core.kernel.geometry import ceil_div, next_power_of_two
from opkit.core.kernel.planner import Planner, zeros_plan
from opkit.core.rowwise import kernels, mapping, reductions
from opkit.core.rowwise.broadcasts import with_whole_rows
from opkit.core.rowwise.operands import Operands, allocate
from opkit.core.rowwise.passes import LOOPS, Group, Pass, make_passes
from opkit.core.rowwise.rule import Rows


class RowwisePlanner(Planner):
    def __init__(self, declaration: Declaration) -> None:
        super().__init__(declaration)
        source = declaration.source
        for direction in declaration.directions:
            source.symbol(direction)
        self._written = reductions.written(source)
        self._passes_by_options: dict[tuple[Any, ...], tuple[Pass, ...]] = {}

    def _passes(self, options: tuple[Any, ...]) -> tuple[Pass, ...]:
        """Made when a kernel is first needed, since counting the reductions takes a compiler."""
        if options not in self._passes_by_options:
            counts = self._written or reductions.counted(self.declaration, options)
            self._passes_by_options[options] = make_passes(self.declaration, counts)
        return self._passes_by_options[options]

    def probes(self) -> list[Unit]:
        op = self.declaration
        return [] if self._written else [reductions.probe(op, options) for options in op.option_combinations()]

    def make_unit(self, *variant: Any) -> Unit:
        return kernels.make_unit(self.declaration, self._passes(variant[-1]), *variant)

    def units(self) -> list[Unit]:
        op = self.declaration
        extents = [spec.extent for spec in op.tensors.values() if spec.dtype is None]
        mixes = len(extents) - extents.count("column") > 1 or any(
            spec.extent == "row" and spec.dtype is not None and not spec.random for spec in op.specs.values()
        )
        precisions = [*abi.UNIFORM.values(), *[abi.MIXED] * mixes]
        return [
            self.unit(precision, loop, wide, options)
            for precision, loop, options in itertools.product(precisions, LOOPS, op.option_combinations())
            for wide in ((False, True) if "column" in extents and precision.pack_width == 8 else (False,))
        ]

    def plan(self, direction: str, device: Device, frame: Rows, reads: Tensors, scalars: Scalars) -> Plan:
        count = prod(size for axis, size in enumerate(frame.shape) if axis != frame.dim)
        if count == 0:  # with no rows, only column sums have values
            return zeros_plan(frame.layouts(reads))
        one = self._passes(self.declaration.chosen_options(scalars))[direction == "BACKWARD"]

        def launches(frame: Rows, reads: Tensors) -> Plan:
            return _Launch(self, one, device, frame, count, reads, scalars).run

        return with_whole_rows(self.declaration, direction, frame, reads, launches)


def _choose_mapping(one: Pass, operands: Operands, count: int, multiprocessors: int) -> mapping.Mapping:
    width, pack = operands.width, operands.precision.pack_width
    if operands.across and not one.column_sums:
        return mapping.across(one, width, count, len(operands.axes), multiprocessors)
    in_registers = None
    if operands.dense and operands.aligned:
        in_registers = mapping.held(one, width, count, pack, multiprocessors)
    elif operands.dense:
        in_registers = mapping.single(one, width, count, multiprocessors)
    return in_registers or mapping.streamed(one, width, count, pack, multiprocessors)


class _Launch:
    def __init__(
        self, planner: Planner, one: Pass, device: Device, frame: Rows, count: int, reads: Tensors, scalars: Scalars
    ) -> None:
        op, targets = planner.declaration, list(frame.results.values())
        operands = Operands(one, frame.shape, frame.dim, frame.dtype, reads, targets)
        self._op, self._pass, self._operands, self._count, self._place = op, one, operands, count, frame.device
        self._mapping = chosen = _choose_mapping(one, operands, count, device.limits.multiprocessors)
        self._layout = self._packed_layout(frame.dtype)
        symbol = kernels.symbol(op, one.direction, operands.precision)
        unit = planner.unit_with(
            symbol, operands.precision, chosen.loop, operands.wide_columns, op.chosen_options(scalars)
        )
        self._stages = self._plan_stages(device, unit, symbol)
        self._scratch_words = one.reductions * chosen.chunks * count * kernels.STATE_WORDS

        self._sums = [slot.position for slot in one.slots_in(Group.COLUMN_SUM)]
        self._wanted_sums = [position for position in self._sums if targets[position] is not None]
        if self._wanted_sums:
            self._plan_finish(device, unit)
        # The results that the kernel cannot write in their own dtype.
        self._casts = {
            position: target[1]
            for position, (target, written) in enumerate(zip(targets, operands.written, strict=True))
            if target and written and target[1] != written[1]
        }

    def _packed_layout(self, dtype: torch.dtype) -> bytes:
        """`Rows` in row.cuh."""
        operands, chosen, axes = self._operands, self._mapping, self._operands.axes
        slots, padding = len(self._pass.slots), [0] * (kernels.MAX_AXES - len(axes))
        lookahead = mapping.lookahead(self._pass, chosen, operands.width * dtype.itemsize) if len(axes) == 1 else 0
        fields = [operands.width, self._count, chosen.span, lookahead]
        fields += [axis.size for axis in axes] + padding
        for index in range(slots):
            fields += [axis.strides[index] for axis in axes] + padding
        fields += operands.column_strides
        fields += [len(axes), chosen.interleave, chosen.chunks, chosen.row_blocks]
        fields += [DTYPES[dtype].code, *operands.kinds]
        return struct.pack(kernels.rows_record(slots).format, *fields)

    def _plan_stages(self, device: Device, unit: Unit, symbol: str) -> list[Launcher]:
        """One run of the kernel. If blocks share a row, one for each reduction comes before it."""
        one, operands, chosen = self._pass, self._operands, self._mapping
        slot_codes = "".join("d" if kind == IMMEDIATE else "Q" for kind in operands.kinds)
        scalars = abi.scalars_record(kernels.kernel_scalars(self._op, operands.real))
        packer = abi.packer_for(
            [(slot_codes, 8), (scalars.format, scalars.align), ("Qi", 8), (f"{len(self._layout)}s", 8)]
        )
        launcher = partial(device.launcher, unit, symbol, packer)
        whole = launcher((chosen.row_blocks * chosen.chunks, 1, 1), chosen.block)
        reducing = [whole] * one.reductions if chosen.chunks > 1 else []
        if reducing and not (one.row_writes or one.column_sums):  # the last run only joins the partial results
            return [*reducing, launcher((chosen.row_blocks, 1, 1), chosen.block)]
        return [*reducing, whole]

    def _plan_finish(self, device: Device, unit: Unit) -> None:
        """The kernel that adds up the blocks' partial column sums."""
        operands, row_blocks, sums = self._operands, self._mapping.row_blocks, len(self._sums)
        kinds = [operands.kinds[self._pass.slots.index(slot)] for slot in self._pass.slots_in(Group.COLUMN_SUM)]
        self._finish_layout = struct.pack(kernels.columns_record(sums).format, operands.width, row_blocks, *kinds)
        depth = min(next_power_of_two(ceil_div(row_blocks, 4)), 32)
        columns = max(32, 256 // depth)
        self._finish = device.launcher(
            unit,
            kernels.symbol(self._op, "BACKWARD", operands.precision, "_columns"),
            struct.Struct(f"{2 * sums}Q{len(self._finish_layout)}s"),
            (ceil_div(operands.width, columns), sums, 1),
            (columns, depth, 1),
        )

    def run(self, reads: Tensors, scalars: Scalars) -> list[Any]:
        operands, place = self._operands, self._place
        if operands.copies:
            reads = operands.copied(reads)
        results: list[Any] = allocate(operands.written, place)
        writes = results.copy()  # with a row of partial sums for each block in place of a column sum
        for position in self._wanted_sums:
            writes[position] = torch.empty(self._mapping.row_blocks, operands.width, dtype=operands.real, device=place)
        scratch = torch.empty(self._scratch_words, dtype=operands.real, device=place) if len(self._stages) > 1 else None

        slots = []
        for slot in self._pass.slots:
            tensor = (writes if slot.written else reads)[slot.position]
            slots.append(slot.when_absent if tensor is None else address(tensor))
        values = self._op.runtime_scalars(scalars, operands.real)[:-1]  # the last is dim, which the layout holds
        for stage, launcher in enumerate(self._stages):
            issue(launcher, *slots, *values, address(scratch), stage, self._layout)
        if self._wanted_sums:
            partials = [address(writes[position]) for position in self._sums]
            totals = [address(results[position]) for position in self._sums]
            issue(self._finish, *partials, *totals, self._finish_layout)
        for position, dtype in self._casts.items():
            results[position] = results[position].to(dtype)
        return results
