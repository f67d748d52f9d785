"""An adaptive norm: its scale broadcasts, and its cuda_kernel.py leaves the reductions for opkit to count."""

import pytest
import torch

import opkit
from opkit.build import Target, build, builder, write_prebuilt
from opkit.core.discovery import open_folder
from opkit.core.rowwise import reductions
from opkit.errors import FolderError, InputError

FILES = {
    "mod.py": """
from opkit.core import Rowwise, reals, row

values = reals(-8.0, 8.0, finite=True)
_op = Rowwise(__file__, tensors={"x": row(values), "scale": row(values, default=1.0, broadcasts=True)})

def adaptive(x, scale=None, dim=-1):
    return _op.along(dim, x, scale)
""",
    "cpu_kernel.py": """
def centred(x):
    return x - x.mean(-1, keepdim=True)

def forward(x, scale):
    return centred(x) * scale

def backward(grad_y, x, scale):
    return centred(grad_y * scale), grad_y * centred(x)
""",
    "cuda_kernel.py": 'PTX, FORWARD, BACKWARD = "adaptive", "adaptive_forward", "adaptive_backward"\n',
    "op.cu": """
#include <opkit/rowwise.cuh>

struct Op {
  template <class Row, class Values> __device__ static void forward(Row& row, Values& v) {
    const auto mean = row.mean([](auto e) { return e.x; });
    row.each([&](auto& e) { e.y = (e.x - mean) * e.scale; });
  }

  template <class Row, class Values> __device__ static void backward(Row& row, Values& v) {
    const auto mean = row.mean([](auto e) { return e.x; });
    const auto pull = row.mean([](auto e) { return e.grad_y * e.scale; });
    row.each([&](auto& e) {
      e.grad_x = e.grad_y * e.scale - pull;
      e.grad_scale = e.grad_y * (e.x - mean);
    });
  }
};

OPKIT_ROWWISE(Op, adaptive_forward, adaptive_backward)
""",
}


def write(root):
    (folder := root / "adaptive").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def adaptive(tmp_path_factory):
    return opkit.load(write(tmp_path_factory.mktemp("adaptive")))


def plain(x, scale, dim=-1):
    return (x - x.mean(dim, keepdim=True)) * scale


def drawn(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("backend", ["reference", "emulator"])
@pytest.mark.parametrize(
    ("shape", "dim"), [((2, 1, 16), -1), ((16,), -1), ((3, 1), -1), ((), -1), ((2, 1, 16), (1, 2)), ((2, 3, 16), -1)]
)
def test_a_scale_that_broadcasts_matches_torch(adaptive, backend, shape, dim):
    for seed in range(3):  # later calls are replays
        *inputs, grad = drawn((2, 3, 16), shape, (2, 3, 16), seed=seed)
        with opkit.backend(backend):
            outputs = [function(*inputs, dim) for function in (adaptive, plain)]
            torch.testing.assert_close(*[(y, *torch.autograd.grad(y, inputs, grad)) for y in outputs])


@pytest.mark.parametrize(("shape", "dims"), [((4,), (0, None)), ((2, 4), (0, 0)), ((4, 5), (None, 1))])
def test_vmap_lines_the_scale_up_with_each_sample(adaptive, shape, dims):
    inputs = drawn((2, 3, 4), shape)
    torch.testing.assert_close(*[torch.vmap(function, dims)(*inputs) for function in (adaptive, plain)])


@pytest.mark.parametrize(("shape", "dim"), [((5,), -1), ((1, 3, 4), -1), ((2, 4), (0, 1))])
def test_a_scale_that_does_not_broadcast_is_named(adaptive, shape, dim):
    with pytest.raises(InputError, match=r"scale has the shape .* must broadcast to \(3, 4\)"):
        adaptive(*drawn((3, 4), shape), dim)


def test_the_probe_counts_what_authors_counted(scored):
    for op in (scored.op, open_folder("layer_norm").op, open_folder("softmax").op):
        options = op.declaration.option_combinations()[0]
        assert tuple(reductions.counted(op.declaration, options)) == op.source.cuda.REDUCTIONS


def test_a_reduction_under_a_condition_is_refused_but_not_on_the_cpu(tmp_path, edit):
    folder = write(tmp_path)
    edit(folder / "op.cu", "pull = row.mean(", "pull = mean > 0 ? 0 : row.mean(")
    function = opkit.load(folder)
    assert function(torch.ones(2, 4)).tolist() == [[0] * 4] * 2
    with opkit.backend("emulator"), pytest.raises(FolderError, match="cannot count the row reductions of backward"):
        function(torch.ones(2, 4))


def test_prebuilt_ptx_holds_the_count(tmp_path, monkeypatch):
    folder = open_folder(write(tmp_path))
    probes = [unit for unit in folder.units(90) if "count" in unit.variant]
    write_prebuilt(build(probes, Target(arch=90)), folder.path / "prebuilt")
    monkeypatch.setattr(builder, "plan", lambda *args: pytest.fail("it looked for a compiler"))
    assert reductions.counted(folder.op.declaration, ()) == [1, 2]
