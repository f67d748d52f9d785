"""Checking and timing one workload. Plain torch stands in for kernels, so that each fault can be planted."""

import dataclasses

import pytest
import torch
from torch import nn

from opkit.bench.calls import Call, make_calls
from opkit.bench.measure import measure
from opkit.bench.peers import EAGER, prepare
from opkit.bench.results import Figures, judge
from opkit.bench.timers import GraphTimer, Timer
from opkit.core.declare.domains import reals
from opkit.core.declare.workload import Peer, Sample, Workload
from tests.bench.helpers import as_kernel

X = Sample((8, 16), torch.float32)
X_BYTES = 8 * 16 * 4
CPU = torch.device("cpu")


def row_of(function, baseline=None, args=(X,), peers=(EAGER,), timer=None, **fields):
    workload = Workload("tiny", args, function=as_kernel(function), baseline=baseline or function, **fields)
    return measure("op", workload, peers, timer or Timer())


class FixedTimer(Timer):
    bandwidth = 1.0
    cache_bytes = X_BYTES // 4

    def compare(self, runs, uncapturable=(), announce=None):
        self.uncapturable = list(uncapturable)
        return dict.fromkeys(runs, 2.0 * X_BYTES)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_both_passes_are_timed_for_every_contender(dtype):
    row = row_of(torch.tanh, args=(Sample((8, 16), dtype),))
    assert (row.error, row.shapes) == (None, [[8, 16]])
    assert {name: list(figures.times_us) for name, figures in row.passes.items()} == {
        "forward": ["opkit", "eager"],
        "forward+backward": ["opkit", "eager"],
    }


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (torch.zeros_like, "output 0 is wrong"),
        (lambda x: x.softmax(-1) * 1.001, "output 0 is wrong"),
        (lambda x: x.softmax(-1).index_fill(0, torch.tensor([3]), torch.nan), "NaN"),
        (lambda x: x.softmax(-1)[1:], "has shape"),
        (lambda x: (x.softmax(-1), x), "the baseline gives"),
        (lambda x: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_wrong_result_is_not_timed(function, complaint):
    row = row_of(function, lambda x: x.softmax(-1))
    assert complaint in row.error
    assert not row.passes


def test_a_wrong_gradient_keeps_the_forward_figures():
    # The true gradient of a summed softmax is zero too: only a random upstream gradient shows this.
    row = row_of(lambda x: x.softmax(-1).detach() + 0 * x, lambda x: x.softmax(-1))
    assert "gradient 0 is wrong" in row.error
    assert list(row.passes) == ["forward"]


def test_a_function_that_launches_nothing_is_refused():
    row = measure("op", Workload("tiny", (X,), function=torch.tanh, baseline=torch.tanh), [EAGER], Timer())
    assert "no opkit kernel was launched" in row.error


def test_several_outputs_integers_and_optional_arguments():
    def largest(x, weight, *, index):
        assert weight is None
        return tuple(x[index].max(-1))

    def off_by_one(x, weight, *, index):
        values, places = largest(x, weight, index=index)
        return values, places + 1

    fields = {"args": (X, None), "kwargs": {"index": lambda device: torch.arange(4, device=device)}}
    assert len(row_of(largest, **fields).passes) == 2
    assert "output 1 differs" in row_of(off_by_one, largest, **fields).error


@pytest.mark.parametrize("frozen", [False, True])
def test_modules_share_a_state_and_their_parameters_take_gradients(frozen):
    class Ours(nn.Linear):
        @as_kernel
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias * 0 + self.bias.detach() if frozen else self.bias)

    workload = Workload(
        "linear", (X,), function=lambda: Ours(16, 4), baseline=lambda: nn.Linear(16, 4), module_dtype=torch.float32
    )
    error = measure("op", workload, [EAGER], Timer()).error
    assert "gradient 1 is wrong" in error if frozen else error is None


def test_autocast_and_tf32_apply_to_contenders_but_not_to_the_truth():
    seen = set()

    def gram(x):
        y = x @ x.T
        seen.add((y.dtype, torch.backends.cuda.matmul.allow_tf32))
        return y

    before = torch.backends.cuda.matmul.allow_tf32
    assert row_of(gram, autocast=torch.bfloat16, allow_tf32=True).error is None
    assert seen == {(torch.bfloat16, True), (torch.float64, False)}
    assert torch.backends.cuda.matmul.allow_tf32 == before


@pytest.mark.parametrize("fields", [{"backward": False}, {"args": (Sample((4,), torch.float32, requires_grad=False),)}])
def test_forward_only(fields):
    row = row_of(torch.tanh, **fields)
    assert (row.error, list(row.passes)) == (None, ["forward"])


