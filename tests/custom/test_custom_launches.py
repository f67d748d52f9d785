"""What cuda_kernel.py may do with `gpu` and `t`, and what is refused."""

import pytest
import torch

import opkit
from opkit.backends.device import launch_counts
from opkit.backends.selection import chosen
from opkit.cli import main
from opkit.core.declare.layout import Layout
from opkit.errors import BuildError, FolderError, InputTypeError, LaunchError
from tests.custom.sample_ops import open_op, write_op


@pytest.fixture
def run_instead(attend, kernel_device, monkeypatch):
    """Call attend with another function as its cuda_kernel.py's forward, after one right call."""
    x = torch.randn(2, 3, 4, device=kernel_device)
    attend.function(x)

    def run(forward):
        monkeypatch.setattr(attend.op.source.cuda, "forward", forward)
        attend.op.runner.plans.clear()
        return attend.op.runner.forward(chosen.backend, (x, None), (1.0,))

    return run


def launch(gpu, t, symbol="attend_forward", grid=(3, 2), block=32, shared=16, variant="narrow", **changes):
    names = ("x", "bias", "width", "scale", "totals", "weights", "lse", "positives")
    arguments = {name: 4 if name == "width" else getattr(t, name) for name in names} | changes
    gpu.launch(symbol, grid, block, *arguments.values(), shared=shared, variant=variant)


REFUSED = {
    "unknown kernel": (lambda t: {"symbol": "other"}, "KERNELS declares only attend_forward, attend_backward"),
    "one argument too many": (lambda t: {"extra": 1}, "but 9 arguments were given"),
    "grid x": (lambda t: {"grid": 2**31}, "the grid (2147483648, 1, 1) is outside the limit"),
    "grid y": (lambda t: {"grid": (1, 65536)}, "the grid (1, 65536, 1) is outside the limit"),
    "negative grid": (lambda t: {"grid": -1}, "the grid (-1, 1, 1) is outside the limit"),
    "fractional grid": (lambda t: {"grid": 1.5}, "the grid must be an integer"),
    "grid as a list": (lambda t: {"grid": [3, 2]}, "the grid must be an integer or a tuple"),
    "grid of four axes": (lambda t: {"grid": (1, 1, 1, 1)}, "up to three"),
    "large block": (lambda t: {"block": (64, 32)}, "the block (64, 32, 1) is outside the limit"),
    "empty block": (lambda t: {"block": 0}, "the block (0, 1, 1) is outside the limit"),
    "block over the launch bounds": (lambda t: {"block": 64}, "32 threads"),
    "shared memory": (lambda t: {"shared": 2**20}, "1048576 bytes of shared memory"),
    "fractional shared memory": (lambda t: {"shared": 0.5}, "whole number of bytes"),
    "no variant": (lambda t: {"variant": None}, "must be one of ['narrow', 'wide']"),
    "variant without the kernel": (lambda t: {"symbol": "attend_backward", "variant": "wide"}, "one of ['narrow']"),
    "number for a view": (lambda t: {"x": 0}, "x must be a tensor or None, not int"),
    "rank": (lambda t: {"x": t.x[0]}, "x has the shape (3, 4), but KERNELS declares 3 axes"),
    "dtype": (lambda t: {"x": t.x.half()}, "x has the dtype torch.float16, but KERNELS declares float32"),
    "dtype of any_view": (lambda t: {"bias": t.x.short()}, "bias has the dtype torch.int16"),
    "device": (lambda t: {"x": t.x.to("meta")}, "x is on meta"),
    "float for an integer": (lambda t: {"width": 4.0}, "width must be an integer, not float"),
    "integer range": (lambda t: {"width": 2**31}, "width is 2147483648, which does not fit an int32"),
    "tensor for a number": (lambda t: {"scale": t.x}, "scale must be a number, not Tensor"),
    "float range": (lambda t: {"scale": 1e39}, "scale is 1e+39, which does not fit a float32"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_bad_launch_is_refused_before_it_runs(fault, run_instead):
    changes, words = REFUSED[fault]
    before = launch_counts.total()
    with pytest.raises(LaunchError, match=r"^attend: ") as caught:
        run_instead(lambda gpu, t: launch(gpu, t, **changes(t)))
    assert words in str(caught.value) and launch_counts.total() == before


@pytest.mark.parametrize(("grid", "launches"), [((3, 2), 1), ((3, 0), 0)])
def test_only_a_grid_with_blocks_runs(grid, launches, run_instead):
    before = launch_counts.total()
    run_instead(lambda gpu, t: launch(gpu, t, grid=grid))
    assert launch_counts.total() - before == launches


def replacing(weights):
    def forward(gpu, t):
        t.weights = weights(t)
        t.lse.zero_(), t.positives.zero_(), t.totals.zero_()

    return forward


def test_a_replaced_result_is_neither_allocated_nor_copied(run_instead, kernel_device, monkeypatch):
    mine, shapes, empty = torch.ones(24, device=kernel_device), [], Layout.empty
    monkeypatch.setattr(Layout, "empty", lambda target: shapes.append(target.shape) or empty(target))
    weights = run_instead(replacing(lambda t: mine.view(2, 3, 4)))[0]
    assert weights.data_ptr() == mine.data_ptr() and not weights._is_view()
    assert shapes == [(2, 3), (2, 3), (2, 3, 2)]


@pytest.mark.parametrize("replacement", [lambda x: x, lambda x: x.mT.contiguous().mT])
def test_a_replacement_that_is_an_input_or_lies_otherwise_is_copied(replacement, run_instead):
    given = []
    weights = run_instead(replacing(lambda t: given.append(replacement(t.x)) or given[0]))[0]
    assert weights.is_contiguous() and weights.data_ptr() != given[0].data_ptr() and torch.equal(weights, given[0])


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (replacing(lambda t: t.x[0]), r"t.weights must have .*\(2, 3, 4\).*\(3, 4\)"),
        (replacing(lambda t: t.x.double()), "t.weights must have .*float32.*float64"),
        (lambda gpu, t: None, "forward did nothing with t.weights"),
    ],
)
def test_a_wrong_result_is_refused(forward, words, run_instead):
    with pytest.raises(FolderError, match=words):
        run_instead(forward)


