"""Right ops, each a template or an op of the guide with a few edits, and a cheap way to check an edited copy."""

import re
from dataclasses import replace

import torch

from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op
from opkit.testing.checks import CHECKS, inputs_for
from tests.test_docs import GUIDE, code_blocks

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
TEMPLATES = ("elementwise", "rowwise", "custom")
WALK_THROUGHS = {"softsign": "An element-wise op", "cross_entropy": "A row-wise op", "distances": "A custom op"}


def kernel(old, new):
    return "op.cu", old, new


def formula(old, new):
    return "cpu_kernel.py", old, new


def launcher(old, new):
    return "cuda_kernel.py", old, new


def declared(old, new):
    return "mod.py", old, new


WIDE_EPS = declared("reals(1e-12, 1.0)", "reals(0.01, 100.0)")
SQUARES = "x.load(row, i) * x.load(row, i);"
ROW_OF_A = "  for (int64 m = threadIdx.x; m < M; m += blockDim.x) {\n    Real total = 0;"
STEP = "step = a.load(batch, n, d)"
STORE = "out.store(total, batch, n, m);"
STAGE = "if (threadIdx.x < D) point[threadIdx.x] = a.load(batch, n, threadIdx.x);"
ADD = "atomicAdd(&out(batch, n, m), step * step);"
INDEX_OUT = [
    declared('shaped("... D", like="x")', 'shaped("... D", dtype=torch.int32)'),
    declared('shaped("... D")', 'shaped("... D", values=reals(-1e3, 1e3, finite=True))'),
    launcher('"out": view(2)', '"out": view(2, torch.int32)'),
    launcher("from opkit", "import torch\nfrom opkit"),
    kernel("View<T, 2> out", "View<int, 2> out"),
    formula("backward(grad_out: Tensor, ", "backward("),
]
STORE_SCALED = "out.store(x.load(row, i) * s, row, i);"


def staged(body):
    """distances, whose forward first puts its point of a in shared memory."""
    return [
        "distances",
        kernel(ROW_OF_A, f"  __shared__ Real point[32];\n  {body}\n{ROW_OF_A}"),
        kernel(STEP, "step = point[d]"),
        declared("drawn=", 'axes={"D": integers(0, 32)}, drawn='),
        declared("import Custom,", "import Custom, integers,"),
    ]


