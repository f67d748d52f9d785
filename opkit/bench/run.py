"""A whole benchmark run: choose the rows, warm the compile caches, then measure, print and store them one by one."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from opkit.bench import store, tables
from opkit.bench.jobs import Job, compiled_jobs, get_ready, jobs_of, measure_job
from opkit.bench.peers import COMPILE, EAGER
from opkit.bench.results import Row
from opkit.bench.subjects import Opener
from opkit.bench.warm import warm
from opkit.errors import UsageError, describe_error
from opkit.worker import Worker, WorkerLostError


def choose(
    sources: Sequence[str], texts: Sequence[str], host_only: bool, opener: Opener
) -> tuple[list[list[Job]], list[Row]]:
    """The jobs of each op, and a failed row for each folder that is broken."""
    plans, broken = [], []
    for source in dict.fromkeys(sources):
        try:
            if jobs := [job for job in jobs_of(source, texts, opener) if not host_only or job.kind != "gpu"]:
                plans.append(jobs)
        except UsageError:
            raise
        except Exception as error:
            broken.append(Row(source, "(cannot be loaded)", error=describe_error(error)))
    if not plans and not broken:
        wanted = " or ".join(f"-k {text!r}" for text in texts)
        raise UsageError(f"no workload matches {wanted}" if texts else f"{', '.join(sources)}: no workloads")
    return plans, broken


def contested_first(plans: Sequence[list[Job]]) -> list[list[Job]]:
    """Ops with no peer but eager torch go last, so that a run that is cut off lacks the rows that say least."""
    return sorted(plans, key=lambda jobs: all(peer == EAGER.name for job in jobs for peer in job.peers))


def skipped_peers(wanted: Collection[str] | None, plans: Sequence[list[Job]], others: Sequence[str]) -> list[str]:
    """The peers that are not wanted. `others` may be named though no chosen row has them."""
    planned = (peer for jobs in plans for job in jobs for peer in job.peers)
    known = list(dict.fromkeys([EAGER.name, COMPILE.name, *others, *planned]))
    for name in wanted or ():
        if name not in known:
            raise UsageError(f"there is no peer {name!r}; the peers are {', '.join(known)}")
    return [] if wanted is None else [name for name in known if name not in wanted]


def run(
    plans: Sequence[Sequence[Job]], skipped: Collection[str], device_type: str, results: Path | None, whole_ops: bool
) -> list[Row]:
    """With `whole_ops`, an op that was measured to its end also loses the stored rows that it no longer has."""
    every_job = [job for jobs in plans for job in jobs]
    preload = ["opkit.bench.jobs", *(["torch._inductor.compile_fx"] if compiled_jobs(every_job, skipped) else [])]
    rows: list[Row] = []
    storing: Future[None] | None = None
    # A large file takes a good part of a row's time to rewrite, so that is done while the next row is measured.
    with Worker(preload=preload) as worker, ThreadPoolExecutor(1) as writer:
        with ThreadPoolExecutor(1) as meanwhile:
            meanwhile.submit(worker.call, get_ready, every_job, skipped, device_type)
            warm(every_job, device_type, skipped)
        for jobs in plans:
            done: list[Row] = []
            for job in jobs:
                done.append(_measure(worker, job, skipped, device_type))
                print(tables.row_text(done[-1]), flush=True)
                if storing is not None:
                    storing.result()
                if results is not None:
                    storing = writer.submit(store.update, results, [*done], whole_ops and len(done) == len(jobs))
            rows += done
    if storing is not None:
        storing.result()
    return rows


def _measure(worker: Worker, job: Job, skipped: Collection[str], device_type: str) -> Row:
    """If a peer brings the worker down, measure the row again in a new one, without that peer."""
    absent = {name: "skipped" for name in job.peers if name in skipped}
    while True:
        try:
            row = worker.call(measure_job, job, list(absent), device_type)
        except WorkerLostError as lost:
            if lost.culprit in job.peers and lost.culprit not in absent:
                absent[lost.culprit] = f"failed: {lost}"
                continue
            row = Row(job.op, job.label, job.kind, error=str(lost))
        row.absent |= absent
        return row
