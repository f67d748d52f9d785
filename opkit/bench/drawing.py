"""Draws panels with matplotlib: lines of time against size for a series, and bars for other rows."""

import math
import textwrap
from collections.abc import Sequence
from io import BytesIO
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from opkit.bench.results import OPKIT, Figures
from opkit.bench.series import Group, Panel
from opkit.bench.tables import time_text

# A contender looks the same in every picture. The colours suit colour-blind readers.
LOOKS = {
    OPKIT: ("#d55e00", "o"),
    "eager": ("#8c8c8c", "s"),
    "compile": ("#0072b2", "^"),
    "sdpa": ("#56b4e9", "v"),
    "sdpa-efficient": ("#0072b2", "<"),
    "trifast": ("#cc79a7", "P"),
    "cuequivariance": ("#009e73", "D"),
    "liger": ("#009e73", "*"),
    "flex": ("#999933", ">"),
    "miniworld": ("#882255", "p"),
    "flashpairformer": ("#000000", "h"),
    "bionemo": ("#000000", "d"),
}
OTHER_LOOK = "#332288", "X"
SETTINGS: Any = {"font.size": 9, "axes.titlesize": 10, "axes.spines.top": False, "axes.spines.right": False}

PANEL_WIDTH, SERIES_HEIGHT, BAR_HEIGHT, MARGINS = 5.0, 3.0, 0.16, 0.9  # inches
DPI = 100
COLOURS = 256  # a palette makes the file a third of the size
TICK_GAP = 0.1  # of the axis, so that labels do not touch


def png(lines: Sequence[Sequence[Panel]], software: str) -> bytes:
    """The same bytes for the same data and matplotlib, whatever the user's style."""
    with style.context(["default", SETTINGS]):
        canvas = FigureCanvasAgg(_figure(lines))
        pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
    image = Image.frombytes("RGBA", size, pixels).convert("RGB").quantize(COLOURS, Image.Quantize.MAXCOVERAGE)
    info, file = PngInfo(), BytesIO()
    info.add_text("Software", software)
    image.save(file, "png", pnginfo=info, optimize=True)
    return file.getvalue()


def _figure(lines: Sequence[Sequence[Panel]]) -> Figure:
    heights = [max(_height(group) for group, _ in line) for line in lines]
    columns = max(map(len, lines))
    figure = Figure((PANEL_WIDTH * columns + 1, sum(heights) + 0.7), DPI, layout="constrained")
    grid = figure.add_gridspec(len(lines), columns, height_ratios=[height - MARGINS for height in heights])
    legend = {}
    for down, line in enumerate(lines):
        for across, (group, name) in enumerate(line):
            axes = figure.add_subplot(grid[down, across])
            axes.set_title(f"{group.title}\n{name}", loc="left")
            (_draw_series if group.sizes else _draw_bars)(axes, group, name)
            if across and not group.sizes and line[0][0] is group:
                axes.tick_params(labelleft=False)
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
                if group.sizes or label not in legend:  # a line shows the marker too
                    legend[label] = handle
    labels = sorted(legend, key=lambda label: (label != OPKIT, label == "floor"))
    cards = sorted({row.environment.get("device", "") for line in lines for group, _ in line for row in group.rows})
    figure.legend(
        [legend[label] for label in labels],
        labels,
        loc="outside upper center",
        ncols=4 * columns,
        frameon=False,
        title=", ".join(filter(None, [*cards, "lower is better"])),
    )
    return figure


def _height(group: Group) -> float:
    if group.sizes:
        return SERIES_HEIGHT
    return MARGINS + BAR_HEIGHT * sum(
        max(len(figures.times_us) for figures in row.passes.values()) + 1 for row in group.rows
    )


def _draw_series(axes: Axes, group: Group, name: str) -> None:
    points = [(size, row.passes[name]) for size, row in zip(group.sizes, group.rows, strict=True) if name in row.passes]
    for contender in _contenders([figures for _, figures in points]):
        colour, marker = LOOKS.get(contender, OTHER_LOOK)
        own = [(size, figures.times_us[contender]) for size, figures in points if contender in figures.times_us]
        on_top = 3 if contender == OPKIT else 2
        axes.plot(*zip(*own, strict=True), color=colour, marker=marker, markersize=5, label=contender, zorder=on_top)
    if floor := [(size, figures.floor_us) for size, figures in points if figures.floor_us]:
        axes.plot(*zip(*floor, strict=True), color="black", linestyle="--", linewidth=1, label="floor")
    axes.set(xscale="log", yscale="log", xlabel=f"{group.axis} (log scale)", ylabel="µs (log scale)")
    ticks = _spaced(group.sizes)
    axes.set_xticks(ticks, [f"{size:,}" for size in ticks])
    # At least a factor of ten, or a few percent would fill the panel.
    low, high = axes.get_ylim()
    widening = max(10 * low / high, 1) ** 0.5
    axes.set_ylim(low / widening, high * widening)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda time, _: f"{time:,.10g}"))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_minor_locator(NullLocator())
    axes.grid(color="#e8e8e8")


def _spaced(sizes: Sequence[int]) -> list[int]:
    gap = TICK_GAP * math.log(sizes[-1] / sizes[0])
    ticks = [sizes[0]]
    for size in sizes[1:]:
        if math.log(size / ticks[-1]) >= gap:
            ticks.append(size)
    return ticks


def _draw_bars(axes: Axes, group: Group, name: str) -> None:
    top, middles = 0, []
    for row in group.rows:
        # Each pass leaves the same room, so that a row's bars lie level across the panels.
        room = max(len(figures.times_us) for figures in row.passes.values())
        if figures := row.passes.get(name):
            for place, (contender, time) in enumerate(figures.times_us.items(), top):
                axes.barh(place, time, 0.85, color=LOOKS.get(contender, OTHER_LOOK)[0], label=contender)
                end = max(time, figures.floor_us or 0)
                axes.annotate(time_text(time), (end, place), (3, 0), textcoords="offset points", va="center", size=8)
            if figures.floor_us:
                span = top - 0.7, top + room - 0.3
                axes.plot([figures.floor_us] * 2, span, color="black", linestyle="--", linewidth=1, label="floor")
        middles.append(top + (room - 1) / 2)
        top += room + 1
    axes.set_yticks(middles, [textwrap.fill(row.label, 22) for row in group.rows], parse_math=False)
    axes.tick_params(left=False)
    axes.set(xlim=(0, axes.get_xlim()[1] * 1.08), ylim=(top - 1, -1), xlabel="µs")


def _contenders(passes: Sequence[Figures]) -> list[str]:
    return list(dict.fromkeys(name for figures in passes for name in figures.times_us))
