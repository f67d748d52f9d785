"""Find the tools on this machine: in wheels first, then in a CUDA toolkit or on PATH."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from opkit.build.cache import Cache, digest
from opkit.build.target import CompilerName, Version
from opkit.errors import BuildError, ToolchainError

_SYSTEM_TOOLKITS = ("/usr/local/cuda", "/opt/cuda")
_WORKER = Path(__file__).with_name("nvrtc_worker.py")


@dataclass(frozen=True)
class Compiler:
    path: Path
    command: tuple[str, ...]
    version: str
    identity: str  # stands for the compiler and its own headers in cache keys
    cuda: Version = (0, 0)
    archs: tuple[int, ...] = ()
    include_dirs: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Tool:
    """One row of `opkit doctor`: a version and a path, or the fix."""

    name: str
    version: str | None = None
    path: str | None = None
    fix: str | None = None


def find_compiler(name: CompilerName, driver: Version | None = None) -> Compiler:
    settings = tuple(os.environ.get(key) for key in ("PATH", "CXX", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"))
    return _find_compiler(name, driver, (settings, tuple(sys.path)))


@lru_cache(maxsize=32)
def _find_compiler(name: CompilerName, driver: Version | None, environment: object) -> Compiler:
    """`environment` is all that the search depends on, so that a change to it starts a new search."""
    if name == "host":
        return _host_compiler()
    candidates = _nvrtcs() if name == "nvrtc" else map(_nvcc, _cuda_programs("nvcc"))
    too_new = None
    for compiler in candidates:
        if driver is None or compiler.cuda[0] <= driver[0]:
            return compiler
        too_new = too_new or compiler
    if too_new:
        return too_new  # choosing the code reports what is wrong with it
    raise ToolchainError(f"{'NVRTC' if name == 'nvrtc' else name} was not found. {_cuda_fix(name)}")


def find_ptxas() -> Path | None:
    """The wheel's or the toolkit's ptxas, if there is one."""
    return next(_cuda_programs("ptxas"), None)


def require_ptxas() -> Path:
    if ptxas := find_ptxas():
        return ptxas
    raise ToolchainError(f"ptxas was not found. {_cuda_fix('ptxas')}")


def find_ninja() -> Path:
    """The binary of the ninja package, which is not on PATH until its environment is activated; else PATH's."""
    packages = [Path(entry) for entry in sys.path if os.path.isdir(os.path.join(entry, "ninja"))]
    # Where pip puts programs for PREFIX/lib/pythonX.Y/site-packages, and for --target.
    folders = [folder for site in packages for folder in (site.parent.parent.parent / "bin", site / "bin")]
    search = [sysconfig.get_path("scripts"), *(str(folder) for folder in folders if folder.is_absolute())]
    if found := shutil.which("ninja", path=os.pathsep.join(search)) or shutil.which("ninja"):
        return Path(found).absolute()
    raise ToolchainError("ninja was not found. Install it with: pip install ninja")


def describe_toolchain() -> list[Tool]:
    """NVRTC, nvcc, ptxas, ninja and g++."""

    def compiler(name: CompilerName) -> tuple[str, Path]:
        found = find_compiler(name)
        return found.version, found.path

    def program(path: Path) -> tuple[str, Path]:
        return _version(_ask(path, [str(path), "--version"])), path

    def row(name: str, find: Callable[[], tuple[str, Path]]) -> Tool:
        try:
            version, path = find()
        except ToolchainError as error:
            return Tool(name, fix=str(error))
        return Tool(name, version, str(path))

    return [
        row("NVRTC", lambda: compiler("nvrtc")),
        row("nvcc", lambda: compiler("nvcc")),
        row("ptxas", lambda: program(require_ptxas())),
        row("ninja", lambda: program(find_ninja())),
        row("g++", lambda: compiler("host")),
    ]


def tool_environment() -> dict[str, str]:
    return os.environ | {"LC_ALL": "C"}  # diagnostics are parsed


def _host_compiler() -> Compiler:
    program, *options = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    found = shutil.which(program)
    if not found:
        fix = "Install it (apt install g++), or set CXX" if program == "g++" else "Unset CXX, or set it"
        raise ToolchainError(f"the emulator needs {program}, which was not found. {fix} to a C++17 compiler.")
    path = Path(found).absolute()
    command = (str(path), *options)
    # A launcher such as "ccache g++" stays the same when the compiler behind it changes.
    behind = Path(shutil.which(options[0]) or path) if options else path
    answer = _ask(behind, [*command, "--version"])
    return Compiler(path, command, _version(answer), identity=answer + os.uname().machine)


def _nvrtcs() -> Iterator[Compiler]:
    places = []
    for major, sites in _wheels():
        library = [site / ("cuda_nvrtc" if major == 12 else f"cu{major}") / "lib" for site in sites]
        parts = ("cuda_runtime", "cuda_nvcc", "cuda_cccl") if major == 12 else (f"cu{major}",)
        places.append((library, [site / part / "include" for site in sites for part in parts]))
    for root in _toolkits():
        for base in (*root.glob("targets/*-linux"), root):
            places.append(([base / "lib64", base / "lib", *base.glob("lib/*-linux-gnu")], [base / "include"]))
    for folders, includes in places:
        for path in (path for folder in folders for path in sorted(folder.glob("libnvrtc.so.1[2-9]"), reverse=True)):
            command = (sys.executable, "-I", "-S", str(_WORKER), str(path))
            found = tuple(each for folder in includes for each in (folder, folder / "cccl") if each.is_dir())
            yield _cuda_compiler(path, command, _ask(path, command), found)


