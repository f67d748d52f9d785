"""The launch of an element-wise op, worked out once for a layout."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from opkit.backends.device import Device
from opkit.backends.replay import address, issue
from opkit.build.unit import Unit
from opkit.core.declare import layout
from opkit.core.declare.declaration import Declaration, Plan, Scalars, Tensors
from opkit.core.declare.dtypes import ABSENT, DTYPES, IMMEDIATE, compute_dtype
from opkit.core.declare.layout import Layout
from opkit.core.elementwise import kernels
from opkit.core.elementwise.rule import Broadcast
from opkit.core.elementwise.tiling import Tiling, joined_rows, tile
from opkit.core.kernel import abi, roles
from opkit.core.kernel.geometry import WARP, LoopAxis, ceil_div, merged_axes
from opkit.core.kernel.planner import Planner, zeros_plan
from opkit.errors import InputError

_PARTIAL, _OVER_COLUMNS, _OVER_ROWS = 1, 2, 4  # `Sum` in tiled.cuh


@dataclass(frozen=True)
class _Partials:
    """The partial sums of one broadcast gradient. Axes are those of the tiling, outermost first."""

    shape: list[int]
    summed_axes: list[int]
    target: Layout
    target_strides: list[int]

    def total(self, partials: Tensor) -> Tensor:
        gradient, sums = self.target.empty(), partials.sum(self.summed_axes, keepdim=True)
        gradient.as_strided(sums.shape, self.target_strides).copy_(sums)
        return gradient


class ElementwisePlanner(Planner):
    def __init__(self, declaration: Declaration, gates: bool, names_outputs: bool = False) -> None:
        super().__init__(declaration)
        self._gates, self._names_outputs = gates, names_outputs
        for direction in declaration.directions:
            declaration.source.symbol(direction)

    def make_unit(self, *variant: Any) -> Unit:
        return kernels.make_unit(self.declaration, self._gates, self._names_outputs, *variant)

    def units(self) -> list[Unit]:
        op = self.declaration
        precisions = [abi.precision_for(dtype, ()) for dtype in op.dtypes]
        has_own_dtype = any(spec.dtype is not None for spec in op.specs.values())
        precisions += [abi.MIXED] * (len(op.tensors) > 1 or len(op.outputs) > 1 or has_own_dtype)
        return [self.unit(p, options) for p in precisions for options in op.option_combinations()]

    def plan(self, direction: str, device: Device, frame: Broadcast, reads: Tensors, scalars: Scalars) -> Plan:
        if 0 in frame.shape:  # the gradient of an input that was broadcast to nothing is zero
            return zeros_plan(frame.layouts(reads))
        return Launch(self, direction, device, frame, reads, scalars).run


class Launch:
    """None among the reads stands for an incoming gradient of 0, or for a tensor that was not saved."""

    def __init__(
        self, planner: Planner, direction: str, device: Device, frame: Broadcast, reads: Tensors, scalars: Scalars
    ) -> None:
        op, shape, dtype, place = planner.declaration, frame.shape, frame.dtype, frame.device
        self._op, self._place, self._targets, self._real = op, place, frame.layouts(reads), compute_dtype(dtype)
        self._slots, self._partials = kernels.slots_of(op, direction), dict[int, _Partials]()
        self._absent = [frame.when_absent(position) for position in self._slots.reads]
        for result, position in op.written.items():
            self._targets[result] = Layout(shape, reads[position].stride(), reads[position].dtype, place)
        specs, order = self._slots.specs, frame.order(reads)
        reads, targets = [reads[i] for i in self._slots.reads], [self._targets[i] for i in self._slots.writes]

        # A 0-d CPU tensor travels as its value, unless it is all there is to read.
        self._immediate = [
            t is None or (t.dim() == 0 and t.is_cpu and (bool(shape) or place.type != "cpu") and not spec.random)
            for t, spec in zip(reads, specs, strict=False)
        ]
        in_memory = {k: t for k, t in enumerate(reads) if not self._immediate[k]}
        random = {k: t for k, t in in_memory.items() if specs[k].random}
        loaded = {k: t for k, t in in_memory.items() if not (k in random or specs[k].is_number)}
        written = {len(reads) + k: target for k, target in enumerate(targets) if target}
        summed = [k for k, target in written.items() if prod(target.shape) != prod(shape)]
        dtypes = {k: t.dtype for k, t in (in_memory | written).items() if k not in summed}
        mixed = any(roles.needs_mixed(dtypes[k], dtype, k in written) for k in (*loaded, *written) if k in dtypes)
        self.precision = precision = abi.MIXED if mixed and dtype != torch.float64 else abi.precision_for(dtype, ())

        slots = range(len(specs))
        own = {k: (t.shape, t.stride()) for k, t in loaded.items()} | {k: t[:2] for k, t in written.items()}
        own |= {k: (t.shape, layout.dense_strides(t.shape)) for k, t in random.items()}  # its offsets are its indices
        views = [layout.broadcast_strides(shape, *own[k]) if k in own else [0] * len(shape) for k in slots]
        axes = merged_axes(shape, order, views)
        if len(axes) > (most_axes := kernels.most_axes(op)):
            raise InputError(f"{op.name}: kernels take at most {most_axes} axes that cannot be merged")
        self.kinds = kinds = [IMMEDIATE if k < len(reads) else ABSENT for k in slots]
        for k in (*in_memory, *written):
            kinds[k] = DTYPES[dtypes.get(k, self._real)].code

        width = precision.pack_width
        unaligned = [k for k, t in loaded.items() if t.data_ptr() % layout.ALIGNMENT]
        self.is_dense = len(axes) == 1 and not unaligned and all(axes[0].strides[k] == 1 for k in own)
        if self.is_dense:
            loop, block = "dense", (kernels.DENSE_THREADS, 1, 1)
            blocks = kernels.dense_blocks(axes[0].size, precision)
            fields = [axes[0].size, *kinds]
        else:
            joined = None if unaligned or random else joined_rows(axes, width)
            period = axes[0].size if joined else 0
            tiling = tile(joined or axes, width, summed, device.limits.multiprocessors)
            moved = [k for k in (*loaded, *written) if k not in summed]
            loop = "packed" if joined or _packs_fit(tiling.axes, moved, unaligned, width) else "strided"
            block, blocks = tiling.block, tiling.blocks
            sums = [self._plan_partials(tiling, period, k, written[k]) if k in summed else 0 for k in slots]
            fields = [*_tiled_fields(tiling, period, most_axes), *kinds, *sums]

        self._layout = struct.pack(kernels.layout_record(loop, len(slots), most_axes).format, *fields)
        scalar_record = abi.scalars_record(abi.scalar_codes(op.scalars, self._real))
        slot_codes = "".join("d" if kind == IMMEDIATE else "Q" for kind in kinds)
        symbol = kernels.symbol(op, direction, loop, precision)
        self._launcher = device.launcher(
            planner.unit_with(symbol, precision, op.chosen_options(scalars)),
            symbol,
            abi.packer_for(
                [(slot_codes, 8), (scalar_record.format, scalar_record.align), (f"{len(self._layout)}s", 8)]
            ),
            (blocks, 1, 1),
            block,
        )

    def _plan_partials(self, tiling: Tiling, period: int, slot: int, target: Layout) -> int:
        """Point `slot` at a buffer of partial sums, and say which sums the kernel takes itself."""
        target_strides = [axis.strides[slot] for axis in tiling.axes]
        sizes, flags = [axis.size for axis in tiling.axes], _PARTIAL
        if target_strides[0] == 0:
            flags |= _OVER_COLUMNS
            sizes[0] = ceil_div(tiling.column_blocks * tiling.block[0], WARP)
        if target_strides[1] == 0:
            flags |= _OVER_ROWS
            sizes[1] = tiling.row_blocks
        for axis, stride in zip(tiling.axes, layout.dense_strides(sizes, range(len(sizes))), strict=True):
            axis.strides[slot] = stride
        if period and not flags & _OVER_COLUMNS:
            sizes = [period, prod(sizes) // period]
        summed_axes = [index for index, stride in enumerate(reversed(target_strides)) if stride == 0]
        position = list(self._slots.writes)[slot - len(self._immediate)]
        self._partials[position] = _Partials(sizes[::-1], summed_axes, target, target_strides[::-1])
        return flags

    def run(self, reads: Tensors, scalars: Scalars) -> list[Any]:
        in_place = self._op.written
        results: list[Any] = [
            reads[in_place[k]]
            if k in in_place
            else torch.empty(self._partials[k].shape, dtype=self._real, device=self._place)
            if k in self._partials
            else target and target.empty()
            for k, target in enumerate(self._targets)
        ]
        slots = [
            address(reads[i]) if not immediate else absent if reads[i] is None else reads[i].item()
            for i, immediate, absent in zip(self._slots.reads, self._immediate, self._absent, strict=True)
        ]
        values = self._op.runtime_scalars(scalars, self._real)
        issue(self._launcher, *slots, *[address(results[i]) for i in self._slots.writes], *values, self._layout)
        for k, partials in self._partials.items():
            results[k] = partials.total(results[k])
        return results


def _packs_fit(axes: Sequence[LoopAxis], slots: Sequence[int], unaligned: Sequence[int], width: int) -> bool:
    """Whether each operand is either constant along the columns, or made of aligned packs."""
    columns, *outer = axes
    return columns.size % width == 0 and all(
        columns.strides[k] == 0
        or (columns.strides[k] == 1 and k not in unaligned and all(axis.strides[k] % width == 0 for axis in outer))
        for k in slots
    )


def _tiled_fields(tiling: Tiling, period: int, most_axes: int) -> list[int]:
    padding = [0] * (most_axes - len(tiling.axes))
    tables = [[axis.size for axis in tiling.axes], *zip(*(axis.strides for axis in tiling.axes), strict=True)]
    counts = [tiling.rest_count, len(tiling.axes), tiling.steps, period, tiling.column_blocks, tiling.row_blocks]
    return [value for table in tables for value in (*table, *padding)] + counts