def test_samples_follow_their_description():
    sample = Sample((3, 50), torch.bfloat16, reals(2, 3), transposed=True)
    ours, eager = make_calls(Workload("x", (sample,), function=torch.neg, baseline=torch.neg), CPU)
    (x,) = ours.args
    assert (x.shape, x.stride(), x.dtype, x.is_leaf, x.requires_grad) == ((3, 50), (1, 3), torch.bfloat16, True, True)
    assert 2 <= x.min() < x.max() <= 3
    assert eager.args[0] is x


@pytest.mark.parametrize(
    ("function", "count", "tensors_moved"),
    [(torch.sin, 1, [2, 5]), (torch.exp, 1, [2, 5]), (torch.neg, 1, [2, 4]), (torch.add, 2, [3, 3])],
)
def test_least_bytes(function, count, tensors_moved):
    row = row_of(function, args=(X,) * count)
    assert [figures.least_bytes / X_BYTES for figures in row.passes.values()] == tensors_moved


def test_a_speed_beyond_the_memory_is_flagged_on_large_data_only():
    timer = FixedTimer()
    forward, both = row_of(torch.sin, timer=timer).passes.values()
    assert (forward.floor_us, forward.too_fast, forward.met) == (2 * X_BYTES, [], True)
    assert (both.too_fast, both.met) == (["opkit", "eager"], False)
    timer.cache_bytes = 2 * X_BYTES
    assert row_of(torch.sin, timer=timer).passes["forward+backward"].too_fast == []
    assert row_of(torch.sin, timer=timer, floor=False).passes["forward"].floor_us is None


def test_a_peer_gets_the_same_arguments_in_memory_of_its_own():
    x, spread = torch.randn(4, 8, requires_grad=True).T, torch.randn(8, 1).expand(8, 4)
    eager = Call(torch.add, (x,), {"other": spread, "alpha": 2})
    call = prepare(EAGER, eager, CPU, backward=True).call
    assert call.kwargs["alpha"] == 2
    for own, given in zip(call.arguments, (x, spread), strict=True):
        assert torch.equal(own, given) and own.data_ptr() != given.data_ptr()
        assert (own.stride(), own.requires_grad) == (given.stride(), given.requires_grad)


def test_peers_that_are_missing_failing_or_unsuited_cost_nothing_else():
    peers = [
        Peer("absent", lambda call: call, package="no-such-package"),
        Peer("broken", lambda call: dataclasses.replace(call, function=lambda x: 1 / 0)),
        Peer("bare", lambda call: torch.sin),
        Peer("unsuited", lambda call: None),
        Peer("columns", lambda call: dataclasses.replace(call, args=(call.args[0].T,)), capturable=False),
    ]
    timer = FixedTimer()
    row = row_of(torch.sin, peers=peers, timer=timer)
    assert "must give dataclasses.replace(call" in row.absent.pop("bare")
    assert row.absent == {"absent": "missing", "broken": "failed: ZeroDivisionError: division by zero"}
    assert list(row.passes["forward+backward"].times_us) == ["opkit", "columns"]
    assert timer.uncapturable == ["columns"]


@pytest.mark.parametrize(
    ("ours", "target", "counted", "rival", "met"),
    [
        (102.9, 1.0, None, "compile", True),
        (103.1, 1.0, None, "compile", False),
        (90.0, 1.1, None, "compile", True),
        (92.0, 1.1, None, "compile", False),
        (150.0, 1.1, ("eager",), "eager", True),
        (1.0, 1.0, ("liger",), None, None),
    ],
)
def test_targets(ours, target, counted, rival, met):
    figures = Figures({"opkit": ours, "eager": 200.0, "compile": 100.0}, target)
    judge(figures, counted)
    assert (figures.rival, figures.met) == (rival, met)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_graphs_and_the_profiler_both_time_forward_and_backward():
    profiled = Peer("profiled", lambda call: call, capturable=False)
    row = row_of(torch.sin, peers=[EAGER, profiled], timer=GraphTimer())
    assert (row.error, row.absent) == (None, {})
    for figures in row.passes.values():
        assert list(figures.times_us) == ["opkit", "eager", "profiled"]
        assert min(figures.times_us.values()) > 0
        assert figures.peak_bytes["opkit"] >= X_BYTES


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("kind", "rival"), [("chain", "eager"), ("wall", "GPU time")])
def test_host_rows_run_on_the_gpu(kind, rival):
    workload = Workload("tiny", (X,), function=as_kernel(torch.sin), baseline=torch.sin)
    row = measure("op", workload, [EAGER], GraphTimer(), kind=kind)
    assert (row.error, [figures.rival for figures in row.passes.values()]) == (None, [rival] * 2)
