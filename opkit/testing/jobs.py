"""What a worker does. Other processes only name these functions, so each imports torch itself."""

from __future__ import annotations

import gc
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from opkit.errors import (
    BuildError,
    FolderError,
    NoKernelError,
    NotEmulatedError,
    OldGpuError,
    OpkitError,
    ToolchainError,
    describe_error,
)
from opkit.testing.results import Coverage, Status, unposed

if TYPE_CHECKING:
    from opkit.core.discovery import OpFolder

Announce = Callable[[str], None]


@dataclass(frozen=True)
class Answer:
    status: Status
    message: str = ""
    case: str = ""
    reproduce: str = ""
    launches: int = 0
    skipped_kernel: bool = False
    coverage: Coverage | None = None
    no_kernel: bool = False
    poisoned: bool = False  # this process can no longer use the GPU


def check_names(backend: str, announce: Announce | None = None) -> list[str]:
    from opkit.testing.checks import CHECKS

    return [check.name for check in CHECKS if unposed(backend) in check.backends]


def start(backend: str, announce: Announce) -> list[str]:
    """Import what the checks need, and name them."""
    collect_garbage_rarely()
    return check_names(backend)


def collect_garbage_rarely() -> None:
    """At Python's own rate, going over torch's million objects again and again takes a tenth of the time."""
    gc.set_threshold(50_000)


@lru_cache(maxsize=1)
def _open(path: Path) -> OpFolder:
    from opkit.core.discovery import BUILTIN_DIR, builtin_names, open_builtin, open_folder

    is_builtin = path.parent == BUILTIN_DIR and path.name in builtin_names()
    return open_builtin(path.name) if is_builtin else open_folder(path)


def load(path: Path, backend: str, announce: Announce) -> Answer:
    from opkit.core.custom.planner import CustomPlanner

    announce(f"import opkit\nopkit.load({str(path)!r})")
    try:
        if isinstance(planner := _open(path).op.planner, CustomPlanner):
            planner.require_kernels()
    except NoKernelError as error:
        return Answer("passed" if backend == "reference" else "skipped", str(error), no_kernel=True)
    except Exception as error:
        return Answer("failed", _explain(error, path))
    return Answer("passed")


def prepare(path: Path, backend: str, deep: bool, ahead: bool, announce: Announce) -> Answer:
    """Build one variant, which shows most compile errors. `ahead` adds those that the cases will need; `deep`, all."""
    from opkit.backends.cuda import cupy_problem, gpu_target
    from opkit.build import Target, build
    from opkit.testing.variants import all_variants, arch_of, backends_for, builds_needed

    count = None if deep else 1
    try:
        if backend == "cuda":
            if (target := gpu_target()) is None:
                return Answer("skipped", "torch sees no CUDA GPU")
            if problem := cupy_problem():
                return Answer("skipped", problem)
            build(_open(path).units(target.arch)[:count], target)
        elif backend != "reference":
            backends = backends_for(op := _open(path).op, backend)
            units = [variant.unit for variant in all_variants(op) if variant.runs_on(backends[0])]
            build(units[:count], Target("host", arch_of(backends[0])))
            if ahead:
                with suppress(OpkitError):  # the check that needs the variant reports this, with its input
                    for arch, needed in builds_needed(op, backends, search=unposed(backend) == "sanitized").items():
                        build(needed, Target("host", arch))
    except (NotEmulatedError, OldGpuError) as error:
        return Answer("skipped", str(error), skipped_kernel=True)
    except ToolchainError as error:
        return Answer("skipped", str(error))
    except Exception as error:
        return Answer("failed", _explain(error, path))
    return Answer("passed")


def run_check(path: Path, backend: str, name: str, seed: int, deep: bool, announce: Announce) -> Answer:
    from opkit.backends.device import launch_counts
    from opkit.testing.checks import Effort, Failure, Skip, check_named

    check, folder, last_case = check_named(name, backend), _open(path), ""

    def remember(case: str) -> None:
        nonlocal last_case
        last_case = case
        announce(case)

    launch_counts.clear()
    try:
        coverage = check.run(folder, backend, Effort(seed, deep), remember)
    except (NotEmulatedError, OldGpuError) as error:
        answer = Answer("skipped", str(error), skipped_kernel=True)
    except (Skip, ToolchainError) as error:
        answer = Answer("skipped", str(error))
    except Failure as failure:
        answer = Answer("failed", failure.message, failure.case, failure.reproduce)
    except BaseException as error:  # a folder's own test may call sys.exit or pytest.fail
        answer = Answer("failed", _explain(error, path), "", last_case)
    else:
        if not _release_gpu(backend):
            launches = sum(n for (_, op), n in launch_counts.items() if op == folder.op.name)
            return Answer("passed", launches=launches, coverage=coverage)
        answer = Answer("failed", "a kernel faulted on the GPU. OPKIT_DEBUG=1 names it.", "", last_case)
    # Only now is the exception gone, whose frames hold the check's tensors, in cycles of any age.
    if backend == "cuda":
        gc.collect()
    return replace(answer, poisoned=_release_gpu(backend))


def _release_gpu(backend: str) -> bool:
    """Hand cached memory back for the other workers. True if a fault has left CUDA unusable in this process."""
    import torch

    if backend == "cuda":
        try:
            torch.cuda.synchronize()
            gc.collect(1)
            torch.cuda.empty_cache()
        except RuntimeError:
            return True
    return False


def _explain(error: BaseException, path: Path) -> str:
    from opkit.core.folder.source import describe_failure

    if isinstance(error, BuildError | FolderError):
        return str(error)
    innermost = "".join(traceback.format_tb(error.__traceback__, limit=-3))
    return describe_failure(error, path) or f"{describe_error(error)}\n{innermost}"
