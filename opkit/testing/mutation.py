"""Tests the checks: makes small changes to an op's CUDA, one at a time, and finds those that no check notices."""

import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from pathlib import Path

from opkit.errors import OpkitError, UsageError
from opkit.testing import mutation_jobs
from opkit.testing.fused import StandIns
from opkit.testing.mutation_jobs import Gauntlet
from opkit.testing.mutation_results import TRIED, Mutant, MutatedOp, MutationReport
from opkit.testing.mutation_slips import Slip, find_slips
from opkit.testing.results import BACKENDS, EMULATED, OpReport, posed
from opkit.testing.run import Source, folder_of, is_chosen, usual_jobs
from opkit.testing.runner import TIME_LIMIT_S, Runner, Settings, require_hypothesis
from opkit.worker import WorkerLostError

MUTANTS = 40

_ENDLESS_FACTOR = 10  # times the unchanged op's longest launch
_LEAST_LIMIT_S = 2.0

Progress = Callable[[OpReport | Mutant], None]


def mutate(
    *ops: Source,
    mutants: int = MUTANTS,
    seed: int = 0,
    deep: bool = False,
    backends: Sequence[str] = BACKENDS,
    arch: int | Sequence[int] | None = None,
    select: str | None = None,
    jobs: int | None = None,
    time_limit: float = TIME_LIMIT_S,
    progress: Progress | None = None,
) -> MutationReport:
    """Check each op, and then mutants of it, on the emulator. No file of the op is written.

    Args:
        mutants: the most to try in each op, not counting those that do not compile or give the same PTX.
        seed: chooses the mutants and the inputs.
        progress: called with the unchanged op's report, and then with each mutant as it ends.

    The other keywords are those of `check`.
    """
    settings, start = Settings(seed, deep, time_limit), time.monotonic()
    backends = [backends] if isinstance(backends, str) else backends
    if not ops:
        raise UsageError("name the op to mutate")
    # On a GPU, an endless mutant would hold the device, and a stray write could go unseen.
    if not set(backends) <= set(BACKENDS) or not (emulated := [each for each in EMULATED if each in backends]):
        raise UsageError(f"mutants run on the backends {' and '.join(EMULATED)}, not on {list(backends)}")
    emulated = posed(emulated, arch)
    for name, count in (("mutants", mutants), ("jobs", jobs)):
        if count is not None and count < 1:
            raise UsageError(f"{name} must be at least 1, not {count}")
    with ExitStack() as stack:
        stand_ins = stack.enter_context(StandIns())
        paths = list(dict.fromkeys(map(folder_of, stand_ins.in_place_of_fused(ops))))
        require_hypothesis()
        cache = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="opkit-mutants-")))
        count = min(jobs or usual_jobs(), mutants)
        runners = [stack.enter_context(closing(Runner(settings))) for _ in range(count)]
        threads = stack.enter_context(ThreadPoolExecutor(count))
        for runner in runners:
            stack.callback(runner.kill)
        found = []
        for path in paths:
            original, longest = _check_original(runners[0], path, emulated, select or "")
            if progress:
                progress(original)
            if original.status != "passed":
                found.append(MutatedOp(original, 0, []))
                continue
            slips = find_slips(runners[0].ask(mutation_jobs.own_sources, path), seed)
            checks = tuple((each.backend, each.check) for each in original.results if each.status == "passed")
            limit = min(max(_ENDLESS_FACTOR * longest, _LEAST_LIMIT_S), time_limit)
            batch = _Batch(Gauntlet(path, checks, seed, deep, limit, cache), slips, mutants, progress)
            for ended in as_completed([threads.submit(batch.serve, runner) for runner in runners]):
                ended.result()
            found.append(MutatedOp(original, len(slips), batch.mutants))
        stand_ins.keep = any(op.status == "failed" for op in found)
    return MutationReport(found, seed, deep, round(time.monotonic() - start, 3))


def _check_original(runner: Runner, path: Path, backends: Sequence[str], select: str) -> tuple[OpReport, float]:
    """Its report, and the seconds of its longest launch."""
    results = []
    runner.ask(mutation_jobs.take_longest_launch)  # which was an earlier op's mutant
    for backend in backends:
        names = [each for each in runner.check_names(backend) if is_chosen(select, path, backend, each)]
        results += [runner.run(path, backend, name) for name in names]
    if not results:
        raise UsageError(f"no check of {path.name} on the emulator matches {select!r}")
    return OpReport(path.name, str(path), results), runner.ask(mutation_jobs.take_longest_launch)


class _Batch:
    """One op's mutants. However many runners serve it, it tries the first `wanted` slips that make a new kernel."""

    def __init__(self, gauntlet: Gauntlet, slips: Sequence[Slip], wanted: int, progress: Progress | None) -> None:
        self._gauntlet, self._progress = gauntlet, progress
        self._waiting, self._places = enumerate(slips), wanted
        self._done: dict[int, Mutant] = {}
        self._lock = threading.Lock()

    @property
    def mutants(self) -> list[Mutant]:
        return [self._done[index] for index in sorted(self._done)]

    def serve(self, runner: Runner) -> None:
        while claimed := self._claim():
            mutant = self._judge(runner, claimed[1])
            with self._lock:
                self._done[claimed[0]] = mutant
                self._places += mutant.status not in TRIED
                if self._progress:
                    self._progress(mutant)

    def _claim(self) -> tuple[int, Slip] | None:
        with self._lock:
            if not self._places:
                return None
            self._places -= 1
            return next(self._waiting, None)

    def _judge(self, runner: Runner, slip: Slip) -> Mutant:
        gauntlet, start = self._gauntlet, time.monotonic()
        try:
            verdict = runner.ask(mutation_jobs.judge, gauntlet, slip.file, slip.source)
        except WorkerLostError as lost:
            if not lost.culprit:  # no check was running
                raise OpkitError(f"the mutant of {slip.file}:{slip.line} could not be judged: {lost}") from None
            verdict = "caught", lost.culprit, f"it {'hung' if lost.hung else 'crashed'}: {lost}"
        seconds = round(time.monotonic() - start, 3)
        return Mutant(gauntlet.path.name, slip.file, slip.line, slip.kind, slip.before, slip.after, *verdict, seconds)
