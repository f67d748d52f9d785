"""The rows to measure, as data that can be sent to a worker, and what the worker does with one."""

import platform
from collections.abc import Collection
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import cache
from importlib import import_module, metadata
from itertools import islice
from pathlib import Path

import torch

import opkit
from opkit.backends.cuda import driver_version
from opkit.bench import host
from opkit.bench.autotuning import compiling_a_share
from opkit.bench.calls import Call, Step, make_calls, passes_of, tf32
from opkit.bench.measure import measure
from opkit.bench.models import MODELS
from opkit.bench.peers import COMPILE, EAGER, PEERS_BY_OP, peers_of
from opkit.bench.results import OPKIT, Row, is_chosen
from opkit.bench.timers import Announce, Timer, timer_for
from opkit.core.discovery import BUILTIN_DIR, OpFolder, builtin_names, open_folder
from opkit.core.packages import installed_ops
from opkit.core.workload import Workload

_folder = cache(open_folder)
_timer = cache(timer_for)


@dataclass(frozen=True)
class Job:
    source: str  # the op or model as the user named it
    op: str
    label: str
    index: int | None  # among its workloads; None for the host's time
    passes: tuple[bool, ...] = ()  # whether each includes backward
    peers: tuple[str, ...] = ()


def jobs_of(source: str, texts: Collection[str] = ()) -> list[Job]:
    """One job for each row of the op or model; with `texts`, for those whose name holds one."""
    folder = None if source in MODELS else open_folder(source)
    name, workloads = (_name_of(folder), _workloads_of(source, folder)) if folder else (source, MODELS[source]())
    jobs = []
    for index, workload in enumerate(workloads):
        peers = tuple(peer.name for peer in peers_of(name, workload.peers))
        jobs.append(Job(source, name, workload.label, index, tuple(passes_of(workload).values()), peers))
    if folder and host.tensor_count(folder):
        jobs.append(Job(source, name, host.LABEL, None))
    return [job for job in jobs if is_chosen(job.op, job.label, texts)]


def _name_of(folder: OpFolder) -> str:
    """Results are stored by this, so an op of a package has its full name."""
    installed = [] if folder.path.parent == BUILTIN_DIR else installed_ops()[0]
    return next((op.full_name for op in installed if op.path == folder.path), folder.name)


def _workloads_of(source: str, folder: OpFolder) -> list[Workload]:
    """The element-wise catalogue is held to eager torch, unless a row names its peers. A user's op gets them all."""
    if folder.op.family != "elementwise" or source not in builtin_names():
        return folder.workloads()
    return [replace(row, peers=(EAGER.name,)) if row.peers is None else row for row in folder.workloads()]


def _workload(job: Job) -> Workload:
    assert job.index is not None
    return (MODELS[job.source]() if job.source in MODELS else _folder(job.source).workloads())[job.index]


def measure_job(job: Job, left_out: Collection[str], device_type: str, announce: Announce) -> Row:
    timer = _timer(device_type)
    if job.index is None:
        row = host.measure_host(_folder(job.source), timer)
    else:
        peers = [peer for peer in peers_of(job.op, job.peers) if peer.name not in left_out]
        row = measure(job.op, _workload(job), peers, timer, announce)
    row.op, row.environment = job.op, _environment(timer)
    return row


def warm_job(
    job: Job, contender: str, backward: bool, device_type: str, memory_fraction: float, claims: Path, announce: Announce
) -> None:
    """Run one pass of a contender, so that the process that times it finds it compiled in a cache on disk."""
    workload, timer = _workload(job), _timer(device_type)
    if device_type == "cuda":
        torch.cuda.set_per_process_memory_fraction(memory_fraction)
    # An error is reported when the row is timed. If it ruins this process, the end of the session raises.
    with timer.session(), tf32(workload.allow_tf32), suppress(Exception):
        ours, eager = make_calls(workload, timer.device)
        if contender == OPKIT:
            for with_backward in job.passes:  # a forward that saves nothing may be another kernel
                Step(ours, timer.device, with_backward)()
            return
        (peer,) = peers_of(job.op, [contender])
        with compiling_a_share(claims) if peer.warming == "shared" else nullcontext():
            peer.prepare(eager, timer.device, backward)


def compiled_jobs(jobs: Collection[Job], skipped: Collection[str]) -> list[Job]:
    """Those in which torch.compile will be a peer."""
    return [job for job in jobs if COMPILE.name in job.peers and COMPILE.name not in skipped]


def get_ready(jobs: Collection[Job], skipped: Collection[str], device_type: str, announce: Announce) -> None:
    """Pay for imports and first uses, which take seconds, while other processes compile. Nothing is timed."""
    timer = _timer(device_type)
    _environment(timer)
    for job in jobs:
        if job.source not in MODELS:
            _folder(job.source)
        for peer in peers_of(job.op, job.peers):
            if peer.module and peer.name not in skipped:
                with suppress(Exception):  # reported when the row is timed
                    import_module(peer.module)
    if device_type == "cuda" and compiled_jobs(jobs, skipped):
        # A process's first compile sets Inductor and Triton up, even if its result is cached.
        with timer.session(), suppress(Exception):
            x = torch.ones(8, device=timer.device, requires_grad=True)
            COMPILE.prepare(Call(lambda x: x.sin(), (x,), {}), timer.device, backward=True)


def _environment(timer: Timer) -> dict[str, str]:
    facts = {"device": timer.device_name, "date": date.today().isoformat(), "torch": str(torch.__version__)}
    if driver := driver_version():
        facts["driver"] = "CUDA {}.{}".format(*driver)
    return facts | {"opkit": opkit.__version__, "python": platform.python_version()} | _package_versions()


@cache
def _package_versions() -> dict[str, str]:
    """Of the compilers and the peers, as far as they are installed as packages."""
    names = ["cupy-cuda12x", "cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "triton"]
    names += [peer.package for peers in PEERS_BY_OP.values() for peer in peers]
    return {name: found.version for name in names for found in islice(metadata.distributions(name=name), 1)}
