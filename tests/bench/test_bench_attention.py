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
from opkit.core import Sample
from opkit.ops.attention_core import workloads as core
from opkit.ops.triangle_attention import workloads as triangle
from opkit.suite.attention import TRIANGLE_FLASHPAIRFORMER, TRIANGLE_FLEX, TRIANGLE_MINIWORLD, TRIANGLE_TRIFAST

CPU = torch.device("cpu")
SHARED_BIAS_ARGS = (*[Sample((2, 2, 21, 8), torch.float32)] * 3, Sample((1, 2, 21, 21), torch.float32))


def eager_call(workload):
    return make_calls(replace(workload, function=workload.baseline), CPU)[1]


@pytest.mark.parametrize(
    ("op", "workload", "gradient_count"),
    [
        ("attention_core", core.workload((3, 2, 21, 8), "fp32", torch.float32, 2.0), 3),
        ("attention_core", replace(core.biased_workload((2, 2, 21, 8)), args=SHARED_BIAS_ARGS), 4),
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


def padded_call():
    return eager_call(triangle.padded_workload(12, backward=True)).widened()


def tokens_first_attention(q, k, v, bias):
    q, k, v = (x.transpose(2, 3) for x in (q, k, v))
    return triangle.baseline(q, k, v, bias[:, None]).transpose(2, 3)


def assert_gives_the_baselines_result(peer, eager, arrange):
    with torch.no_grad():
        torch.testing.assert_close(arrange(*peer.adapt(eager).outputs(CPU)), eager.outputs(CPU)[0])
    assert peer.adapt(eager_call(triangle.workload(12, "fp32", (1.0, 1.0)))) is None, "it took a random mask"


def test_flex_gets_the_mask_folded_into_the_bias(monkeypatch):
    def as_flex(q, k, v, score_mod):
        indices = torch.meshgrid(*map(torch.arange, (*q.shape[:3], k.shape[2])), indexing="ij")
        return score_mod(q @ k.mT * q.shape[-1] ** -0.5, *indices).softmax(-1) @ v

    monkeypatch.setattr("torch.nn.attention.flex_attention.flex_attention", as_flex)
    monkeypatch.setattr(torch, "compile", lambda **_: lambda function: function)
    assert_gives_the_baselines_result(TRIANGLE_FLEX, padded_call(), lambda out: out[None])


def test_flashpairformer_gets_joined_heads_and_each_rows_length(monkeypatch):
    def forward(q, k, v, biases):
        lengths, bias = biases
        bias = bias.masked_fill(torch.arange(bias.shape[-1]) >= lengths[0, 0], -1e9)
        return tokens_first_attention(*(x.unflatten(-1, (triangle.HEADS, -1)) for x in (q, k, v)), bias)

    kernels = SimpleNamespace(ClaudeKitTriangleAttentionSM90D32=lambda *_: SimpleNamespace(forward=forward))
    monkeypatch.setattr("opkit.suite.attention.import_module", lambda _: kernels)
    assert_gives_the_baselines_result(TRIANGLE_FLASHPAIRFORMER, padded_call(), lambda out: out.transpose(2, 3))


def test_miniworlds_kernels_give_the_baselines_result_and_gradients(monkeypatch):
    def gradients(q, k, v, bias, grad_out, *_):
        return torch.func.vjp(tokens_first_attention, q, k, v, bias)[1](grad_out)

    def bwd_q(kernels, *given):
        grad_q, _, _, grad_bias = gradients(*given)
        given[-1].add_(grad_bias)
        return grad_q

    library = SimpleNamespace(
        scaled_bias=lambda bias: bias,
        _core=lambda: SimpleNamespace(triattn_fwd=lambda *given: (tokens_first_attention(*given[:4]), None)),
        _bwd=lambda: SimpleNamespace(triattn_delta=torch.mul, triattn_bwd_kv=lambda *given: gradients(*given)[1:3]),
        bwd_q=bwd_q,
    )
    monkeypatch.setattr("opkit.suite.attention.import_module", lambda _: library)
    eager = Step(padded_call(), CPU, True)
    assert_gives_the_baselines_result(TRIANGLE_MINIWORLD, eager.call, lambda out: out.transpose(2, 3))
    *expected, grad_bias = eager()[1]
    found = Step(TRIANGLE_MINIWORLD.adapt(eager.call), CPU, True, [eager.upstream[0].transpose(2, 3)])()[1]
    torch.testing.assert_close(list(found), [*(grad.transpose(2, 3) for grad in expected), grad_bias[:, 0]])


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
