"""Custom ops that use every part of the family. They are text, so that a test can write an edited copy."""

from string import Template

from opkit.core.discovery import open_folder

# Softmax of scale * x + bias: two float outputs, an integer one, a statistic, an optional input, scratch and variants.
ATTEND = {
    "mod.py": """
import torch
from opkit.core import Custom, integers, one_of, reals, shaped

values = reals(-20.0, 20.0, finite=True)
_op = Custom(
    __file__,
    tensors={
        "x": shaped("... N D", values=values),
        "bias": shaped("... N D", values=values, optional=True, broadcasts=True, dtype="any"),
    },
    scalars={"scale": reals(0.25, 2.0)},
    outputs={
        "weights": shaped("... N D", like="x"),
        "lse": shaped("... N"),
        "positives": shaped("... N", dtype=torch.int32),
    },
    statistics={"totals": shaped("... N 2", dtype="real")},
    axes={"D": integers(1, 128)},
    drawn={"N": (3, 0, 1), "D": (4, 1, 33, 70)},
    autocast="lower",
)

def attend(x, bias=None, scale=1.0):
    return _op(x, bias, scale)
""",
    "cpu_kernel.py": """
import torch

def forward(x, bias, scale):
    logits = scale * x if bias is None else scale * x + bias
    peak = logits.detach().amax(-1, keepdim=True)
    exps = (logits - peak).exp()
    total = exps.sum(-1, keepdim=True)
    return exps / total, (peak + total.log()).squeeze(-1), (x > 0).sum(-1), torch.cat([peak, total], -1)

def backward(grad_weights, grad_lse, x, bias, scale):
    weights = forward(x, bias, scale)[0]
    grad = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True) + grad_lse.unsqueeze(-1))
    return scale * grad, grad
""",
    "cuda_kernel.py": """
import torch
from opkit.core.custom import Variant, any_view, int32, pointer, real, view

PTX, FORWARD, BACKWARD = "attend", "attend_forward", "attend_backward"
INPUTS = {"x": view(3), "bias": any_view(3), "width": int32, "scale": real, "totals": view(3, "real")}
KERNELS = {
    FORWARD: INPUTS | {"weights": view(3), "lse": view(2), "positives": view(2, torch.int32)},
    BACKWARD: INPUTS | {"grad_weights": view(3), "grad_lse": view(2), "grad_x": view(3), "grad_logits": pointer},
}

def variants(dtype):
    return [Variant("narrow", {"threads": 32}), Variant("wide", {"threads": 64}, kernels=[FORWARD])]

def inputs(t):
    return t.folded("x"), t.folded("bias"), t.sizes.D, t.scale, t.folded("totals")

def forward(gpu, t):
    variant, threads = ("wide", 64) if t.sizes.D > 32 else ("narrow", 32)
    outputs = map(t.folded, ("weights", "lse", "positives"))
    grid, shared = (t.sizes.N, t.sizes.batch), t.sizes.D * gpu.real.itemsize
    gpu.launch(FORWARD, grid, threads, *inputs(t), *outputs, shared=shared, variant=variant)

def backward(gpu, t):
    grad_logits = gpu.scratch(t.x.shape, gpu.real)
    gradients = map(t.folded, ("grad_weights", "grad_lse", "grad_x"))
    gpu.launch(BACKWARD, (t.sizes.N, t.sizes.batch), 32, *inputs(t), *gradients, grad_logits)
    if t.grad_bias is not None:
        t.grad_bias = grad_logits.sum_to_size(t.grad_bias.shape).to(t.bias.dtype)
""",
    "op.cu": """
#include <opkit/custom.cuh>

using namespace opkit;
using T = config::Storage;
using Real = config::Real;

#define INPUTS View<const T, 3> x, AnyView<3> bias, int width, Real scale, View<Real, 3> totals
#define EACH(i) for (int i = threadIdx.x; i < width; i += variant::threads)

__device__ Real logit(View<const T, 3> x, AnyView<3> bias, Real scale, int b, int n, int i) {
  return scale * x.load(b, n, i) + (bias ? bias.load(b, n, i) : 0);
}

OPKIT_KERNEL(attend_forward, variant::threads)(INPUTS, View<T, 3> weights, View<T, 2> lse, View<int, 2> positives) {
  const int n = blockIdx.x, b = blockIdx.y;
  Real* logits = dynamic_shared<Real>();
  Real peak = -infinity<Real>(), total = 0;
  int count = 0;
  EACH(i) logits[i] = logit(x, bias, scale, b, n, i);
  __syncthreads();
  EACH(i) peak = maximum(peak, logits[width - 1 - i]);
  peak = block_max(peak);
  EACH(i) total += exp(logits[i] - peak), count += x.load(b, n, i) > 0;
  total = block_sum(total);
  count = block_sum(count);
  EACH(i) weights.store(exp(logits[i] - peak) / total, b, n, i);
  if (threadIdx.x == 0) {
    lse.store(peak + log(total), b, n);
    positives(b, n) = count;
    totals(b, n, 0) = peak;
    totals(b, n, 1) = total;
  }
}

OPKIT_KERNEL(attend_backward, variant::threads, 2)(INPUTS, View<const T, 3> grad_weights, View<const T, 2> grad_lse,
                                                   View<T, 3> grad_x, Real* grad_logits) {
  const int n = blockIdx.x, b = blockIdx.y;
  const auto weight = [&](int i) { return exp(logit(x, bias, scale, b, n, i) - totals(b, n, 0)) / totals(b, n, 1); };
  Real mean = 0;
  EACH(i) mean += weight(i) * grad_weights.load(b, n, i);
  mean = warp_sum(mean);
  EACH(i) {
    const Real grad = weight(i) * (grad_weights.load(b, n, i) - mean + grad_lse.load(b, n));
    grad_logits[(int64(b) * gridDim.x + n) * width + i] = grad;
    if (grad_x) grad_x.store(scale * grad, b, n, i);
  }
}
""",
}

