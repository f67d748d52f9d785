"""What to build for, and the architecture and format that follow from it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from opkit.build.unit import Unit
from opkit.errors import BuildError, ToolchainError, UsageError

CompilerName = Literal["nvrtc", "nvcc", "host"]
Version = tuple[int, int]


def default_compiler() -> Literal["nvrtc", "nvcc"]:
    """The compiler that OPKIT_COMPILER names, else NVRTC."""
    name = os.environ.get("OPKIT_COMPILER") or "nvrtc"
    if name not in ("nvrtc", "nvcc"):
        raise UsageError(f"OPKIT_COMPILER must be nvrtc or nvcc, not {name!r}")
    return "nvcc" if name == "nvcc" else "nvrtc"


@dataclass(frozen=True)
class Target:
    """The compiler to use, and the machine that will load the result. "host" gives the PTX that the emulator loads."""

    compiler: CompilerName = field(default_factory=default_compiler)
    arch: int | None = None  # the GPU's compute capability, such as 90; None is each unit's min_arch
    driver: Version | None = None  # the CUDA version of the driver that will load the result
    checked: bool = False  # host only. Checks are made as a kernel runs, so this changes no build.
    prebuilt: bool = True  # whether PTX shipped beside the op may stand in for compiling

    def __post_init__(self) -> None:
        if self.compiler not in ("nvrtc", "nvcc", "host"):
            raise UsageError(f"the compiler must be nvrtc, nvcc or host, not {self.compiler!r}")
        if self.checked and self.compiler != "host":
            raise UsageError("a checked build needs the host compiler")


def dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def wanted_arch(unit: Unit, target: Target) -> str:
    """The architecture that the unit should run on, whatever the compiler."""
    if unit.exact_arch:
        return unit.exact_arch
    if target.arch is not None and target.arch < unit.min_arch:
        raise BuildError(f"{unit.op} needs compute_{unit.min_arch} or later, but the target is compute_{target.arch}")
    return str(target.arch or unit.min_arch)


def choose_code(unit: Unit, target: Target, cuda: Version, known: Sequence[int]) -> tuple[str, str]:
    """The architecture and suffix (.ptx or .cubin) for a compiler of version `cuda`, which knows `known`."""
    arch = wanted_arch(unit, target)
    gpu = int(arch.rstrip("af"))
    compiler = f"{target.compiler} {dotted(cuda)}"
    if gpu < min(known):
        raise ToolchainError(
            f"{compiler} no longer builds for compute_{arch}; its oldest target is compute_{min(known)}. "
            "Install a torch for an older CUDA, which brings its own NVRTC."
        )
    nearest = max(each for each in known if each <= gpu)
    too_new = ToolchainError(
        f"compute_{arch} is newer than {compiler}, which has no target that runs there. "
        "Install a torch for a newer CUDA, which brings its own NVRTC."
    )
    if nearest != gpu:
        if unit.exact_arch or nearest < unit.min_arch:
            raise too_new
        arch = str(nearest)
    if target.driver is None or target.driver >= cuda:
        return arch, ".ptx"

    # A driver refuses PTX newer than itself, but loads machine code from any compiler of its major version.
    if target.driver[0] != cuda[0] or (target.arch is None and not unit.exact_arch):
        raise ToolchainError(
            f"the driver supports CUDA {dotted(target.driver)}, which is too old for the PTX of {compiler}. "
            f"Update the NVIDIA driver to one for CUDA {dotted(cuda)}, "
            f"or install a torch for CUDA {dotted(target.driver)}, which brings its own NVRTC."
        )
    if nearest // 10 != gpu // 10:  # machine code runs within one generation only
        raise too_new
    return arch, ".cubin"
