"""What the kernels that were launched have and have not run, in terms of the op's own files."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from opkit.backends.emulator.library import SKIPPED, TAKEN, Instruction, Kernel
from opkit.build import Unit
from opkit.core.op import Op
from opkit.errors import NotEmulatedError

_ENDS = ("ret", "exit", "trap")


class _Marks(NamedTuple):
    """The instructions of one kernel that stand for something in the op's files."""

    lines: dict[str, list[int]]  # those that a line, or a function that it calls, compiled to
    choices: dict[tuple[str, str], list[int]]  # branches and selections, by line and opcode
    loops: dict[str, list[tuple[int, int]]]  # each with the bit that says that it went back to the loop's top


class Ledger:
    """The compiler copies a line many times. It counts as reached if any copy, in any of `kernels`, has run."""

    def __init__(self, op: Op, kernels: Collection[Kernel]) -> None:
        self._name, self._folder, self._kernels = op.name, op.source.folder.resolve(), kernels
        self._marks, self._own = cache(self._find_marks), cache(self._own_place)

    def variants(self) -> set[str]:
        return {kernel.module.variant for kernel in self._kernels if kernel.module.op == self._name}

    def symbols(self) -> set[str]:
        return {kernel.symbol for kernel in self._kernels if kernel.module.op == self._name}

    def steps(self) -> int:
        return sum(kernel.steps.value for kernel in self._kernels)

    def progress(self) -> int:
        """Grows whenever any instruction does something new."""
        return sum(int.from_bytes(bytes(kernel.coverage)).bit_count() for kernel in self._kernels)

    def has_open_branches(self) -> bool:
        ways: dict[tuple[str, str], int] = defaultdict(int)
        for kernel in self._kernels:
            for choice, indices in self._marks(kernel).choices.items():
                for index in indices:
                    ways[choice] |= kernel.coverage[index]
        return any(way != TAKEN | SKIPPED for way in ways.values()) or bool(self.unrepeated_loops())

    def unrepeated_loops(self) -> list[str]:
        """Of those that were entered."""
        entered, repeated = set(), set()
        for kernel in self._kernels:
            for line, edges in self._marks(kernel).loops.items():
                entered |= {line} if any(kernel.coverage[index] for index, _ in edges) else set()
                repeated |= {line} if any(kernel.coverage[index] & bit for index, bit in edges) else set()
        return _in_order(entered - repeated)

    def unreached_lines(self, units: Iterable[Unit]) -> list[str]:
        """In the variants that launched, with those of their kernels that did not."""
        entries, kernels = {unit.variant: unit.entries for unit in units}, set(self._kernels)
        for module in {kernel.module for kernel in self._kernels}:
            for entry in entries.get(module.variant, ()) if module.op == self._name else ():
                with suppress(NotEmulatedError):  # it has no lines to list
                    kernels.add(module.kernel(entry.symbol))
        compiled, reached = set[str](), set[str]()
        for kernel in kernels:
            ran, lines = bytes(kernel.coverage), self._marks(kernel).lines
            compiled |= set(lines)
            reached |= {line for line in lines.keys() - reached if any(ran[index] & TAKEN for index in lines[line])}
        return _in_order(compiled - reached)

    def _own_place(self, place: str) -> str | None:
        path, _, number = place.rpartition(":")
        file = Path(os.path.realpath(path))
        return (
            f"{file.relative_to(self._folder)}:{number}" if file.is_relative_to(self._folder) and int(number) else None
        )

    def _find_marks(self, kernel: Kernel) -> _Marks:
        marks, code = _Marks(defaultdict(list), defaultdict(list), defaultdict(list)), kernel.instructions
        written_at = [self._own(instruction.lines[0]) if instruction.lines else None for instruction in code]
        for index, instruction in enumerate(code):
            selects = instruction.opcode.startswith("selp")
            for line in filter(None, map(self._own, instruction.lines)):
                marks.lines[line].append(index)
            if (own := written_at[index]) and (instruction.guarded or selects):
                marks.choices[own, instruction.opcode].append(index)
        for index, bit in _back_edges(code) if any(written_at) else ():
            if own := written_at[index]:
                marks.loops[own].append((index, bit))
        return marks


def _ways_on(code: Sequence[Instruction], index: int) -> Iterator[tuple[int, int]]:
    """Each instruction that may come next, with the bit of coverage that says that it did."""
    instruction = code[index]
    jumps = instruction.target >= 0 and instruction.opcode.startswith("bra")
    if jumps:
        yield instruction.target, TAKEN
    if not (jumps or instruction.opcode.startswith(_ENDS)):
        yield index + 1, TAKEN | SKIPPED
    elif instruction.guarded:
        yield index + 1, SKIPPED


def _back_edges(code: Sequence[Instruction]) -> Iterator[tuple[int, int]]:
    """By a depth-first walk: NVRTC's blocks are not in flow order, so not every jump upwards closes a loop."""
    seen, path = {0}, {0: _ways_on(code, 0)}
    while path:
        index = next(reversed(path))
        following, bit = next(path[index], (None, 0))
        if following is None:
            del path[index]
        elif following in path:
            yield index, bit
        elif following not in seen and following < len(code):
            seen.add(following)
            path[following] = _ways_on(code, following)


def _in_order(places: Iterable[str]) -> list[str]:
    return sorted(places, key=lambda place: (place.rpartition(":")[0], int(place.rpartition(":")[2])))
