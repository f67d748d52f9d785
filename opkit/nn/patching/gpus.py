"""The GPUs that a module may come to run on."""

import os
import subprocess
import sys
from functools import cache

import torch

# 75 and 76 are the driver's numbers for the two parts of a compute capability.
_ASK_THE_DRIVER = """
from ctypes import CDLL, byref, c_int
cuda, count, device, major, minor = CDLL("libcuda.so.1"), c_int(), c_int(), c_int(), c_int()
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(byref(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(byref(device), index) == 0
    assert cuda.cuDeviceGetAttribute(byref(major), 75, device) == 0
    assert cuda.cuDeviceGetAttribute(byref(minor), 76, device) == 0
    print(10 * major.value + minor.value)
"""


def architectures(device: torch.device) -> dict[int, int]:
    """Compute capabilities, such as 80, by index: that of `device` if it is a GPU, else those of all visible ones."""
    if device.type == "cuda":
        indices = [device.index]
    elif torch.cuda.is_initialized():
        indices = list(range(torch.cuda.device_count()))
    else:
        return _from_another_process(os.environ.get("CUDA_VISIBLE_DEVICES")) if torch.cuda.device_count() else {}
    capabilities = {index: torch.cuda.get_device_capability(index) for index in indices}
    return {index: 10 * major + minor for index, (major, minor) in capabilities.items()}


@cache
def _from_another_process(visible: str | None) -> dict[int, int]:
    """Starting CUDA here would forbid it in every process that the caller forks later. `visible` keys the cache."""
    command = [sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
        return dict(enumerate(map(int, answer.split())))
    except (OSError, ValueError, subprocess.SubprocessError):
        return {}  # a GPU that is too old is then named by the module's first call
