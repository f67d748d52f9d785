"""Read the kernels out of PTX text, and hold them to what cuda_kernel.py declares."""

import re
from collections.abc import Collection

from opkit.build.target import Version
from opkit.build.unit import Entry, Unit
from opkit.errors import BuildError

# Each kernel's parameters, as (kind, size, alignment). The kind is "int", "float", or "bytes" where PTX does not tell.
# A kernel that `instantiation` asked for is listed a second time, as "symbol=mangled name".
Kernels = dict[str, list[tuple[str, int, int]]]

_ENTRY = re.compile(r"^[ \t]*(?:\.\w+\s+)?\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?", re.MULTILINE)
_PARAM = re.compile(r"\.param\s+(?:\.align\s+(\d+)\s+)?\.([usfb])(\d+)[^,\[]*(?:\[(\d+)\])?")
_POINTER = "opkit_entry_"
_POINTER_LINE = re.compile(rf"^.*\b{_POINTER}(\w+) = (?:generic\()?([\w$]+)\)?;$", re.MULTILINE)
_KINDS = {"u": "int", "s": "int", "f": "float", "b": "bytes"}


class MismatchError(BuildError):
    """A kernel is not as declared. `place` is the same for every variant that shows the one mistake."""

    def __init__(self, message: str, place: str = "") -> None:
        super().__init__(message)
        self.place = place


def instantiation(entry: Entry) -> str:
    """C++ that has the compiler emit the kernel `entry.name`, and tell its mangled name. nvcc has no other way."""
    return f'extern "C" {{ __device__ auto {_POINTER}{entry.symbol} = &{entry.name}; }}\n'


def without_pointers(ptx: bytes) -> bytes:
    """Only `parse_kernels` needs the variables of `instantiation`, so they become comments."""
    return re.sub(_POINTER_LINE.pattern.encode(), rb"// \g<0>", ptx, flags=re.MULTILINE)


def parse_kernels(ptx: str) -> Kernels:
    kernels = {
        name: [
            (_KINDS[letter], int(bits) // 8 * int(count or 1), int(align or int(bits) // 8))
            for align, letter, bits, count in _PARAM.findall(params)
        ]
        for name, params in _ENTRY.findall(ptx)
    }
    pointers = _POINTER_LINE.findall(ptx) if _POINTER in ptx else []
    return kernels | {f"{symbol}={name}": kernels[name] for symbol, name in pointers if name in kernels}


def ptx_version(ptx: str) -> Version:
    found = re.search(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)
    if not found:
        raise ValueError("the PTX has no .version")
    return int(found[1]), int(found[2])


def driver_needed(version: Version) -> Version:
    """The CUDA version of the first driver that loads this PTX version."""
    major, minor = version
    return major + 4, minor + 1 if major == 8 and minor >= 6 else minor  # CUDA 12.5 and 12.6 share PTX 8.5


def check_entries(unit: Unit, kernels: Kernels) -> dict[str, str]:
    """Returns the name in the PTX of each entry that has another than its symbol."""
    mangled = {}
    for entry in unit.entries:
        name = shown = entry.symbol
        if name not in kernels:
            name = mangled[entry.symbol] = _other_name(unit, entry, kernels)
            shown = entry.name
        if problem := _params_problem(entry, kernels[name]):
            raise _mismatch(unit, entry, f"{shown} in {unit.source} {problem}")
    return mangled


def _other_name(unit: Unit, entry: Entry, kernels: Collection[str]) -> str:
    found = [name.partition("=")[2] for name in kernels if name.startswith(f"{entry.symbol}=")]
    if entry.name.isidentifier():  # extern "C", C++, static or in an unnamed namespace, but no template
        part = f"{len(entry.name)}{entry.name}"
        plain = re.compile(rf"{entry.name}$|_ZL?{part}(?!I)|_ZN\d+_GLOBAL__N_\w*{part}E")
        found = list(filter(plain.match, kernels))
    if len(found) > 1:
        raise _mismatch(unit, entry, f"{unit.source} has {len(found)} kernels named {entry.name}. Rename all but one.")
    if not found:
        raise missing_symbol(unit, entry, [name for name in kernels if "=" not in name])
    return found[0]


def missing_symbol(unit: Unit, entry: Entry, existing: Collection[str]) -> MismatchError:
    mangled = f"{len(entry.symbol)}{entry.symbol}"
    if any(name.startswith("_Z") and mangled in name for name in existing):
        return mangled_symbol(unit, entry)
    if entry.name and not entry.name.isidentifier():
        return _mismatch(unit, entry, f"{entry.name} in {unit.source} is not a __global__ function")
    others = f"Its kernels are: {', '.join(sorted(existing))}" if existing else "It has no __global__ function."
    if entry.name:
        others += (
            f'\nName a template with its arguments, as in "{entry.name}<float>", and any kernel with its namespace.'
        )
    return _mismatch(unit, entry, f"{unit.source} has no kernel named {entry.symbol}. {others}")


def mangled_symbol(unit: Unit, entry: Entry) -> MismatchError:
    return _mismatch(unit, entry, f'{entry.symbol} has a C++ name in {unit.source}. Declare it extern "C".')


def _mismatch(unit: Unit, entry: Entry, problem: str) -> MismatchError:
    where = entry.declared_at or unit.op
    return MismatchError(f"{where}: {problem}", place=f"{unit.source} {where}")


def _params_problem(entry: Entry, actual: list[tuple[str, int, int]]) -> str | None:
    if len(actual) != len(entry.params):
        names = ", ".join(param.name for param in entry.params)
        return f"takes {len(actual)} parameters, but is declared with {len(entry.params)} ({names})"
    end = 0
    for number, (param, (kind, size, align)) in enumerate(zip(entry.params, actual, strict=True), start=1):
        which = f"parameter {number} ({param.name})"
        if size != param.size or {kind, param.kind} == {"int", "float"}:
            return f"takes {_describe(kind, size)} as {which}, which is declared as {_describe(param.kind, param.size)}"
        if -end % align != -end % param.align:
            return f"aligns {which} to {align} bytes, but it is declared with an alignment of {param.align}"
        end += -end % align + size
    return None


def _describe(kind: str, size: int) -> str:
    if (kind, size) == ("int", 8):
        return "int64 or a pointer"
    return f"{kind}{8 * size}" if kind in ("int", "float") else f"{size} bytes"
