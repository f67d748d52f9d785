"""`opkit check` passes a right op with each effect, and catches a wrong one."""

import shutil

import pytest

from opkit.core.discovery import BUILTIN_DIR, open_folder
from opkit.testing.checks import CHECKS, Effort, Failure, Skip, check_named
from tests.effects.samples import OPS, write_op

NO_GRADIENT = {"derivative", "differences", "backward", "second-order", "forward-mode", "traced", "saved"}
SKIPPED = {"rounding": {"derivative", "differences"}}
SKIPPED |= dict.fromkeys(("inferred", "averaged", "exchanged", "centered", "jittered"), NO_GRADIENT)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["reference", "emulator", "sanitized", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", OPS)
def test_a_right_op_passes_all_that_can_apply(name, backend, sample):
    folder, skipped = open_folder(sample(name).__globals__["_op"].source.folder), set()
    checks = [each for each in CHECKS if backend in each.backends and each.name not in ("own", "huge", "coverage")]
    for check in checks:
        try:
            check.run(folder, backend, Effort(), lambda text: None)
        except Skip:
            skipped.add(check.name)
    assert skipped == SKIPPED.get(name, set()) & {check.name for check in checks}


# The op, its file, the edit, the check that must fail, and words of its message.
FAULTS = {
    "a constant's partial is in the way": (
        "dropout_add",
        "op.cu",
        "scale : 0, 1)",
        "0 : scale, 1)",
        "backward",
        "gradient of x",
    ),
    "forward keeps the other side of the draw": (
        "dropout_add",
        "op.cu",
        "(noise >= p ? x",
        "(noise < p ? x",
        "forward",
        "output",
    ),
    "a random index is off by one": ("jittered", "op.cu", "key(), i)", "key(), i + 1)", "forward", "small"),
    "the key is ignored": ("jittered", "op.cu", "key(), i)", "0, i)", "forward", "small"),
    "a mutated input is left as it was": (
        "jittered",
        "op.cu",
        "x.store(x.load(i) + gain.load() * u, i);",
        "",
        "forward",
        "new_x",
    ),
    "a write lands between a view's values": (
        "jittered",
        "op.cu",
        "small(i) =",
        "if (x.strides[0] == 2 && i) x.data[2 * i - 1] = T();\n  small(i) =",
        "memory",
        "between the values of x",
    ),
    "a state is written back unchanged": (
        "adamw_step",
        "op.cu",
        "change, mean, square)",
        "change, grad, square)",
        "forward",
        "new_exp_avgs",
    ),
    "a number is ignored": ("adamw_step", "op.cu", "step * log1p(-rate1)", "log1p(-rate1)", "forward", "new_params"),
    "a flag is ignored": ("rope", "op.cu", "if (interleaved)", "if (true)", "forward", "out"),
    "a constant is not turned back": (
        "rope",
        "cuda_kernel.py",
        "grad_x], -1)",
        "grad_x], 1)",
        "backward",
        "gradient of x",
    ),
    "an integer is truncated": ("quantize", "op.cu", "e.x / v.scale", "trunc(e.x / v.scale)", "forward", "q["),
    "fp8 has the wrong limit": ("quantize", "op.cu", ": 448", ": 440", "forward", "should be"),
    "an fp32 loss is rounded to the logits' dtype": (
        "cross_entropy",
        "op.cu",
        "v.log_total - picked",
        "row.rounded(v.log_total - picked)",
        "forward",
        "loss",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught(fault, tmp_path, edit):
    name, file, old, new, check, words = FAULTS[fault]
    folder = write_op(tmp_path, name) if name in OPS else shutil.copytree(BUILTIN_DIR / name, tmp_path / name)
    edit(folder / file, old, new)
    with pytest.raises(Failure) as caught:
        check_named(check, "emulator").run(open_folder(folder), "emulator", Effort(shrink=False), lambda text: None)
    assert words in caught.value.message


def test_a_surrogate_s_kernel_is_held_to_the_written_derivative(tmp_path, edit):
    (folder := write_op(tmp_path, "rounding")).joinpath("op.cu").write_text(
        open_folder(folder).op.source.generated["op.cu"]
    )
    edit(folder / "op.cu", "opkit::stored_cos(x)", "T(0)")
    with pytest.raises(Failure, match="gradient of x"):
        check_named("backward", "emulator").run(
            open_folder(folder), "emulator", Effort(shrink=False), lambda text: None
        )
