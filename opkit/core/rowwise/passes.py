"""What the forward and backward kernels of a row-wise op read and write, and the registers that this leaves them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, auto

from opkit.core.declare.declaration import Declaration
from opkit.core.declare.tensors import TensorSpec

HELD = ("held4", "held3")  # for widths that are powers of two, and three times that
LOOPS = (*HELD, "single", "streamed", "across")
ACROSS_THREADS = 256
SHORT_TURNS = 8  # the rows that one thread takes in turn, where they are short and lie along a leading axis


class Group(IntEnum):
    """A pass's slots lie in this order, which row.cuh relies on."""

    ROW_READ = auto()
    COLUMN_READ = auto()
    ROW_WRITE = auto()
    COLUMN_SUM = auto()
    PER_ROW = auto()


@dataclass(frozen=True)
class Slot:
    name: str
    spec: TensorSpec
    written: bool
    position: int  # among the pass's reads, or among its writes
    statistic: bool = False
    may_be_absent: bool = False
    when_absent: float = 0

    @property
    def group(self) -> Group:
        if self.spec.extent == "row":
            return Group.ROW_WRITE if self.written else Group.ROW_READ
        if self.spec.extent == "column":
            return Group.COLUMN_SUM if self.written else Group.COLUMN_READ
        return Group.PER_ROW


@dataclass(frozen=True)
class Pass:
    """Forward or backward."""

    direction: str
    slots: tuple[Slot, ...]
    reductions: int

    def slots_in(self, *groups: Group) -> list[Slot]:
        return [slot for slot in self.slots if slot.group in groups]

    @property
    def row_reads(self) -> int:
        return len(self.slots_in(Group.ROW_READ))

    @property
    def column_reads(self) -> int:
        return len(self.slots_in(Group.COLUMN_READ))

    @property
    def row_writes(self) -> int:
        return len(self.slots_in(Group.ROW_WRITE))

    @property
    def column_sums(self) -> int:
        return len(self.slots_in(Group.COLUMN_SUM))

    @property
    def reads_twice(self) -> bool:
        return self.reductions + (self.row_writes + self.column_sums > 0) > 1

    def packs(self, loop: str) -> int:
        """Packs a thread of each row that it reads. A column sum takes a register for each value in them."""
        if loop == "held3":
            return 3
        if loop == "single":
            return 32 if self.row_reads < 2 and not self.column_sums else 16
        if loop == "streamed":  # seven are the most that leave 1,024 threads their registers
            return 7 if self.row_reads < 2 and not (self.column_reads or self.column_sums) else 2
        return 2 if self.column_sums or self.row_reads > 2 else 4

    def launch_bounds(self, loop: str) -> tuple[int, int]:
        """The most threads in a block, and how many such blocks must fit a multiprocessor: this sets the registers."""
        if loop == "across":
            return ACROSS_THREADS, 4
        if loop == "single":
            return 384 if self.column_sums > 2 else 512 if self.column_sums or self.column_reads else 640, 1
        if self.column_sums:
            sums = self.column_sums * self.packs(loop) + (loop == "streamed")
            return 768 if sums <= 4 else 512 if sums <= 7 else 384, 1
        return 1024 if self.row_reads < 2 or (self.row_reads == 2 and not self.column_reads) else 512, 1


def make_passes(op: Declaration, reductions: Sequence[int]) -> tuple[Pass, ...]:
    """Forward, and backward if the op has one."""
    specs = op.specs

    def slots(names: Sequence[str], written: bool, start: int = 0, gradient: bool = False) -> list[Slot]:
        return [
            Slot(
                f"grad_{name}" if gradient else name,
                specs[name],
                written,
                position,
                statistic=name in op.statistics,
                may_be_absent=len(op.outputs) > 1 if gradient else specs[name].optional,
                when_absent=0 if gradient or written else specs[name].default or 0,
            )
            for position, name in enumerate(names, start)
            if specs[name].differentiable or not gradient
        ]

    forward = slots(list(op.tensors), False) + slots([*op.outputs, *op.statistics], True)
    backward = [
        *slots(list(op.outputs), False, gradient=True),
        *slots([*op.saves, *op.statistics], False, start=len(op.outputs)),
        *slots(list(op.tensors), True, gradient=True),
    ]
    return tuple(
        Pass(direction, tuple(sorted(listed, key=lambda slot: slot.group)), count)
        for direction, listed, count in zip(op.directions, (forward, backward), reductions, strict=False)
    )
