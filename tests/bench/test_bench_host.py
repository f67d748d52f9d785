"""Chained host time and wall time. Where a figure is asserted, the clock is a pretend one."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import opkit
from opkit.bench import jobs, tables, timers, verify
from opkit.bench.calls import Call, Step
from opkit.bench.chains import CALLS, Chain, chained_figures, fed_position
from opkit.bench.measure import measure
from opkit.bench.peers import EAGER
from opkit.bench.small_calls import small_call
from opkit.bench.subjects import Subject, open_op
from opkit.bench.timers import Timer, announce_nothing
from opkit.core import Sample, Workload
from opkit.core.discovery import builtin_names
from opkit.core.folder.scaffold import new_op
from opkit.suite import catalogue
from tests.bench.helpers import as_kernel, folder_with

CPU = torch.device("cpu")
X = Sample((4, 8), torch.float32)


class PretendTimer(Timer):
    """A host that queues work for a device. Each sync costs the host 7 us."""

    def __init__(self):
        self.host = self.idle_at = 0.0

    def kernel(self, host_us, gpu_us):
        def run(x):
            self.host += host_us
            self.idle_at = max(self.host, self.idle_at) + gpu_us
            return x.sin()

        return as_kernel(run)

    def synchronize(self):
        self.host = max(self.host, self.idle_at) + 7

    def compare(self, runs, uncapturable=(), announce=None):
        return dict.fromkeys(runs, 1000.0)


@pytest.fixture
def timer(monkeypatch):
    timer = PretendTimer()
    monkeypatch.setattr(timers, "time", SimpleNamespace(perf_counter=lambda: timer.host / 1e6))
    return timer


def row_of(timer, kind, ours, theirs, host_target):
    workload = Workload("x", (X,), {}, timer.kernel(*ours), timer.kernel(*theirs), host_target=host_target)
    return measure("op", workload, [EAGER], timer, kind=kind)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_a_chain_gives_the_hosts_time_for_one_call(timer):
    forward, both = row_of(timer, "chain", (15, 0), (10, 0), (1.4, 1.6)).passes.values()
    assert [forward.times_us, both.times_us] == [pytest.approx({"opkit": 15, "eager": 10})] * 2
    assert (forward.ratio, forward.met, both.met, both.gpu_paced) == (pytest.approx(1.5), False, True, [])


def test_a_peer_that_waits_for_the_gpu_gives_no_met_target(timer):
    row = row_of(timer, "chain", (15, 5), (10, 20), (1.5, 1.5))
    assert [(figures.gpu_paced, figures.met) for figures in row.passes.values()] == [(["eager"], False)] * 2
    assert "SUSPECT: the GPU set the pace of eager's forward" in tables.row_text(row)


# A loop that the host paces has ten steps here, and ends with the last one's kernel.
@pytest.mark.parametrize(("host_us", "wall_us", "met"), [(3000, 3100, False), (200, 1000, True)])
def test_wall_time_is_held_to_the_gpu_time(timer, host_us, wall_us, met):
    forward = row_of(timer, "wall", (host_us, 1000), (10, 500), (1.15, 1.15)).passes["forward"]
    assert forward.times_us == pytest.approx({"GPU time": 1000, "opkit": wall_us, "eager": 500}, rel=0.03)
    assert (forward.rival, forward.met) == ("GPU time", met)


@pytest.mark.parametrize("kind", ["chain", "wall"])
def test_a_slow_start_is_not_timed(timer, kind, monkeypatch):
    calls, laps, steady = [], timer.laps, timer.kernel(100, 0)

    def first_laps(*arguments):
        assert len(calls) > 5
        return laps(*arguments)

    monkeypatch.setattr(timer, "laps", first_laps)
    workload = Workload("x", (X,), {}, lambda x: calls.append(1) or steady(x), torch.sin, backward=False)
    assert measure("op", workload, [], timer, kind=kind).passes["forward"].times_us["opkit"] == pytest.approx(100)


def test_a_fed_chain_has_one_backward_through_every_call():
    gain, x = leaf(8), leaf(4, 8)
    call = Call(lambda gain, x: (gain * x).sin(), (gain, x), {})
    chain = Chain(Step(call, CPU, backward=True), fed_position(call, CPU))
    chain()
    first_gain, of_x, *other_gains = chain()
    y = x
    for _ in range(CALLS):
        y = call.function(gain, y)
    expected = torch.autograd.grad(y, (gain, x), chain._upstream)
    assert len(other_gains) == CALLS - 1
    torch.testing.assert_close((first_gain + sum(other_gains), of_x), expected)


@pytest.mark.parametrize("function", [lambda x: x.sum(0), lambda x: (x.sin(), x.argmax(), x.cos()), torch.exp])
def test_results_that_cannot_feed_all_start_the_backward(function):
    call = Call(function, (leaf(4, 8),), {})
    assert fed_position(call, CPU) is None
    gradients = Chain(Step(call, CPU, backward=True), None)()
    assert len(gradients) == CALLS and all(gradient.any() for gradient in gradients)


def test_no_contender_is_fed_unless_all_can_be():
    x, seen = leaf(4, 8), []
    calls = {"opkit": Call(lambda x: seen.append(x) or x.sin(), (x,), {}), "peer": Call(torch.sum, (x,), {})}
    chained_figures({name: Step(call, CPU, False) for name, call in calls.items()}, None, Timer(), announce_nothing)
    assert all(torch.equal(argument, x) for argument in seen[-CALLS:])


def shapes_of(workload):
    return [argument.shape for argument in workload.args if isinstance(argument, Sample)]


def derived(function, *args):
    return small_call(Subject("op", [Workload("large", args, {}, function, function)]), CPU)


def test_constants_and_indices_shrink_with_the_shapes():
    def function(x, width, shape, rows):
        return F.layer_norm(x, shape)[rows] + x.new_zeros(width)

    def rows(device):
        return torch.arange(5000, device=device).flip(0)

    small = derived(function, Sample((5000, 768), torch.float32), 768, (768,), rows)
    assert (shapes_of(small), small.args[1:3], small.args[3](CPU).shape) == ([(32, 32)], (32, (32,)), (32,))


def test_tied_lengths_are_left_alone():
    x, wide = Sample((5000, 64), torch.float32), Sample((128,), torch.float32)
    assert shapes_of(derived(lambda x, wide: x.repeat(1, 2) * wide, x, wide)) == [(32, 64), (128,)]


@pytest.mark.parametrize("kind", ["elementwise", "rowwise", "custom"])
def test_a_new_op_has_a_chained_row(kind, tmp_path):
    (job,) = jobs.jobs_of(str(new_op(f"chained_{kind}", tmp_path, kind)), ["chained host"])
    row = jobs.measure_job(job, [], "cpu", announce_nothing)
    assert (row.error, row.absent, row.label, row.shapes[0]) == (None, {}, job.label, [32, 32])
    assert [list(figures.times_us) for figures in row.passes.values()] == [["opkit", "eager"]] * 2


@pytest.mark.parametrize(
    ("name", "shapes"), [("pass_messages", [(8, 8)] * 2), ("triangle_attention", [(8,) * 5] * 3 + [(8, 1, 8, 8, 8)])]
)
def test_a_custom_op_with_no_workload_is_called_as_declared(name, shapes):
    assert shapes_of(small_call(replace(open_op(name), workloads=[]), CPU)) == shapes


def test_an_op_with_no_small_call_says_so_and_does_not_fail(tmp_path):
    workloads = "[Workload('a', X, function=lambda x, limit: x.view(4, 33))]"
    (job,) = jobs.jobs_of(folder_with(tmp_path, "bench_rigid", workloads), ["chained"])
    row = jobs.measure_job(job, [], "cpu", announce_nothing)
    assert (row.error, row.passes) == (None, {})
    assert "declare one as a Workload with chained=True" in tables.summary_text([row])


@pytest.mark.parametrize("name", builtin_names())
def test_every_built_in_op_has_one_small_call_that_passes_its_check(name, monkeypatch):
    monkeypatch.setattr(verify, "launching", lambda run: run())  # the formulas stand in for the kernels
    monkeypatch.setattr("opkit.bench.measure.chained_figures", lambda steps, *_: SimpleNamespace(times_us={}))
    monkeypatch.setattr(Timer, "session", lambda self: opkit.backend("reference"))
    (job,) = (job for job in jobs.jobs_of(name, opener=catalogue.open_subject) if job.kind == "chain")
    row = jobs.measure_job(job, job.peers, "cpu", announce_nothing)
    assert (row.error, row.absent, next(iter(row.passes))) == (None, {}, "forward")
    assert max(torch.Size(shape).numel() for shape in row.shapes) <= (4096 if job.index is None else 2**21)


def test_the_targets_of_host_time():
    subjects = map(catalogue.open_subject, catalogue.names())
    assert {
        (each.name, row.chained): row.host_target for each in subjects for row in each.workloads if row.host_target
    } == {
        ("gelu", True): (1.5, 1.4),
        ("layer_norm", True): (1.3, 2),
        ("attention_core", True): (2.5, 3),
        ("triangle_attention", True): (0.3, 0.35),
        ("triangle_multiplicative_update", True): (0.1, 0.12),
        ("pass_messages", True): (1, 2),
        ("neighbor_pairs", False): (3.5, 3.5),
        ("adamw_step", False): (2, 2),
        ("pair_block", False): (1.15, 1.15),
    }
