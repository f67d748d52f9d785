"""The rows to measure, as data that can be sent to a worker, and what the worker does with one."""

import platform
from collections.abc import Collection, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import date
from functools import cache
from importlib import import_module, metadata
from pathlib import Path

import torch

import opkit
from opkit.backends.cuda import driver_version
from opkit.bench import host
from opkit.bench.autotuning import compiling_a_share
from opkit.bench.calls import Call, Step, make_calls, passes_of, tf32
from opkit.bench.measure import label_of, measure
from opkit.bench.peers import COMPILE, EAGER, is_installed, peers_of, prepare
from opkit.bench.results import OPKIT, Kind, Row, is_chosen
from opkit.bench.small_calls import NoSmallCallError, small_call, small_call_peers
from opkit.bench.subjects import Opener, Subject, open_op
from opkit.bench.timers import Announce, Timer, timer_for
from opkit.core import Peer, Workload
from opkit.core.discovery import OpFolder

_timer = cache(timer_for)
_COMPILERS = ("cupy-cuda12x", "cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "triton")


@dataclass(frozen=True)
class Job:
    opener: Opener
    source: str  # the op or model as the user named it
    op: str
    label: str
    kind: Kind
    index: int | None = None  # among its workloads; None for a row that no workload declares
    passes: tuple[bool, ...] = (False,)  # whether each includes backward
    peers: tuple[str, ...] = ()
    warming: tuple[tuple[str, str], ...] = ()  # the name and `warming` of each installed peer that has one


def jobs_of(source: str, texts: Collection[str] = (), opener: Opener = open_op) -> list[Job]:
    """One job for each row of the op or model; with `texts`, for those whose name holds one."""
    subject = opener(source)
    about = opener, source, subject.name
    jobs = []
    for index, workload in enumerate(subject.workloads):
        for kind in _kinds_of(workload):
            peers = peers_of(subject.name, workload, kind)
            names = tuple(peer.name for peer in peers)
            warming = tuple((peer.name, peer.warming) for peer in peers if peer.warming and is_installed(peer))
            passes = tuple(passes_of(workload).values())
            jobs.append(Job(*about, label_of(workload.label, kind), kind, index, passes, names, warming))
    if subject.folder and not any(workload.chained for workload in subject.workloads):
        jobs.append(Job(*about, label_of("", "chain"), "chain", peers=small_call_peers(subject)))
    if subject.folder and host.tensor_count(subject.folder):
        jobs.append(Job(*about, host.LABEL, "host"))
    return [job for job in jobs if is_chosen(job.op, job.label, texts)]


def _kinds_of(workload: Workload) -> Iterator[Kind]:
    yield "chain" if workload.chained else "gpu"
    if not workload.chained and (workload.module_dtype is not None or workload.host_target is not None):
        yield "wall"


@cache
def _opened(opener: Opener, source: str) -> Subject:
    return opener(source)


def _folder(job: Job) -> OpFolder:
    folder = _opened(job.opener, job.source).folder
    assert folder is not None
    return folder


def _workload(job: Job, timer: Timer) -> Workload:
    subject = _opened(job.opener, job.source)
    if job.index is not None:
        return subject.workloads[job.index]
    with timer.session():
        return small_call(subject, timer.device)


def _peers(job: Job, left_out: Collection[str] = ()) -> list[Peer]:
    subject = _opened(job.opener, job.source)
    peers = [EAGER] if job.index is None else peers_of(job.op, subject.workloads[job.index], job.kind)
    return [peer for peer in peers if peer.name in job.peers and peer.name not in left_out]


def measure_job(job: Job, left_out: Collection[str], device_type: str, announce: Announce) -> Row:
    timer, peers = _timer(device_type), _peers(job, left_out)
    if job.kind == "host":
        row = host.measure_host(_folder(job), timer)
    else:
        try:
            row = measure(job.op, _workload(job, timer), peers, timer, announce, job.kind)
        except NoSmallCallError as error:
            timer.synchronize()  # a kernel's fault is no refusal
            # The op's author did not ask for this row, so its absence does not fail the run.
            row = Row(job.op, job.label, job.kind, absent={OPKIT: f"not timed: {error}"})
    row.op, row.environment = job.op, _environment(timer, peers)
    return row


def warm_job(
    job: Job, contender: str, backward: bool, device_type: str, memory_fraction: float, claims: Path, announce: Announce
) -> None:
    """Run one pass of a contender, so that the process that times it finds it compiled in a cache on disk."""
    timer = _timer(device_type)
    if device_type == "cuda":
        torch.cuda.set_per_process_memory_fraction(memory_fraction)
    # An error is reported when the row is timed. If it ruins this process, the end of the session raises.
    with timer.session(), suppress(Exception):
        if job.kind == "host":
            host.build(_folder(job), timer.device)
            return
        workload = _workload(job, timer)
        with tf32(workload.allow_tf32):
            ours, eager = make_calls(workload, timer.device)
            if contender == OPKIT:
                for with_backward in passes_of(workload).values():  # a forward that saves nothing may be another kernel
                    Step(ours, timer.device, with_backward)()
                return
            (peer,) = (peer for peer in _peers(job) if peer.name == contender)
            with compiling_a_share(claims) if peer.warming == "shared" else nullcontext():
                prepare(peer, eager, timer.device, backward)


def compiled_jobs(jobs: Collection[Job], skipped: Collection[str]) -> list[Job]:
    """Those in which torch.compile will be a peer."""
    return [job for job in jobs if COMPILE.name in job.peers and COMPILE.name not in skipped]


def get_ready(jobs: Collection[Job], skipped: Collection[str], device_type: str, announce: Announce) -> None:
    """Pay for imports and first uses, which take seconds, while other processes compile. Nothing is timed."""
    timer = _timer(device_type)
    _environment(timer, [])
    for job in jobs:
        for peer in _peers(job, skipped):
            if peer.module:
                with suppress(Exception):  # reported when the row is timed
                    import_module(peer.module)
    if device_type == "cuda" and compiled_jobs(jobs, skipped):
        # A process's first compile sets Inductor and Triton up, even if its result is cached.
        with timer.session(), suppress(Exception):
            x = torch.ones(8, device=timer.device, requires_grad=True)
            prepare(COMPILE, Call(lambda x: x.sin(), (x,), {}), timer.device, backward=True)


def _environment(timer: Timer, peers: Collection[Peer]) -> dict[str, str]:
    facts = {"device": timer.device_name, "date": date.today().isoformat(), "torch": str(torch.__version__)}
    if driver := driver_version():
        facts["driver"] = "CUDA {}.{}".format(*driver)
    facts |= {"opkit": opkit.__version__, "python": platform.python_version()}
    packages = [*_COMPILERS, *(peer.package for peer in peers if peer.package not in facts)]
    return facts | {name: version for name in packages if (version := _version(name))}


@cache
def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)
