"""Whole runs in worker processes, with the emulator in place of the GPU."""

import os

import pytest

from opkit.bench import host, run, store
from opkit.bench.jobs import jobs_of
from opkit.bench.results import Row
from opkit.bench.run import _measure, contested_first
from opkit.bench.timers import Timer
from opkit.bench.warm import tasks_of, warm
from opkit.cli import bench, main
from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op
from opkit.suite.catalogue import open_subject
from opkit.worker import WorkerLostError
from tests.bench.helpers import folder_with


class ScriptedWorker:
    """Is lost to each culprit in turn, then gives a row."""

    def __init__(self, *culprits):
        self.culprits = list(culprits)
        self.left_out = []

    def call(self, function, job, left_out, device_type):
        self.left_out.append(left_out)
        if self.culprits:
            raise WorkerLostError("illegal address", self.culprits.pop(0))
        return Row(job.op, job.label)


def test_a_row_is_measured_again_without_the_peer_that_crashed():
    scripted = ScriptedWorker("compile")
    row = _measure(scripted, jobs_of("bias_gelu")[0], [], "cpu")
    assert (row.error, row.absent) == (None, {"compile": "failed: illegal address"})
    assert scripted.left_out == [[], ["compile"]]


@pytest.mark.parametrize("culprit", ["opkit", None])
def test_any_other_crash_fails_the_row(culprit):
    row = _measure(ScriptedWorker(culprit), jobs_of("bias_gelu")[0], ["compile"], "cpu")
    assert (row.error, row.absent) == ("illegal address", {"compile": "skipped"})


def test_the_catalogue_meets_eager_alone_and_a_users_op_meets_compile_too(tmp_path):
    sources = "neg", "bias_gelu", str(new_op("bench_own", tmp_path))
    catalogue, fused, own = (jobs_of(source, opener=open_subject) for source in sources)
    assert [jobs[0].peers for jobs in (catalogue, fused, own)] == [("eager",), *[("eager", "compile")] * 2]
    assert contested_first([catalogue, fused, own]) == [fused, own, catalogue]


def test_builds_alone_are_shared_out_only_if_they_are_many():
    job = jobs_of("neg", opener=open_subject)[0]
    assert tasks_of([job] * 3, [], 16) == []
    assert tasks_of([job] * 30, [], 16) == [(job, "opkit", True)] * 30


def test_host_time_is_a_row_of_an_elementwise_op(monkeypatch):
    monkeypatch.setattr(host, "CALLS_PER_BATCH", 2)
    assert [job.label for job in jobs_of("bias_gelu", ["HOST"])] == ["chained host time", "host time"]
    row = host.measure_host(open_folder("mul"), Timer())
    assert row.shapes == [[1024], [1024]]
    assert [(figures.target, figures.rival) for figures in row.passes.values()] == [
        (1.6, "torch.relu"),
        (2.0, "torch.relu"),
    ]
    for figures in row.passes.values():
        assert figures.ratio == figures.times_us["opkit"] / figures.times_us["torch.relu"]


@pytest.mark.slow
def test_failures_cost_only_their_own_rows(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench, "require_gpu", lambda: "cpu")
    workloads = """[
        Workload("row good", X),
        Workload("row crash", X, function=lambda x, limit: os._exit(7)),
        Workload("row wrong", X, baseline=lambda x, limit: x + 1),
        Workload("row last", X),
    ]"""
    folder = folder_with(tmp_path, "bench_mixed", workloads)
    broken = folder_with(tmp_path, "bench_broken", "1 / 0")
    results, page = tmp_path / "new" / "results.json", tmp_path / "page.md"
    page.write_text("<!-- bench: bench_mixed -->\n<!-- /bench -->\n")

    options = ["-k", "row", "--peers", "eager", "--json", str(results), "--docs", str(page)]
    assert main(["bench", broken, folder, *options]) == 1

    good, crash, wrong, last = store.read(results)["bench_mixed"]
    for row in (good, last):
        assert (row.error, row.absent, row.environment["device"]) == (None, {"compile": "skipped"}, "emulator")
        assert [list(figures.times_us) for figures in row.passes.values()] == [["opkit", "eager"]] * 2
        assert [figures.least_bytes / (4 * 33 * 4) for figures in row.passes.values()] == [2, 5]
    assert crash.error == "the process died with status 7"
    assert "output 0 is wrong" in wrong.error
    assert "ZeroDivisionError" in capsys.readouterr().out
    assert "| bench_mixed row last |" in page.read_text()


@pytest.mark.slow
def test_each_pass_is_warmed_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1})
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")  # Inductor needs a minute on the CPU
    log = tmp_path / "calls"
    note = f"print(os.getpid(), torch.is_grad_enabled(), file=open({str(log)!r}, 'a'), flush=True)"
    folder = folder_with(tmp_path, "bench_warm", f"[Workload('a', X, baseline=lambda x, limit: {note} or x * limit)]")
    warm(jobs_of(folder)[:1], "cpu")
    processes, grad_modes = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert sorted(grad_modes) == ["False", "True"]
    assert str(os.getpid()) not in processes


def test_a_modules_two_rows_are_warmed_once():
    on_gpu, wall = jobs_of("gpt_block", ["768 bf16"], open_subject)
    assert {job for job, _, _ in tasks_of([on_gpu, wall], [], 16)} == {on_gpu}
    assert tasks_of([wall] * 30, [], 16) == [(wall, "opkit", True)] * 30


@pytest.mark.slow
def test_a_folders_own_peer_and_host_rows_join_the_stored_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "require_gpu", lambda: "cpu")
    peer = "Peer('mylib', lambda call: replace(call, function=lambda x, limit: limit * (x / limit).tanh()))"
    folder = folder_with(tmp_path, "bench_peer", f"[Workload('a', X, further_peers=({peer},), host_target=(9, 9))]")
    results, kept = tmp_path / "results.json", Row("bench_peer", "a")
    store.update(results, [kept], drop_others=True)

    assert (
        main(["bench", folder, "--host", "-k", "wall", "-k", "chain", "--peers=eager,mylib", f"--json={results}"]) == 0
    )

    old, wall, chain = store.read(results)["bench_peer"]
    assert (old, wall.label, chain.label, chain.shapes) == (kept, "a, wall time", "chained host time", [[4, 32]])
    assert [list(each.times_us) for each in wall.passes.values()] == [["GPU time", "opkit", "eager", "mylib"]] * 2
    assert [(each.rival, each.target, each.met) for each in chain.passes.values()] == [("eager", None, None)] * 2


def test_host_rows_alone_never_drop_an_ops_other_rows(monkeypatch):
    asked = []
    monkeypatch.setattr(bench, "require_gpu", lambda: "cpu")
    monkeypatch.setattr(run, "run", lambda plans, *_, whole_ops: asked.append((plans, whole_ops)) or [])
    assert main(["bench", "gelu", "pair_block", "--host"]) == 0
    ((plans, whole_ops),) = asked
    assert ([[job.kind for job in jobs] for jobs in plans], whole_ops) == ([["chain", "host"], ["wall"] * 3], False)
