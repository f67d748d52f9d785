"""The entries that OPKIT_ELEMENTWISE stamps out, as Python sees them."""

from collections.abc import Sequence

from opkit.build.unit import Entry, Unit
from opkit.core.declare.declaration import Declaration
from opkit.core.kernel import abi

THREADS = 256
DENSE_THREADS = 128
DENSE_PACKS = 2  # 16-byte packs that a thread of the dense loop has in flight, per operand

# Kernel parameters hold a stride for each operand on each axis, so a kernel with many operands takes fewer axes.
_PARAMETER_BYTES = 4096
_AXES = range(25, 7, -1)  # from torch's own limit on a GPU, down to the fewest that an op may be left with
SPARE_SCALARS = 24  # there is always room for this many

LOOPS = ("dense", "packed", "strided")
_SEVERAL = "#include <opkit/elementwise/several.cuh>\n"


def symbol(op: Declaration, direction: str, loop: str, precision: abi.Precision) -> str:
    return f"{op.source.symbol(direction)}_{loop}_{precision.suffix}"


def fits(inputs: int, outputs: int, scalars: int = 0) -> bool:
    """Whether an op with this many tensors can have kernels, with all of its inputs saved."""
    return _axes_that_fit(outputs + 2 * inputs, scalars) > 0


def most_axes(op: Declaration) -> int:
    """How many axes that cannot be merged the op's kernels take; 0 if it has too many tensors."""
    return _axes_that_fit(_slots(op)["BACKWARD"], len(op.scalars) - len(op.choices))


def _axes_that_fit(slots: int, scalars: int) -> int:
    room = _PARAMETER_BYTES - 8 * (slots + max(scalars, SPARE_SCALARS))
    return next((axes for axes in _AXES if layout_record("strided", slots, axes).param.size <= room), 0)


def _slots(op: Declaration) -> dict[str, int]:
    forward = len(op.tensors) + len(op.outputs)
    return {"FORWARD": forward, "BACKWARD": forward + len(op.saves)}


def layout_record(loop: str, slots: int, axes: int) -> abi.Record:
    """`Dense` in dense.cuh, or `Tiled` in tiled.cuh. The build checks the sizes."""
    if loop == "dense":
        return abi.Record("layout", f"q{slots}i")
    return abi.Record("layout", f"{(1 + slots) * axes + 1}q3i2I{2 * slots}i")


def make_unit(
    op: Declaration, gates: bool, names_outputs: bool, precision: abi.Precision, options: Sequence[object]
) -> Unit:
    codes, axes = abi.scalar_codes(op.scalars, precision.real), most_axes(op)
    config = abi.scalars_struct(codes) + abi.constants(
        # The loops look for operands that come as values only where this is above 1. An absent gradient is one.
        tensors=len(op.tensors) + (len(op.outputs) - 1),
        saved=len(op.saves),
        gates=gates,
        threads=THREADS,
        dense_threads=DENSE_THREADS,
        dense_packs=DENSE_PACKS,
        max_axes=axes,
    )
    if names_outputs:
        config += abi.constants(inputs=len(op.tensors), outputs=len(op.outputs))
    entries = []
    for direction, slots in _slots(op).items():
        for loop in LOOPS:
            records = abi.Record("slots", f"{slots}Q"), abi.scalars_record(codes), layout_record(loop, slots, axes)
            params = tuple(record.param for record in records)
            entries.append(Entry(symbol(op, direction, loop, precision), params, op.source.declared_at(direction)))
    return Unit(
        op=op.name,
        ptx=op.source.ptx,
        variant=abi.variant_name(precision, options),
        source=op.source.folder / "op.cu",
        prelude=abi.prelude(precision, op.choices, options, config) + (_SEVERAL if names_outputs else ""),
        entries=tuple(entries),
    )
