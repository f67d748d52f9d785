"""The plain data that describes one compilation."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

INCLUDE_DIR = Path(__file__).resolve().parent.parent / "include"

# Raise this when the arguments that Python packs for an unchanged op.cu change their meaning.
KERNEL_ABI = 1


@dataclass(frozen=True)
class Param:
    """One kernel parameter as the machine sees it. A pointer is an 8-byte "int"."""

    name: str
    kind: Literal["int", "float", "struct"]
    size: int
    align: int


@dataclass(frozen=True)
class Entry:
    """A kernel that the compiled unit must hold, by default as an `extern "C"` function named `symbol`."""

    symbol: str
    params: tuple[Param, ...]
    declared_at: str = ""  # "path:line" of the declaration, for errors
    name: str = ""  # its C++ name, such as "scale<float, 128>", for a kernel that may have no such symbol


@dataclass(frozen=True)
class Unit:
    """One variant of one op.cu. It compiles to one PTX file."""

    op: str
    ptx: str  # PTX from cuda_kernel.py
    variant: str  # such as "bf16-tanh"; safe in a file name
    source: Path
    prelude: str  # generated C++ that is compiled before the source
    entries: tuple[Entry, ...]
    min_arch: int = 75
    exact_arch: str | None = None  # such as "90a": the only target that this variant builds for
    text: str | None = None  # a generated source, which is compiled in place of the file
    epilogue: str = ""  # generated C++ that is compiled after the source

    @property
    def stem(self) -> str:
        return f"{self.ptx}-{self.variant}" if self.variant else self.ptx


@dataclass(frozen=True)
class Artifact:
    """A built unit: a .ptx or .cubin file in the cache, whose name holds the hash of its content."""

    unit: Unit
    path: Path
    arch: str  # such as "80" or "90a"
    fresh: bool  # compiled by this call, rather than found in the cache or prebuilt
    source_hash: str = ""  # of the text that was compiled, wherever it lay
    mangled: Mapping[str, str] = field(
        default_factory=dict, compare=False
    )  # the file's name for a symbol, if it differs
