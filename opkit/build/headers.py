"""The headers that come from outside opkit and the op: where NVRTC finds them, and what to do about a missing one."""

import os
import sys
from collections.abc import Sequence
from functools import cache
from itertools import islice
from pathlib import Path

from opkit.build.cache import digest
from opkit.build.target import Version
from opkit.build.unit import INCLUDE_DIR

STAND_INS = INCLUDE_DIR / "nvrtc"

# torch brings neither CCCL nor the crt folder that mma.h needs. But it brings Triton, and a GPU needs CuPy, and these
# hold copies. Each row has what shows that no copy is needed, then where one lies, and its include folders.
_COPIES = (
    ("cub", "cupy/_core/include/cupy/_cccl", ("libcudacxx", "cub", "thrust")),
    ("crt", "triton/backends/nvidia", ("include",)),
)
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
    folders = [STAND_INS, *own]
    for mark, package, parts in _COPIES:
        if not any((folder / mark).exists() for folder in own):
            copies = filter(os.path.isdir, (Path(entry, package).absolute() for entry in sys.path))
            folders += [copy / part for copy in islice(copies, 1) for part in parts]
    return folders


@cache
def headers_identity(*folders: Path) -> str:
    """Stands in cache keys for the headers that the compiler's own identity does not cover."""
    files = [folder / name for folder in folders for name in ("crt/mma.h", "cuda/std/__cccl/version.h")]
    files += sorted(STAND_INS.rglob("*"))
    return digest(*(file.read_bytes() for file in files if file.is_file()))


def install_command(header: str, cuda: Version) -> str | None:
    """The pip command that brings one of NVIDIA's headers."""
    for starts, part, wheel in _PACKAGES:
        if header.startswith(starts):
            package = wheel if cuda[0] == 12 else f"cuda-toolkit[{part}]"
            return f'pip install "{package}=={cuda[0]}.{cuda[1]}.*"'
    return None
