"""The guide's custom op in one dtype, for tests to plant faults in."""

from opkit.core.discovery import open_folder

FILES = {
    "mod.py": """
import torch
from opkit.core import Custom, integers, shaped

_op = Custom(
    __file__,
    tensors={"a": shaped("N D"), "b": shaped("M D")},
    outputs={"out": shaped("N M")},
    drawn={"N": (5, 1), "M": (4, 1, 33), "D": (3, 1)},
    dtypes=[torch.float32],
    replay=True,
)

def distances(a, b):
    return _op(a, b)
""",
    "cpu_kernel.py": """
def forward(a, b):
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).square().sum(-1)

def backward(grad_out, a, b):
    pulls = 2 * grad_out.unsqueeze(-1) * (a.unsqueeze(-2) - b.unsqueeze(-3))
    return pulls.sum(-2), -pulls.sum(-3)
""",
    "cuda_kernel.py": """
import torch
from opkit.core.custom import Variant, int64, view

PTX, FORWARD, BACKWARD = "distances", "distances_forward", "distances_backward"
SIZES = {"M": int64, "D": int64}
KERNELS = {
    FORWARD: {"a": view(2), "b": view(2), "out": view(2), **SIZES},
    BACKWARD: {"grad_out": view(2), "a": view(2), "b": view(2), "grad_a": view(2), **SIZES},
}

def variants(dtype):
    return [Variant("plain", {"special": False})]

def choose(gpu, t):
    return "plain"

def forward(gpu, t):
    gpu.launch(FORWARD, t.sizes.N, 64, t.a, t.b, t.out, t.sizes.M, t.sizes.D, variant=choose(gpu, t))

def backward(gpu, t):
    s, variant = t.sizes, choose(gpu, t)
    if t.grad_a is not None:
        gpu.launch(BACKWARD, s.N, 32, t.grad_out, t.a, t.b, t.grad_a, s.M, s.D, variant=variant)
    if t.grad_b is not None:
        gpu.launch(BACKWARD, s.M, 32, t.grad_out.mT, t.b, t.a, t.grad_b, s.N, s.D, variant=variant)
""",
    "op.cu": """#include <opkit/custom.cuh>
using opkit::int64;
using Real = opkit::config::Real;
using In = opkit::View<const opkit::config::Storage, 2>;
using Out = opkit::View<opkit::config::Storage, 2>;

OPKIT_KERNEL(distances_forward)(In a, In b, Out out, int64 M, int64 D) {
  const int64 row = blockIdx.x;
  for (int64 m = threadIdx.x; m < M; m += blockDim.x) { Real total = 0;
    for (int64 d = 0; d < D; ++d) {
      const Real step = a.load(row, d) - b.load(m, d);
      total += step * step;
    }
    out.store(total, row, m);
  }
}

OPKIT_KERNEL(distances_backward)(In grad_out, In a, In b, Out grad_a, int64 M, int64 D) {
  const int64 n = blockIdx.x;
  for (int64 d = threadIdx.x; d < D; d += blockDim.x) {
    Real total = 0;
    for (int64 m = 0; m < M; ++m) total += 2 * grad_out.load(n, m) * (a.load(n, d) - b.load(m, d));
    grad_a.store(total, n, d);
  }
}
""",
}


def open_distances(directory, *edits):
    """Each edit is a text that one of the files holds once, and its replacement."""
    files, folder = dict(FILES), directory / "distances"
    for old, new in edits:
        (name,) = (name for name, text in files.items() for _ in range(text.count(old)))
        files[name] = files[name].replace(old, new)
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return open_folder(folder)
