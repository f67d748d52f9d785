"""Checks and times one workload."""

from collections.abc import Mapping, Sequence

from opkit.bench.calls import Call, Step, make_calls, passes_of, tf32
from opkit.bench.floor import least_bytes
from opkit.bench.peers import Peer
from opkit.bench.results import OPKIT, Figures, Row, judge
from opkit.bench.timers import Announce, Timer, announce_nothing
from opkit.bench.verify import verify, verify_search
from opkit.core.workload import Workload
from opkit.errors import describe_error

# On data several times the L2 cache, nothing moves bytes this much faster than an element-wise kernel.
IMPLAUSIBLE_SPEED = 1.1
CACHE_MULTIPLE = 4


def measure(
    op: str, workload: Workload, peers: Sequence[Peer], timer: Timer, announce: Announce = announce_nothing
) -> Row:
    """A failure that leaves the process usable is recorded in the row. A fault or a broken capture is raised."""
    row = Row(op, workload.label, absent={peer.name: "missing" for peer in peers if not peer.installed})
    with timer.session(), tf32(workload.allow_tf32):
        calls = None
        for (name, backward), target in zip(passes_of(workload).items(), workload.target, strict=False):
            announce(OPKIT)
            try:
                ours, eager = calls = calls or make_calls(workload, timer.device)
                row.shapes = [list(tensor.shape) for tensor in ours.arguments]
                step = Step(ours, timer.device, backward)
                if backward and not step.leaves:
                    break
                if workload.canonical:
                    verify_search(step, eager, workload.canonical)
                else:
                    verify(step, eager, workload.tolerance)
                least = least_bytes(step) if workload.floor else None
            except Exception as error:
                row.error = f"{name}: {describe_error(error)}"
                _raise_if_ruined(timer, error)
                break
            steps = {OPKIT: step, **_peer_steps(peers, eager, backward, row, timer, announce)}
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
            step = peer.prepare(eager, timer.device, backward)
            timer.synchronize()
        except Exception as error:
            row.absent[peer.name] = f"failed: {describe_error(error)}"
            _raise_if_ruined(timer, error)
        else:
            if step is not None:
                steps[peer.name] = step
    return steps


def _time(
    steps: Mapping[str, Step], uncapturable: Sequence[str], target: float, timer: Timer, announce: Announce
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
