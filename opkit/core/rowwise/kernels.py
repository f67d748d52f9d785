"""The C++ that is generated for a row-wise op, and the entries that OPKIT_ROWWISE stamps out."""

from collections.abc import Sequence

import torch

from opkit.build.unit import Entry, Param, Unit
from opkit.core.declare.declaration import Declaration
from opkit.core.kernel import abi, roles
from opkit.core.rowwise.passes import HELD, SHORT_TURNS, Group, Pass

MAX_AXES = 4
STATE_WORDS = 4

RESERVED = ("width", "column", "of", "give", "take", "load", "store", "dim")


def _element_struct(one: Pass) -> str:
    reads = [slot.name for slot in one.slots_in(Group.ROW_READ, Group.COLUMN_READ)]
    writes = [slot.name for slot in one.slots_in(Group.ROW_WRITE, Group.COLUMN_SUM)]
    fields = "".join(f"  Real {name};\n" for name in (*reads, *writes))
    taken = "".join(f", in[{index}]" for index in range(len(reads)))
    given = "".join(f" out[{index}][i] = {name};" for index, name in enumerate(writes))
    return (
        f"struct Element {{\n  int64 column;\n{fields}"
        f"  OPKIT_INLINE static Element of(const Real* in, int64 column) {{ return {{column{taken}}}; }}\n"
        f"  template <class Out> OPKIT_INLINE void give(Out& out, int i) const {{{given} }}\n}};\n"
    )


def _values_struct(one: Pass, scalars: Sequence[str]) -> str:
    fields = "".join(f"  decltype(Scalars::{name}_) {name};\n" for name in scalars)
    taken = "".join(f" {name} = scalars_.{name}_;" for name in scalars)
    loads = stores = ""
    for k, slot in enumerate(one.slots):
        if slot.group == Group.PER_ROW:
            kind = "int64" if slot.spec.is_index else "Real"
            fields += f"  {kind} {slot.name};\n"
            direct = f"io_.template at<{kind}>({k})" if slot.spec.is_index or slot.statistic else None
            if slot.written:
                stores += f" {direct} = {slot.name};" if direct else f" io_.store({k}, {slot.name});"
            else:
                loads += f" {slot.name} = {direct or f'io_.load({k})'};"
    return (
        f"struct Values {{\n  int64 width;\n{fields}"
        f"  OPKIT_INLINE void take(const Scalars& scalars_, int64 width_) {{ width = width_;{taken} }}\n"
        f"  template <class Io> OPKIT_INLINE void load(const Io& io_) {{{loads} }}\n"
        f"  template <class Io> OPKIT_INLINE void store(const Io& io_) const {{{stores} }}\n}};\n"
    )


def _pass_struct(op: Declaration, one: Pass, loop: str, scalars: Sequence[str]) -> str:
    most_threads, least_blocks = one.launch_bounds(loop)
    numbers = abi.constants(
        backward=one.direction == "BACKWARD",
        slots=len(one.slots),
        row_reads=one.row_reads,
        column_reads=one.column_reads,
        row_writes=one.row_writes,
        column_sums=one.column_sums,
        reductions=one.reductions,
        packs=one.packs(loop),
        most_threads=most_threads,
        least_blocks=least_blocks,
    )
    absent = sum(1 << k for k, slot in enumerate(one.slots) if slot.may_be_absent)
    unread = sum(1 << k for k, slot in enumerate(one.slots) if one.direction == "BACKWARD" and slot.name in op.unread)
    defaults = "".join(f"k == {k} ? {float(s.when_absent)!r} : " for k, s in enumerate(one.slots) if s.when_absent)
    return (
        f"struct {one.direction.title()} {{\n{numbers.replace('constexpr', 'static constexpr')}"
        f"OPKIT_INLINE static constexpr bool may_be_absent(int k) {{ return {absent}ull >> k & 1; }}\n"
        f"OPKIT_INLINE static constexpr bool is_unread(int k) {{ return {unread}ull >> k & 1; }}\n"
        f"OPKIT_INLINE static constexpr Real when_absent(int k) {{ return {defaults}0; }}\n"
        f"{roles.function('role', op, [slot.spec for slot in one.slots])}"
        f"{_element_struct(one)}{_values_struct(one, scalars)}}};\n"
    )


def rows_record(slots: int) -> abi.Record:
    """`Rows` in row.cuh. The build checks the size."""
    return abi.Record("layout", f"{4 + MAX_AXES * (1 + slots) + slots}q2i2I{slots + 1}i")


def columns_record(sums: int) -> abi.Record:
    """`ColumnSums` in along.cuh."""
    return abi.Record("layout", f"qI{sums}i")


def symbol(op: Declaration, direction: str, precision: abi.Precision, part: str = "") -> str:
    return f"{op.source.symbol(direction)}{part}_{precision.suffix}"


def kernel_scalars(op: Declaration, real: torch.dtype) -> dict[str, str]:
    """Their struct codes. `dim` is not among them: the layout holds it."""
    return abi.scalar_codes({name: domain for name, domain in op.scalars.items() if name != "dim"}, real)


def make_unit(
    op: Declaration,
    passes: Sequence[Pass],
    precision: abi.Precision,
    loop: str,
    wide_columns: bool,
    options: Sequence[object],
) -> Unit:
    """With `wide_columns`, 16-bit rows have their column operands in fp32."""
    codes = kernel_scalars(op, precision.real)
    sums = max(passes[-1].column_sums, 1)
    config = abi.scalars_struct(codes) + abi.constants(
        max_axes=MAX_AXES,
        state_words=STATE_WORDS,
        column_gradients=sums,
        held=loop in (*HELD, "single"),
        single=loop == "single",
        across=loop == "across",
        short_turns=SHORT_TURNS,
    )
    config += f"using Column = {'Real' if wide_columns or precision.storage is None else 'Storage'};\n"
    config += roles.config(op, [spec for spec in op.specs.values() if not spec.is_index])
    entries = []
    for one in passes:
        config += _pass_struct(op, one, loop, list(codes))
        params = (
            abi.Record("slots", f"{len(one.slots)}Q").param,
            abi.scalars_record(codes).param,
            Param("scratch", "int", 8, 8),
            Param("stage", "int", 4, 4),
            rows_record(len(one.slots)).param,
        )
        entries.append(Entry(symbol(op, one.direction, precision), params, op.source.declared_at(one.direction)))
    finishing = abi.Record("slots", f"{2 * sums}Q").param, columns_record(sums).param
    if op.has_backward:
        name = symbol(op, "BACKWARD", precision, "_columns")
        entries.append(Entry(name, finishing, op.source.declared_at("BACKWARD")))
    return Unit(
        op=op.name,
        ptx=op.source.ptx,
        variant=abi.variant_name(precision, (loop, *["wide"] * wide_columns, *options)),
        source=op.source.folder / "op.cu",
        prelude=roles.preamble(op) + abi.prelude(precision, op.choices, options, config),
        entries=tuple(entries),
    )
