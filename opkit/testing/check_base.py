"""What all checks share: how one runs a case, and the ways in which it can end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import torch

from opkit.backends.replay import recording_after
from opkit.backends.selection import backend as use_backend
from opkit.core.discovery import OpFolder
from opkit.core.folder.source import describe_failure
from opkit.core.op import Op
from opkit.errors import BuildError, InputError, NotEmulatedError, OldGpuError, OpkitError
from opkit.testing.accuracy import Mismatch
from opkit.testing.cases import Case
from opkit.testing.draw import Wish
from opkit.testing.far import NoAddressSpaceError
from opkit.testing.results import Coverage
from opkit.testing.trial import SETTINGS, Trial, torch_settings

Announce = Callable[[str], None]

_OF_SLOPES = "derivative", "differences"
_OF_GRADIENTS = *_OF_SLOPES, "backward", "second-order", "forward-mode", "traced", "saved"


@dataclass(frozen=True)
class Effort:
    seed: int = 0
    deep: bool = False
    shrink: bool = True  # whether a failure is worth making smaller
    glance: bool = False  # the usual case alone


class Failure(Exception):
    def __init__(self, message: str, case: str = "", reproduce: str = "") -> None:
        super().__init__(message, case, reproduce)
        self.message, self.case, self.reproduce = message, case, reproduce

    def __str__(self) -> str:
        return f"{self.message}\ninput: {self.case}" if self.case else self.message


class Skip(Exception):
    """The check cannot run here, for the reason given."""


class SkippedKernels:
    """A kernel that cannot run here costs only the cases that need it. The check goes on, but does not pass."""

    def __init__(self) -> None:
        self._first: OpkitError | None = None

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except (NotEmulatedError, OldGpuError) as error:
            self._first = self._first or error

    def raise_first(self) -> None:
        if self._first:
            raise self._first


@dataclass(frozen=True)
class Check(ABC):
    name: str
    summary: str
    backends: tuple[str, ...]

    def left_out(self, op: Op) -> str | None:
        """Why the check cannot apply to what the op declares."""
        declared = op.declaration
        if self.name in _OF_GRADIENTS and not declared.has_backward:
            return "the op has no gradient"
        if self.name in _OF_SLOPES and declared.surrogate:
            return "the op's gradient is a surrogate, which need not be the slope of its forward"
        return None

    @abstractmethod
    def run(self, folder: OpFolder, backend: str, effort: Effort, announce: Announce) -> Coverage | None:
        """Raise Failure or Skip, or pass. `announce` gets the lines that reproduce a case before it runs."""

    @contextmanager
    def _reporting(
        self, folder: OpFolder, backend: str, case: Case | None, described: str, runs_on: str = ""
    ) -> Iterator[None]:
        try:
            with (
                use_backend(SETTINGS[runs_on or backend].name),
                recording_after(None),  # replays have a check of their own
                torch_settings(case) if case else nullcontext(),
            ):
                yield
        except (BuildError, OldGpuError, NoAddressSpaceError):
            raise
        except Exception as error:
            raise Failure(_explain(error, folder), described, self._reproduce(folder, backend, case)) from error

    def _reproduce(self, folder: OpFolder, backend: str, case: Case | None) -> str:
        return (
            "import torch; from math import inf, nan\n"
            "from opkit.testing.cases import Case, Drawn\n"
            "from opkit.testing.checks import rerun\n"
            f"rerun({str(folder.path)!r}, {self.name!r}, {backend!r}{f', {case!r}' if case else ''})"
        )


@dataclass(frozen=True)
class CheckOfCases(Check):
    test: Callable[[Trial], None]

    def run_case(self, folder: OpFolder, backend: str, case: Case) -> None:
        trial = Trial(folder.op, case, backend)
        with self._reporting(folder, backend, case, str(trial)):
            self.test(trial)


def with_kernels(wish: Wish, op: Op) -> Wish:
    """The wish, in dtypes that the op's kernels take."""
    dtypes = tuple(dtype for dtype in wish.dtypes if dtype in op.declaration.dtypes)
    if not dtypes and wish.dtypes == (torch.float64,):
        raise Skip("it runs in float64, for which the op has no kernel")
    return replace(wish, dtypes=dtypes or op.declaration.dtypes)


def _explain(error: Exception, folder: OpFolder) -> str:
    if isinstance(error, InputError) and folder.op.family == "custom":
        return f"{error}\nIf the op is right to refuse this input, keep it from being drawn, with drawn= or fix_up=."
    if isinstance(error, Mismatch | OpkitError):
        return str(error)
    return describe_failure(error, folder.path) or f"{type(error).__name__}: {error}"
