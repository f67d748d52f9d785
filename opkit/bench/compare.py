"""What changed between two runs."""

from collections.abc import Sequence

from opkit.bench.results import OPKIT, PARITY, Figures, Row
from opkit.bench.tables import aligned, ratio_text, time_text

HEADING = ["Workload", "Pass", "opkit, us", "Change", "Ratio to the rival", "Target"]


def changes_text(earlier: Sequence[Row], later: Sequence[Row]) -> str:
    before, after = ({f"{row.op} {row.label}": row for row in rows} for rows in (earlier, later))
    shared = {name: (before[name], row) for name, row in after.items() if name in before}
    notes = [f"Added: {name}" for name in after if name not in before]
    notes += [f"Gone: {name}" for name in before if name not in after]
    lines, steady = [], 0
    for name, (old, new) in shared.items():
        if new.error and not old.error:
            notes.append(f"Newly failing: {name}: {new.error.splitlines()[0]}")
        elif old.error and not new.error:
            notes.append(f"No longer failing: {name}")
        elif old.passes.keys() != new.passes.keys():
            notes += [f"Added: {name}, {which}" for which in new.passes if which not in old.passes]
            notes += [f"Gone: {name}, {which}" for which in old.passes if which not in new.passes]
        for which in (which for which in new.passes if which in old.passes):
            if cells := _change(old.passes[which], new.passes[which]):
                lines.append([name, which, *cells])
            else:
                steady += 1
    blocks = [
        *_card_warnings(list(shared.values())),
        aligned([HEADING, *lines]) if lines else "",
        "\n".join(notes),
        f"Passes that changed: {len(lines)}. Within {PARITY - 1:.0%}: {steady}.",
    ]
    return "\n\n".join(filter(None, blocks))


def _change(old: Figures, new: Figures) -> list[str] | None:
    """The cells of a pass, if more than noise or its verdict has changed."""
    was, now = old.times_us[OPKIT], new.times_us[OPKIT]
    moved = _differ(was, now) or _differ(old.ratio, new.ratio)
    verdict = "" if new.met in (old.met, None) else "newly met" if new.met else "newly missed"
    if not moved and not verdict:
        return None
    if verdict and old.target != new.target:
        earlier = "none" if old.target is None else f"{old.target:g}x"
        verdict += f" (the target was {earlier}, and is {new.target:g}x)"
    elif not moved:
        verdict += " (within noise)"
    old_rival = f" {old.rival}" if old.rival not in (new.rival, None) else ""
    return [
        f"{time_text(was)} -> {time_text(now)}",
        f"{now / was - 1:+.0%}" if _differ(was, now) else "same",
        f"{ratio_text(old)}{old_rival} -> {ratio_text(new)} {new.rival or ''}",
        verdict,
    ]


def _differ(old: float | None, new: float | None) -> bool:
    if old is None or new is None:
        return old != new
    return max(old, new) > PARITY * min(old, new)


def _card_warnings(pairs: Sequence[tuple[Row, Row]]) -> list[str]:
    cards = dict.fromkeys((old.environment.get("device"), new.environment.get("device")) for old, new in pairs)
    return [
        f"WARNING: the cards differ ({old}, then {new}), so a change may be the card's and not the code's."
        for old, new in cards
        if old and new and old != new
    ]
