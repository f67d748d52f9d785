"""Fills the compilers' caches on disk from many processes, because compiling takes far longer than timing."""

import os
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from opkit.bench.jobs import Job, compiled_jobs, warm_job
from opkit.bench.peers import COMPILE
from opkit.bench.results import OPKIT
from opkit.worker import Worker, WorkerLostError

GPU_BYTES_PER_WORKER = 5 * 2**30
GPU_SHARE = 0.8  # for the workers' tensors; the rest is for their CUDA contexts
MANY_BUILDS = 24  # from here on, starting the processes takes less time than building one by one

Task = tuple[Job, str, bool]  # a row, a contender, and whether the pass includes backward


def tasks_of(jobs: Sequence[Job], skipped: Collection[str], processes: int) -> list[Task]:
    """Those that one process must do alone come first, so that the shared ones even out the end."""
    timed_on_gpu = {(job.source, job.index) for job in jobs if job.kind == "gpu"}
    jobs = [job for job in jobs if job.kind != "wall" or (job.source, job.index) not in timed_on_gpu]
    compiled = compiled_jobs(jobs, skipped)
    # Backward takes longer to compile, so it starts first.
    alone = [(job, COMPILE.name, backward) for backward in (True, False) for job in compiled if backward in job.passes]
    shared: list[Task] = []
    for job in jobs:
        for peer, warming in job.warming:
            if peer in skipped:
                continue
            if warming == "shared":
                shared += [(job, peer, any(job.passes))] * processes
            else:
                alone.append((job, peer, any(job.passes)))
    builds = [(job, OPKIT, any(job.passes)) for job in jobs]
    return alone + builds + shared if alone or shared or len(builds) >= MANY_BUILDS else []


def warm(jobs: Sequence[Job], device_type: str, skipped: Collection[str] = ()) -> None:
    """What fails here, such as a workload too large for a worker's share of memory, is compiled when it is timed."""
    count = len(os.sched_getaffinity(0))
    if device_type == "cuda":
        count = min(count, torch.cuda.get_device_properties(0).total_memory // GPU_BYTES_PER_WORKER)
    pending = deque(tasks_of(jobs, skipped, count))
    count = min(count, len(pending))
    if count < 2:
        return

    def drain(worker: Worker) -> None:
        with worker, suppress(IndexError):  # nothing is pending
            while True:
                task = pending.popleft()
                with suppress(WorkerLostError):
                    worker.call(warm_job, *task, device_type, GPU_SHARE / count, Path(scratch))

    print(f"Compiling in {count} processes", flush=True)
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(count) as threads:
        # trifast stores its choice of kernels among the user's settings. One that is made here must not be kept.
        workers = [Worker(environment=os.environ | {"XDG_CONFIG_HOME": f"{scratch}/{i}"}) for i in range(count)]
        try:
            list(threads.map(drain, workers))
        finally:
            pending.clear()
            for worker in workers:
                worker.kill()
