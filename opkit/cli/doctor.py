"""Show the tools that opkit finds, run one kernel, and give the fix for what is missing."""

import argparse
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import opkit
from opkit.build import default_compiler, describe_toolchain
from opkit.build.cache import cache_dir
from opkit.build.cache_limit import size_limit, size_of
from opkit.build.headers import borrowed_crt, install_command, nvrtc_folders
from opkit.build.target import dotted
from opkit.build.toolchain import find_compiler
from opkit.errors import ToolchainError, UsageError

OPTIONAL_FOR = {
    "NVRTC": "the default compiler, on the GPU and for the emulator",
    "nvcc": "--compiler nvcc",
    "ptxas": "assembling at build time",
    "g++": "building the emulator once, which `opkit check` uses",
}
# One header from each of NVIDIA's packages, and what that package gives an op.cu.
HEADERS = {"cuda_fp16.h": "CUDA's 16-bit types", "cub/version.cuh": "CUB and cooperative groups", "crt/mma.h": "WMMA"}


@dataclass(frozen=True)
class Finding:
    name: str
    text: str
    is_problem: bool = False


def configure(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def run(args: argparse.Namespace) -> int:
    problems = 0
    for finding in _findings():
        problems += finding.is_problem
        print(f"{finding.name:8}{'PROBLEM: ' if finding.is_problem else ''}{finding.text}", flush=True)
    print(f"\nProblems to fix: {problems}" if problems else "\nAll is well.")
    return int(problems > 0)


def _findings() -> Iterator[Finding]:
    yield Finding("opkit", f"{opkit.__version__} ({Path(opkit.__file__).parent})")
    yield Finding("Python", f"{platform.python_version()} ({sys.executable})")
    try:
        yield _cache_finding()
    except UsageError as error:  # all that follows needs the cache
        yield Finding("cache", str(error), is_problem=True)
        return
    tools = describe_toolchain()
    for tool in tools:
        if tool.fix is None:
            yield Finding(tool.name, f"{tool.version} ({tool.path})")
        elif tool.name in OPTIONAL_FOR and tool.name.lower() != default_compiler():
            yield Finding(tool.name, f"optional, for {OPTIONAL_FOR[tool.name]}: {tool.fix}")
        else:
            yield Finding(tool.name, tool.fix, is_problem=True)
    yield from _header_findings()
    try:
        import torch
    except (ImportError, OSError) as error:
        yield Finding("torch", f'{error}. Install it with: pip install "torch>=2.7"', is_problem=True)
        return
    yield Finding(
        "torch", f"{torch.__version__} ({f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPU only'})"
    )
    yield from _gpu_findings()
    if torch.cuda.is_available():
        yield _try_kernel("cuda")
    elif any(tool.name == "g++" and tool.fix is None for tool in tools):
        yield _try_kernel("cpu")
    elif any(tool.name == "g++" for tool in tools):
        yield Finding("kernel", "none can run: there is no GPU, and the emulator needs g++", is_problem=True)


def _cache_finding() -> Finding:
    folder, limit = cache_dir(), size_limit()
    most = "no limit" if limit is None else f"a limit of {_in_units(limit)}"
    return Finding("cache", f"{folder} ({_in_units(size_of(folder))}, with {most})")


def _in_units(size: int) -> str:
    unit, power = ("GiB", 30) if size >= 2**30 else ("MiB", 20) if size >= 2**20 else ("KiB", 10)
    return f"{size / 2**power:.1f} {unit}"


def _header_findings() -> Iterator[Finding]:
    try:
        nvrtc = find_compiler("nvrtc")
    except ToolchainError:
        return  # its own row has the fix
    folders = nvrtc_folders(nvrtc.include_dirs)
    lacking = [header for header in HEADERS if not any((folder / header).is_file() for folder in folders)]
    if borrowed_crt(nvrtc.include_dirs):
        lacking.remove("crt/mma.h")
    for header in lacking:
        yield Finding("headers", f"optional, for {HEADERS[header]}: {install_command(header, nvrtc.cuda)}")
    if not lacking:
        yield Finding("headers", ", ".join(HEADERS.values()))


def _gpu_findings() -> Iterator[Finding]:
    import torch

    from opkit.backends.cuda import cupy_problem, driver_version

    driver, has_gpu = driver_version(), torch.cuda.is_available()
    yield Finding("driver", f"supports CUDA {dotted(driver)}" if driver else "none")
    if has_gpu:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            yield Finding("GPU", f"{gpu.name} (compute_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB)")
    elif driver and int((torch.version.cuda or "999").split(".")[0]) > driver[0]:
        fix = f"Install a build of torch for CUDA {driver[0]}"
        yield Finding("GPU", f"this torch cannot use this driver. {fix}, then its CuPy.", is_problem=True)
    else:
        yield Finding("GPU", "none: ops run on the CPU, and kernels on the emulator")
    cupy = _version_of("cupy-cuda13x") or _version_of("cupy-cuda12x") or _version_of("cupy")
    if not has_gpu:
        yield Finding("CuPy", cupy or "not needed without a GPU")
    elif problem := cupy_problem():
        yield Finding("CuPy", problem, is_problem=True)
    else:
        yield Finding("CuPy", cupy or "installed")


def _try_kernel(device: str) -> Finding:
    """Building, loading and launching find what versions alone do not, such as a driver older than the PTX."""
    import torch

    try:
        with opkit.backend("auto" if device == "cuda" else "emulator"):
            result = opkit.leaky_relu(torch.tensor([-2.0, 3.0], device=device), 0.5).tolist()
    except RuntimeError as error:
        return Finding("kernel", str(error), is_problem=True)
    if result != [-1.0, 3.0]:
        return Finding("kernel", f"leaky_relu([-2, 3], 0.5) gave {result}", is_problem=True)
    return Finding("kernel", f"built and ran on the {'GPU' if device == 'cuda' else 'emulator'}")


def _version_of(distribution: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=distribution)), None)
