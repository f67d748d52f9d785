"""What a benchmark measures, and how it is judged. These fields are the stored format: add, but do not rename."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal

OPKIT = "opkit"
EAGER_TORCH = "eager"
OWN_GPU_TIME = "GPU time"  # the rival in a row of wall time
PARITY = 1.03

# GPU time; one call's host time, against torch.relu's; chained host time; and wall time.
Kind = Literal["gpu", "host", "chain", "wall"]

FIELD, EAGER_ALONE, HOST_TIME = TARGET_GROUPS = "Against the field's fastest", "Against eager torch alone", "Host time"


@dataclass
class Figures:
    """One pass (forward, say) of one workload. Times and memory are keyed by contender."""

    times_us: dict[str, float]
    target: float | None
    rival: str | None = None  # the fastest peer that the target counts
    ratio: float | None = None  # GPU rows: the rival's time over opkit's. Other rows: opkit's over the rival's
    met: bool | None = None
    peak_bytes: dict[str, int] = field(default_factory=dict)
    least_bytes: int | None = None
    floor_us: float | None = None
    too_fast: list[str] = field(default_factory=list)  # contenders that beat the memory, so their timing missed work
    gpu_paced: list[str] = field(default_factory=list)  # contenders whose chain waited for the GPU


@dataclass
class Row:
    op: str
    label: str
    kind: Kind = "gpu"
    shapes: list[list[int]] = field(default_factory=list)  # of the tensor arguments
    passes: dict[str, Figures] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # peer -> "missing", "skipped" or "failed: why"
    error: str | None = None
    # The device and versions. Each row has its own, because a run may replace single rows.
    environment: dict[str, str] = field(default_factory=dict)


def judge(figures: Figures, peers_in_target: Collection[str] | None) -> None:
    """Fill in the speed-up over the fastest peer that ran, and whether that meets the target."""
    figures.rival = _fastest(figures, peers_in_target)
    if figures.rival is None:
        return
    figures.ratio = figures.times_us[figures.rival] / figures.times_us[OPKIT]
    if figures.target is not None:
        wanted = 1 / PARITY if figures.target == 1 else figures.target
        figures.met = figures.ratio >= wanted and OPKIT not in figures.too_fast


def judge_host(figures: Figures, peers_in_target: Collection[str] | None) -> None:
    """Fill in opkit's time as a multiple of the fastest peer's, and whether that is within the target."""
    figures.rival = _fastest(figures, peers_in_target)
    if figures.rival is None:
        return
    figures.ratio = figures.times_us[OPKIT] / figures.times_us[figures.rival]
    if figures.target is not None:
        allowed = PARITY if figures.target == 1 else figures.target
        # A rival that waited for the GPU would flatter opkit.
        figures.met = figures.ratio <= allowed and figures.rival not in figures.gpu_paced


def _fastest(figures: Figures, among: Collection[str] | None) -> str | None:
    peers = (name for name in figures.times_us if name != OPKIT and (among is None or name in among))
    return min(peers, key=figures.times_us.__getitem__, default=None)


def target_group(row: Row, figures: Figures) -> str:
    """Eager torch counts as the field's fastest only where it beat another peer, and lost to none."""
    if row.kind != "gpu":
        return HOST_TIME
    contested = len(figures.times_us.keys() - {OPKIT, EAGER_TORCH}) > 0
    if figures.rival != EAGER_TORCH or (contested and _fastest(figures, None) == EAGER_TORCH):
        return FIELD
    return EAGER_ALONE


def is_chosen(op: str, label: str, only: Collection[str], without: Collection[str] = ()) -> bool:
    """Whether a row's name, such as "my_op host time", holds one of `only` (if there are any) and none of `without`."""

    def holds(texts: Collection[str]) -> bool:
        return any(text.lower() in f"{op} {label}".lower() for text in texts)

    return (not only or holds(only)) and not holds(without)
