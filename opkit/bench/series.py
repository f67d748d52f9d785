"""Decides which rows a line may join: those of one op and card whose labels differ in nothing but one size."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from opkit.bench.results import Row

# A label's size is the first of these that it holds: 4096x128, N=384, or 2000 atoms.
SIZES = [
    re.compile(form)
    for form in (r"\b(\d+(?:x\d+)+)\b", r"\b(?P<axis>[A-Z]+)=(\d+)\b(?!\.)", r"^(\d+) (?P<axis>[a-z]+s)\b")
]
SAME_ELEMENTS = 1.01  # a sweep of widths keeps the number of elements only up to rounding


@dataclass(frozen=True)
class Group:
    """The rows of one panel. With no `sizes` they have no common axis, and must not be joined."""

    title: str
    rows: list[Row]
    axis: str = ""
    sizes: tuple[int, ...] = ()


Panel = tuple[Group, str]  # rows, and the name of a pass


def groups_of(rows: Sequence[Row]) -> list[Group]:
    """For each op its series, and then one group of all its other rows."""
    timed = [row for row in rows if row.kind == "gpu" and row.passes]
    groups = []
    for op in dict.fromkeys(row.op for row in timed):
        own = [row for row in timed if row.op == op]
        alike: dict[tuple[str, str, str | None], list[tuple[tuple[int, ...], Row]]] = {}
        for row in own:
            if parsed := _parse(row.label):
                variant, axis, shape = parsed
                alike.setdefault((variant, axis, row.environment.get("device")), []).append((shape, row))
        found = (_series(f"{op} {variant}".strip(), axis, members) for (variant, axis, _), members in alike.items())
        series = [group for group in found if group]
        groups += series
        if others := [row for row in own if not any(row in group.rows for group in series)]:
            groups.append(Group(op, others))
    return groups


def _parse(label: str) -> tuple[str, str, tuple[int, ...]] | None:
    """The label without its size, the name of the size if it has one, and its numbers."""
    for form in SIZES:
        if match := form.search(label):
            axis = match.groupdict().get("axis", "")
            (numbers,) = (text for text in match.groups() if text != axis)
            variant = " ".join(form.sub("", label, count=1).split())
            return variant, axis, tuple(map(int, numbers.split("x")))
    return None


def _series(title: str, axis: str, members: Sequence[tuple[tuple[int, ...], Row]]) -> Group | None:
    shapes = [shape for shape, _ in members]
    elements = [math.prod(shape) for shape in shapes]
    if len(members) < 2 or len(set(map(len, shapes))) > 1 or min(elements) == 0:
        return None
    varying = [index for index, lengths in enumerate(zip(*shapes, strict=True)) if len(set(lengths)) > 1]
    if len(varying) == 1:
        (index,) = varying
        axis = axis or "n in " + " x ".join("n" if i == index else str(n) for i, n in enumerate(shapes[0]))
    elif len(shapes[0]) == 2 and max(elements) <= SAME_ELEMENTS * min(elements):
        index, axis = 1, f"width, at about {max(elements):,} elements"
    else:
        return None
    ordered = sorted(members, key=lambda member: member[0][index])
    return Group(title, [row for _, row in ordered], axis, tuple(shape[index] for shape, _ in ordered))
