"""Builds the emulator's interpreter, which is the only thing that needs a host compiler."""

import fcntl
import re
import sys
from contextlib import closing, suppress
from pathlib import Path

from opkit.build.cache import Cache
from opkit.build.graph import run_graph, write_graph
from opkit.build.plan import Job, job_key
from opkit.build.sources import Reader
from opkit.build.target import Target
from opkit.build.toolchain import find_compiler
from opkit.build.unit import Unit
from opkit.errors import ToolchainError

_SOURCE = Path(__file__).resolve().parent.parent / "backends" / "emulator" / "runtime" / "runtime.cpp"

# Never -ffast-math: loading a library linked with it changes the arithmetic of the whole process.
_FLAGS = (
    *("-std=c++17", "-O2", "-ftree-vectorize", "-shared", "-fPIC", "-fvisibility=hidden"),
    *("-ffp-contract=off", "-frounding-math", "-fno-trapping-math", "-fno-math-errno", "-fno-strict-aliasing"),
)


def build_host_runtime(target: Target) -> Path:
    """The interpreter as a shared library. One build serves every target."""
    cache, job = Cache(), _job()
    if found := cache.find(job.unit.stem, job.key, job.suffix):
        return found[0]
    with cache.writing(), open(cache.root / "emulator.lock", "w") as lock:
        with suppress(OSError):  # some file systems have no locks, which costs only a second build
            fcntl.flock(lock, fcntl.LOCK_EX)
        if found := cache.find(job.unit.stem, job.key, job.suffix):  # another process has built it meanwhile
            return found[0]
        print("opkit: building the emulator, which takes about 20 s and is then kept", file=sys.stderr, flush=True)
        with cache.workspace() as workspace:
            write_graph([job], workspace)
            with closing(run_graph([job], workspace, None)) as outcomes:
                (outcome,) = outcomes
            if not outcome.succeeded:
                log = "\n".join(outcome.read("log").splitlines()[:20])
                raise ToolchainError(f"the emulator does not compile. Set CXX to a C++17 compiler.\n{log}")
            return cache.store(job.unit.stem, job.key, job.suffix, (outcome.folder / "out.so").read_bytes(), {})


def _job() -> Job:
    unit = Unit("the emulator", "emulator", "runtime", _SOURCE, prelude="", entries=())
    snapshot, compiler = Reader().snapshot(unit), find_compiler("host")
    commands = ((*compiler.command, "unit.cpp", *_FLAGS, *_vector_flags(), "-o", "out.so"),)
    key = job_key(compiler.identity, commands, snapshot.content_hash())
    return Job(unit, snapshot, "unit.cpp", commands, "host", ".so", key)


def _vector_flags() -> tuple[str, ...]:
    """Named, not -march=native, so that machines which share a cache each get a build that they can run."""
    with suppress(OSError):
        if {"avx2", "fma"} <= set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text().partition("\n\n")[0])):
            return "-mavx2", "-mfma"
    return ()
