"""What a worker does with a mutant. Other processes only name these functions, so each imports torch itself."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from opkit.build import Target, Unit, build
from opkit.build.sources import Reader, substituted
from opkit.errors import BuildError, NotEmulatedError, ToolchainError, describe_error
from opkit.testing.jobs import Announce
from opkit.testing.mutation_results import Fate

if TYPE_CHECKING:
    from opkit.core.discovery import OpFolder

# These notice nearly everything. They first run on one usual input, which needs only one variant to be built.
_LIKELIEST = ("forward", "backward", "sanitizer")
_NOT_CODE = re.compile(r"^\s*\.(?:loc|file|reg)\b.*|//.*|^\$L__(?:tmp|func)\w*:|^\s*\.section\s+\.debug(?s:.*)", re.M)
_NUMBERED = re.compile(r"%[a-z]+\d+\b|\$L__BB\w+")


@dataclass(frozen=True)
class Gauntlet:
    """What each mutant of an op goes through."""

    path: Path
    checks: tuple[tuple[str, str], ...]  # the backend and name of each that the unchanged op passed
    seed: int
    deep: bool
    launch_limit: float  # seconds, after which a launch is taken for endless
    cache: Path  # nobody will need a mutant's PTX again, so it stays out of the usual cache


def take_longest_launch(announce: Announce) -> float:
    """In seconds, since the last time that this was asked."""
    from opkit.backends.emulator.device import longest_launches

    seconds = max(longest_launches.values(), default=0.0)
    longest_launches.clear()
    return seconds


def own_sources(path: Path, announce: Announce) -> dict[str, str]:
    """op.cu, and the headers in its folder that it reaches."""
    from opkit.core.discovery import open_folder

    reader = Reader()
    files = (file for unit in open_folder(path).op.planner.units() for file in reader.snapshot(unit).files)
    return {file.path: file.text.decode(errors="surrogateescape") for file in files if path in Path(file.path).parents}


def judge(gauntlet: Gauntlet, file: str, source: str, announce: Announce) -> tuple[Fate, str, str]:
    """The fate of the op with `source` in place of `file`, the check that caught it, and the reason."""
    from opkit.backends.emulator import emulator
    from opkit.core.discovery import open_folder

    as_mutant = partial(_mutated, file, source, gauntlet.cache)
    folder = open_folder(gauntlet.path)  # afresh, so that it holds no kernel of the last mutant
    try:
        with as_mutant(), emulator().time_limit(gauntlet.launch_limit):
            if failure := _first_failure(folder, gauntlet, announce):
                return "caught", *failure
        # Every variant counts, since a change to one that no check launches is a survivor.
        backends, asks_arch = dict.fromkeys(backend for backend, _ in gauntlet.checks), "__CUDA_ARCH" in source
        for unit, target in dict.fromkeys(each for one in backends for each in _builds(folder, one, asks_arch)):
            announce("")
            original = _instructions(unit, target)
            with as_mutant():
                if _instructions(unit, target) != original:
                    return "survived", "", ""
    except ToolchainError:
        raise
    except BuildError as error:
        lines = str(error).splitlines()
        return "uncompiled", "", next((line for line in lines if "error" in line), lines[0])
    return "unchanged", "", ""


@contextmanager
def _mutated(file: str, source: str, cache: Path) -> Iterator[None]:
    from opkit.backends.emulator.library import forms

    forms()  # loads the emulator itself, from the usual cache
    usual, os.environ["OPKIT_CACHE_DIR"] = os.environ.get("OPKIT_CACHE_DIR", ""), str(cache)
    try:
        with substituted(file, source.encode(errors="surrogateescape")):
            yield
    finally:
        os.environ["OPKIT_CACHE_DIR"] = usual


def _first_failure(folder: OpFolder, gauntlet: Gauntlet, announce: Announce) -> tuple[str, str] | None:
    likeliest = [(backend, name) for wanted in _LIKELIEST for backend, name in gauntlet.checks if name == wanted]
    rest = [check for check in gauntlet.checks if check not in likeliest]
    for glance, checks in ((True, likeliest), (False, likeliest + rest)):
        for backend, name in checks:
            if message := _failure(folder, backend, name, gauntlet, glance, announce):
                return f"{backend} {name}", message.partition("\n")[0]
    return None


def _failure(folder: OpFolder, backend: str, name: str, gauntlet: Gauntlet, glance: bool, announce: Announce) -> str:
    """The check's name is announced while it runs, so that it gets the credit for a crash."""
    from opkit.testing.checks import Effort, Failure, check_named

    check = check_named(name, backend)
    effort = Effort(gauntlet.seed, gauntlet.deep, shrink=False, glance=glance)
    try:
        check.run(folder, backend, effort, lambda case: announce(f"{backend} {name}"))
    except (Failure, NotEmulatedError) as failure:
        return str(failure) or "it failed"
    except Exception:
        raise
    except BaseException as error:  # a folder's own test may call sys.exit or pytest.fail
        return describe_error(error)
    finally:
        announce("")
    return ""


def _builds(folder: OpFolder, backend: str, asks_arch: bool) -> Iterator[tuple[Unit, Target]]:
    """Each variant for the first GPU that runs it, or for all of them if the source asks which it is on."""
    from opkit.testing.variants import all_variants, arch_of, backends_for

    launched, backends = list(folder.op.planner.used.values()), backends_for(folder.op, backend)
    for variant in sorted(all_variants(folder.op), key=lambda each: each.unit not in launched):  # those are built
        archs = [arch_of(each) for each in backends if variant.runs_on(each)]
        yield from ((variant.unit, Target("host", arch)) for arch in (archs if asks_arch else archs[:1]))


def _instructions(unit: Unit, target: Target) -> list[str]:
    """The unit's PTX without its source places, and with registers and labels numbered as they appear."""
    code, numbers = _NOT_CODE.sub("", build([unit], target)[0].path.read_text(errors="replace")), dict[str, str]()
    return _NUMBERED.sub(lambda name: numbers.setdefault(name[0], f"%{len(numbers)}"), code).split()
