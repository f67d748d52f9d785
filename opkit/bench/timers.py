"""Ways to time steps against each other: CUDA-graph replays on a GPU, and the wall clock on the emulator."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch

from opkit.backends.selection import backend

Run = Callable[[], object]
# Is told whose code runs next (None: nobody's in particular), so that a crash can be put down to a contender.
Announce = Callable[[str | None], None]

BUDGET_US = 50_000  # the most GPU time for one figure, if that allows the fewest replays
REPLAY_US = 2_000  # a graph is filled with calls up to this, so that the gap between replays does not count
MOST_CALLS_PER_GRAPH = 200
FEWEST_REPLAYS, MOST_REPLAYS = 3, 11
WARM_UP_RUNS = 6  # the first few calls of a layout do work that later ones are spared


class Lap(NamedTuple):
    """One run by the wall clock, from an idle device to an idle device."""

    wall_us: float
    waiting_us: float  # the part of it after the host had finished


def announce_nothing(name: str | None) -> None:
    """For callers that do not outlive a crash."""


def warm_up(runs: Mapping[str, Run], announce: Announce) -> None:
    for name, run in runs.items():
        announce(name)
        for _ in range(WARM_UP_RUNS):
            run()


class Timer:
    """The wall clock, with kernels on the emulator. It serves the demo and the tests: its times say little."""

    device = torch.device("cpu")
    cache_bytes = 0
    chain_rounds = FEWEST_REPLAYS

    @cached_property
    def device_name(self) -> str:
        return "emulator"

    @cached_property
    def bandwidth(self) -> float | None:
        """Bytes per microsecond of an element-wise kernel, where that is known."""
        return None

    @contextmanager
    def session(self) -> Iterator[None]:
        """Make and run one workload's tensors inside this."""
        with backend("emulator"):
            yield

    def synchronize(self) -> None:
        """Wait for the device. This raises if a kernel has faulted, which ruins the process."""

    def peak_bytes(self, run: Run) -> int | None:
        """The most memory that `run` holds beyond what is allocated before it, where that is known."""
        return None

    def compare(
        self, runs: Mapping[str, Run], uncapturable: Collection[str] = (), announce: Announce = announce_nothing
    ) -> dict[str, float]:
        """The median microseconds of each run."""
        laps = self.laps(runs, FEWEST_REPLAYS, announce)
        return {name: statistics.median(lap.wall_us for lap in own) for name, own in laps.items()}

    def laps(self, runs: Mapping[str, Run], rounds: int, announce: Announce) -> dict[str, list[Lap]]:
        """Time each run by the wall clock in every round. They take turns, so that a drifting clock favours none."""
        laps: dict[str, list[Lap]] = {name: [] for name in runs}
        self.synchronize()
        for _ in range(rounds):
            for name, run in runs.items():
                announce(name)
                laps[name].append(self._lap(run))
        return laps

    def _lap(self, run: Run) -> Lap:
        start = time.perf_counter()
        run()
        launched = time.perf_counter()
        self.synchronize()
        finished = time.perf_counter()
        # Synchronising takes as long as a small call even on an idle device. That much is the harness's, not the run's.
        self.synchronize()
        waiting = max(finished - launched - (time.perf_counter() - finished), 0.0)
        return Lap((launched - start + waiting) * 1e6, waiting * 1e6)


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    calls: int


