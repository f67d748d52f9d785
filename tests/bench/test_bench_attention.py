"""The attention rows and their peers, at small sizes."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import opkit
from opkit.bench import jobs, tables
from opkit.bench.autotuning import compiling_a_share
from opkit.bench.calls import Step, make_calls
from opkit.bench.measure import measure
from opkit.bench.peers import peers_of, prepare
from opkit.bench.results import Figures, Row
from opkit.bench.timers import Timer
from opkit.bench.warm import tasks_of
from opkit.ops.attention_core import workloads as core
from opkit.ops.triangle_attention import workloads as triangle
from opkit.suite.attention import TRIANGLE_TRIFAST

CPU = torch.device("cpu")


def eager_call(workload):
    return make_calls(replace(workload, function=workload.baseline), CPU)[1]


@pytest.mark.parametrize(
    ("op", "workload", "gradient_count"),
    [
        ("attention_core", core.workload((3, 2, 21, 8), "fp32", torch.float32, 2.0), 3),
        ("triangle_attention", triangle.workload(21, "fp32", (1.5, 1.5)), 4),
    ],
)
def test_sdpa_does_the_same_work_as_the_baseline(op, workload, gradient_count):
    eager = Step(eager_call(workload), CPU, True)
    (out,), gradients = eager()
    (peer,) = peers_of(op, replace(workload, peers=("sdpa",)))
    sdpa = prepare(peer, eager.call, CPU, True)
    sdpa.upstream = [eager.upstream[0].view_as(sdpa.upstream[0])]
    (their_out,), their_gradients = sdpa()
    assert len(gradients) == gradient_count
    for theirs, expected in zip([their_out, *their_gradients], [out, *gradients], strict=True):
        torch.testing.assert_close(theirs.reshape(expected.shape), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "workload"),
    [
        ("attention_core", core.workload((3, 2, 21, 8), "bf16", torch.bfloat16, 1.3)),
        ("triangle_attention", triangle.workload(9, "bf16", (1.3, 1.5))),
    ],
)
def test_the_kernels_pass_the_check_of_a_small_row(op, workload):
    workload = replace(workload, function=getattr(opkit, op), peers=("eager", "sdpa"))
    row = measure(op, workload, peers_of(op, workload), Timer())
    assert (row.error, row.absent) == (None, {})
    assert [list(figures.times_us) for figures in row.passes.values()] == [["opkit", "eager", "sdpa"]] * 2


def test_trifast_gets_heads_first_and_a_mask_of_what_to_drop(monkeypatch):
    def as_trifast(q, k, v, bias, mask):
        assert all(x.is_contiguous() and x.is_leaf and x.requires_grad for x in (q, k, v, bias))
        logits = q @ k.mT * q.shape[-1] ** -0.5 + bias[:, :, None]
        return logits.masked_fill(mask[:, None, :, None], -1e9).softmax(-1) @ v

    monkeypatch.setitem(sys.modules, "trifast", SimpleNamespace(triangle_attention=as_trifast))
    eager = eager_call(triangle.workload(21, "fp32", (1.5, 1.5)))
    (theirs,) = TRIANGLE_TRIFAST.adapt(eager).outputs(CPU)
    torch.testing.assert_close(theirs.transpose(1, 2), eager.outputs(CPU)[0])


@pytest.mark.parametrize(("op", "module"), [("attention_core", core), ("triangle_attention", triangle)])
def test_every_row_names_known_peers(op, module):
    for workload in module.WORKLOADS:
        assert tuple(peer.name for peer in peers_of(op, workload)) == workload.peers


def test_every_process_shares_an_autotuner_after_the_single_tasks(monkeypatch):
    monkeypatch.setattr(jobs, "is_installed", lambda peer: True)
    job = jobs.jobs_of("triangle_attention")[0]
    assert tasks_of([job], [], 3) == [(job, name, True) for name in ["cuequivariance", "opkit", *["trifast"] * 3]]
    assert tasks_of([job], ["trifast", "cuequivariance"], 3) == []
    monkeypatch.setattr(jobs, "is_installed", lambda peer: False)
    assert tasks_of(jobs.jobs_of("triangle_attention")[:1], [], 3) == []


def test_a_kernel_is_claimed_once_and_no_tuning_is_remembered(tmp_path):
    triton = pytest.importorskip("triton")
    tuner, runs = triton.runtime.Autotuner(lambda: None, [], [], [], None, None), []
    tuner.cache["key"] = "choice"
    kernel = SimpleNamespace(module="peer", name="forward")
    with compiling_a_share(tmp_path):
        skips = [triton.knobs.runtime.jit_cache_hook(fn=kernel, key=key, repr="") for key in "aba"]
        tuner.do_bench(lambda: runs.append(1), quantiles=(0.5, 0.2, 0.8))
    assert (skips, runs, tuner.cache) == ([False, False, True], [1], {})
    assert triton.knobs.runtime.jit_cache_hook is None


def test_trifast_has_a_column_of_memory_though_another_peer_is_faster():
    peaks = {"opkit": 2**20, "sdpa": 2**23, "trifast": 2**21}
    figures = Figures({"opkit": 1.0, "sdpa": 2.0, "trifast": 3.0}, 1.3, "sdpa", 2.0, True, peaks)
    table = tables.summary_markdown([Row("triangle_attention", "row", passes={"forward": figures})])
    assert "| Peak MiB | Fastest peer's | trifast's |" in table
    assert "| met | 1 | 8 | 2 |" in table
