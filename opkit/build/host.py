"""How an op.cu is compiled for the emulator, and what the host compiler's errors mean."""

import re
import shutil
from pathlib import Path

from opkit.build.unit import INCLUDE_DIR, Unit
from opkit.errors import BuildError, NotEmulatedError, ToolchainError

EMULATOR_DIR = INCLUDE_DIR / "opkit" / "emulator"

# Searched after INCLUDE_DIR and the op's folder. Not -I flags: only headers found this way enter the cache key.
INCLUDE_DIRS = (EMULATOR_DIR / "shims",)

PREAMBLE = "#include <opkit/emulator/cuda.h>\n"

SANITIZER_FIX = "Install g++'s sanitizer libraries (apt install g++, or dnf install libasan libubsan)."

# g++ says "declared void" before it names the unknown type of a parameter.
_FIRST_ERROR = re.compile(r"^(\S.*?):(\d+)(?::\d+)?: (?:fatal )?error: (?!.*declared void)(.*)", re.MULTILINE)
_MISSING_HEADER = re.compile(r"(\S+): No such file")
_UNKNOWN_NAME = re.compile(
    r"'(\w+)' (?:was not declared|has not been declared|does not name a type|is not a namespace-name)"
    r"|no arguments to '(\w+)'"
)
_CUDA_HEADER = re.compile(
    r"(cuda|cub|thrust|cooperative_groups|cutlass|cute|nv|crt)/.*"
    r"|(cuda\w*|cooperative_groups|mma|curand\w*|cuComplex|math_constants|(device|vector|sm|builtin)_\w+)\.h"
)
# Whole names where there are few, so that a misspelt one stays an ordinary compile error.
_CUDA_NAME = re.compile(
    r"""(__)?(nv_)?(half|bfloat16)2?(_raw)? | __nv_\w+ | __(half|bfloat16)2\w+ | __\w+2(half|bfloat16)\w*
    | __h(add|sub|mul|div|fma|neg|abs|max|min)2?(_\w+)? | cooperative_groups | nvcuda | cuda[A-Z]\w+ | CUtensorMap
    | (tex|surf)(1D|2D|3D|Cubemap)\w* | __pipeline_\w+ | __cvta_\w+ | __is(Global|Shared|Constant|Local)
    | __cluster\w+ | __maxnreg__ | __managed__ | __nanosleep | __brkpt | clock(64)? | malloc | free
    | __[fd](add|sub|mul|div|rcp|sqrt)_r[zud] | __fmaf?_(ieee_r[nzud]|r[zud]) | __u?(int|ll)2(float|double)_r[zud]
    | __dp[24]a(_lo|_hi)? | __u?(mul24|sad|r?hadd) | __fns | __funnelshift_[lr]c
    | __v(abs|add|avg|cmp|hadd|max|min|neg|sad|set|sub|i)\w+
    | (erfinv|erfcinv|erfcx|normcdfinv|cyl_bessel_i[01]|[jy]n|rhypot|r?norm([34]d)?|remquo|scalbln)f?""",
    re.VERBOSE,
)

# A check spends far longer compiling its variants than running them. -Og inlines enough to keep the code small, and
# the rest turns off the costly work that it still does on machine instructions.
_QUICK_TO_COMPILE = (
    *("-Og", "-pipe", "-fno-forward-propagate", "-fno-cprop-registers", "-fno-dce", "-fno-dse", "-fno-shrink-wrap"),
    *("-fno-reorder-blocks", "-fno-compare-elim", "-fno-combine-stack-adjustments", "-fno-split-wide-types"),
    *("-fira-region=one", "-fno-ira-share-spill-slots", "--param=ira-max-conflict-table-size=0"),
    *("--param=max-combine-insns=2", "--param=max-cse-path-length=1"),
)


def is_runtime(unit: Unit) -> bool:
    return unit.source.parent == EMULATOR_DIR


def flags(unit: Unit, checked: bool) -> list[str]:
    optimisation = ("-O2",) if is_runtime(unit) else _QUICK_TO_COMPILE  # it is built once, and runs in every launch
    # Never -ffast-math: loading a library linked with it changes the arithmetic of the whole process.
    common = ["-std=c++17", *optimisation, "-shared", "-fPIC", "-fno-exceptions", "-fno-threadsafe-statics"]
    common += ["-nostdinc++", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno"]
    # ASan guards only variables that no other library could share, which leaves out a template's __shared__.
    common += ["-fwhole-program", "-fvisibility=hidden"]
    # Else g++ decides that a __shared__ which is never written holds zeros, not poison.
    common += ["-fno-ipa-reference-addressable"]
    common += ["-lrt"]  # the runtime's timer, before glibc 2.34
    common += ["-ftrack-macro-expansion=0"]  # an error names the line of op.cu, not of the macro that it uses
    if shutil.which("ld.gold"):  # it reads the system's libraries in a third of the time
        common += ["-fuse-ld=gold"]
    sanitizers = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fno-omit-frame-pointer"]
    # These take much of the compile time, and find little that ASan does not.
    sanitizers += ["-fno-sanitize=vptr,pointer-overflow,object-size", "-fno-sanitize-address-use-after-scope"]
    # The code for a second stack, which checked mode never turns on.
    sanitizers += ["--param=asan-use-after-return=0"]
    return common + sanitizers if checked else common


def exports(unit: Unit) -> str:
    """The text that follows op.cu."""
    return "".join(f"OPKIT_EXPORT({entry.symbol})\n" for entry in unit.entries)


def not_emulated(unit: Unit, log: str) -> BuildError | None:
    """The error for a failed compilation, if the cause is a gap in the emulator and not a mistake in op.cu."""
    if re.search(r"cannot find \S*(asan|ubsan)", log):
        return ToolchainError(f"a checked build needs libasan and libubsan. {SANITIZER_FIX}")
    # Later errors may only follow from the first.
    first = _FIRST_ERROR.search(log)
    if first and (thing := _lacking(first[3], _source_line(first[1], int(first[2])))):
        return NotEmulatedError(f"{first[1]}:{first[2]}: {unit.op} uses {thing}, which the emulator cannot run")
    return None


def _lacking(error: str, line: str) -> str | None:
    if error == "inline PTX":
        return error
    if re.search(r"\bextern\b[^;(]*\b__shared__|__shared__\s+extern\b", line):
        return "extern __shared__ (opkit::emulator::dynamic_shared() stands in for it)"
    if (header := _MISSING_HEADER.match(error)) and _CUDA_HEADER.fullmatch(header[1]):
        return f"<{header[1]}>"
    if (name := _UNKNOWN_NAME.search(error)) and _CUDA_NAME.fullmatch(name[1] or name[2]):
        return name[1] or name[2]
    return None


def _source_line(path: str, number: int) -> str:
    try:
        return Path(path).read_text(errors="replace").split("\n")[number - 1]
    except (OSError, IndexError):
        return ""