# Each is the other's backward. A test sets `adjoint`, as the two folders are loose.
_INDEXING = {
    "mod.py": """
import torch
from opkit.core import Custom, indices, integers, shaped

adjoint = None
_op = Custom(
    __file__,
    tensors={"index": shaped("P", values=indices("A", padding=-1)), "source": shaped("$source_axis F")},
    outputs={"out": shaped("$result_axis F")},
    drawn={"P": (7, 0, 1, 40), "F": (4, 0, 33)},
    $declaration
)

def $name(*arguments):
    return _op(*arguments)
""",
    "cpu_kernel.py": """
import torch

def gather(index, source):
    return torch.cat([source, source.new_zeros(1, source.shape[1])])[index]

def scatter(index, source, count):
    rows = index.where(index >= 0, count)
    return source.new_zeros(count + 1, source.shape[1]).index_add(0, rows, source)[:count]

forward = $name
backward = $backward
""",
    "cuda_kernel.py": """
from opkit.core.custom import any_view, int64, view

PTX, FORWARD = "$name", "${name}_forward"
KERNELS = {FORWARD: {"index": any_view(1), "source": view(2), "out": view(2), "pairs": int64, "width": int64}}

def forward(gpu, t):
    gpu.launch(FORWARD, t.sizes["$result_axis"], 32, t.index, t.source, t.out, t.sizes.P, t.sizes.F)
""",
    "op.cu": """
#include <opkit/custom.cuh>

using namespace opkit;
using T = config::Storage;

OPKIT_KERNEL(${name}_forward)(AnyView<1> index, View<const T, 2> source, View<T, 2> out, int64 pairs, int64 width) {
  const int64 row = blockIdx.x;
  for (int64 i = threadIdx.x; i < width; i += blockDim.x) {
    config::Real value = 0;
    $body
    out.store(value, row, i);
  }
}
""",
}


def _indexing(**parts):
    return {file: Template(text).substitute(parts) for file, text in _INDEXING.items()}


GATHER = _indexing(
    name="gather",
    source_axis="A",
    result_axis="P",
    declaration='saves=("index", "A"), backward=lambda grad, index, count: (None, adjoint(index, grad, count)),',
    backward="lambda grad, index, count: (None, scatter(index, grad, count))",
    body="if (const int64 from = index.load<int64>(row); from >= 0) value = source.load(from, i);",
)
SCATTER = _indexing(
    name="scatter",
    source_axis="P",
    result_axis="A",
    declaration="""scalars={"count": integers(0, 9, strict=False)}, axes={"A": lambda s: s.count},
    saves=("index",), backward=lambda grad, index, count: (None, adjoint(index, grad)),""",
    backward="lambda grad, index, count: (None, gather(index, grad))",
    body="for (int64 p = 0; p < pairs; ++p) value += index.load<int64>(p) == row ? source.load(p, i) : 0;",
)
OPS = {"attend": ATTEND, "gather": GATHER, "scatter": SCATTER}


def write_op(directory, name, edits=()):
    """`edits` holds (file, old, new)."""
    texts = dict(OPS[name])
    for file, old, new in edits:
        assert old in texts[file]
        texts[file] = texts[file].replace(old, new)
    (directory / name).mkdir()
    for file, text in texts.items():
        (directory / name / file).write_text(text)
    return directory / name


def open_op(directory, name, *edits):
    return open_folder(write_op(directory, name, edits))