def test_an_unused_outputs_gradient_is_zeros_without_memory(tmp_path, kernel_device):
    folder = open_op(
        tmp_path, "attend", ("cuda_kernel.py", "    grad_logits =", "    seen.append(t)\n    grad_logits =")
    )
    seen = folder.op.source.cuda.seen = []
    folder.function(torch.ones(3, 4, device=kernel_device, requires_grad=True))[1].sum().backward()
    assert seen[0].grad_weights.stride() == (0, 0) and not seen[0].grad_weights.any() and seen[0].grad_bias is None


def test_a_first_call_builds_only_what_it_launches(tmp_path, kernel_device):
    folder = open_op(tmp_path, "attend")
    folder.function(torch.ones(3, 40, device=kernel_device))
    assert [unit.variant for unit in folder.op.planner.used.values()] == ["f32-wide"]


def test_limits_on_dtypes_and_architectures(tmp_path, kernel_device):
    folder = open_op(
        tmp_path,
        "attend",
        ("mod.py", "autocast=", "dtypes=[torch.float32], autocast="),
        ("cuda_kernel.py", "kernels=[FORWARD])", 'min_arch=990), Variant("rare", kernels=[], in_default_build=False)'),
    )
    assert [unit.variant for unit in folder.units()] == ["f32-narrow", "f32-wide"]
    assert [unit.variant for unit in folder.units(80)] == ["f32-narrow"]
    x = torch.ones(3, 40, device=kernel_device)
    assert folder.function(x[:, :4])[0].eq(0.25).all()
    with pytest.raises(LaunchError, match="attend: cannot launch attend_forward: it needs compute_990 or later"):
        folder.function(x)
    with pytest.raises(InputTypeError, match=r"attend: there is no kernel for torch\.float16; use float32"):
        folder.function(x.half())


def test_ptx_holds_only_the_kernels_of_its_variant(attend, tmp_path):
    assert main(["build", str(attend.path), "--out", str(tmp_path)]) == 0
    narrow, wide = (next(tmp_path.rglob(f"attend-bf16-{name}*.ptx")).read_text() for name in ("narrow", "wide"))
    assert "attend_backward" in narrow and "attend_backward" not in wide
    assert ".maxntid 64" in wide and ".extern .shared .align 1024" in wide


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("int width", "int64 width", "parameter 3 (width)"),
        ("AnyView<3> bias, int", "AnyView<3> bias, int, int", "takes 9 parameters"),
    ],
)
def test_the_build_holds_the_kernel_to_its_declaration(old, new, words, tmp_path, capsys):
    path = write_op(
        tmp_path, "attend", [("mod.py", "autocast=", "dtypes=[torch.float32], autocast="), ("op.cu", old, new)]
    )
    assert main(["build", str(path)]) == 1
    shown = capsys.readouterr().err
    assert "cuda_kernel.py:7" in shown and words in shown
    with opkit.backend("emulator"), pytest.raises(BuildError, match=r"cuda_kernel\.py:7"):
        opkit.load(path)(torch.ones(1, 1))
