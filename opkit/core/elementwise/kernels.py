"""The entries that OPKIT_ELEMENTWISE stamps out, as Python sees them."""

from collections.abc import Sequence

from opkit.build.unit import Entry, Unit
from opkit.core.declare.declaration import Declaration
from opkit.core.kernel import abi

THREADS = 256
DENSE_THREADS = 128
DENSE_PACKS = 2  # 16-byte packs that a thread of the dense loop has in flight, per operand
MAX_AXES = 25  # torch's own limit on a GPU
MOST_TENSORS = 8  # the strides of more would not fit the 4 KB of kernel parameters

LOOPS = ("dense", "packed", "strided")


def symbol(op: Declaration, direction: str, loop: str, precision: abi.Precision) -> str:
    return f"{op.source.symbol(direction)}_{loop}_{precision.suffix}"


def layout_record(loop: str, slots: int) -> abi.Record:
    """`Dense` in dense.cuh, or `Tiled` in tiled.cuh. The build checks the sizes."""
    if loop == "dense":
        return abi.Record("layout", f"q{slots}i")
    return abi.Record("layout", f"{(1 + slots) * MAX_AXES + 1}q3i2I{2 * slots}i")


def make_unit(op: Declaration, gates: bool, precision: abi.Precision, options: Sequence[object]) -> Unit:
    codes = abi.scalar_codes(op.scalars, precision.real)
    config = abi.scalars_struct(codes) + abi.constants(
        tensors=len(op.tensors),
        saved=len(op.saves),
        gates=gates,
        threads=THREADS,
        dense_threads=DENSE_THREADS,
        dense_packs=DENSE_PACKS,
        max_axes=MAX_AXES,
    )
    entries = []
    for direction, slots in (("FORWARD", len(op.tensors) + 1), ("BACKWARD", 1 + len(op.saves) + len(op.tensors))):
        for loop in LOOPS:
            records = abi.Record("slots", f"{slots}Q"), abi.scalars_record(codes), layout_record(loop, slots)
            params = tuple(record.param for record in records)
            entries.append(Entry(symbol(op, direction, loop, precision), params, op.source.declared_at(direction)))
    return Unit(
        op=op.name,
        ptx=op.source.ptx,
        variant=abi.variant_name(precision, options),
        source=op.source.folder / "op.cu",
        prelude=abi.prelude(precision, op.choices, options, config),
        entries=tuple(entries),
    )
