"""Build units: from prebuilt PTX, else from the cache, else by compiling."""

from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from opkit.build.cache import Cache, digest
from opkit.build.diagnostics import combine, explain
from opkit.build.graph import Outcome, run_graph, write_graph
from opkit.build.plan import Job, plan
from opkit.build.prebuilt import Misfit, Prebuilt, find_prebuilt
from opkit.build.ptx import Kernels, check_entries, parse_kernels, without_pointers
from opkit.build.sources import Reader
from opkit.build.target import Target
from opkit.build.unit import Artifact, Unit
from opkit.errors import BuildError, ToolchainError, UsageError

Progress = Callable[[int, int, Unit], None]


def build(
    units: Iterable[Unit], target: Target, *, jobs: int | None = None, progress: Progress | None = None
) -> list[Artifact]:
    """Return an artifact for each unit, in order, with its kernels checked against the unit's entries.

    Up to `jobs` compilers run at once. `progress(done, total, unit)` is called as each ends; units that need no
    compiling are not counted. If some units fail, the rest are still built and cached before the error is raised.
    """
    if jobs is not None and jobs < 1:
        raise UsageError(f"jobs must be at least 1, not {jobs}")
    units = list(units)
    state = _Build(target)
    for unit in dict.fromkeys(units):
        state.look_up(unit)
    state.compile_missing(jobs, progress)
    results = [state.results[unit] for unit in units]
    if failures := [result for result in results if isinstance(result, BuildError)]:
        raise combine(failures)
    return [result for result in results if isinstance(result, Artifact)]


class _Build:
    """The state of one call to `build`."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.cache = Cache()
        self.reader = Reader()
        self.results: dict[Unit, Artifact | BuildError] = {}
        self.missing: list[Job] = []
        self.misfits: dict[Unit, Misfit] = {}

    def look_up(self, unit: Unit) -> None:
        try:
            snapshot = self.reader.snapshot(unit)
            source_hash = snapshot.content_hash()
            if self.target.prebuilt and self.target.compiler != "host":  # shipped PTX has no source lines
                shipped = find_prebuilt(unit, source_hash, self.target)
                if isinstance(shipped, Prebuilt):
                    path, kernels = self._adopt(unit, shipped)
                    self._accept(Artifact(unit, path, shipped.arch, False, source_hash), kernels)
                    return
                if shipped:
                    self.misfits[unit] = shipped
            job = plan(unit, snapshot, self.target)
            if cached := self.cache.find(unit.stem, job.key, job.suffix):
                self._accept(Artifact(unit, cached[0], job.arch, False, source_hash), cached[1])
            else:
                self.missing.append(job)
        except BuildError as error:
            self._fail(unit, error)

    def compile_missing(self, parallel: int | None, progress: Progress | None) -> None:
        if not self.missing:
            return
        with self.cache.workspace() as workspace:
            with self.cache.writing():
                write_graph(self.missing, workspace)
            try:
                with closing(run_graph(self.missing, workspace, parallel)) as outcomes:
                    for done, outcome in enumerate(outcomes, start=1):
                        self._collect(outcome)
                        if progress:
                            progress(done, len(self.missing), outcome.job.unit)
            except ToolchainError as error:
                for job in self.missing:
                    if job.unit not in self.results:
                        self._fail(job.unit, error)

    def _collect(self, outcome: Outcome) -> None:
        """Store a result as soon as it exists, so that an interrupted build keeps what it finished."""
        job, unit = outcome.job, outcome.job.unit
        if not outcome.succeeded:
            self._fail(unit, explain(outcome))
            return
        kernels = parse_kernels(outcome.read("out.ptx"))
        code = (outcome.folder / f"out{job.suffix}").read_bytes()
        if unit.epilogue and job.suffix == ".ptx":
            code = without_pointers(code)
        path = self.cache.store(unit.stem, job.key, job.suffix, code, kernels)
        self._accept(Artifact(unit, path, job.arch, True, job.snapshot.content_hash()), kernels)

    def _adopt(self, unit: Unit, shipped: Prebuilt) -> tuple[Path, Kernels]:
        """Copy prebuilt PTX into the cache. CuPy caches modules by path, so the path must change with the content."""
        key = digest(shipped.code)
        if cached := self.cache.find(unit.stem, key, ".ptx"):
            return cached
        kernels = parse_kernels(shipped.code.decode(errors="replace"))
        return self.cache.store(unit.stem, key, ".ptx", shipped.code, kernels), kernels

    def _accept(self, artifact: Artifact, kernels: Kernels) -> None:
        try:
            self.results[artifact.unit] = replace(artifact, mangled=check_entries(artifact.unit, kernels))
        except BuildError as error:
            self._fail(artifact.unit, error)

    def _fail(self, unit: Unit, error: BuildError) -> None:
        if isinstance(error, ToolchainError) and (misfit := self.misfits.get(unit)):
            error = ToolchainError(
                f"the prebuilt PTX of {unit.op} in {misfit.folder} does not fit: {misfit.reason}.\n"
                f"It cannot be rebuilt: {error}"
            )
        self.results[unit] = error