class GraphTimer(Timer):
    """GPU time, free of the host's, from CUDA-graph replays."""

    chain_rounds = 20

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.cache_bytes = torch.cuda.get_device_properties(self.device).L2_cache_size
        # Autograd returns to the stream on which it first saw a leaf, and a capture may not touch the default
        # stream. So tensors are made, warmed, captured and replayed on this one.
        self._stream = torch.cuda.Stream()
        self._lasting_bytes = 0  # allocated when the last session began

    @cached_property
    def device_name(self) -> str:
        return torch.cuda.get_device_name(self.device)

    @cached_property
    def bandwidth(self) -> float | None:
        # Not copy_: inside a graph that becomes a slower memcpy.
        free, _ = torch.cuda.mem_get_info()
        source = torch.randn(min(2**29, free // 4) // 4, device=self.device)
        result = torch.empty_like(source)
        return 2 * source.nbytes / self.compare({"stream": lambda: torch.neg(source, out=result)})["stream"]

    @contextmanager
    def session(self) -> Iterator[None]:
        # A collection takes as long as a row's replays, so it is only for tensors that the last workload left behind.
        if torch.cuda.memory_allocated() > self._lasting_bytes:
            gc.collect()
        self._lasting_bytes = torch.cuda.memory_allocated()
        self.synchronize()
        with torch.cuda.stream(self._stream):
            yield
        self.synchronize()

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def peak_bytes(self, run: Run) -> int | None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with _no_collection():
            run()
        self.synchronize()
        return torch.cuda.max_memory_allocated() - before

    def compare(
        self, runs: Mapping[str, Run], uncapturable: Collection[str] = (), announce: Announce = announce_nothing
    ) -> dict[str, float]:
        # No graph keeps a result, so all can share one pool: memory is that of the largest, not the sum.
        pool = torch.cuda.graph_pool_handle()
        times: dict[str, float] = {}
        graphs: dict[str, _Graph] = {}
        replays: dict[str, int] = {}
        for name, run in runs.items():
            announce(name)
            run()
            if name in uncapturable:
                times[name] = self._profile(run)
                continue
            # `single` lives until its successor is captured: a pool ends with its last graph.
            single = self._capture(run, 1, pool)
            estimate = max(self._replay([single, single])[1], 1.0)
            calls = min(math.ceil(REPLAY_US / estimate), MOST_CALLS_PER_GRAPH)
            graphs[name] = single if calls == 1 else self._capture(run, calls, pool)
            replays[name] = min(max(round(BUDGET_US / (estimate * calls)), FEWEST_REPLAYS), MOST_REPLAYS)
        announce(None)
        # Turn 0 is not counted: it uploads the graphs, and lets the host get ahead of the GPU.
        schedule = [name for turn in range(MOST_REPLAYS + 1) for name in graphs if turn <= replays[name]]
        samples = self._replay([graphs[name] for name in schedule])
        for name in graphs:
            own = [sample for owner, sample in zip(schedule, samples, strict=True) if owner == name]
            times[name] = statistics.median(own[1:])
        return {name: times[name] for name in runs}

    def _capture(self, run: Run, calls: int, pool: "torch.cuda._POOL_HANDLE") -> _Graph:
        graph = torch.cuda.CUDAGraph()
        with _no_collection(), torch.cuda.graph(graph, pool=pool, stream=self._stream):
            for _ in range(calls):
                run()
        return _Graph(graph, calls)

    def _replay(self, graphs: list[_Graph]) -> list[float]:
        """Queue the graphs back to back, and give the microseconds per call of each."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
        events[0].record()
        for graph, end in zip(graphs, events[1:], strict=True):
            graph.graph.replay()
            end.record()
        self.synchronize()
        spans = zip(graphs, pairwise(events), strict=True)
        return [start.elapsed_time(end) * 1e3 / graph.calls for graph, (start, end) in spans]

    def _profile(self, run: Run, calls: int = 5) -> float:
        self.synchronize()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(calls):
                run()
            self.synchronize()
        on_gpu = [event for event in profile.key_averages() if event.device_type.name == "CUDA"]
        if not on_gpu:
            raise RuntimeError("the profiler saw no kernel")
        return float(sum(event.self_device_time_total for event in on_gpu)) / calls


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage that is freed at a random moment can break a capture, or hide part of a peak."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def timer_for(device_type: str) -> Timer:
    return GraphTimer() if device_type == "cuda" else Timer()
