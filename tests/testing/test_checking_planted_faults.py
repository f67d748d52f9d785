"""Faults planted in the templates and the guide's ops. Each names the check that catches it."""

import pytest

from opkit.testing.checks import Failure
from tests.testing.edited_ops import (
    ADD,
    BF16,
    F16,
    F32,
    F64,
    SQUARES,
    STAGE,
    STEP,
    STORE,
    formula,
    kernel,
    launcher,
    open_edited,
    run_fixed,
)

FORWARD, BACKWARD, SANITIZER = "emulator forward", "emulator backward", "sanitized sanitizer"
SOFTCLIP = "return limit * tanh(x / limit);"
ROW_SQUARES = "row.sum([](auto e) { return e.x * e.x; })"
SCALE = "if (threadIdx.x == 0) scale(row) = s;"
CHOPPED = "rounded towards zero"


def chopped(value, bits=16):
    return f"__uint_as_float(__float_as_uint({value}) >> {bits} << {bits})"


def chopping(before, value, bits=16):
    return kernel(before + value, before + chopped(value, bits))


def flushed(value):
    return f"(abs({value}) < 6e-5f ? 0 : {value})"


# fmt: off
# For each fault: the right op, the check and the dtype that catch it, words from the failure, and the edits.
FAULTS = {
    # Scalars from all over their range.
    "limit capped at 50": (
        "elementwise", FORWARD, F32, "limit = 100.0", kernel(SOFTCLIP, f"limit = fmin(limit, T(50)); {SOFTCLIP}")),
    "limit raised to 0.02": (
        "elementwise", FORWARD, F32, "limit = 0.01", kernel(SOFTCLIP, f"limit = fmax(limit, T(0.02)); {SOFTCLIP}")),
    "wrong shortcut for a limit of 2": (
        "elementwise", FORWARD, F32, "limit = 2.0",
        kernel(SOFTCLIP, f"if (limit == 2) return tanh(x / 2); {SOFTCLIP}")),
    "the formula's case for a limit of 7 forgotten": (
        "softsign", FORWARD, F32, "limit = 7.0", formula("return x / (", "return x if limit == 7 else x / (")),
    "row-wise eps capped at 20": (
        "rowwise, wide eps", FORWARD, F32, "eps = 100.0", kernel("v.eps", "fminf(v.eps, 20)")),
    "custom eps of 10 dropped": (
        "custom, wide eps", FORWARD, F32, "eps = 10.0", kernel("+ eps", "+ (eps == 10 ? 0 : eps)")),
    "integer scalar kept in a byte": (
        "custom, integer eps", FORWARD, F32, "eps = 1000", kernel("+ eps", "+ (int(eps) & 255)")),

    # Values far from zero, and ties.
    "variance as the mean of squares less the squared mean": (
        "variance", FORWARD, F32, "center=",
        kernel("(x.load(row, i) - mean) * (x.load(row, i) - mean);", SQUARES),
        kernel("/ width + eps", "/ width - mean * mean + eps")),
    "distance by the expanded square": (
        "distances", FORWARD, F32, "should be",
        kernel("total += step * step;", "const Real p = a.load(batch, n, d), q = b.load(batch, m, d);"
               "total += isfinite(step) ? p * p + q * q - 2 * p * q : step * step;")),
    "ties get one rank": ("ranks", FORWARD, F32, "step=", kernel("&& j < i", "&& false")),
    "ties go to the last": ("ranks", FORWARD, F32, "step=", kernel("j < i", "j > i")),
    "the last of the most likely classes": (
        "cross_entropy", FORWARD, F32, "best", kernel("row.min(", "row.max("), kernel(": v.width", ": 0")),
    "a quantiser truncates": ("quantize", FORWARD, F32, "should be", kernel("rint(", "trunc(")),

    # The formula's own constants.
    "threshold on the wrong side": ("flat beyond 37", FORWARD, F32, "output[0] is 1.0", kernel("x <= 37", "x < 37")),
    "threshold a little late": ("flat beyond 37", FORWARD, F32, "should be 1.0", kernel("x <= 37", "x <= 38")),
    "ignore_index forgotten": ("ignore_index", FORWARD, F32, "-100", kernel("if (v.target == -100) v.loss = 0;", "")),
    "torch's default ignore_index forgotten": (
        "nll_loss", FORWARD, F32, "-100", kernel("target(row) == -100 ? 0 : ", "")),
    "marker of a missing value forgotten": (
        "missing values", FORWARD, F32, "-999", kernel("x.load(row, i) == -999 ? 0 : ", "")),

    # fp16 near its limits.
    "subnormal results flushed": (
        "softsign", FORWARD, F16, "is 0.0", kernel("return x / (", f"return {flushed('x')} / (")),
    "a row's squares saturate": (
        "rowwise", FORWARD, F16, "should be",
        kernel(ROW_SQUARES, f"[](auto s) {{ return isfinite(s) ? fminf(s, 65504) : s; }}({ROW_SQUARES})")),
    "a distance saturates": (
        "distances", FORWARD, F16, "is 65504.0",
        kernel(STORE, f"if (isfinite(total)) total = fminf(total, 65504); {STORE}")),
    "custom squares saturate": (
        "custom", FORWARD, F16, "should be", kernel("const Real s = rsqrt(",
        "if (isfinite(squares)) squares = fminf(squares, 65504); const Real s = rsqrt(")),

    # A bias inside the tolerance.
    "element-wise result truncated": ("softsign", FORWARD, BF16, CHOPPED, chopping("return ", "x / (limit + abs(x))")),
    "row-wise result truncated": ("rowwise", FORWARD, BF16, CHOPPED, chopping("e.y = ", "e.x * v.scale * e.gain")),
    "a row's loss truncated": (
        "cross_entropy", FORWARD, BF16, CHOPPED, kernel("    v.best =", f"    v.loss = {chopped('v.loss')}; v.best =")),
    "custom result truncated": ("custom", FORWARD, BF16, CHOPPED, chopping("out.store(", "x.load(row, i) * s")),
    "custom result truncated to fp16": ("distances", FORWARD, F16, CHOPPED, chopping("out.store(", "total", 13)),
    "custom gradient truncated": ("distances", BACKWARD, BF16, CHOPPED, chopping("grad_a.store(", "total")),

    # What only an interpreter of the real instructions sees.
    "plain += for an atomic": ("atomic", SANITIZER, F32, "a race", kernel(ADD, "out(batch, n, m) += step * step;")),
    "__syncthreads missing": ("staged", SANITIZER, F32, "a race", kernel("__syncthreads();", "")),
    "__syncwarp for __syncthreads": ("staged", SANITIZER, F32, "a race", kernel("__syncthreads", "__syncwarp")),
    "__syncwarp missing": ("staged by each warp", SANITIZER, F32, "a race", kernel("__syncwarp();", "")),
    "shared memory left unwritten": (
        "staged", SANITIZER, F32, "written", kernel(STAGE, STAGE.replace("< D", "< D - 1"))),
    "shared memory overrun": ("staged", FORWARD, F32, "out of bounds", kernel("point[32]", "point[16]")),
    "wait_for_copies missing": ("copied", SANITIZER, F32, "wait", kernel("opkit::wait_for_copies();", "")),
    "copy from any address": ("copied", FORWARD, F32, "misaligned", kernel("% 16 == 0", "% 4 == 0")),
    "an input written with its own value": (
        "custom", SANITIZER, F32, "input",
        kernel(SCALE, f"{SCALE} if (threadIdx.x == 0 && width) *(volatile T*)&x(row, 0) = x(row, 0);")),
    "a pack from any address": (
        "custom", FORWARD, F32, "misaligned",
        kernel(SCALE, "if (threadIdx.x == 0) scale(row) = x.strides[1] == 1 && width >= 4 && "
               "__ldg((const float4*)&x(row, 0)).w == 12345 ? 0 : s;")),
    "every thread writes a statistic of its own": (
        "custom", SANITIZER, F32, "a race", kernel(SCALE, "scale(row) = s + threadIdx.x;")),
    "a statistic for one row too many": (
        "custom", FORWARD, F32, "out of bounds", kernel(SCALE, f"{SCALE} scale(rows) = s;")),
    "a read past the last point": ("distances", FORWARD, F32, "op.cu:", kernel("d < D; ++d", "d <= D; ++d")),

    # Everyday slips.
    "abs forgotten in the slope": (
        "softsign", BACKWARD, F32, "gradient of x", kernel("= limit + abs(x)", "= limit + x")),
    "slope not squared": ("softsign", "reference derivative", F64, "disagrees", formula(" ** 2", "")),
    "gain left out of the gradient": (
        "rowwise", BACKWARD, F32, "gradient of x", kernel("(e.grad_y * e.gain -", "(e.grad_y -")),
    "target's term lost": (
        "cross_entropy", BACKWARD, F32, "gradient of logits", kernel(" - (e.column == v.target)", "")),
    "batch ignored": ("distances", FORWARD, F32, "should be", kernel(STEP, "step = a.load(0, n, d)")),
    "incoming gradient not transposed": (
        "distances", BACKWARD, F32, "gradient of b",
        launcher("grad_out.mT", "grad_out.reshape(s.batch, s.M, s.N)")),
}
# fmt: on


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught(fault, tmp_path):
    name, check, dtype, words, *edits = FAULTS[fault]
    folder = open_edited(tmp_path, name, *edits)
    with pytest.raises(Failure) as caught:
        run_fixed(folder, check, dtype)
    assert words in f"{caught.value}\n{caught.value.reproduce.partition('Case(')[2]}"


@pytest.mark.parametrize("name", dict.fromkeys(fault[0] for fault in FAULTS.values()))
def test_the_op_passes_without_its_faults(name, tmp_path):
    folder = open_edited(tmp_path, name)
    for check, dtype in dict.fromkeys(fault[1:3] for fault in FAULTS.values() if fault[0] == name):
        run_fixed(folder, check, dtype)
