"""Rows as text, for the terminal and for Markdown."""

from collections.abc import Callable, Iterable, Sequence

from opkit.bench.results import HOST_TIME, OPKIT, OWN_GPU_TIME, TARGET_GROUPS, Figures, Row, target_group

Table = list[list[str]]  # the first line is the heading

CAPTIONS = {
    "gpu": "GPU time in microseconds, and peak memory beyond the inputs: forward / forward+backward.",
    "wall": "opkit's GPU time, then wall times with no CUDA graph, in microseconds: forward / forward+backward.",
    "chain": "Chained host time of one small call, in microseconds: forward / forward+backward.",
    "host": "Host time of one call on 1,024 elements, in microseconds: without / with requires_grad.",
}

# opkit's peak memory is held to these peers', so it is shown whether or not they are the fastest.
MEMORY_RIVALS = ("trifast", "cuequivariance")


def row_text(row: Row) -> str:
    lines = [f"{row.op} {row.label}"]
    for name, figures in row.passes.items():
        parts = [f"{contender} {time_text(time)}" for contender, time in figures.times_us.items()]
        if figures.floor_us is not None:
            parts.append(f"floor {time_text(figures.floor_us)}")
        line = f"  {name}: {', '.join(parts)} us"
        if figures.rival is not None:
            measure = "the speed" if row.kind == "gpu" else "the time"
            against = "its GPU time" if figures.rival == OWN_GPU_TIME else f"{measure} of {figures.rival}"
            line += f"; {ratio_text(figures)} {against}"
            if figures.target is not None:
                line += f", target {_target(figures)}: {_met(figures)}"
        if figures.peak_bytes:
            line += f"; peak {', '.join(f'{who} {_mib(peak)}' for who, peak in figures.peak_bytes.items())} MiB"
        lines.append(line)
    return "\n".join(lines + [f"  {note}" for note in _notes(row)])


def summary_text(rows: Sequence[Row]) -> str:
    return "\n\n".join([_report(rows, aligned), *map(aligned, _counts(rows)), *measured_on(rows)])


def summary_markdown(rows: Sequence[Row]) -> str:
    return _report(rows, _markdown)


def missed_markdown(rows: Sequence[Row]) -> str:
    """How many targets of each group are met, and every pass that misses its own, the furthest first."""
    blocks = list(map(_markdown, _counts(rows)))
    for group, judged in _judged(rows).items():
        missed = sorted((entry for entry in judged if not entry[2].met), key=lambda entry: _reach(entry[0], entry[2]))
        lines = [
            [f"{row.op} {row.label}", name, str(figures.rival), ratio_text(figures), _target(figures)]
            for row, name, figures in missed
        ]
        if lines:
            measures = ["Ratio", "At most"] if group == HOST_TIME else ["Speed-up", "Target"]
            blocks += [f"{group}:", _markdown([["Missed", "Pass", "Against", *measures], *lines])]
    if failed := [f"- {row.op} {row.label}: FAILED: {row.error.splitlines()[0]}" for row in rows if row.error]:
        blocks.append("\n".join(failed))
    return "\n\n".join(blocks)


def _judged(rows: Sequence[Row]) -> dict[str, list[tuple[Row, str, Figures]]]:
    """The passes that have a verdict, by the group of their target."""
    passes = [(row, name, figures) for row in rows for name, figures in row.passes.items() if figures.met is not None]
    return {group: [each for each in passes if target_group(each[0], each[2]) == group] for group in TARGET_GROUPS}


def _counts(rows: Sequence[Row]) -> list[Table]:
    """One table of the targets met in each group, or none if nothing has a target."""
    lines = [
        [group, f"{sum(bool(figures.met) for _, _, figures in judged)} of {len(judged)}"]
        for group, judged in _judged(rows).items()
        if judged
    ]
    return [[["Targets", "Met"], *lines]] if lines else []


def _reach(row: Row, figures: Figures) -> float:
    """The share of its target that a pass attains."""
    assert figures.ratio is not None and figures.target is not None
    return figures.ratio / figures.target if row.kind == "gpu" else figures.target / figures.ratio


def _report(rows: Sequence[Row], layout: Callable[[Table], str]) -> str:
    blocks = []
    for kind, table in (("gpu", _gpu_table), ("wall", _ratio_table), ("chain", _ratio_table), ("host", _host_table)):
        if chosen := [row for row in rows if row.kind == kind]:
            blocks += [CAPTIONS[kind], layout(table(chosen))]
    if notes := [f"- {row.op} {row.label}: {note.splitlines()[0]}" for row in rows for note in _notes(row)]:
        blocks.append("\n".join(notes))
    return "\n\n".join(blocks)


