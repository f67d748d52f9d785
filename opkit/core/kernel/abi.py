"""How values reach a kernel: dtype variants, argument layouts, and the C++ that is generated to match them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from struct import Struct, calcsize
from typing import Any

import torch

from opkit.build.unit import Param
from opkit.core.declare.domains import Choice, Domain, Integers
from opkit.core.declare.dtypes import DTYPES, FLOATS, compute_dtype
from opkit.core.declare.layout import ALIGNMENT

_C_TYPES = {"f": "float", "d": "double", "q": "long long"}


@dataclass(frozen=True)
class Precision:
    """The dtypes that one build of a kernel handles."""

    suffix: str
    storage: torch.dtype | None  # None: each operand's dtype is given at run time
    real: torch.dtype

    @property
    def pack_width(self) -> int:
        return ALIGNMENT // self.storage.itemsize if self.storage else 4


MIXED = Precision("mixed", None, torch.float32)
MIXED_F64 = Precision("f64", None, torch.float64)
UNIFORM = {dtype: Precision(DTYPES[dtype].name, dtype, compute_dtype(dtype)) for dtype in FLOATS}


def precision_for(result: torch.dtype, operands: Iterable[torch.dtype]) -> Precision:
    if result == torch.float64:
        return MIXED_F64
    return UNIFORM[result] if all(dtype == result for dtype in operands) else MIXED


@dataclass(frozen=True)
class Record:
    """A C struct, as the codes of the `struct` module."""

    name: str
    codes: str

    @property
    def align(self) -> int:
        return max(calcsize(code) for code in re.findall("[a-zA-Z]", self.codes))

    @property
    def format(self) -> str:
        """With the padding that C puts at the end."""
        return self.codes + "x" * (-calcsize(self.codes) % self.align)

    @property
    def param(self) -> Param:
        return Param(self.name, "struct", calcsize(self.format), self.align)


def packer_for(formats: Sequence[tuple[str, int]]) -> Struct:
    """Lay out parameters, each a (format, alignment), as a launch expects them."""
    joined = ""
    for codes, align in formats:
        joined += "x" * (-calcsize(joined) % align) + codes
    return Struct(joined)


def scalar_codes(scalars: Mapping[str, Domain], real: torch.dtype) -> dict[str, str]:
    """The struct code of each scalar that is passed at run time. Choices are compiled in."""
    code = "d" if real == torch.float64 else "f"
    return {
        name: "q" if isinstance(domain, Integers) else code
        for name, domain in scalars.items()
        if not isinstance(domain, Choice)
    }


def scalars_record(codes: Mapping[str, str]) -> Record:
    return Record("scalars", "".join(codes.values()) or "x")


def scalars_struct(codes: Mapping[str, str]) -> str:
    """`Scalars` in C++. Its `pass` calls a function with some arguments and then the scalars, in order."""
    fields = "".join(f"  {_C_TYPES[code]} {name}_;\n" for name, code in codes.items())
    names = "".join(f", {name}_" for name in codes)
    return (
        f"struct Scalars {{\n{fields}"
        "  template <class F, class... A> OPKIT_INLINE auto pass(F function, A... leading) const {\n"
        f"    return function(leading...{names});\n"
        "  }\n"
        "};\n"
    )


def identifier(option: object) -> str:
    return re.sub(r"[^0-9A-Za-z]", "_", str(option))


def variant_name(precision: Precision, chosen: Iterable[object]) -> str:
    return "-".join([precision.suffix, *map(identifier, chosen)])


def prelude(precision: Precision, choices: Mapping[str, Choice], chosen: Sequence[Any], config: str) -> str:
    """The C++ that comes before op.cu: its dtypes, `variant::` constants, and a family's `config`."""
    variant = ""
    for (name, choice), value in zip(choices.items(), chosen, strict=True):
        if isinstance(value, str):
            for option in choice.options:
                variant += constants(**{f"{name}_{identifier(option)}": option == value})
        else:
            variant += constants(**{name: value})
    return (
        "#include <opkit/numerics.cuh>\n"
        f"#define OPKIT_SYMBOL(name) name##_{precision.suffix}\n"
        f"namespace variant {{\n{variant}}}\n"
        "namespace opkit::config {\n"
        f"using Storage = {DTYPES[precision.storage].cxx if precision.storage else 'void'};\n"
        f"using Real = {DTYPES[precision.real].cxx};\n"
        f"{config}}}\n"
    )


def constants(**values: int | bool) -> str:
    return "".join(f"constexpr {type(v).__name__} {name} = {str(v).lower()};\n" for name, v in values.items())
