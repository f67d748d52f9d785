"""The arithmetic and order of graph timing, on a pretend GPU whose clock is exact."""

import gc
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from opkit.bench.timers import BUDGET_US, MOST_REPLAYS, REPLAY_US, GraphTimer

LAUNCH_GAP_US = 5


class PretendGpu:
    def __init__(self):
        self.now = 0.0
        self.capturing = None
        self.replayed = []

    def kernel(self, microseconds):
        if self.capturing is not None:
            self.capturing.append(microseconds)

    def make_graph(self):
        kernels = []

        def replay():
            self.now += LAUNCH_GAP_US + sum(kernels)
            self.replayed.append(kernels)

        return SimpleNamespace(kernels=kernels, replay=replay)

    @contextmanager
    def capture(self, graph, pool, stream):
        self.capturing = graph.kernels
        yield
        self.capturing = None

    def make_event(self, enable_timing):
        event = SimpleNamespace()
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event


@pytest.fixture
def gpu(monkeypatch):
    gpu = PretendGpu()
    stand_ins = {
        "CUDAGraph": gpu.make_graph,
        "graph": gpu.capture,
        "Event": gpu.make_event,
        "current_device": lambda: 0,
        "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=2**20),
        **dict.fromkeys(["Stream", "graph_pool_handle", "synchronize"], lambda: None),
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return gpu


def test_launch_gaps_do_not_count(gpu):
    truth = {"tiny": 3.0, "usual": 134.0, "long": 30_000.0}
    times = GraphTimer().compare({name: lambda time=time: gpu.kernel(time) for name, time in truth.items()})
    assert times == pytest.approx(truth, rel=0.01)


def test_contenders_take_turns_within_the_budget(gpu):
    GraphTimer().compare({"a": lambda: gpu.kernel(134.0), "b": lambda: gpu.kernel(135.0)})
    order = [kernels[0] for kernels in gpu.replayed if len(kernels) > 1]
    assert len(order) > 20
    assert all(first != second for first, second in pairwise(order))
    assert gpu.now == pytest.approx(2 * MOST_REPLAYS * REPLAY_US, rel=0.2)
    assert gpu.now < 2 * BUDGET_US


def test_garbage_is_collected_only_if_a_workload_left_tensors(gpu, monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(gpu.allocated))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: nullcontext())
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: gpu.allocated)
    timer = GraphTimer()
    for allocated in (0, 64, 64, 32, 48):
        gpu.allocated = allocated
        with timer.session():
            pass
    assert collections == [64, 48]
