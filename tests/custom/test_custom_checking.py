"""Right custom ops pass the checker, and one small edit makes the check meant for it fail."""

import pytest
import torch

from opkit.testing.checks import CHECKS, Effort, Failure, Skip, inputs_for
from opkit.testing.draw import Wish
from tests.custom.sample_ops import open_op

ONE_DTYPE = ("mod.py", "drawn=", "dtypes=[torch.float32], drawn=")


def run_check(folder, backend, name):
    (check,) = (check for check in CHECKS if check.name == name and backend in check.backends)
    check.run(folder, backend, Effort(), lambda case: None)


@pytest.mark.parametrize("backend", ["reference", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("which", range(3), ids=["attend", "gather", "scatter"])
def test_the_right_op_passes(which, backend, attend, indexing):
    folder = (attend, *indexing)[which]
    names = [check.name for check in CHECKS if backend in check.backends and check.name not in ("own", "huge")]
    assert {"forward", "backward", "memory"} < set(names)
    if folder is attend and "cliffs" in names:  # its one fault: the batch lies on the grid's y axis
        names.remove("cliffs")
        with pytest.raises(Failure, match=r"the grid .* is outside the limit"):
            run_check(folder, backend, "cliffs")
    for name in names:
        run_check(folder, backend, name)


# fmt: off
WRONG_OPS = {
    "an output's gradient forgotten": (
        "reference", "derivative", "cpu_kernel.py", " + grad_lse.unsqueeze(-1)", "", "the gradient of"),
    "backward treats the weights as constants": (
        "reference", "second-order", "cpu_kernel.py", "scale)[0]", "scale)[0].detach()", "second derivative"),
    "integer output off at 0": ("emulator", "forward", "op.cu", "i) > 0", "i) >= 0", "positives"),
    "strides ignored": (
        "emulator", "forward", "op.cu", "scale * x.load(b, n, i)", "scale * widen((&x(b, n, 0))[i])", "strides"),
    "second warp left out": ("emulator", "forward", "op.cu", "block_sum(total)", "warp_sum(total)", "should be"),
    "wrong statistic": ("emulator", "backward", "op.cu", "1) = total", "1) = 1", "the gradient of"),
    "broadcast gradient not summed": (
        "emulator", "backward", "cuda_kernel.py", ".sum_to_size(t.grad_bias.shape)", "", "t.grad_bias must have"),
    "statistic not written": ("emulator", "memory", "op.cu", "totals(b, n, 0) = peak;", "", "was not written"),
    "scratch overrun": ("emulator", "memory", "op.cu", "* width + i] =", "* width + i + 1] =", "bytes past"),
    "barrier missing": ("emulator", "forward", "op.cu", "__syncthreads();", "", "is nan"),
}
# fmt: on


@pytest.mark.parametrize("fault", WRONG_OPS)
def test_the_wrong_op_is_caught(fault, tmp_path):
    backend, check, *edit, words = WRONG_OPS[fault]
    with pytest.raises(Failure) as caught:
        run_check(open_op(tmp_path, "attend", ONE_DTYPE, edit), backend, check)
    assert words in str(caught.value)
    with pytest.raises(Failure) as again:
        exec(caught.value.reproduce, {})
    assert again.value.message == caught.value.message


def test_a_fix_up_gives_the_joint_condition(tmp_path):
    """This kernel is right only for sorted indices."""
    early_end = ("op.cu", "p < pairs;", "p < pairs && index.load<int64>(p) <= row;")
    fix_up = ("mod.py", "saves=", "fix_up=lambda t: setattr(t, 'index', t.index.sort().values), saves=")
    (tmp_path / "unfixed").mkdir()
    run_check(open_op(tmp_path, "scatter", ONE_DTYPE, early_end, fix_up), "emulator", "forward")
    with pytest.raises(Failure, match="should be"):
        run_check(open_op(tmp_path / "unfixed", "scatter", ONE_DTYPE, early_end), "emulator", "forward")


def test_outputs_are_compared_in_their_canonical_order(tmp_path):
    backwards = ("op.cu", "out.store(value, row, i)", "out.store(value, pairs - 1 - row, i)")
    canonical = ("mod.py", "saves=", "canonical=lambda out: out.sort(0).values, saves=")
    (tmp_path / "unsorted").mkdir()
    run_check(open_op(tmp_path, "gather", ONE_DTYPE, backwards, canonical), "emulator", "forward")
    with pytest.raises(Failure, match="should be"):
        run_check(open_op(tmp_path / "unsorted", "gather", ONE_DTYPE, backwards), "emulator", "forward")


def test_a_check_in_a_dtype_without_kernels_is_skipped(tmp_path):
    with pytest.raises(Skip, match="float64"):
        run_check(open_op(tmp_path, "attend", ONE_DTYPE), "cuda", "second-order")


def test_the_chosen_sizes_and_every_form_of_an_input_always_run(attend):
    x, bias = zip(*(case.tensors for case in inputs_for(attend.op).fixed(Wish())), strict=True)
    assert {drawn.shape[-1] for drawn in x} == {4, 1, 33, 70}
    assert None in bias and {(), (4,), (2, 1, 4)} < {drawn.shape for drawn in bias if drawn}
    assert (torch.float32, torch.float16) in {(a.dtype, b.dtype) for a, b in zip(x, bias, strict=True) if b}


def test_the_huge_case_grows_the_leading_axis(attend, indexing):
    case, repeated = inputs_for(attend.op).huge()
    assert [drawn.shape for drawn in case.tensors] == [(1, 3, 70)] * 2
    assert repeated == [True, False]  # the second broadcasts
    assert inputs_for(indexing[0].op).huge() is None
