import pytest

import opkit

collect_ignore = ["pasted"]  # the plugin would put it through every check, but its kernels take only one shape

MOD = """
import torch
from opkit.core import Custom, shaped

_op = Custom(
    __file__, tensors={"x": shaped("N")}, outputs={"out": shaped("N")}, backward=lambda grad_out, x: twice(grad_out)
)

def twice(x):
    return _op(x)
"""
CPU_KERNEL = """
def forward(x):
    return 2 * x

def backward(grad_out, x):
    return 2 * grad_out
"""
CUDA_KERNEL = """
from opkit.core.custom import int32, pointers

PTX = "twice"
FORWARD = {first!r}
KERNELS = dict.fromkeys({names!r}, pointers("x out") | dict(count=int32))

def forward(gpu, t):
    share = t.sizes.N // len(KERNELS)
    for part, name in enumerate(KERNELS):
        gpu.launch(name, 1, 32, t.x[part * share :], t.out[part * share :], share)
"""


@pytest.fixture
def load_twice(tmp_path):
    """Makes an op whose named kernels each take (x, out, count), and double an equal share of x."""

    def load(source, *names, parent=tmp_path, encode=str.encode):
        folder = parent / "twice"
        folder.mkdir(parents=True)
        launcher = CUDA_KERNEL.format(first=names[0], names=names)
        for name, text in {"mod.py": MOD, "cpu_kernel.py": CPU_KERNEL, "cuda_kernel.py": launcher}.items():
            (folder / name).write_bytes(encode(text))
        (folder / "op.cu").write_bytes(encode(source))
        return opkit.load(folder)

    return load
