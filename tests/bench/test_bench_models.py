"""Model workloads, and the choice of rows and peers."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from opkit.bench import jobs, subjects
from opkit.bench.calls import Call
from opkit.bench.measure import measure
from opkit.bench.peers import EAGER
from opkit.bench.timers import Timer
from opkit.core.folder.packages import PackagedOp
from opkit.suite import formulas, liger, models
from opkit.suite.catalogue import open_subject
from opkit.suite.regenerated import op_names


@pytest.fixture
def small_block():
    return models.gpt_block((2, 8, 32), 4)


def test_the_blocks_rows_pass_their_checks(small_block):
    rows = [measure("gpt_block", workload, [EAGER], Timer()) for workload in small_block]
    assert [row.error for row in rows] == [None] * 3
    assert [[figures.target for figures in row.passes.values()] for row in rows] == [[1, 1], [1], [2.4]]


def test_a_compiled_row_has_the_same_module_as_its_peer():
    row = models.against_itself(models.pair_block(3, (4, 2, 2, 2)), "pair")
    compiled, eager = row.function(), row.baseline()
    assert type(compiled) is type(eager)
    assert all(parameter.any() for parameter in eager.parameters() if parameter.dim() == 2)
    assert (compiled._compiled_call_impl is not None, eager._compiled_call_impl) == (True, None)


@pytest.mark.slow
@pytest.mark.parametrize("rows_of", [formulas.higher_orders, formulas.fused_formulas])
def test_the_rows_of_each_order_pass_their_checks(rows_of):
    assert {measure("formulas", workload, [EAGER], Timer()).error for workload in rows_of((16, 24))} == {None}


def test_each_regenerated_op_has_the_built_in_as_its_peer():
    rows = dict(zip(op_names(), open_subject("regenerated").workloads, strict=True))
    written, generated = rows["silu"].baseline.source, rows["silu"].function.source
    assert (sorted(written.generated), sorted(generated.generated)) == ([], ["cpu_kernel.py", "op.cu"])


def test_a_tolerance_is_enforced(small_block):
    assert "beyond atol = rtol" in measure("gpt_block", replace(small_block[2], tolerance=1e-7), [], Timer()).error


def test_a_row_runs_only_its_own_peers(small_block, monkeypatch):
    monkeypatch.setitem(models.MODELS, "gpt_block", lambda: [replace(small_block[1], peers=("eager",))])
    monkeypatch.setattr(jobs, "_opened", lambda opener, source: opener(source))  # it would keep this model
    planned = jobs.jobs_of("gpt_block", opener=open_subject)
    on_gpu, wall = (jobs.measure_job(job, [], "cpu", lambda name: None) for job in planned)
    assert (list(on_gpu.passes["forward"].times_us), on_gpu.absent) == (["opkit", "eager"], {})
    assert list(wall.passes["forward"].times_us) == ["GPU time", "opkit", "eager"]
    assert [row.label for row in (on_gpu, wall)] == [job.label for job in planned]


def test_an_op_of_a_package_is_stored_under_its_full_name(folder, monkeypatch):
    assert {job.op for job in jobs.jobs_of(str(folder))} == {"softclip"}
    monkeypatch.setattr(subjects, "installed_ops", lambda: ([PackagedOp("acme.ops", folder.resolve())], []))
    assert {job.op for job in jobs.jobs_of(str(folder))} == {"acme.softclip"}


def test_each_text_adds_rows():
    labels = [job.label for job in jobs.jobs_of("gpt_block", ["bf16x3", "768 bf16"], open_subject)]
    assert labels[::2] == ["128x512x768 bf16", "128x512x768 fp32 as bf16x3"]
    assert labels[1::2] == [f"{label}, wall time" for label in labels[::2]]


def test_liger_is_given_the_same_work(monkeypatch):
    def liger_rms_norm(X, W, eps, offset=0.0, casting_mode="llama", in_place=True):
        assert not in_place
        return F.rms_norm(X, W.shape, W, eps)

    stand_in = SimpleNamespace(
        liger_layer_norm=lambda X, W, B, eps: F.layer_norm(X, W.shape, W, B, eps),
        liger_rms_norm=liger_rms_norm,
        liger_softmax=lambda x: x.softmax(-1),
    )
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers.functional", stand_in)
    x, weight, bias = torch.randn(3, 8) / 1000, torch.randn(8), torch.randn(8)
    for op, args, unsuited in [
        ("layer_norm", ((8,), weight, bias), ((8,), weight)),
        ("rms_norm", ((8,), weight), ((3, 8), x)),
        ("softmax", (-1,), (0,)),
    ]:
        peer, eager = getattr(liger, op.upper()), Call(getattr(F, op), (x, *args), {})
        torch.testing.assert_close(peer.adapt(eager).outputs(x.device), eager.outputs(x.device))
        assert peer.adapt(replace(eager, args=(x, *unsuited))) is None
