"""The C++ that tells a family's loops what mod.py has fixed about each operand. See roles.cuh."""

from collections.abc import Iterable, Sequence

import torch

from opkit.core.declare.declaration import Declaration
from opkit.core.declare.dtypes import DTYPES, FLOATS
from opkit.core.declare.tensors import TensorSpec, allowed_dtypes
from opkit.core.kernel import abi


def role_of(op: Declaration, spec: TensorSpec) -> str:
    if spec.random:
        return spec.random.kind
    if spec.is_number:
        return "number"
    if not spec.is_floating:
        return "discrete"
    return "any_float" if spec.dtype is not None and op.family == "rowwise" and spec.extent == "per_row" else "tensor"


def needs_mixed(dtype: torch.dtype, own: torch.dtype, written: bool) -> bool:
    """Whether a tensor rules out the kernel for `own`, which holds all that it has loaded in that dtype."""
    return dtype != own if dtype in FLOATS else dtype.itemsize > 1 and not written


def function(name: str, op: Declaration, specs: Sequence[TensorSpec]) -> str:
    roles = [role_of(op, spec) for spec in specs]
    cases = "".join(f"k == {k} ? Role::{role} : " for k, role in enumerate(roles) if role != "tensor")
    return f"OPKIT_INLINE static constexpr Role {name}(int k) {{ return {cases}Role::tensor; }}\n"


def preamble(op: Declaration) -> str:
    """What comes before the prelude."""
    return f"#define OPKIT_HAS_BACKWARD {int(op.has_backward)}\n#include <opkit/roles.cuh>\n"


def config(op: Declaration, specs: Iterable[TensorSpec]) -> str:
    discrete = [spec for spec in specs if role_of(op, spec) == "discrete"]
    dtypes = dict.fromkeys(dtype for spec in discrete for dtype in allowed_dtypes(spec.dtype, torch.float32))
    entries = [(DTYPES[dtype], dtype.is_floating_point) for dtype in dtypes]
    body = ""
    for index, (entry, is_float) in enumerate(entries, 1):
        test = f"if (kind == Kind::{entry.name}) " if index < len(entries) else ""
        body += f"  {test}return use(static_cast<{entry.cxx if is_float else f'Whole<{entry.cxx}>'}*>(data));\n"
    typed = f"template <class Use> OPKIT_INLINE void discrete(Kind kind, void* data, Use use) {{\n{body}}}\n"
    return typed + abi.constants(is_random=op.is_random, mutates=bool(op.mutates))
