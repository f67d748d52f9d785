"""A compiler's error starts with the mistake, and shows none of opkit's templates."""

import pytest

from opkit.build import Target, build
from opkit.core.discovery import open_folder
from opkit.core.folder.scaffold import new_op
from opkit.errors import BuildError


def error_of(folder, target):
    with pytest.raises(BuildError) as raised:
        build(open_folder(folder).units()[:1], target)
    return str(raised.value)


@pytest.fixture(params=["host", "nvrtc"])
def target(request):
    return Target("host") if request.param == "host" else request.getfixturevalue("nvrtc")


def test_a_typo_comes_first(folder, edit, target):
    edit(folder / "op.cu", "limit * tanh", "limit * tahn")
    lines = error_of(folder, target).splitlines()
    assert lines[1].startswith(f"{folder}/op.cu:5") and "tahn" in lines[1]
    assert not any("elementwise.cuh" in line for line in lines)


def test_an_error_in_a_header_shows_once_and_names_the_authors_line(folder, edit, target):
    edit(folder / "op.cu", "T f(T x, T limit)", "T f(T x, T limit, T shift)")
    message = error_of(folder, target)
    assert message.count(" error: ") == 1
    assert f"{folder}/op.cu:13: note: required from here" in message


def test_a_deep_backtrace_leaves_no_trace(tmp_path, edit, target):
    folder = new_op("unit", tmp_path, "rowwise")
    edit(folder / "op.cu", "e.y =", "e.out =")
    lines = error_of(folder, target).splitlines()
    assert lines[1].startswith(f"{folder}/op.cu:7") and "out" in lines[1]
    assert not any("instantiation" in line for line in lines)


def test_a_renamed_symbol_lists_the_kernels_that_exist(folder, edit, target):
    edit(folder / "op.cu", "softclip_forward", "softclip_fwd")
    assert "softclip_fwd_dense_" in error_of(folder, target)
