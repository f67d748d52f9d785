"""What a custom op's cuda_kernel.py declares, and the compilations that follow from it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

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
            if (symbol := source.symbol(direction.upper())) not in self.parameters:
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
        return None

    def unit(self, dtype: torch.dtype, choices: Mapping[str, Choice], options: Sequence[object], name: str) -> Unit:
        source, variant = self._source, self.variants(dtype)[name]
        precision = abi.UNIFORM[dtype]
        entries = [
            Entry(
                entry_name(symbol, dtype),
                tuple(parameter.param(label, dtype) for label, parameter in parameters.items()),
                source.declared_at("KERNELS"),
            )
            for symbol, parameters in self.parameters.items()
            if variant.holds(symbol)
        ]
        omitted = [f"#define OPKIT_OMIT_{s} ~, OPKIT_OMITTED\n" for s in self.parameters if not variant.holds(s)]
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
        )


def entry_name(symbol: str, dtype: torch.dtype) -> str:
    return f"{symbol}_{DTYPES[dtype].name}"


def _is_declaration(item: tuple[object, object]) -> bool:
    symbol, parameters = item
    named = isinstance(symbol, str) and symbol.isascii() and symbol.isidentifier()
    return named and isinstance(parameters, Mapping) and all(isinstance(p, Parameter) for p in parameters.values())
