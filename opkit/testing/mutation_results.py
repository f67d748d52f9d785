"""What became of an op's mutants. These fields are the format of `--mutate --json`: add, but do not rename."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from opkit.testing.results import OpReport, Report, Verdict

FORMAT = "opkit-mutate"
VERSION = 1

Fate = Literal["caught", "survived", "uncompiled", "unchanged"]
TRIED: tuple[Fate, ...] = ("caught", "survived")  # the others say nothing about the checks

_WORDS = {"caught": "caught by", "survived": "SURVIVED", "uncompiled": "does not compile", "unchanged": "same PTX"}


@dataclass(frozen=True)
class Mutant:
    """One small change of one file, and what the checks made of it."""

    op: str
    file: str
    line: int
    kind: str
    before: str
    after: str
    status: Fate
    caught_by: str = ""  # the backend and the check
    message: str = ""  # the first line of the check's failure, or the compiler's error
    seconds: float = 0.0

    def __str__(self) -> str:
        fate = f"{_WORDS[self.status]} {self.caught_by}".rstrip()
        return f"{self.op}: {Path(self.file).name}:{self.line}, {self.kind}: {fate}"


@dataclass(frozen=True)
class MutatedOp:
    original: OpReport  # unless this passed, there are no mutants
    possible: int  # the changes that were found, of which `mutants` are a sample
    mutants: list[Mutant]

    @property
    def status(self) -> Verdict:
        fates = {mutant.status for mutant in self.mutants}
        if self.original.status == "failed" or "survived" in fates:
            return "failed"
        return "passed" if "caught" in fates else "incomplete"

    def __str__(self) -> str:
        name, count = self.original.name, Counter(mutant.status for mutant in self.mutants)
        if self.original.status != "passed":
            return f"{name}: not mutated, because the unchanged op must pass first"
        if not self.possible:
            return f"{name}: INCOMPLETE, its folder's CUDA holds nothing to change"
        return (
            f"{name}: {count['caught']} caught, {count['survived']} survived. Of {self.possible} possible changes, "
            f"{count['uncompiled']} did not compile, {count['unchanged']} gave the same PTX "
            f"and {self.possible - len(self.mutants)} were not tried."
        )


@dataclass(frozen=True)
class MutationReport:
    """True only if every op passed unchanged, had mutants, and all of them were caught."""

    ops: list[MutatedOp]
    seed: int
    deep: bool
    seconds: float

    @property
    def mutants(self) -> list[Mutant]:
        return [mutant for op in self.ops for mutant in op.mutants]

    @property
    def survivors(self) -> list[Mutant]:
        return [mutant for mutant in self.mutants if mutant.status == "survived"]

    @property
    def status(self) -> Verdict:
        statuses = {op.status for op in self.ops}
        return "failed" if "failed" in statuses else "passed" if statuses == {"passed"} else "incomplete"

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __repr__(self) -> str:
        """Why an unchanged op did not pass, each survivor, and each op's counts."""
        parts = [
            f"SURVIVED {each.file}:{each.line} ({each.kind})\n  - {each.before}\n  + {each.after}"
            for each in sorted(self.survivors, key=lambda each: (each.file, each.line))
        ]
        if unfit := [op.original for op in self.ops if op.original.status != "passed"]:
            parts.insert(0, repr(Report(unfit, self.seed, self.deep, self.seconds)))
        closing = f"Survivors: {len(self.survivors)}, in {self.seconds:.1f} s with seed {self.seed}"
        return "\n\n".join([*parts, "\n".join([*map(str, self.ops), closing])])

    def to_json(self) -> str:
        ops = [
            {"name": op.original.name, "status": op.status, **asdict(op)}
            | {"original": {"status": op.original.status, **asdict(op.original)}}
            for op in self.ops
        ]
        document = {"format": FORMAT, "version": VERSION, "status": self.status, **asdict(self), "ops": ops}
        return json.dumps(document, indent=1) + "\n"
