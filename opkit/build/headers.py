"""The headers that come from outside opkit and the op: where NVRTC finds them, and what to do about a missing one."""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from opkit.build.cache import digest
from opkit.build.target import Version
from opkit.build.unit import INCLUDE_DIR

STAND_INS = INCLUDE_DIR / "nvrtc"

# torch brings neither CCCL nor the crt folder that mma.h needs. But it brings Triton, and a GPU needs CuPy, and these
# hold copies.
_CUPYS_CCCL = "cupy/_core/include/cupy/_cccl"
_TRITONS_CRT = "triton/backends/nvidia/include/crt"
# NVIDIA's packages: the starts of the headers' names, then the part of cuda-toolkit, then CUDA 12's wheel.
_PACKAGES = (
    (("cuda/", "cub/", "thrust/", "nv/"), "cccl", "nvidia-cuda-cccl-cu12"),
    (("crt/",), "crt", "nvidia-cuda-nvcc-cu12"),
    (
        ("cuda.h", "cuda_fp", "cuda_bf16", "cuda_pipeline", "cuda_awbarrier", "cooperative_groups", "mma.h"),
        "cudart",
        "nvidia-cuda-runtime-cu12",
    ),
)


def nvrtc_folders(own: Sequence[Path]) -> list[Path]:
    """NVRTC's include path, given the folders that were installed with it."""
    copy = None if any(map(_has_usable_cub, own)) else _installed(_CUPYS_CCCL)
    return [STAND_INS, *([copy / part for part in ("libcudacxx", "cub", "thrust")] if copy else []), *own]


def borrowed_crt(own: Sequence[Path]) -> Path | None:
    """A crt folder to link beside the source. Its parent must stay off the path: it holds another CUDA's headers."""
    return None if any((folder / "crt").is_dir() for folder in own) else _installed(_TRITONS_CRT)


def _has_usable_cub(folder: Path) -> bool:
    """Before 2.8, parts of CUB need a host's standard library."""
    with suppress(OSError):
        version = re.search(rb"define CUB_VERSION (\d+)", (folder / "cub/version.cuh").read_bytes())
        return bool(version and int(version[1]) >= 200800)
    return False


def _installed(folder: str) -> Path | None:
    return next(filter(os.path.isdir, (Path(entry, folder).absolute() for entry in sys.path)), None)


@cache
def headers_identity(*folders: Path) -> str:
    """Stands in cache keys for the headers that the compiler's own identity does not cover."""
    files = [folder / name for folder in folders for name in ("crt/mma.h", "mma.h", "cuda/std/__cccl/version.h")]
    files += sorted(STAND_INS.rglob("*"))
    return digest(*(file.read_bytes() for file in files if file.is_file()))


def install_command(header: str, cuda: Version) -> str | None:
    """The pip command that brings one of NVIDIA's headers."""
    for starts, part, wheel in _PACKAGES:
        if header.startswith(starts):
            if (cuda[0], part) == (12, "cccl"):
                cuda = 12, 9  # the first with CUB 2.8, and it suits an older NVRTC
            package = wheel if cuda[0] == 12 else f"cuda-toolkit[{part}]"
            return f'pip install "{package}=={cuda[0]}.{cuda[1]}.*"'
    return None
