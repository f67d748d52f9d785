"""Turn failed jobs into one readable error."""

import re
from collections.abc import Sequence

from opkit.build.graph import Outcome
from opkit.build.headers import install_command
from opkit.build.ptx import MismatchError
from opkit.build.sources import GENERATED
from opkit.build.unit import INCLUDE_DIR
from opkit.errors import BuildError, ToolchainError

_MOST_LINES = 40
_EDG_PLACE = re.compile(r"^(\S.*?)\((\d+)\): (?=(?:catastrophic )?error|warning|note|remark)", re.MULTILINE)
_ERROR = re.compile(r"^(\S.*?:\d+)(?::\d+)?: (?:catastrophic |fatal )?error", re.MULTILINE)
# Lines about the snapshot's own files, which the user has never seen.
_NOISE = re.compile(
    r'^(?:.* from unit\.cu:\d+[:,]|.*in the compilation of "unit\.cu"\.|[Cc]ompilation termi.*)\n?', re.M
)
_EDG_WARNING = re.compile(r"^(?:\S.*:\d+: warning|Remark: The warnings).*\n(?:[ \t].*\n|\n)*", re.MULTILINE)
# The steps of a backtrace. nvcc's preprocessor prints includes before their error; instantiations follow theirs.
_GCC_INCLUDE = re.compile(r"(?:In file included| +) from (?P<file>.*):(?P<line>\d+)[:,]")
_EDG_STEP = re.compile(
    r" +detected during:| +(?:detected during )?instantiation of .* at line (?P<line>\d+)(?: of (?P<file>.*))?"
    r"| +\[ \d+ instantiation contexts? not shown \]"
)
_MISSING_HEADER = re.compile(r'(?:cannot|could not) open source file "(.*?)"|fatal error: (\S+): No such file')
# What goes wrong when a kernel is brought in from elsewhere.
_HINTS = (
    (
        r'thrust/.* source file "tuple"',
        'this CUB is too old for NVRTC. Install a newer one with: pip install "nvidia-cuda-cccl-cu12==12.9.*"',
    ),
    (r'"half" is ambiguous', "CUDA and opkit both have a `half`. Write __half or opkit::half."),
    (
        r"(?:conversion|operator|constructor|operand types).*opkit::(?:half|bfloat16|config::Storage)",
        "opkit's 16-bit types have no arithmetic and no casts. Use opkit::widen and opkit::narrow, "
        "or config::CudaStorage from <opkit/cuda_types.cuh>, which is __half or __nv_bfloat16.",
    ),
    (
        r'identifier "(?:u?int\d+_t|INFINITY|NAN|M_[A-Z0-9_]+|(?:FLT|DBL|U?INT)_[A-Z]+)" is undefined',
        "NVRTC includes no header by itself. Add <cstdint>, <cmath>, <cfloat> or <climits>.",
    ),
    (
        r'source file "(?:torch/|ATen/|c10/|iostream|vector"|string")|"cuda(?:Stream_t|Error_t|Malloc)" is undefined',
        "op.cu holds only device code. Remove the host code and its headers, and launch from cuda_kernel.py.",
    ),
)


def explain(outcome: Outcome) -> BuildError:
    """The error for a job that failed."""
    unit = outcome.job.unit
    log = _NOISE.sub("", outcome.read("log"))
    # file:line is the form that editors and terminals link.
    log = _EDG_WARNING.sub("", _EDG_PLACE.sub(r"\1:\2: ", log))
    if re.search(r"(gcc|g\+\+): No such file|unsupported GNU version", log):
        return ToolchainError(f"nvcc needs a g++ that it supports. Install one, or use NVRTC.\n{log.strip()}")
    missing = _MISSING_HEADER.search(log)
    if missing and (command := install_command(missing[1] or missing[2], outcome.job.cuda)):
        header = missing[1] or missing[2]
        return ToolchainError(
            f"{unit.op} needs CUDA's header {header}, which was not found. Install it with: {command}"
        )
    lines = _condensed(log) or ["the compiler ended with no message; it may have run out of memory"]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"... and {len(lines) - _MOST_LINES} more lines"]
    lines += [f"hint: {hint}" for pattern, hint in _HINTS if re.search(pattern, log)]
    variant = f" (variant {unit.variant})" if unit.variant else ""
    return BuildError("\n".join([f"{unit.op} does not compile{variant}:", *lines]))


def _condensed(log: str) -> list[str]:
    """Each error once, with only the author's own steps of its backtrace. The rest would bury it in opkit's types."""
    reports: dict[str, tuple[list[str], list[str]]] = {"": ([], [])}  # by first line: the lines, and the steps
    lines, steps = reports[""]
    steps_of_next: list[str] = []
    for line in filter(None, log.splitlines()):
        if step := _GCC_INCLUDE.fullmatch(line):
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
    if not file or file.startswith((str(INCLUDE_DIR), GENERATED)):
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
