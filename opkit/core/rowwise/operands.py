"""The tensors of one row-wise launch as its kernel sees them: their dtypes, their strides, and any copies."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from opkit.core.declare import layout
from opkit.core.declare.declaration import Tensors, Wanted
from opkit.core.declare.dtypes import ABSENT, DTYPES, IMMEDIATE, compute_dtype
from opkit.core.kernel import abi, roles
from opkit.core.kernel.geometry import LoopAxis, merged_axes
from opkit.core.rowwise import kernels
from opkit.core.rowwise.passes import Group, Pass, Slot

Targets = Wanted  # every result is contiguous


def allocate(targets: Targets, device: torch.device | str) -> list[Tensor | None]:
    return [None if target is None else torch.empty(target[0], dtype=target[1], device=device) for target in targets]


class Operands:
    """Describes `reads` and `targets` for rows of `shape` along `dim`. It keeps no tensor, since plans are cached."""

    def __init__(
        self, one: Pass, shape: Sequence[int], dim: int, dtype: torch.dtype, reads: Tensors, targets: Targets
    ) -> None:
        self._pass, self._shape, self._dim = one, shape, dim
        self.width, self.real = shape[dim], compute_dtype(dtype)

        given = self._by_slot(reads, targets)
        self.precision = self._choose_precision(dtype, given)
        self.wide_columns = self.precision.pack_width == 8 and any(
            tensor.dtype != dtype for slot, tensor in given.items() if slot.group == Group.COLUMN_READ
        )
        self.written = list(targets)  # in the dtypes that the kernel writes
        for slot, tensor in given.items():
            if slot.written:
                self.written[slot.position] = tensor.shape, self._kernel_dtype(slot, tensor.dtype)
        self.copies = self._plan_copies(given)

        passed = self._by_slot(self.copied(reads), self.written)
        self.kinds = [_kind(slot, passed.get(slot)) for slot in one.slots]
        self.axes, self.column_strides = self._axes(passed)
        rows = {one.slots.index(slot): tensor for slot, tensor in passed.items() if slot.spec.extent == "row"}
        lead = _lead(passed)
        self.across = lead is not None and self._is_across(lead)
        self.dense = all(self.column_strides[index] == 1 for index in rows)
        self.aligned = all(self._is_aligned(index, tensor) for index, tensor in rows.items())

    def copied(self, reads: Tensors) -> Tensors:
        """`reads`, with a copy in place of each that the kernel cannot take as it is."""
        reads = list(reads)
        for position, dtype in self.copies.items():
            tensor = reads[position]
            reads[position] = torch.empty(tensor.shape, dtype=dtype, device=tensor.device).copy_(tensor)
        return reads

    def _by_slot(self, reads: Tensors, targets: Targets) -> dict[Slot, Tensor]:
        """The tensors that are present. A meta tensor stands in for each result, and for random numbers."""
        results = allocate(targets, "meta")
        tensors = {slot: (results if slot.written else reads)[slot.position] for slot in self._pass.slots}
        present = {slot: tensor for slot, tensor in tensors.items() if tensor is not None}
        return {slot: t.new_empty(t.shape, device="meta") if slot.spec.random else t for slot, t in present.items()}

    @staticmethod
    def _choose_precision(dtype: torch.dtype, given: dict[Slot, Tensor]) -> abi.Precision:
        if dtype == torch.float64:  # converting at run time would multiply the code of every reduction
            return abi.UNIFORM[dtype]
        rows = [slot for slot in given if slot.spec.extent == "row" and not slot.spec.random]
        deciding = [*rows, *(slot for slot in given if slot.spec.extent == "per_row" and slot.spec.dtype is None)]
        mixed = any(roles.needs_mixed(given[slot].dtype, dtype, slot.written) for slot in deciding)
        return abi.MIXED if mixed else abi.UNIFORM[dtype]

    def _kernel_dtype(self, slot: Slot, dtype: torch.dtype) -> torch.dtype:
        """Kernels take a column operand in the rows' dtype or the compute dtype, and fp64 ones take only fp64."""
        any_dtype = not slot.spec.is_floating or (slot.group == Group.PER_ROW and slot.spec.dtype is not None)
        if any_dtype or (slot.spec.extent != "column" and self.precision.storage is None):
            return dtype
        if slot.group == Group.COLUMN_READ and self.wide_columns:
            return self.real
        return dtype if dtype == self.precision.storage else self.real

    def _plan_copies(self, given: dict[Slot, Tensor]) -> dict[int, torch.dtype]:
        """The positions of the reads that must first be copied, to contiguous tensors of these dtypes."""
        axes, _ = self._axes(given)
        writes_along_memory = self._pass.row_writes > 0 and prod(self._shape[self._dim + 1 :]) == 1
        copies = {}
        for slot, tensor in given.items():
            if slot.written or slot.spec.random:
                continue
            if slot.group == Group.COLUMN_READ:
                unfit = not tensor.is_contiguous() or tensor.data_ptr() % layout.ALIGNMENT != 0
            else:  # one transposing copy is far cheaper than reading across the memory in every pass
                transposed = slot.group == Group.ROW_READ and writes_along_memory and self._is_across(tensor)
                unfit = transposed or len(axes) > kernels.MAX_AXES
            dtype = self._kernel_dtype(slot, tensor.dtype)
            if unfit or dtype != tensor.dtype:
                copies[slot.position] = dtype
        return copies

    def _is_across(self, tensor: Tensor) -> bool:
        """Whether neighbouring rows lie closer in memory than neighbouring columns."""
        strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride]
        return self.width > 1 and bool(strides) and min(strides) < tensor.stride(self._dim)

    def _is_aligned(self, index: int, tensor: Tensor) -> bool:
        """Whether each row of the operand in slot `index` is made of whole, aligned packs."""
        steps = [self.width, *(axis.strides[index] for axis in self.axes)]
        return tensor.data_ptr() % layout.ALIGNMENT == 0 and all(
            step % self.precision.pack_width == 0 for step in steps
        )

    def _axes(self, tensors: dict[Slot, Tensor]) -> tuple[list[LoopAxis], list[int]]:
        """The axes that count rows, in the memory order of the leading operand, and each slot's column stride."""
        views = [self._strides(slot, tensors.get(slot)) for slot in self._pass.slots]
        lead = _lead(tensors)
        order = layout.dense_strides(self._shape) if lead is None else lead.stride()
        counting = [1 if axis == self._dim else size for axis, size in enumerate(self._shape)]
        return merged_axes(counting, order, views), [view[self._dim] for view in views]

    def _strides(self, slot: Slot, tensor: Tensor | None) -> list[int]:
        """One for each axis of the rows' shape. Kernels take a column operand as dense, and need none for it."""
        if tensor is None or slot.spec.extent in ("column", "number"):
            return [0] * len(self._shape)
        strides = list(tensor.stride())
        if slot.spec.extent == "per_row":
            strides.insert(self._dim, 0)
        return strides


def _lead(tensors: dict[Slot, Tensor]) -> Tensor | None:
    """The first row operand that has a memory order: a stride of 0 says nothing."""
    return next((t for slot, t in tensors.items() if slot.spec.extent == "row" and 0 not in t.stride()), None)


def _kind(slot: Slot, tensor: Tensor | None) -> int:
    if tensor is None:
        return ABSENT if slot.written else IMMEDIATE
    return DTYPES[tensor.dtype].code