def _contenders(rows: Sequence[Row]) -> list[str]:
    ran = (name for row in rows for figures in row.passes.values() for name in figures.times_us)
    wanted = (name for row in rows for name, reason in row.absent.items() if reason != "skipped")
    return sorted(dict.fromkeys([OPKIT, *ran, *wanted]), key=lambda name: name != OWN_GPU_TIME)


def _gpu_table(rows: Sequence[Row]) -> Table:
    contenders = _contenders(rows)
    memory_rivals = [name for name in contenders if name in MEMORY_RIVALS]
    peaks = ["Peak MiB", "Fastest peer's", *(f"{name}'s" for name in memory_rivals)]
    table = [["Workload", *contenders, "Floor", "Speed-up", "Target", "Met", *peaks]]
    for row in rows:
        table.append(
            [
                f"{row.op} {row.label}",
                *(_times(row, name) for name in contenders),
                _cell(row, lambda figures: time_text(figures.floor_us)),
                *_verdict(row),
                _peaks(row, OPKIT),
                _cell(row, lambda figures: _mib(figures.peak_bytes.get(figures.rival or ""))),
                *(_peaks(row, name) for name in memory_rivals),
            ]
        )
    return table


def _ratio_table(rows: Sequence[Row]) -> Table:
    contenders = _contenders(rows)
    return [
        ["Workload", *contenders, "Ratio", "At most", "Met"],
        *([f"{row.op} {row.label}", *(_times(row, name) for name in contenders), *_verdict(row)] for row in rows),
    ]


def _host_table(rows: Sequence[Row]) -> Table:
    return [
        ["Op", OPKIT, "torch.relu", "Ratio", "At most", "Met"],
        *([row.op, _times(row, OPKIT), _times(row, "torch.relu"), *_verdict(row)] for row in rows),
    ]


def _verdict(row: Row) -> list[str]:
    return [_cell(row, ratio_text), _cell(row, _target), "failed" if row.error else _cell(row, _met)]


def _times(row: Row, contender: str) -> str:
    if contender in row.absent and not any(contender in figures.times_us for figures in row.passes.values()):
        return row.absent[contender].partition(":")[0]
    return _cell(row, lambda figures: time_text(figures.times_us.get(contender)))


def _peaks(row: Row, contender: str) -> str:
    return _cell(row, lambda figures: _mib(figures.peak_bytes.get(contender)))


def _cell(row: Row, show: Callable[[Figures], str]) -> str:
    parts = [show(figures) for figures in row.passes.values()]
    return " / ".join(parts) if set(parts) - {"-"} else "-"


def time_text(microseconds: float | None) -> str:
    if microseconds is None:
        return "-"
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def _mib(size: int | None) -> str:
    return "-" if size is None else f"{size / 2**20:.0f}"


def ratio_text(figures: Figures) -> str:
    return "-" if figures.ratio is None else f"{figures.ratio:.2f}x"


def _target(figures: Figures) -> str:
    if figures.target is None:
        return "-"
    return "parity" if figures.target == 1 else f"{figures.target:g}x"


def _met(figures: Figures) -> str:
    return {True: "met", False: "missed", None: "-"}[figures.met]


def _notes(row: Row) -> Iterable[str]:
    if row.error:
        yield f"FAILED: {row.error}"
    yield from (f"{peer} {reason}" for peer, reason in row.absent.items() if reason != "skipped")
    for name, figures in row.passes.items():
        for contender in figures.too_fast:
            yield f"SUSPECT: {contender}'s {name} is faster than the memory allows"
        for contender in figures.gpu_paced:
            yield f"SUSPECT: the GPU set the pace of {contender}'s {name}, so the call is not small enough"


def measured_on(rows: Sequence[Row]) -> list[str]:
    """One line for each setting. Rows that differ only in which packages were installed share theirs."""
    settings: list[dict[str, str]] = []
    for facts in (row.environment for row in rows if row.environment):
        if same := next((setting for setting in settings if _agree(setting, facts)), None):
            same.update(facts | same)
        else:
            settings.append(dict(facts))
    lines = []
    for facts in settings:
        versions = ", ".join(f"{name} {value}" for name, value in facts.items() if name not in ("device", "date"))
        lines.append(f"Measured on {facts.get('device')}, {facts.get('date')}: {versions}.")
    return lines


def _agree(first: dict[str, str], second: dict[str, str]) -> bool:
    """2.11.0 agrees with 2.11.0+cu130: an index may leave out the build's tag."""
    pairs = ((first[name], second[name]) for name in first.keys() & second.keys())
    return all(a in (b, b.partition("+")[0]) or b == a.partition("+")[0] for a, b in pairs)


def aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)


def _markdown(table: Table) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in table]
    return "\n".join([lines[0], "|---" * len(table[0]) + "|", *lines[1:]])
