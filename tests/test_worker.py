"""Whatever goes wrong in a worker, the work goes on in a new one."""

import importlib
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from opkit.worker import Worker, WorkerLostError

TASKS = """
import ctypes, os, signal, subprocess

def identify(announce):
    return os.getpid()

def fail(how, announce):
    announce("peer")
    if how == "raise":
        raise RuntimeError("illegal address")
    if how == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    signal.pause()

def start_compiler(announce):
    return subprocess.Popen(["sleep", "600"], process_group=0).pid  # in a group of its own, as under ninja

def hold_the_gil(announce):
    print("endless", flush=True)
    ctypes.PyDLL(None).sleep(600)
"""

PARENT = """
from concurrent.futures import ThreadPoolExecutor
import worker_tasks
from opkit.worker import Worker

with ThreadPoolExecutor() as threads:  # the worker must outlive the thread that starts it
    worker = threads.submit(Worker).result()
print(worker.call(worker_tasks.identify), worker.call(worker_tasks.start_compiler), flush=True)
worker.call(worker_tasks.hold_the_gil)
"""


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    (tmp_path / "worker_tasks.py").write_text(TASKS)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("worker_tasks")


@pytest.mark.parametrize(
    ("how", "reason"),
    [("raise", "RuntimeError: illegal address"), ("die", "died with status -9"), ("hang", "no answer")],
)
def test_a_lost_worker_names_the_culprit_and_is_replaced(tasks, how, reason):
    with Worker() as process:
        first = process.call(tasks.identify)
        assert process.call(tasks.identify) == first != os.getpid()
        with pytest.raises(WorkerLostError, match=reason) as lost:
            process.call(tasks.fail, how, patience_s=1.0 if how == "hang" else 60.0)
        assert (lost.value.culprit, lost.value.hung) == ("peer", how == "hang")
        second = process.call(tasks.identify)
    assert second != first
    assert not any(os.path.exists(f"/proc/{pid}") for pid in (first, second))


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def assert_they_end(pids):
    deadline = time.monotonic() + 10
    while (left := list(filter(is_running, pids))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for pid in left:
        os.kill(pid, signal.SIGKILL)
    assert not left


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_busy_worker_and_its_compiler_end_with_the_parent(tasks, how):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", PARENT], env=environment, stdout=subprocess.PIPE, text=True) as parent:
        pids = list(map(int, parent.stdout.readline().split()))
        assert parent.stdout.readline() == "endless\n"
        parent.send_signal(how)
    assert_they_end(pids)


@pytest.mark.parametrize("how", ["raise", "die"])
def test_a_lost_worker_leaves_no_compiler(tasks, how):
    with Worker() as process:
        compiler = process.call(tasks.start_compiler)
        with pytest.raises(WorkerLostError):
            process.call(tasks.fail, how)
    assert_they_end([compiler])
