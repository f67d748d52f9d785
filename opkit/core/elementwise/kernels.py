"""The entries that OPKIT_ELEMENTWISE stamps out, as Python sees them."""

from collections.abc import Sequence
from typing import NamedTuple

from opkit.build.unit import Entry, Unit
from opkit.core.declare.declaration import Declaration
from opkit.core.declare.tensors import TensorSpec
from opkit.core.kernel import abi, roles
from opkit.core.kernel.geometry import ceil_div

THREADS = 256
DENSE_THREADS = 128
DENSE_PACKS = 2  # 16-byte packs that a thread of the dense loop has in flight, per operand

# Kernel parameters hold a stride for each operand on each axis, so a kernel with many operands takes fewer axes.
_PARAMETER_BYTES = 4096
_AXES = range(25, 7, -1)  # from torch's own limit on a GPU, down to the fewest that an op may be left with
SPARE_SCALARS = 24  # there is always room for this many

LOOPS = ("dense", "packed", "strided")
_SEVERAL = "#include <opkit/elementwise/several.cuh>\n"
_LISTS = "#include <opkit/elementwise/lists.cuh>\n"
_MOST_LISTED = 256  # what the search in lists.cuh covers


class Slots(NamedTuple):
    """What a kernel reads and writes, by position among its pass's reads and results. Constants have no gradients."""

    reads: dict[int, TensorSpec]
    writes: dict[int, TensorSpec]

    @property
    def specs(self) -> list[TensorSpec]:
        return [*self.reads.values(), *self.writes.values()]


def slots_of(op: Declaration, direction: str) -> Slots:
    if direction == "FORWARD":
        return Slots(dict(enumerate(op.tensors.values())), dict(enumerate(op.outputs.values())))
    reads = {i: op.specs[name] for i, name in enumerate(op.backward_reads) if name in (*op.incoming, *op.saves)}
    return Slots(reads, {i: spec for i, spec in enumerate(op.tensors.values()) if not spec.constant})


def dense_blocks(count: int, precision: abi.Precision) -> int:
    return ceil_div(count, DENSE_THREADS * DENSE_PACKS * precision.pack_width)


def takes_lists(op: Declaration) -> bool:
    return bool(op.mutates) and not op.returned and not op.is_random


def most_listed(op: Declaration) -> int:
    """The entries of the lists that fit one launch's parameters."""
    slots = len(op.tensors) + len(op.outputs)
    return min((_PARAMETER_BYTES - 8 * (len(op.scalars) + 2) - 4 * slots) // (8 * slots + 12), _MOST_LISTED)


def lists_record(slots: int, entries: int) -> abi.Record:
    """`Lists` in lists.cuh."""
    return abi.Record("layout", f"{entries}q{entries}I{slots}i")


def symbol(op: Declaration, direction: str, loop: str, precision: abi.Precision) -> str:
    return f"{op.source.symbol(direction)}_{loop}_{precision.suffix}"


def fits(inputs: int, outputs: int, scalars: int = 0) -> bool:
    """Whether an op with this many tensors can have kernels, with all of its inputs saved."""
    return _axes_that_fit(outputs + 2 * inputs, scalars) > 0


def most_axes(op: Declaration) -> int:
    """How many axes that cannot be merged the op's kernels take; 0 if it has too many tensors."""
    return _axes_that_fit(max(_slots(op).values()), len(op.scalars) - len(op.choices))


def _axes_that_fit(slots: int, scalars: int) -> int:
    room = _PARAMETER_BYTES - 8 * (slots + max(scalars, SPARE_SCALARS))
    return next((axes for axes in _AXES if layout_record("strided", slots, axes).param.size <= room), 0)


def _slots(op: Declaration) -> dict[str, int]:
    return {direction: len(slots_of(op, direction).specs) for direction in op.directions}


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
        variables=len(op.variables),
        gates=gates,
        threads=THREADS,
        dense_threads=DENSE_THREADS,
        dense_packs=DENSE_PACKS,
        max_axes=axes,
    )
    config += roles.config(op, op.specs.values())
    for direction in ("FORWARD", "BACKWARD"):
        config += roles.function(f"{direction.lower()}_role", op, slots_of(op, direction).specs)
    if names_outputs:
        config += abi.constants(inputs=len(op.tensors), outputs=len(op.outputs), incoming=len(op.incoming))
    entries = []
    for direction, slots in _slots(op).items():
        for loop in LOOPS:
            records = abi.Record("slots", f"{slots}Q"), abi.scalars_record(codes), layout_record(loop, slots, axes)
            params = tuple(record.param for record in records)
            entries.append(Entry(symbol(op, direction, loop, precision), params, op.source.declared_at(direction)))
    if takes_lists(op):
        slots, listed = _slots(op)["FORWARD"], most_listed(op)
        config += abi.constants(listed=listed)
        records = abi.Record("slots", f"{slots * listed}Q"), abi.scalars_record(codes), lists_record(slots, listed)
        params = tuple(record.param for record in records)
        entries.append(Entry(symbol(op, "FORWARD", "lists", precision), params, op.source.declared_at("FORWARD")))
    headers = _LISTS * takes_lists(op) + _SEVERAL * names_outputs
    return Unit(
        op=op.name,
        ptx=op.source.ptx,
        variant=abi.variant_name(precision, options),
        source=op.source.folder / "op.cu",
        prelude=roles.preamble(op) + abi.prelude(precision, op.choices, options, config) + headers,
        entries=tuple(entries),
    )
