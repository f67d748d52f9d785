"""How many reductions a row-wise op's passes make: as cuda_kernel.py says, or as a probe of op.cu counts them."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from opkit.build import Entry, Param, Target, Unit, build
from opkit.core.declare.declaration import Declaration
from opkit.core.folder.source import Source
from opkit.core.kernel import abi
from opkit.core.rowwise import kernels
from opkit.core.rowwise.passes import HELD, make_passes
from opkit.errors import FolderError

_MOST_COUNTED = 64


def written(source: Source) -> tuple[int, int] | None:
    if (reductions := getattr(source.cuda, "REDUCTIONS", None)) is None:
        return None
    if not (isinstance(reductions, tuple) and [type(n) for n in reductions] == [int, int] and min(reductions) >= 0):
        raise FolderError(
            f"{source.declared_at('REDUCTIONS')}: REDUCTIONS must say how many row reductions forward and "
            "backward make, as in `REDUCTIONS = 1, 1`; without it, opkit counts them"
        )
    return reductions


def probe(op: Declaration, options: Sequence[object]) -> Unit:
    """op.cu, compiled with the Row of counting.cuh."""
    precision, pointers = abi.UNIFORM[torch.float32], (Param("values", "int", 8, 8), Param("unknown", "int", 8, 8))
    usual = kernels.make_unit(op, make_passes(op, (0, 0)), precision, HELD[0], False, options)
    limit = f"namespace opkit::config {{\n{abi.constants(most_counted=_MOST_COUNTED)}}}\n"
    return replace(
        usual,
        variant=abi.variant_name(precision, ("count", *options)),
        prelude=f"{usual.prelude}{limit}#include <opkit/rowwise/counting.cuh>\n",
        entries=tuple(
            Entry(kernels.symbol(op, direction, precision), pointers, op.source.declared_at(direction))
            for direction in op.directions
        ),
        exact_arch=str(usual.min_arch),  # it is only read, so one build serves every GPU
    )


def counted(op: Declaration, options: Sequence[object]) -> list[int]:
    ptx, counts = build([probe(op, options)], Target())[0].path.read_text(errors="replace"), []
    for index, direction in enumerate(op.directions):
        found = set(re.findall(rf"// opkit reductions {index} (\d+)", ptx))
        if len(found) != 1:
            raise FolderError(
                f"{op.source.folder / 'op.cu'}: opkit cannot count the row reductions of {direction.lower()}. None "
                f"may depend on a condition. If none does, or there are more than {_MOST_COUNTED}, write the counts "
                "in cuda_kernel.py, as in `REDUCTIONS = 1, 1`"
            )
        counts.append(int(found.pop()))
    return counts
