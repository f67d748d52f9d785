"""Runs checks one at a time in worker processes, so that a crash or a hang fails only the check that met it."""

import importlib.util
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from opkit.build import Target, build_host_runtime
from opkit.build.cache import cache_dir
from opkit.errors import OpkitError, ToolchainError, UsageError
from opkit.testing import jobs
from opkit.testing.gpu_slots import gpu_slot
from opkit.testing.jobs import Answer
from opkit.testing.results import EMULATED, Result, unposed
from opkit.worker import Worker, WorkerLostError

T = TypeVar("T")

TIME_LIMIT_S = 60.0

_SETUP_LIMIT_S = 900.0  # for importing torch and compiling, on a busy machine
_MOST_CRASHES = 2  # of one op on one backend: each costs the start of a process
_OUTPUT_LINES = 15
_FILLS_THE_GPU = "huge"


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    deep: bool = False
    time_limit: float = TIME_LIMIT_S  # seconds for any one case
    builds_ahead: bool = False  # there are idle cores, so an op's variants are built side by side before its checks

    def __post_init__(self) -> None:
        if not 0 < self.time_limit <= 1e6:
            raise UsageError(f"the time limit must be above 0 and at most a million seconds, not {self.time_limit}")
        if not 0 <= self.seed < 2**32:
            raise UsageError(f"the seed must be from 0 to 2**32 - 1, not {self.seed}")


def require_hypothesis() -> None:
    if importlib.util.find_spec("hypothesis") is None:
        raise OpkitError("the checks draw their inputs with hypothesis, which is missing. Fix: pip install hypothesis")


def _last_lines(text: str) -> str:
    return "\n".join(text.splitlines()[-_OUTPUT_LINES:])


def _build_emulator() -> Answer:
    """Not in a worker: here the user sees what the build says, and no time limit counts it."""
    try:
        build_host_runtime(Target("host"))
    except ToolchainError as error:
        return Answer("skipped", str(error))
    return Answer("passed")


class Runner:
    """Holds one worker, which starts when first needed, and serves op after op."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._started: Worker | None = None
        self._output = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._killed = False
        self._prepared: dict[tuple[Path, str], Answer] = {}
        self._given_up: dict[tuple[Path, str], str] = {}
        self._crashes: Counter[tuple[Path, str]] = Counter()

    def check_names(self, backend: str) -> list[str]:
        try:
            return self._worker().call(jobs.start, backend, patience_s=_SETUP_LIMIT_S)
        except WorkerLostError as lost:
            printed = _last_lines(self._take_output())
            raise ToolchainError(f"the process for the checks does not start: {lost}\n{printed}") from None

    def prepare(self, path: Path, backend: str) -> Answer:
        """Load and build the op. This passes if its checks can run on the backend."""
        if (path, backend) not in self._prepared:
            answer = self._call(path, backend, self._settings.time_limit, jobs.load, backend)
            if answer.status == "passed" and unposed(backend) in EMULATED:
                answer = _build_emulator()
            if answer.status == "passed" and not answer.no_kernel:
                building = self._settings.deep, self._settings.builds_ahead
                answer = self._call(path, backend, _SETUP_LIMIT_S, jobs.prepare, backend, *building)
            self._prepared[path, backend] = answer
        return self._prepared[path, backend]

    def run(self, path: Path, backend: str, check: str) -> Result:
        if reason := self._given_up.get((path, backend)):
            return Result(path.name, backend, check, "skipped", reason)
        self._take_output()
        answer, seconds, settings = self.prepare(path, backend), 0.0, self._settings
        no_kernel = answer.no_kernel
        if answer.status == "passed":
            with gpu_slot() if check == _FILLS_THE_GPU else nullcontext():
                start, arguments = time.monotonic(), (backend, check, settings.seed, settings.deep)
                answer = self._call(path, backend, settings.time_limit, jobs.run_check, *arguments)
                seconds = round(time.monotonic() - start, 3)
        elif answer.status == "failed":
            self._given_up[path, backend] = "the op does not load or build"
        printed = _last_lines(self._take_output()) if answer.status == "failed" else ""
        reached = answer.skipped_kernel, answer.coverage, no_kernel
        found = answer.status, answer.message, answer.case, answer.reproduce
        return Result(path.name, backend, check, *found, printed, answer.launches, seconds, *reached)

    def ask(self, job: Callable[..., T], *args: object) -> T:
        """The result of any job in the worker. It may raise WorkerLostError."""
        self.check_names("reference")  # a new worker's imports do not count against the limit
        return self._worker().call(job, *args, patience_s=self._settings.time_limit)

    def _call(self, path: Path, backend: str, limit: float, job: Callable[..., Answer], *args: object) -> Answer:
        try:
            self.check_names(backend)  # a new worker's imports do not count against the limit
            answer = self._worker().call(job, path, *args, patience_s=limit)
        except ToolchainError as error:
            return Answer("skipped", str(error))
        except WorkerLostError as lost:
            self._note_loss(path, backend, lost.hung)
            return Answer("failed", self._explain(lost), reproduce=lost.culprit or "")
        if answer.poisoned:
            self._note_loss(path, backend, hung=False)
            self._worker().close()
        return answer

    def _note_loss(self, path: Path, backend: str, hung: bool) -> None:
        self._crashes[path, backend] += 1
        if hung or self._crashes[path, backend] >= _MOST_CRASHES:
            self._given_up[path, backend] = "an earlier check hung" if hung else "earlier checks crashed"

    def _explain(self, lost: WorkerLostError) -> str:
        if lost.hung:
            return f"it hung: {lost}. If the op is only slow, raise the time limit."
        printed = self._take_output()
        return f"it crashed: {lost}\n{_last_lines(printed)}"

    def _take_output(self) -> str:
        """What the workers have printed since the last time. They share this file's position."""
        self._output.seek(0)
        printed = self._output.read()
        self._output.seek(0)
        self._output.truncate()
        return printed.decode(errors="replace")

    def _worker(self) -> Worker:
        if self._killed:
            raise OpkitError("the run was stopped")
        if self._started is None:
            # Workers run side by side, so threads within one would only compete.
            environment = {**os.environ, "OMP_NUM_THREADS": "1"}
            # hypothesis would keep its notes in the current folder.
            environment.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(cache_dir() / "hypothesis"))
            self._started = Worker(environment=environment, output=self._output)
        return self._started

    def kill(self) -> None:
        """Stop the thread that is using this runner."""
        self._killed = True
        if self._started:
            self._started.kill()

    def close(self) -> None:
        if self._started:
            self._started.close()
        self._output.close()
