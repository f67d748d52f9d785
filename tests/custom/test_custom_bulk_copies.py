"""Bulk copies, mbarriers and warp roles, on the manual's op and on bare kernels."""

import ctypes
import re
from pathlib import Path

import pytest
import torch

import opkit
from opkit.backends import cuda
from opkit.backends.device import launch_counts
from opkit.backends.replay import recording_after
from opkit.core.discovery import open_folder
from opkit.errors import LaunchError

MANUAL = (Path(__file__).parents[2] / "docs/tensor-cores.md").read_text()
FILES = dict(re.findall(r"^(?:#|//) double_rows/([\w.]+)\n(.*?)^```", MANUAL, re.M | re.S))
ROWS = 200  # on the emulator, each block goes round its ring and the last box hangs over the edge


def double_rows(directory, *edits):
    texts, folder = dict(FILES), directory / "double_rows"
    for file, old, new in edits:
        assert old in texts[file]
        texts[file] = texts[file].replace(old, new)
    folder.mkdir()
    for file, text in texts.items():
        (folder / file).write_text(text)
    return open_folder(folder).function


@pytest.fixture(params=["sanitized:90", pytest.param("auto", marks=pytest.mark.gpu)])
def hopper(request):
    if request.param == "auto" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")
    before = launch_counts.total()
    with opkit.backend(request.param):
        yield "cuda" if request.param == "auto" else "cpu"
    assert launch_counts.total() > before


def test_a_replay_maps_each_calls_own_tensors(hopper, tmp_path):
    function, inputs = double_rows(tmp_path), torch.randn(3, ROWS, 32, device=hopper)
    with recording_after(0):
        assert torch.equal(torch.stack([function(x) for x in inputs]), 2 * inputs)


@pytest.mark.parametrize("box", [(1, 32, 32), (1, 1, 32, 32), (1, 1, 1, 32, 32)])
def test_a_corner_is_in_torchs_order(box, hopper, tmp_path):
    lifted = "[None]" * (len(box) - 2)
    function = double_rows(
        tmp_path,
        ("cuda_kernel.py", "(x, (32, 32)), Boxes(t.out, (32, 32))", f"(x{lifted}, {box}), Boxes(t.out{lifted}, {box})"),
        ("op.cu", "32 * box, 0)", "0, " * (len(box) - 2) + "32 * box, 0)"),
    )
    assert torch.equal(function(x := torch.randn(ROWS, 32, device=hopper)), 2 * x)


def test_boxes_of_one_axis_are_added(hopper, tmp_path):
    function = double_rows(
        tmp_path,
        ("cuda_kernel.py", "ceil_div(t.sizes.N, 32)", "t.sizes.N"),
        ("cuda_kernel.py", "(x, (32, 32))", "(x.view(-1), (32,))"),
        ("cuda_kernel.py", "(t.out, (32, 32))", "(t.out.fill_(1).view(-1), (32,))"),
        ("op.cu", "32 * 32", "32"),
        ("op.cu", "32 * box, 0)", "32 * box)"),
        ("op.cu", "store_box", "add_box"),
    )
    assert torch.equal(function(x := torch.randn(9, 32, device=hopper)), 1 + 2 * x)


def test_contiguous_copies_need_no_map(hopper, tmp_path):
    function = double_rows(
        tmp_path,
        ("cuda_kernel.py", "tensor_map", "pointer"),
        ("cuda_kernel.py", "Boxes(x, (32, 32)), Boxes(t.out, (32, 32))", "x, t.out"),
        ("op.cu", "const __grid_constant__ TensorMap", "T*"),
        ("op.cu", "load_box(tile, x,", "load_bulk(tile, x + 1024 * box, sizeof tiles[0],"),
        ("op.cu", "store_box(out, tile", "store_bulk(out + 1024 * box, tile, sizeof tiles[0]"),
        ("op.cu", ", 32 * box, 0)", ")"),
    )
    assert torch.equal(function(x := torch.randn(192, 32, device=hopper)), 2 * x)


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("op.cu", "ring.wait(turn);", "", "copy|race"),
        ("op.cu", "fence_for_stores();", "", "fence"),
        ("op.cu", "wait_for_stores();", "", "copy"),
        ("op.cu", "ring.release(turn);", "", "endless|wait"),
        ("cuda_kernel.py", "Boxes(x, (32, 32))", "x", r"x must be Boxes\(tensor, shape\), not Tensor"),
        ("cuda_kernel.py", "Boxes(x, ", "Boxes(x.T, ", "cannot launch double_boxes: a tensor map needs dense rows"),
    ],
)
def test_a_mistake_is_named(file, old, new, words, tmp_path):
    with opkit.backend("sanitized:90"), pytest.raises(LaunchError, match=words):
        double_rows(tmp_path, (file, old, new))(torch.randn(ROWS, 32))


@pytest.mark.slow
def test_it_passes_the_checks(tmp_path):
    report = opkit.testing.check(double_rows(tmp_path), jobs=1)
    assert report, report


def test_the_driver_gets_a_pointer_to_each_argument():
    def launch_kernel(geometry, pointers, extra):
        seen.extend(
            [geometry, extra, *(ctypes.string_at(each, 2) for each in (ctypes.c_uint64 * 2).from_address(pointers))]
        )

    seen, (buffer, extra) = [], cuda._frame.parts
    buffer[8:10], buffer[72:74] = b"ab", b"cd"
    cuda._launch_by_pointers(launch_kernel, (0, 64), 7, 0, extra)
    assert seen == [7, 0, b"ab", b"cd"]
