"""Whole runs in worker processes, with the emulator in place of the GPU."""

import os

import pytest

from opkit.bench import host, store
from opkit.bench.jobs import jobs_of
from opkit.bench.results import Row
from opkit.bench.run import _measure, contested_first
from opkit.bench.timers import Timer
from opkit.bench.warm import tasks_of, warm
from opkit.cli import bench, main
from opkit.core.discovery import open_folder
from opkit.core.scaffold import new_op
from opkit.worker import WorkerLostError


def folder_with(directory, name, workloads):
    """The template, with these workloads in place of its own."""
    folder = new_op(name, directory)
    with (folder / "mod.py").open("a") as module:
        module.write(f"""
import os, torch
from opkit.core.workload import Sample, Workload
X = (Sample((4, 33), torch.float32), 2.0)
_op.workloads = lambda function: {workloads}
""")
    return str(folder)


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
    catalogue, fused, own = jobs_of("neg"), jobs_of("bias_gelu"), jobs_of(str(new_op("bench_own", tmp_path)))
    assert [jobs[0].peers for jobs in (catalogue, fused, own)] == [("eager",), *[("eager", "compile")] * 2]
    assert contested_first([catalogue, fused, own]) == [fused, own, catalogue]


def test_builds_alone_are_shared_out_only_if_they_are_many():
    job = jobs_of("neg")[0]
    assert tasks_of([job] * 3, [], 16) == []
    assert tasks_of([job] * 30, [], 16) == [(job, "opkit", True)] * 30


def test_host_time_is_a_row_of_an_elementwise_op(monkeypatch):
    monkeypatch.setattr(host, "CALLS_PER_BATCH", 2)
    assert [job.label for job in jobs_of("bias_gelu", ["HOST"])] == ["host time"]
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
    warm(jobs_of(folder), "cpu")
    processes, grad_modes = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert sorted(grad_modes) == ["False", "True"]
    assert str(os.getpid()) not in processes
