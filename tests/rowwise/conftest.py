import pytest

from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op

# What no built-in op has: integers in and out, an integer output first, an optional row that is summed over, a
# per-row input with a gradient, and a gradient of None.
SCORED = {
    "mod.py": """
from opkit.core import Rowwise, per_row, reals, row

_op = Rowwise(
    __file__,
    tensors={
        "logits": row(reals(finite=True)),
        "counts": row(reals(0.5, 2.0, finite=True), default=1.0),
        "target": per_row(integer=True),
        "weight": per_row(reals(-4.0, 4.0, finite=True)),
    },
    outputs={"best": per_row(integer=True), "loss": per_row()},
    statistics=["top"],
    least_width=1,
)

def scored(logits, counts, target, weight, dim=-1, keepdim=False):
    return _op.along(dim, logits, counts, target, weight, keepdim=keepdim)
""",
    "cpu_kernel.py": """
import torch

def parts(logits, counts, target):
    top = logits.amax(-1, keepdim=True).detach()
    total = (logits - top).exp().sum(-1, keepdim=True)
    return top, total, total.log() - (logits - top).gather(-1, target), counts.sum(-1, keepdim=True)

def forward(logits, counts, target, weight):
    top, _, entropy, count = parts(logits, counts, target)
    return logits.argmax(-1, keepdim=True), entropy * weight / count, top

def backward(grad_loss, logits, counts, target, weight):
    top, total, entropy, count = parts(logits, counts, target)
    is_target = (torch.arange(logits.shape[-1], device=logits.device) == target).to(logits.dtype)
    grad = grad_loss / count
    slopes = (logits - top).exp() / total - is_target
    return grad * weight * slopes, -grad * weight * entropy / count, None, grad * entropy
""",
    "cuda_kernel.py": """
PTX, FORWARD, BACKWARD = "scored", "scored_forward", "scored_backward"
REDUCTIONS = 3, 1
""",
    "op.cu": """
#include <opkit/rowwise.cuh>

struct Op {
  template <class Row, class Values> __device__ static auto parts(Row& row, Values& v) {
    return row.sums([&](auto e) { return exp(e.logits - v.top); },
                    [&](auto e) { return e.column == v.target ? e.logits - v.top : 0; },
                    [](auto e) { return e.counts; });
  }

  template <class Row, class Values> __device__ static void forward(Row& row, Values& v) {
    v.top = row.max([](auto e) { return e.logits; });
    const auto sums = parts(row, v);
    v.loss = (log(sums[0]) - sums[1]) * v.weight / sums[2];
    v.best = row.min([&](auto e) { return e.logits == v.top ? e.column : v.width; });
  }

  template <class Row, class Values> __device__ static void backward(Row& row, Values& v) {
    const auto sums = parts(row, v);
    const auto grad = v.grad_loss / sums[2], entropy = log(sums[0]) - sums[1];
    v.grad_weight = grad * entropy;
    row.each([&](auto& e) {
      e.grad_logits = grad * v.weight * (exp(e.logits - v.top) / sums[0] - (e.column == v.target));
      e.grad_counts = -grad * v.weight * entropy / sums[2];
    });
  }
};

OPKIT_ROWWISE(Op, scored_forward, scored_backward)
""",
}


@pytest.fixture(scope="session")
def scored(tmp_path_factory):
    """A weighted cross-entropy that also gives the argmax."""
    folder = tmp_path_factory.mktemp("ops") / "scored"
    folder.mkdir()
    for name, text in SCORED.items():
        (folder / name).write_text(text)
    return open_folder(folder)


@pytest.fixture
def template(tmp_path):
    """A fresh copy of the row-wise template."""
    return new_op("unit_rows", tmp_path, "rowwise")
