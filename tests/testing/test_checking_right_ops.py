"""Right kernels that differ from their formulas in the last places, or in the order of a sum, pass."""

import math
from pathlib import Path

import pytest
import torch

import opkit
from opkit.core import may_round
from opkit.errors import UsageError
from opkit.testing.accuracy import Mismatch, hold_to_formula
from opkit.testing.cases import Case, Drawn
from opkit.testing.checks import CHECKS, Failure, rerun
from tests.testing.edited_ops import ADD, BF16, F32, F64, declared, formula, kernel, open_edited, run_fixed


def unary(tmp_path, forward, derivative, f, df):
    return open_edited(
        tmp_path,
        "elementwise",
        declared('"x": reals()', '"x": reals(-30.0, 30.0, edges=(6.32, -10.9))'),
        formula("limit * torch.tanh(x / limit)", forward),
        formula("1 - torch.tanh(x / limit) ** 2", derivative),
        kernel("limit * tanh(x / limit)", f),
        kernel("tanh(x / limit)", f),
        kernel("1 - t * t", df),
    )


def test_a_slope_may_be_taken_as_torch_takes_it(tmp_path):
    folder = unary(tmp_path, "x.sigmoid()", "x.sigmoid() * (-x).sigmoid()", "1 / (1 + exp(-x))", "t * (1 - t)")
    run_fixed(folder, "emulator backward", F32)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
def test_a_kernel_may_be_nearer_the_truth_than_torchs_gelu(dtype, tmp_path):
    slope = "normcdf(x) + x * exp(-x * x / 2) * T(0.3989422804014327)"
    derivative = "torch.ops.aten.gelu_backward(torch.ones_like(x), x)"
    folder = unary(tmp_path, "torch.nn.functional.gelu(x)", derivative, "x * normcdf(x)", slope)
    run_fixed(folder, "emulator forward", dtype)
    run_fixed(folder, "emulator backward", dtype)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize(
    ("fused", "term"),
    [
        (lambda a, b: torch.add(a, b, alpha=0.3), lambda b: 0.3 * b),
        (lambda a, b: torch.sub(a, b, alpha=0.3), lambda b: -0.3 * b),
        (lambda a, b: torch.addcmul(a, b, b), lambda b: b * b),
        (lambda a, b: torch.addcdiv(a, torch.ones_like(b), b), lambda b: 1 / b),
        (lambda a, b: torch.lerp(a, a + b, 0.3), lambda b: 0.3 * b),
    ],
    ids=["add", "sub", "addcmul", "addcdiv", "lerp"],
)
def test_a_product_that_torch_fuses_into_a_sum_may_be_rounded_first(fused, term, dtype):
    b = torch.rand(500, dtype=dtype) + 1
    a = -1.001 * term(b)

    def evaluate(dtype):
        return {"y": fused(a.to(dtype), b.to(dtype))}

    hold_to_formula({"y": a + term(b)}, evaluate, dtype)
    with pytest.raises(Mismatch, match="should be"):
        hold_to_formula({"y": a + term(b) * (1 + 100 * torch.finfo(dtype).eps)}, evaluate, dtype)


SCALAR, EMPTY, ONE = (Drawn(shape, F64) for shape in ((), (0,), (1,)))
FOUR, INFINITE = Drawn((4,), F32), Drawn((4,), F32, planted=(math.inf,))
ATOMS = Drawn((40, 3), F64, low=-20.0, high=20.0)
RARE_CASES = {
    "bias_gelu differences": Case((Drawn((), F64, scale=5.0), SCALAR), ("tanh",), seed=400),
    "layer_norm differences": Case((ONE, ONE, None), (0.5, -1)),
    "neighbor_list differences": Case((ATOMS, None, None, None), (1.5, 0, 0, 0, 0, 150)),
    "logsumexp second-order": Case((EMPTY,), (-1,)),
    "mean second-order": Case((EMPTY,), (-1,)),
    "add_bias_layer_norm backward": Case((FOUR, FOUR, FOUR, INFINITE, FOUR), (0.5, -1)),
}


@pytest.mark.parametrize("name", RARE_CASES)
def test_a_built_in_passes_where_its_formula_cancels_or_is_not_finite(name):
    op, check = name.split()
    rerun(Path(opkit.__file__).parent / "ops" / op, check, "reference", RARE_CASES[name])


INTEGERS_ONLY = {
    "ranks": [],
    "cross_entropy": [
        declared('"loss": per_row(), ', ""),
        formula("total.log() - (logits - top).gather(-1, target), ", ""),
        formula("backward(grad_loss: Tensor, ", "backward("),
    ],
}


@pytest.mark.parametrize("name", INTEGERS_ONLY)
def test_an_op_with_only_integer_outputs_passes(name, tmp_path):
    folder = open_edited(tmp_path, name, *INTEGERS_ONLY[name])
    names = [check.name for check in CHECKS if "reference" in check.backends and check.name != "own"]
    assert "forward-mode" in names
    for check in names:
        run_fixed(folder, f"reference {check}", F32)


def test_an_integer_moves_only_where_the_formula_may_round(tmp_path):
    """With the mark, the same kernel passes among the planted faults' right ops."""
    folder = open_edited(tmp_path, "quantize", formula("may_round(x / eps, compute_dtype)", "(x / eps)"))
    with pytest.raises(Failure, match="should be"):
        run_fixed(folder, "emulator forward", F32)


def test_a_bias_that_a_declared_rounding_explains_passes():
    """As when a tensor core truncates its operands to TF32."""
    x = torch.rand(4000) + 1
    found = {"y": (x.view(torch.int32) >> 13 << 13).view(F32).half()}
    hold_to_formula(found, lambda dtype: {"y": may_round(x.to(dtype), lambda _: "tf32")}, torch.float16, unbiased=True)
    with pytest.raises(Mismatch, match="towards zero"):
        hold_to_formula(found, lambda dtype: {"y": x.to(dtype)}, torch.float16, unbiased=True)


def test_a_bias_in_fp32s_last_places_passes():
    """As that of an approximate instruction. It tips every one of these ties downwards."""
    x = torch.arange(257.0, 512.0, 2)
    hold_to_formula({"y": (x * (1 - 2**-22)).to(BF16)}, lambda dtype: {"y": x.to(dtype)}, BF16, unbiased=True)


def test_declared_atomics_pass_and_refuse_deterministic_mode(tmp_path):
    folder = open_edited(tmp_path, "atomic")
    for check in ("races", "replay"):
        rerun(folder.path, check, "emulator")
    points = torch.ones(2, 3)
    try:
        with opkit.backend("emulator"):
            torch.use_deterministic_algorithms(True)
            with pytest.raises(UsageError, match="distances is declared with deterministic=False"):
                folder.function(points, points)
            torch.use_deterministic_algorithms(True, warn_only=True)
            with pytest.warns(UserWarning, match="deterministic=False"):
                assert not folder.function(points, points).any()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (declared("deterministic=False, ", ""), "deterministic=False"),
        (kernel(ADD, "atomicExch(&out(batch, n, m), step * step);"), "reverse order"),
    ],
    ids=["undeclared", "more than the last bits"],
)
def test_other_results_that_depend_on_the_order_fail(edit, words, tmp_path):
    with pytest.raises(Failure, match=words):
        run_fixed(open_edited(tmp_path, "atomic", edit), "emulator races", F32)