def _nvcc(path: Path) -> Compiler:
    answer = _ask(path, [str(path), "--version"]) + _ask(path, [str(path), "--list-gpu-arch"])
    return _cuda_compiler(path, (str(path),), answer, (path.parent.parent / "include",))


def _cuda_compiler(path: Path, command: tuple[str, ...], answer: str, includes: tuple[Path, ...]) -> Compiler:
    release = re.search(r"release (\d+)\.(\d+)", answer)
    archs = tuple(int(arch) for arch in re.findall(r"compute_(\d+)", answer))
    if not release or not archs:
        raise ToolchainError(f"{path} did not report its version and architectures. {_cuda_fix('nvcc')}")
    # In wheels, the headers are versioned apart from the compiler.
    headers = [folder / name for folder in includes for name in ("cuda_runtime_api.h", "cuda/std/__cccl/version.h")]
    identity = digest(answer, *(header.read_bytes() for header in headers if header.is_file()))
    return Compiler(path, command, _version(answer), identity, (int(release[1]), int(release[2])), archs, includes)


def _cuda_programs(name: str) -> Iterator[Path]:
    folders = [site / ("cuda_nvcc" if major == 12 else f"cu{major}") for major, sites in _wheels() for site in sites]
    programs = (folder / "bin" / name for folder in (*folders, *_toolkits()))
    yield from (program for program in programs if os.access(program, os.X_OK))
    if found := shutil.which(name):
        yield Path(found).absolute()


def _wheels() -> list[tuple[int, list[Path]]]:
    """Each CUDA major version, torch's first, with the folders that may hold NVIDIA's wheels."""
    sites = [Path(entry, "nvidia").absolute() for entry in sys.path if os.path.isdir(os.path.join(entry, "nvidia"))]
    preferred = _torch_cuda()
    majors = [preferred[0], 13, 12] if preferred else [13, 12]
    return [(major, sites) for major in dict.fromkeys(majors)]


def _toolkits() -> list[Path]:
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    if nvcc := shutil.which("nvcc"):
        roots.append(str(Path(nvcc).resolve().parent.parent))
    roots += [os.environ.get("CONDA_PREFIX"), *_SYSTEM_TOOLKITS]
    return [Path(root).absolute() for root in dict.fromkeys(roots) if root]


def _torch_cuda() -> Version | None:
    """The CUDA version that torch was built for, read without the seconds that importing it takes."""
    for entry in sys.path:
        with suppress(OSError):
            found = re.search(rb"^cuda\b.*['\"](\d+)\.(\d+)", Path(entry, "torch/version.py").read_bytes(), re.M)
            return (int(found[1]), int(found[2])) if found else None
    return None


def _cuda_fix(tool: str) -> str:
    major, minor = _torch_cuda() or (13, 0)
    toolkit = "set CUDA_HOME to a CUDA toolkit"
    if major == 12 and tool == "nvcc":  # CUDA 12's nvcc wheel holds only ptxas
        return f"Either {toolkit}, or use NVRTC, which is the default."
    if major == 12 and tool == "ptxas":  # the whole toolkit would replace the NVRTC that torch pins
        return f'Install it with: pip install "nvidia-cuda-nvcc-cu12==12.{minor}.*" (or {toolkit}).'
    return f'Install it with: pip install "cuda-toolkit[nvrtc,nvcc,cudart,cccl]=={major}.{minor}.*" (or {toolkit}).'


def _version(answer: str) -> str:
    found = re.search(r"\bV(\d+\.[\d.]+)", answer) or re.search(r"(\d+\.\d+(?:\.\d+)?)", answer)
    return found[1] if found else "unknown"


def _ask(tool: Path, command: Sequence[str]) -> str:
    """What a tool says of itself. The answer is kept until the tool is replaced, so a cache hit starts no process."""
    cache, status = Cache(), tool.stat()
    key = digest(*command, repr((status.st_size, status.st_mtime_ns, os.path.realpath(tool))))
    if known := cache.find("tool", key, ".txt"):
        return known[0].read_text(errors="replace")
    try:
        result = subprocess.run(
            command, check=False, capture_output=True, env=tool_environment(), stdin=subprocess.DEVNULL
        )
    except OSError as error:
        raise ToolchainError(f"{tool} does not run: {error.strerror}. Reinstall it.") from None
    if result.returncode:
        reason = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ToolchainError(f"{tool} does not run: {reason or f'exit status {result.returncode}'}. Reinstall it.")
    with suppress(BuildError):  # an unwritable cache is reported when something must be built
        cache.store("tool", key, ".txt", result.stdout, {})
    return result.stdout.decode(errors="replace")
