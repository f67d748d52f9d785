"""The pytest plugin: each op folder becomes a test for every backend and check. Elsewhere it does nothing."""

from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from opkit.errors import OpkitError, UsageError
from opkit.testing.jobs import check_names
from opkit.testing.results import ARCHS, BACKENDS, Result, posed
from opkit.testing.runner import TIME_LIMIT_S, Runner, Settings, require_hypothesis

_OTHER_FILES = ("cpu_kernel.py", "cuda_kernel.py", "op.cu")
_RUNNER = pytest.StashKey[Runner]()
_REPORTED = pytest.StashKey[dict[object, str]]()  # the test that first showed each mistake or skipped kernel


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("opkit", "checks of op folders").addoption
    add("--opkit-seed", type=int, default=0, metavar="N", help="chooses the inputs (default: 0)")
    add("--opkit-deep", action="store_true", help="try many more inputs")
    add(
        "--opkit-arch", action="append", type=int, choices=ARCHS, help="the emulator poses as this GPU; may be repeated"
    )
    add("--opkit-time-limit", type=float, default=TIME_LIMIT_S, metavar="S", help="seconds for one case")
    parser.addini("opkit_templates", "also check op folders whose names start with _", type="bool", default=False)


@pytest.hookimpl(wrapper=True)
def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> Generator[None, list[Any], list[Any]]:
    collectors = yield
    folder = file_path.parent
    if file_path.name != "mod.py" or not any((folder / name).is_file() for name in _OTHER_FILES):
        return collectors
    # pytest takes a file that is named on the command line for a test module, but these tests need a backend.
    collectors = [each for each in collectors if type(each) is not pytest.Module]
    asked_for = parent.session.isinitpath(folder) or parent.session.isinitpath(file_path)
    if asked_for or not folder.name.startswith("_") or parent.config.getini("opkit_templates"):
        collectors.append(OpFile.from_parent(parent, path=file_path))
    return collectors


def _runner(config: pytest.Config) -> Runner:
    """One for the whole process, as starting a worker takes longer than most checks."""
    if _RUNNER not in config.stash:
        option = config.option
        try:
            settings = Settings(option.opkit_seed, option.opkit_deep, option.opkit_time_limit)
        except UsageError as error:
            pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)
        config.stash[_RUNNER] = Runner(settings)
        config.add_cleanup(config.stash[_RUNNER].close)
    return config.stash[_RUNNER]


class OpFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        try:
            require_hypothesis()
        except OpkitError as error:
            raise self.CollectError(str(error)) from None
        for backend in posed(BACKENDS, self.config.option.opkit_arch):
            for check in check_names(backend):
                item = CheckItem.from_parent(self, name=f"{backend}-{check}", backend=backend, check=check)
                yield self._grouped(item, "-cuda" if backend == "cuda" else "")
        yield self._grouped(KernelRunsItem.from_parent(self, name="kernel_runs"), "")

    def _grouped(self, item: pytest.Item, suffix: str) -> pytest.Item:
        """Under --dist=loadgroup, one process builds the op for the host, and one for the GPU."""
        if self.config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(self.path.parent.name + suffix))
        return item


class _OpItem(pytest.Item):
    @property
    def folder(self) -> Path:
        return self.path.parent.resolve()

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.path.parent.name} {self.name}"


class CheckItem(_OpItem):
    def __init__(self, *, backend: str, check: str, **node: Any) -> None:
        super().__init__(**node)
        self.backend, self.check = backend, check

    def runtest(self) -> None:
        result = _runner(self.config).run(self.folder, self.backend, self.check)
        if result.coverage and (gaps := str(result.coverage)):
            self.add_report_section("call", "not reached", gaps)
        if result.skipped_kernel and self._first_to_show(result) == self.name:
            pytest.fail(f"INCOMPLETE {result.op}: a kernel was skipped\n{result.message}", pytrace=False)
        if result.status == "skipped":
            pytest.skip(result.message)
        if result.status == "failed":
            first = self._first_to_show(result)
            pytest.fail(str(result) if first == self.name else f"{result.op} fails as in {first}", pytrace=False)

    def _first_to_show(self, result: Result) -> str:
        key = self.folder, result.skipped_kernel or result.symptom
        return self.config.stash.setdefault(_REPORTED, {}).setdefault(key, self.name)


class KernelRunsItem(_OpItem):
    """Without this, a run that skipped every check of op.cu would be green."""

    def runtest(self) -> None:
        reasons = []
        for backend in posed(("emulator", "cuda"), self.config.option.opkit_arch):
            answer = _runner(self.config).prepare(self.folder, backend)
            if answer.status == "passed":
                return
            if answer.no_kernel:
                pytest.fail(f"INCOMPLETE {answer.message}", pytrace=False)
            reasons.append(f"  {backend}: {answer.message}")
        pytest.fail("\n".join([f"INCOMPLETE {self.folder.name}: op.cu runs on no backend", *reasons]), pytrace=False)
