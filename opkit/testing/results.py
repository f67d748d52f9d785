"""What the checks found. These fields are the format of `--json`: add, but do not rename."""

import json
import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from opkit.errors import UsageError

FORMAT = "opkit-check"
VERSION = 1
BACKENDS = ("reference", "emulator", "sanitized", "cuda")
EMULATED = ("emulator", "sanitized")
ARCHS = (75, 80, 86, 89, 90, 100, 120)  # backends/device.py describes them, but it imports torch

Status = Literal["passed", "failed", "skipped"]
Verdict = Literal["passed", "failed", "incomplete"]

_MOST_NAMES = 6
_WRONG_VALUE = re.compile(
    r"reached a result, ((?:the gradient of )?\w+)|((?:the gradient of )?\w+)(?:\[[\d, ]*\])? (?:is \S+, and|was not)"
)
_SOURCE_LINE = re.compile(r"^ *at (.*?:\d+)", re.MULTILINE)


def posed(backends: Iterable[str], arch: int | Sequence[int] | None) -> list[str]:
    """With "emulator:90" and its kin in place of the emulated backends, if any `arch` is given."""
    archs = [] if arch is None else list(arch) if isinstance(arch, list | tuple) else [arch]
    if wrong := [each for each in archs if type(each) is not int or each not in ARCHS]:
        raise UsageError(f"the emulator poses as {', '.join(map(str, ARCHS))}, not as {wrong[0]!r}")
    if archs and not set(backends := list(backends)) & set(EMULATED):
        raise UsageError(f"only the backends {' and '.join(EMULATED)} can pose as a GPU, and neither was chosen")
    suffixes = [f":{each}" for each in dict.fromkeys(archs)] or [""]
    return [backend + suffix for backend in backends for suffix in (suffixes if backend in EMULATED else [""])]


def unposed(backend: str) -> str:
    return backend.partition(":")[0]


@dataclass(frozen=True)
class Coverage:
    """What the check `coverage` did not reach. A line is "file:number", in the op's folder."""

    archs: list[int]  # that the emulator posed as
    unlaunched_variants: list[str]
    unreached_lines: list[str]
    unrepeated_loops: list[str]
    untried_sizes: list[str]  # at which a grid stops growing

    def __str__(self) -> str:
        gaps = {
            "variants that never launched": self.unlaunched_variants,
            "lines that never ran": _by_file(self.unreached_lines),
            "loops that never repeated": _by_file(self.unrepeated_loops),
            "a grid stops growing at a size too large to try": self.untried_sizes,
        }
        return "\n".join(f"{title}: {', '.join(items)}" for title, items in gaps.items() if items)


@dataclass(frozen=True)
class Result:
    """One check of one op on one backend."""

    op: str
    backend: str
    check: str
    status: Status
    message: str = ""  # what is wrong, or why it was skipped
    case: str = ""  # the smallest input that fails
    reproduce: str = ""  # lines of Python
    output: str = ""  # the last lines that a failed check printed
    launches: int = 0
    seconds: float = 0.0
    skipped_kernel: bool = False  # it was skipped since a kernel cannot run there, which leaves the op incomplete
    coverage: Coverage | None = None
    no_kernel: bool = False  # the op is a custom one with only a formula so far, which leaves it incomplete too

    @property
    def symptom(self) -> tuple[str, str]:
        """Failures that have the same wrong result, or fault at the same line, most likely come of one mistake."""
        if found := _WRONG_VALUE.search(self.message.partition("\n")[0]) or _SOURCE_LINE.search(self.message):
            return self.op, next(filter(None, found.groups()))
        return self.op, re.sub(r"\d+", "", self.message)

    def __str__(self) -> str:
        parts = [f"{self.status.upper()} {self.op}, backend {self.backend}, check {self.check}", _indent(self.message)]
        for title, text in (("smallest input", self.case), ("output", self.output), ("to reproduce", self.reproduce)):
            if text:
                parts.append(_indent(f"{title}:\n{_indent(text)}"))
        return "\n".join(filter(None, parts))


