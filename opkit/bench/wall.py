"""Wall time: what a loop with no CUDA graph takes for each step, beside opkit's GPU time for the same step."""

import math
import statistics
from collections.abc import Mapping
from functools import partial

from opkit.bench.calls import Step
from opkit.bench.results import OPKIT, OWN_GPU_TIME, Figures
from opkit.bench.timers import Announce, Timer, warm_up

ROUNDS = 5
# A round is filled with steps up to this, so that the host gets as far ahead of the GPU as in a training loop.
ROUND_US = 40_000
MOST_STEPS_PER_ROUND = 200


def wall_figures(steps: Mapping[str, Step], target: float | None, timer: Timer, announce: Announce) -> Figures:
    warm_up(steps, announce)
    counts = {
        name: min(math.ceil(ROUND_US / max(lap.wall_us, 1.0)), MOST_STEPS_PER_ROUND)
        for name, (lap,) in timer.laps(steps, 1, announce).items()
    }
    loops = {name: partial(_loop, step, counts[name]) for name, step in steps.items()}
    times = {
        name: statistics.median(lap.wall_us for lap in laps) / counts[name]
        for name, laps in timer.laps(loops, ROUNDS, announce).items()
    }
    # Last, because a capture empties the allocator's cache, which the loops above would have to fill again.
    on_gpu = timer.compare({OPKIT: steps[OPKIT]}, announce=announce)[OPKIT]
    return Figures({OWN_GPU_TIME: on_gpu, **times}, target)


def _loop(step: Step, count: int) -> None:
    for _ in range(count):
        step()
