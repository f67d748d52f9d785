"""Checks and times one workload."""

from collections.abc import Mapping, Sequence

from opkit.bench.calls import Call, Step, make_calls, passes_of, tf32
from opkit.bench.chains import chained_figures
from opkit.bench.floor import least_bytes
from opkit.bench.peers import is_installed, prepare
from opkit.bench.results import OPKIT, OWN_GPU_TIME, Figures, Kind, Row, judge, judge_host
from opkit.bench.timers import Announce, Timer, announce_nothing
from opkit.bench.verify import verify, verify_mutation, verify_random, verify_search
from opkit.bench.wall import wall_figures
from opkit.core import Peer, Workload
from opkit.errors import describe_error

# On data several times the L2 cache, nothing moves bytes this much faster than an element-wise kernel.
IMPLAUSIBLE_SPEED = 1.1
CACHE_MULTIPLE = 4

_LABEL_ENDINGS = {"chain": "chained host time", "wall": "wall time"}


def label_of(workload_label: str, kind: Kind) -> str:
    """Rows are stored by their labels, so two kinds of one workload need two."""
    return ", ".join(filter(None, [workload_label, _LABEL_ENDINGS.get(kind)]))


def measure(
    op: str,
    workload: Workload,
    peers: Sequence[Peer],
    timer: Timer,
    announce: Announce = announce_nothing,
    kind: Kind = "gpu",
) -> Row:
    """A failure that leaves the process usable is recorded in the row. A fault or a broken capture is raised."""
    row = Row(op, label_of(workload.label, kind), kind)
    row.absent = {peer.name: "missing" for peer in peers if not is_installed(peer)}
    targets = workload.target if kind == "gpu" else workload.host_target or (None, None)
    with timer.session(), tf32(workload.allow_tf32):
        calls = None
        for (name, backward), target in zip(passes_of(workload).items(), targets, strict=False):
            announce(OPKIT)
            try:
                ours, eager = calls = calls or make_calls(workload, timer.device)
                row.shapes = [list(tensor.shape) for tensor in ours.arguments]
                step = Step(ours, timer.device, backward)
                if backward and not step.leaves:
                    break
                if workload.canonical:
                    verify_search(step, eager, workload.canonical)
                elif workload.mutates:
                    verify_mutation(step, eager)
                elif workload.random:
                    verify_random(step, eager)
                else:
                    verify(step, eager, workload.tolerance)
                least = least_bytes(step) if workload.floor and kind == "gpu" else None
            except Exception as error:
                row.error = f"{name}: {describe_error(error)}"
                _raise_if_ruined(timer, error)
                break
            steps = {OPKIT: step, **_peer_steps(peers, eager, backward, row, timer, announce)}
            if kind == "chain":
                figures = chained_figures(steps, target, timer, announce)
                judge_host(figures, workload.peers_in_target)
            elif kind == "wall":
                figures = wall_figures(steps, target, timer, announce)
                judge_host(figures, [OWN_GPU_TIME])
            else:
                figures = _time(steps, [peer.name for peer in peers if not peer.capturable], target, timer, announce)
                if least is not None:
                    _add_floor(figures, least, timer)
                judge(figures, workload.peers_in_target)
            row.passes[name] = figures
    return row


def _peer_steps(
    peers: Sequence[Peer], eager: Call, backward: bool, row: Row, timer: Timer, announce: Announce
) -> dict[str, Step]:
    steps = {}
    for peer in peers:
        if peer.name in row.absent:
            continue
        announce(peer.name)
        try:
            step = prepare(peer, eager, timer.device, backward)
            timer.synchronize()
        except Exception as error:
            row.absent[peer.name] = f"failed: {describe_error(error)}"
            _raise_if_ruined(timer, error)
        else:
            if step is not None:
                steps[peer.name] = step
    return steps


def _time(
    steps: Mapping[str, Step], uncapturable: Sequence[str], target: float | None, timer: Timer, announce: Announce
) -> Figures:
    peaks = {}
    for name, step in steps.items():
        announce(name)
        if (peak := timer.peak_bytes(step)) is not None:
            peaks[name] = peak
    return Figures(timer.compare(steps, uncapturable, announce), target, peak_bytes=peaks)


def _add_floor(figures: Figures, least: int, timer: Timer) -> None:
    figures.least_bytes = least
    if timer.bandwidth is None:
        return
    floor = figures.floor_us = least / timer.bandwidth
    if least >= CACHE_MULTIPLE * timer.cache_bytes:
        figures.too_fast = [name for name, time in figures.times_us.items() if time * IMPLAUSIBLE_SPEED < floor]


def _raise_if_ruined(timer: Timer, error: Exception) -> None:
    try:
        timer.synchronize()
    except RuntimeError:
        raise error from None