# fmt: off
# For each: what it starts from, and then its edits.
RIGHT_OPS = {
    "rowwise, wide eps": ["rowwise", WIDE_EPS],
    "custom, wide eps": ["custom", WIDE_EPS],
    "custom, integer eps": [
        "custom", declared("reals(1e-12, 1.0)", "integers(1, 1000)"), declared("Workload, ", "Workload, integers, ")],
    "variance": [
        "custom",
        declared('shaped("... D")', 'shaped("... D", values=reals(-1e4, 1e4, finite=True))'),
        declared("replay=", 'drawn={"D": (8, 2, 33)}, replay='),
        formula("x.square().sum(-1)", "(x - x.mean(-1, keepdim=True)).square().mean(-1)"),
        kernel("Real squares = 0;", "Real squares = 0, mean = 0;\n"
               "    for (int64 i = threadIdx.x; i < width; i += blockDim.x) mean += x.load(row, i);\n"
               "    mean = opkit::block_sum(mean) / width;"),
        kernel(SQUARES, "(x.load(row, i) - mean) * (x.load(row, i) - mean);"),
        kernel("block_sum(squares) + eps", "block_sum(squares) / width + eps")],
    "ranks": [  # each value's place in a stable sort, as a top-k needs it
        "custom", *INDEX_OUT, declared("replay=", 'drawn={"D": (8, 0, 1, 33)}, replay='),
        formula("x * scale.unsqueeze(-1),", "x.argsort(dim=-1, descending=True, stable=True).argsort(-1),"),
        kernel(STORE_SCALED, "{\n      int rank = 0;\n      for (int64 j = 0; j < width; ++j)\n"
               "        rank += x.load(row, j) > x.load(row, i) || (x.load(row, j) == x.load(row, i) && j < i);\n"
               "      out(row, i) = rank;\n    }")],
    "quantize": [
        "custom", *INDEX_OUT, declared("reals(1e-12, 1.0)", "reals(82.0, 100.0)"),
        declared("-1e3, 1e3,", "-1e3, 1e3, edges=(41.0, 123.0, 205.0, 287.0),"),  # halfway between two steps
        formula("import torch", "import torch\nfrom opkit.core import compute_dtype, may_round"),
        formula("x * scale.unsqueeze(-1),", "may_round(x / eps, compute_dtype).round().int(),"),
        kernel(STORE_SCALED, "out(row, i) = rint(x.load(row, i) * (1 / eps));")],
    "missing values": [
        "custom",
        formula("x.square().sum(-1)", "x.where(x != -999, 0).square().sum(-1)"),
        kernel(SQUARES, f"x.load(row, i) == -999 ? 0 : {SQUARES}")],
    "flat beyond 37": [
        "softsign",
        formula("return x / (limit + x.abs())", "return (x / (limit + x.abs())).where(x <= 37, 1)"),
        kernel("return x / (limit", "return !(x <= 37) ? 1 : x / (limit")],
    "ignore_index": [
        "cross_entropy",
        formula("total.log() - (logits - top).gather(-1, target),",
                "(total.log() - (logits - top).gather(-1, target.clamp(min=0))).where(target != -100, 0),"),
        kernel("    v.best =", "    if (v.target == -100) v.loss = 0;\n    v.best =")],
    "nll_loss": [
        "custom",
        declared("tensors={", 'tensors={"target": shaped("...", values=indices("D"), dtype=torch.int64), '),
        declared("Workload, ", "Workload, indices, "),
        formula("forward(x: Tensor,", "forward(target, x: Tensor,"),
        formula("Tensor, x: Tensor,", "Tensor, target, x,"),
        formula("    return x * scale.unsqueeze(-1),",
                "    rows = x.reshape(-1, x.shape[-1])\n"
                "    loss = torch.nn.functional.nll_loss(rows, target.flatten(), reduction='none')\n"
                "    return loss.view_as(target)[..., None].expand_as(x),"),
        launcher('FORWARD: {', 'FORWARD: {"target": view(1, torch.int64), '),
        launcher('("x", "out"', '("target", "x", "out"'), launcher("from opkit", "import torch\nfrom opkit"),
        kernel("forward)(", "forward)(View<const int64, 1> target, "),
        kernel(STORE_SCALED, "out.store(target(row) == -100 ? 0 : -x.load(row, target(row)), row, i);")],
    "staged": staged(f"{STAGE}\n  __syncthreads();"),
    "staged by each warp": [
        *staged("if (threadIdx.x % 32 < D) point[threadIdx.x] = a.load(batch, n, threadIdx.x % 32);\n  __syncwarp();"),
        kernel("point[32]", "point[64]"), kernel("point[d]", "point[threadIdx.x / 32 * 32 + d]")],
    "copied": [  # in fp32
        *staged("__shared__ __align__(16) float landed[32];\n"
                "  const bool packed = D >= 4 && a.strides[2] == 1 && (unsigned long long)&a(batch, n, 0) % 16 == 0;\n"
                "  if (packed && threadIdx.x == 0) opkit::copy_async(landed, &a(batch, n, 0));\n"
                f"  opkit::commit_copies();\n  {STAGE}\n  opkit::wait_for_copies();\n  __syncthreads();"),
        kernel("point[d]", "(packed && d < 4 ? landed[d] : point[d])"),
        kernel("custom.cuh>", "custom.cuh>\n#include <opkit/async_copy.cuh>"),
        declared('"D": (3,', '"D": (8,'), declared("drawn=", "dtypes=[torch.float32], drawn=")],
    "atomic": [  # a block for each of D, in fp32
        "distances",
        declared("drawn=", "dtypes=[torch.float32], deterministic=False, drawn="), declared('"D": (3,', '"D": (9,'),
        launcher("gpu.launch(FORWARD, s.batch * s.N,", "t.out.zero_()\n    gpu.launch(FORWARD, (s.batch * s.N, s.D),"),
        kernel("d = 0; d < D; ++d", "d = blockIdx.y; d < D; d += gridDim.y"),
        kernel("total += step * step;", ADD), kernel(STORE, "")],
}
# fmt: on


def _write(directory, base):
    if base in TEMPLATES:
        return new_op("subject", directory, base)
    folder = new_op(base, directory, TEMPLATES[list(WALK_THROUGHS).index(base)])
    for _, code in code_blocks(GUIDE[WALK_THROUGHS[base]]):
        if file := re.match(r"(?:#|//) \w+/([\w.]+)\n", code):
            (folder / file[1]).write_text(code)
    return folder


def open_edited(directory, name, *edits):
    base, *own = RIGHT_OPS.get(name, [name])
    folder = _write(directory, base)
    for file, old, new in (*own, *edits):
        text = (folder / file).read_text()
        assert old in text, old
        (folder / file).write_text(text.replace(old, new))
    return open_folder(folder)


def run_fixed(folder, where, dtype):
    """One check, such as "emulator forward", in one dtype. It draws nothing, so no seed decides what it finds."""
    backend, name = where.split()
    (check,) = (check for check in CHECKS if check.name == name and backend in check.backends)
    for case in inputs_for(folder.op).fixed(replace(check.wish, dtypes=(dtype,))):
        # Rows of one width take one loop, and each further loop would be a build.
        if folder.op.family != "rowwise" or case.tensors[0].shape[1:] == (8,):
            check.run_case(folder, backend, case)