@dataclass(frozen=True)
class OpReport:
    name: str
    path: str
    results: list[Result]

    @property
    def kernel_backends(self) -> list[str]:
        """Where op.cu ran in a check that passed."""
        return list(dict.fromkeys(each.backend for each in self.results if each.status == "passed" and each.launches))

    @property
    def status(self) -> Verdict:
        if any(result.status == "failed" for result in self.results):
            return "failed"
        whole = self.kernel_backends and not any(result.skipped_kernel or result.no_kernel for result in self.results)
        return "passed" if whole else "incomplete"

    def __str__(self) -> str:
        checks = _tally(result.status for result in self.results)
        if self.status == "failed":
            return f"{self.name}: FAILED ({checks})"
        if self.status == "incomplete":
            why = "a kernel was skipped" if self.kernel_backends else "op.cu ran on no backend"
            if any(result.no_kernel for result in self.results):
                why = "it has no kernel yet"
            return f"{self.name}: INCOMPLETE, {why} ({checks})"
        return f"{self.name}: passed, op.cu ran on {', '.join(self.kernel_backends)} ({checks})"


@dataclass(frozen=True)
class Report:
    """True only if every op passed, so `assert report, report` is a whole test."""

    ops: list[OpReport]
    seed: int
    deep: bool
    seconds: float

    @property
    def results(self) -> list[Result]:
        return [result for op in self.ops for result in op.results]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.status == "failed"]

    @property
    def status(self) -> Verdict:
        statuses = {op.status for op in self.ops}
        return "failed" if "failed" in statuses else "passed" if statuses == {"passed"} else "incomplete"

    def __bool__(self) -> bool:
        return self.status == "passed"

    def __repr__(self) -> str:
        """Each mistake, what was skipped and why, what was not reached, and the ops that did not pass."""
        closing = [str(op) for op in self.ops if op.status != "passed"]
        closing.append(f"Ops: {_tally(op.status for op in self.ops)}, in {self.seconds:.1f} s with seed {self.seed}")
        return "\n\n".join(filter(None, [*self._mistakes(), self._skips(), self._gaps(), "\n".join(closing)]))

    def _mistakes(self) -> list[str]:
        alike = defaultdict(list)
        for failure in self.failures:
            alike[failure.symptom].append(failure)
        texts = []
        for first, *others in alike.values():
            names = ", ".join(f"{each.backend} {each.check}" for each in others)
            texts.append(f"{first}\n  also failed in this way: {names}" if others else str(first))
        return texts

    def _gaps(self) -> str:
        gaps = [(each, str(each.coverage)) for each in self.results if each.coverage]
        return "\n".join(f"Not reached on {each.backend} in {each.op}:\n{_indent(text)}" for each, text in gaps if text)

    def _skips(self) -> str:
        by_reason = defaultdict(list)
        for result in self.results:
            if result.status == "skipped":
                by_reason[result.message].append(result)
        lines = []
        for reason, results in by_reason.items():
            backends, ops = _names(each.backend for each in results), _names(each.op for each in results)
            lines.append(f"Skipped on {backends} for {ops}: {_names(each.check for each in results)}")
            lines.append(_indent(reason))
        return "\n".join(lines)

    def to_json(self) -> str:
        ops = [{"status": op.status, **asdict(op)} for op in self.ops]
        document = {"format": FORMAT, "version": VERSION, "status": self.status, **asdict(self), "ops": ops}
        return json.dumps(document, indent=1) + "\n"


def _indent(text: str) -> str:
    return textwrap.indent(text.rstrip(), "  ")


def _by_file(lines: Iterable[str]) -> list[str]:
    """As in "op.cu:3", "7-9", with the file named once."""
    runs: list[tuple[str, int, int]] = []
    for file, _, number in (line.rpartition(":") for line in lines):
        follows = runs and (runs[-1][0], runs[-1][2] + 1) == (file, int(number))
        runs.append((file, runs.pop()[1] if follows else int(number), int(number)))
    return [
        (f"{file}:" if index == 0 or runs[index - 1][0] != file else "")
        + (f"{first}-{last}" if last > first else str(last))
        for index, (file, first, last) in enumerate(runs)
    ]


def _tally(statuses: Iterable[str]) -> str:
    return ", ".join(f"{count} {status}" for status, count in Counter(statuses).items())


def _names(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - _MOST_NAMES
    return ", ".join(distinct[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")
