"""A right row-wise op passes the checker, and one small edit makes the check meant for it fail."""

import shutil

import pytest
import torch

from opkit.core.discovery import BUILTIN_DIR, open_folder
from opkit.core.folder.source import FILES
from opkit.core.rowwise.passes import LOOPS
from opkit.testing.checks import CHECKS, Effort, Failure, inputs_for
from opkit.testing.draw import Wish
from opkit.testing.trial import Trial
from tests.testing.edited_ops import run_fixed


def run_check(folder, backend, name):
    (check,) = (check for check in CHECKS if check.name == name and backend in check.backends)
    check.run(folder, backend, Effort(), lambda case: None)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_op_with_integers_in_and_out_passes(backend, scored):
    skipped = "own", "huge", "traced"  # a formula with integers is not traced
    names = [check.name for check in CHECKS if backend in check.backends and check.name not in skipped]
    assert {"forward", "backward", "memory"} < set(names)
    for name in names:
        run_check(scored, backend, name)


def test_the_fixed_cases_run_every_loop(scored, kernel_device):
    op = open_folder(scored.path).op  # loaded anew, so it has run no loop yet
    for case in inputs_for(op).fixed(Wish((torch.float32,))):
        Trial(op, case, "cuda" if kernel_device == "cuda" else "emulator").outputs()
    assert {loop for _, loop, *_ in op.planner.used} == set(LOOPS)


MOMENTS = "row.moments([](auto e) { return e.input; });"
MEAN_OF_SQUARES = """[&] {
  const auto m = row.means([](auto e) { return e.input; }, [](auto e) { return e.input * e.input; });
  return opkit::rowwise::Moments{m[0], m[1] - m[0] * m[0]};
}();"""

# fmt: off
WRONG_OPS = {
    "variance as mean of squares": ("var", "emulator", "forward", "op.cu", MOMENTS, MEAN_OF_SQUARES, "should be"),
    "maximum starts at 0": (
        "amax", "emulator", "forward", "op.cu", "return e.input; }", "return e.input < 0 ? 0 : e.input; }", "is 0.0,"),
    "weight gradient in the kernel": (
        "layer_norm", "emulator", "backward", "op.cu", "= e.grad_y * normed(e)", "= grad(e) * normed(e)",
        "the gradient of weight"),
    "weight gradient in the formula": (
        "layer_norm", "reference", "derivative", "cpu_kernel.py", "grad_y * normed", "grad * normed",
        "the gradient of weight"),
    "statistic off by 0.001": (
        "logsumexp", "emulator", "backward", "op.cu", "v.top + v.log_total;", "v.top + v.log_total; v.top += 1e-3f;",
        "the gradient of input"),
    "statistic taken for a constant": (
        "rms_norm", "reference", "second-order", "cpu_kernel.py", "eps)[1]", "eps)[1].detach()", "second derivative"),
    "too few REDUCTIONS": ("sum", "emulator", "forward", "cuda_kernel.py", "= 1, 0", "= 0, 0", "REDUCTIONS"),
    "too many REDUCTIONS": ("mean", "emulator", "backward", "cuda_kernel.py", "= 1, 0", "= 1, 1", "REDUCTIONS"),
}
# fmt: on


@pytest.mark.parametrize("fault", WRONG_OPS)
def test_the_wrong_op_is_caught(fault, tmp_path, edit):
    name, backend, check, file, old, new, words = WRONG_OPS[fault]
    (folder := tmp_path / name).mkdir()
    for each in FILES:
        shutil.copy(BUILTIN_DIR / name / each, folder)
    edit(folder / file, old, new)
    with pytest.raises(Failure) as caught:
        run_fixed(open_folder(folder), f"{backend} {check}", torch.float64 if backend == "reference" else torch.float32)
    assert words in caught.value.message
