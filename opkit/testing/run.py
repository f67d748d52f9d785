"""A whole run: find the folders, share their checks among runners, and gather the report."""

import inspect
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import opkit
from opkit._first_ops import FIRST_OPS
from opkit.errors import UsageError
from opkit.testing.fused import StandIns
from opkit.testing.results import BACKENDS, EMULATED, OpReport, Report, Result, posed, unposed
from opkit.testing.runner import TIME_LIMIT_S, Runner, Settings, require_hypothesis

Source = str | os.PathLike[str] | Callable[..., Any]
Task = tuple[Path, list[str]]  # a folder and some backends

_BUILTIN_DIR = Path(opkit.__file__).resolve().parent / "ops"
_MOST_JOBS = 12  # each holds torch, and on a GPU a context


def check(
    *ops: Source,
    seed: int = 0,
    deep: bool = False,
    backends: Sequence[str] = BACKENDS,
    arch: int | Sequence[int] | None = None,
    select: str | None = None,
    jobs: int | None = None,
    time_limit: float = TIME_LIMIT_S,
    progress: Callable[[OpReport], None] | None = None,
) -> Report:
    """Check ops in worker processes. Each is a built-in name, a folder or an op's function; none means all built in.

    A fused function is checked as one op for its usual arguments, and one for each other kind of call that it has had.

    Args:
        seed: chooses the inputs.
        deep: tries many more of them.
        backends: some of "reference", "emulator", "sanitized" and "cuda".
        arch: the GPUs that the emulator poses as, such as 90. By default, each that reaches another variant.
        select: only checks whose name, such as "gelu emulator forward", holds this text.
        jobs: the workers that run at once; by default one a core.
        time_limit: the seconds that one case may take.
        progress: called with each op's report as that op ends.
    """
    settings, start = Settings(seed, deep, time_limit), time.monotonic()
    backends = [backends] if isinstance(backends, str) else backends
    if not backends or not set(backends) <= set(BACKENDS):
        raise UsageError(f"the backends must be some of {', '.join(BACKENDS)}, not {list(backends)}")
    if jobs is not None and jobs < 1:
        raise UsageError(f"jobs must be at least 1, not {jobs}")
    with StandIns() as stand_ins:
        chosen = ops or [_BUILTIN_DIR / name for name in sorted(opkit._op_names())]
        paths = list(dict.fromkeys(map(folder_of, stand_ins.in_place_of_fused(chosen))))
        require_hypothesis()
        run = _Run(paths, posed([backend for backend in BACKENDS if backend in backends], arch), select, progress)
        jobs = jobs or usual_jobs()
        run.finish(replace(settings, builds_ahead=len(paths) < jobs and not select), jobs)
        reports = [report for path in paths if (report := run.report(path)).results]
        stand_ins.keep = any(report.status == "failed" for report in reports)
    if not reports:
        raise UsageError(f"no check matches {select!r}")
    return Report(reports, seed, deep, round(time.monotonic() - start, 3))


def usual_jobs() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_JOBS)


def folder_of(op: Source) -> Path:
    """The folder's Python is left to a worker: it may hang or crash."""
    if not isinstance(op, str | os.PathLike):
        with suppress(TypeError):  # it has no source file
            if (file := Path(inspect.getfile(inspect.unwrap(op)))).name == "mod.py":
                return file.resolve().parent
        raise UsageError(f"{op!r} is not an op's name, its folder or the function in its mod.py, nor is it fused")
    if op in FIRST_OPS:
        return _BUILTIN_DIR / op
    folder = Path(op).expanduser().resolve()
    if (folder / "mod.py").is_file() or (folder.is_dir() and op not in opkit._op_names()):
        return folder
    from opkit.core.discovery import open_folder

    return open_folder(op).path  # raises, with the nearest name


def is_chosen(select: str, path: Path, backend: str, check: str) -> bool:
    return any(select.lower() in f"{path.name} {each} {check}".lower() for each in (backend, unposed(backend)))


class _Run:
    def __init__(
        self, paths: list[Path], backends: list[str], select: str | None, progress: Callable[[OpReport], None] | None
    ) -> None:
        self._backends, self._select, self._progress = backends, select or "", progress
        # The emulated backends share their builds, so one worker takes them all. They take longest, so they come first.
        emulated = [backend for backend in backends if unposed(backend) in EMULATED]
        groups = [emulated, *([backend] for backend in backends if backend not in emulated)]
        self._tasks: deque[Task] = deque((path, group) for path in paths for group in groups if group)
        self._done: dict[tuple[Path, str], list[Result]] = {}
        self._lock = threading.Lock()

    def finish(self, settings: Settings, jobs: int) -> None:
        with ExitStack() as stack:
            runners = [stack.enter_context(closing(Runner(settings))) for _ in range(min(jobs, len(self._tasks)))]
            threads = stack.enter_context(ThreadPoolExecutor(len(runners)))
            for runner in runners:
                stack.callback(runner.kill)
            for ended in as_completed([threads.submit(self._serve, runner) for runner in runners]):
                ended.result()

    def _claim(self) -> Task | None:
        with self._lock:
            return self._tasks.popleft() if self._tasks else None

    def _serve(self, runner: Runner) -> None:
        for path, backends in iter(self._claim, None):
            for backend in backends:
                names = [name for name in runner.check_names(backend) if is_chosen(self._select, path, backend, name)]
                self._note(path, backend, [runner.run(path, backend, name) for name in names])

    def _note(self, path: Path, backend: str, results: list[Result]) -> None:
        with self._lock:
            self._done[path, backend] = results
            ended = all((path, each) in self._done for each in self._backends)
            if ended and self._progress and (report := self.report(path)).results:
                self._progress(report)

    def report(self, path: Path) -> OpReport:
        return OpReport(
            path.name, str(path), [each for backend in self._backends for each in self._done[path, backend]]
        )
