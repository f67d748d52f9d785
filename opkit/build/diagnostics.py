"""Turn failed jobs into one readable error."""

import re
import subprocess
from collections.abc import Sequence

from opkit.build import host
from opkit.build.graph import Outcome
from opkit.build.ptx import MismatchError, mangled_symbol, missing_symbol
from opkit.build.sources import EXPORTS, GENERATED
from opkit.build.toolchain import tool_environment
from opkit.build.unit import INCLUDE_DIR
from opkit.errors import BuildError, ToolchainError

_MOST_LINES = 40
_EDG_PLACE = re.compile(r"^(\S.*?)\((\d+)\): (?=(?:catastrophic )?error|warning|note|remark)", re.MULTILINE)
_ERROR = re.compile(r"^(\S.*?:\d+)(?::\d+)?: (?:catastrophic |fatal )?error", re.MULTILINE)
# Lines about the snapshot's own files, which the user has never seen.
_NOISE = re.compile(
    r'^(?:.* from unit\.c(?:u|pp):\d+[:,]|.*in the compilation of "unit\.cu"\.|[Cc]ompilation termi.*)\n?', re.M
)
_EDG_WARNING = re.compile(r"^(?:\S.*:\d+: warning|Remark: The warnings).*\n(?:[ \t].*\n|\n)*", re.MULTILINE)
# The steps of a template backtrace. g++ prints them before their error, and NVIDIA's compilers after it.
_GCC_STEP = re.compile(
    r"(?P<file>\S.*?):(?P<line>\d+)(?::\d+)?: +(?:recursively )?required (?:from|by) .*"
    r"|\S.*?: +\[ skipping \d+ instantiation contexts.*"
    r"|\S.*?: In (?:instantiation|substitution) of .*"
)
_GCC_INCLUDE = re.compile(r"(?:In file included| +) from (?P<file>.*):(?P<line>\d+)[:,]")
_EDG_STEP = re.compile(
    r" +detected during:| +(?:detected during )?instantiation of .* at line (?P<line>\d+)(?: of (?P<file>.*))?"
    r"| +\[ \d+ instantiation contexts? not shown \]"
)


def explain(outcome: Outcome) -> BuildError:
    """The error for a job that failed."""
    unit = outcome.job.unit
    log = _NOISE.sub("", outcome.read("log"))
    if outcome.job.arch == "host":
        if error := _bad_export(outcome, log) or host.not_emulated(unit, log):
            return error
    else:
        # file:line is the form that editors and terminals link.
        log = _EDG_WARNING.sub("", _EDG_PLACE.sub(r"\1:\2: ", log))
        if re.search(r"(gcc|g\+\+): No such file|unsupported GNU version", log):
            return ToolchainError(f"nvcc needs a g++ that it supports. Install one, or use NVRTC.\n{log.strip()}")
    lines = _condensed(log) or ["the compiler ended with no message; it may have run out of memory"]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"... and {len(lines) - _MOST_LINES} more lines"]
    variant = f" (variant {unit.variant})" if unit.variant else ""
    return BuildError("\n".join([f"{unit.op} does not compile{variant}:", *lines]))


def _condensed(log: str) -> list[str]:
    """Each error once, with only the author's own steps of its backtrace. The rest would bury it in opkit's types."""
    reports: dict[str, tuple[list[str], list[str]]] = {"": ([], [])}  # by first line: the lines, and the steps
    lines, steps = reports[""]
    steps_of_next: list[str] = []
    for line in filter(None, log.splitlines()):
        if step := _GCC_STEP.fullmatch(line):
            steps_of_next += _authors_step(step)
        elif step := _GCC_INCLUDE.fullmatch(line):
            steps_of_next += _authors_step(step, "included")
        elif step := _EDG_STEP.fullmatch(line):
            steps += _authors_step(step)
        elif _ERROR.match(line):
            lines, steps, steps_of_next = [line], steps_of_next, []
            reports.setdefault(line, (lines, steps))
        else:
            lines.append(line)
    return [line for lines, steps in reports.values() for line in (*lines, *dict.fromkeys(steps))]


def _authors_step(step: re.Match[str], how: str = "required") -> list[str]:
    file = step["file"]
    if not file or file.startswith((str(INCLUDE_DIR), GENERATED, EXPORTS)):
        return []
    return [f"{file}:{step['line']}: note: {how} from here"]


def combine(failures: Sequence[BuildError]) -> BuildError:
    """One error for all failures, in which a mistake that many variants share appears once."""
    distinct: dict[str, BuildError] = {}
    for error in failures:
        distinct.setdefault(_mistake(error), error)
    errors = list(distinct.values())
    if len(errors) == 1:
        return errors[0]
    kinds = {type(error) for error in errors}
    return (kinds.pop() if len(kinds) == 1 else BuildError)("\n\n".join(map(str, errors)))


def _mistake(error: BuildError) -> str:
    # The wording differs between variants, as it quotes their types and symbols. The place does not.
    if isinstance(error, MismatchError):
        return error.place
    text = re.sub(r" \(variant \S+\):", ":", str(error), count=1)
    first = _ERROR.search(text)
    return text.partition("\n")[0] + first[1] if first else text


def _bad_export(outcome: Outcome, log: str) -> BuildError | None:
    # An error in op.cu itself can hide a kernel, so the first error must be the one among the exports.
    first = _ERROR.search(log)
    if not first or not first[1].startswith(EXPORTS):
        return None
    existing = _host_kernels(outcome)
    for entry in outcome.job.unit.entries:
        if entry.symbol not in existing and re.search(rf"'{re.escape(entry.symbol)}'", log):
            return missing_symbol(outcome.job.unit, entry, existing)
        if re.search(rf"\b{re.escape(entry.symbol)}\(.* with 'C' linkage", log):
            return mangled_symbol(outcome.job.unit, entry)
    return None


def _host_kernels(outcome: Outcome) -> set[str]:
    """The __global__ functions of a unit, found by preprocessing it, since macros stamp most of them out."""
    main = outcome.folder / outcome.job.main
    prelude, rest = main.read_text().split("\n", 1)
    main.write_text(f"{prelude}\n#undef __global__\n{rest}")
    command = [*outcome.job.commands[0], "-E", "-P"]
    subprocess.run(command, check=False, cwd=outcome.folder, env=tool_environment(), capture_output=True)
    if not (outcome.folder / "out.so").exists():
        return set()
    # __launch_bounds__ becomes an attribute, which may stand before the name.
    kernel = r"(?:__global__[^;{]*?\bvoid|\bvoid\s+__global__)\s+(?:__attribute__[^;{]*?\)\s+)?(\w+)\s*\("
    return set(re.findall(kernel, outcome.read("out.so")))
