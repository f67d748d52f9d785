"""What a custom op's cuda_kernel.py declares, and the compilations that follow from it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from opkit.build.cache import digest
from opkit.build.ptx import instantiation
from opkit.build.unit import Entry, Unit
from opkit.core.custom.parameters import Parameter
from opkit.core.declare.domains import Choice
from opkit.core.declare.dtypes import DTYPES
from opkit.core.folder.source import Source, is_op_name
from opkit.core.kernel import abi
from opkit.errors import FolderError


@dataclass(frozen=True)
class Variant:
    """One compilation of op.cu, for each dtype and each combination of `one_of` options."""

    name: str
    constants: Mapping[str, int | bool] = field(default_factory=dict)  # each becomes a `variant::` constexpr
    kernels: Sequence[str] | None = None  # the symbols in it; by default all
    min_arch: int = 75
    exact_arch: str | None = None  # such as "90a": the only target that it builds for
    in_default_build: bool = True  # else `opkit build` leaves it to its first launch
    sizes: Mapping[str, int] = field(default_factory=dict)  # of some axes, with which `opkit check` reaches it

    def runs_on(self, arch: int) -> bool:
        return self.min_arch <= arch and self.exact_arch in (None, f"{arch}a")

    def holds(self, symbol: str) -> bool:
        return self.kernels is None or symbol in self.kernels


class Kernels:
    """`directions` holds "forward", and "backward" unless another op does that."""

    def __init__(self, source: Source, directions: Sequence[str]) -> None:
        self._source = source
        self.parameters: Mapping[str, Mapping[str, Parameter]] = getattr(source.cuda, "KERNELS", {})
        if not isinstance(self.parameters, Mapping) or not all(map(_is_declaration, self.parameters.items())):
            raise self._error("KERNELS", 'KERNELS must map each symbol to its parameters, as in {"x": view(2)}')
        for direction in directions:
            symbol = getattr(source.cuda, direction.upper(), None)
            if (symbol if _is_kernel_name(symbol) else source.symbol(direction.upper())) not in self.parameters:
                raise self._error("KERNELS", f"KERNELS does not declare {symbol}, the {direction.upper()} kernel")
            if not callable(getattr(source.cuda, direction, None)):
                raise FolderError(f"{source.cuda.__file__} does not define {direction}(gpu, t)")
        self._variants: dict[torch.dtype, dict[str, Variant]] = {}

    def _error(self, start_of_line: str, problem: str) -> FolderError:
        return FolderError(f"{self._source.declared_at(start_of_line)}: {problem}")

    def variants(self, dtype: torch.dtype) -> dict[str, Variant]:
        if dtype not in self._variants:
            declared = getattr(self._source.cuda, "variants", None)
            listed = list(declared(dtype)) if declared else [Variant("")]
            for index, variant in enumerate(listed):
                if problem := self._problem(variant, listed[:index]):
                    raise self._error("def variants", problem)
            self._variants[dtype] = {variant.name: variant for variant in listed}
        return self._variants[dtype]

    def _problem(self, variant: object, earlier: Sequence[Variant]) -> str | None:
        if not isinstance(variant, Variant):
            return f"variants() must list Variant objects, not {variant!r}"
        if not re.fullmatch(r"[\w-]*", variant.name, re.ASCII) or any(variant.name == other.name for other in earlier):
            return f"each variant needs its own name, of letters, digits, _ and -, not {variant.name!r}"
        if unknown := set(variant.kernels or ()) - set(self.parameters):
            return f"the variant {variant.name} names {sorted(unknown)}, which KERNELS does not declare"
        if not all(is_op_name(name) and type(value) in (int, bool) for name, value in variant.constants.items()):
            return f"the constants of the variant {variant.name} must be named integers or bools"
        sizes = variant.sizes
        if not isinstance(sizes, Mapping) or not all(type(size) is int and size > 0 for size in sizes.values()):
            return f"the sizes of the variant {variant.name} must map axes to positive integers, not {sizes!r}"
        return None

    def unit(self, dtype: torch.dtype, choices: Mapping[str, Choice], options: Sequence[object], name: str) -> Unit:
        source, variant = self._source, self.variants(dtype)[name]
        precision = abi.UNIFORM[dtype]
        entries = [
            Entry(
                entry_name(symbol, dtype),
                tuple(parameter.param(label, dtype) for label, parameter in parameters.items()),
                source.declared_at("KERNELS"),
                symbol,
            )
            for symbol, parameters in self.parameters.items()
            if variant.holds(symbol)
        ]
        left_out = [symbol for symbol in self.parameters if symbol.isidentifier() and not variant.holds(symbol)]
        omitted = [f"#define OPKIT_OMIT_{symbol} ~, OPKIT_OMITTED\n" for symbol in left_out]
        constants = f"namespace variant {{\n{abi.constants(**variant.constants)}}}\n"
        constants += "".join(f"#define OPKIT_VARIANT_{key} {int(value)}\n" for key, value in variant.constants.items())
        return Unit(
            op=source.name,
            ptx=source.ptx,
            variant="-".join(filter(None, [abi.variant_name(precision, options), name])),
            source=source.folder / "op.cu",
            prelude="".join([abi.prelude(precision, choices, options, ""), constants, *omitted]),
            entries=tuple(entries),
            min_arch=variant.min_arch,
            exact_arch=variant.exact_arch,
            epilogue=self._epilogue([entry for entry in entries if not entry.name.isidentifier()]),
        )

    def _epilogue(self, entries: Sequence[Entry]) -> str:
        """Instantiates the kernels that C++ expressions name. An error in one points at its line of cuda_kernel.py."""
        if not entries:
            return ""
        text = "#include <opkit/cuda_types.cuh>\n" if any("CudaStorage" in entry.name for entry in entries) else ""
        text += "namespace opkit_entries {\nnamespace config = opkit::config;\n"
        for entry in entries:
            spelt_at = self._source.declared_at(f"(?=.*{re.escape(entry.name)})")
            path, _, line = (spelt_at if spelt_at[-1].isdigit() else entry.declared_at).rpartition(":")
            text += f"#line {line if line.isdigit() else 1} {json.dumps(path or line, ensure_ascii=False)}\n"
            text += instantiation(entry)
        return text + "}\n"


def entry_name(symbol: str, dtype: torch.dtype) -> str:
    if not symbol.isidentifier():  # the digest keeps "f<1>" and "f<-1>" apart
        symbol = "_".join([*re.findall(r"\w+", symbol), digest(symbol)[:6]])
    return f"{symbol}_{DTYPES[dtype].name}"


def _is_kernel_name(name: object) -> bool:
    """An identifier, with any namespaces and template arguments."""
    pattern = r"(::)?([A-Za-z_]\w*::)*[A-Za-z_]\w*(<[^\n;{}#]*>)?"
    return isinstance(name, str) and name.isascii() and re.fullmatch(pattern, name) is not None


def _is_declaration(item: tuple[object, object]) -> bool:
    symbol, parameters = item
    named = _is_kernel_name(symbol)
    return named and isinstance(parameters, Mapping) and all(isinstance(p, Parameter) for p in parameters.values())
