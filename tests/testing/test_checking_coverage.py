"""Faults that only other sizes, variants or GPUs show, and what the check says that it has not reached."""

import json

import pytest

from opkit.backends.device import POSED_SHARED_BYTES
from opkit.core.discovery import builtin_names, open_folder
from opkit.errors import FolderError, NotEmulatedError, OldGpuError, UsageError
from opkit.testing import OpReport, Report, Result, growth
from opkit.testing.checks import Effort, Failure, check_named, rerun
from opkit.testing.dry import dry_run
from opkit.testing.results import ARCHS, Coverage
from opkit.testing.space import Space
from opkit.testing.variants import Search, backends_for
from tests.testing.distances import open_distances

STORE = "out.store(total, row, m);"
OUTER_LOOP = "for (int64 m = threadIdx.x; m < M; m += blockDim.x) {"
WRONG_IF_SPECIAL = (STORE, "out.store(total + variant::special, row, m);")
RARE_LINE = (STORE, f"if (a.load(row, 0) == 77)\n__threadfence();\n{STORE}")
NOT_EMULATED = 'asm volatile("pmevent 1;");'
BF16_TOO = ("[torch.float32]", "[torch.float32, torch.bfloat16]")


def special(condition, options=""):
    """Edits that add a variant, and choose it under a condition."""
    return (
        ('{"special": False})', f'{{"special": False}}), Variant("special", {{"special": True}}, {options})'),
        ('return "plain"', f'return "special" if {condition} else "plain"'),
    )


def run(folder, backend, name, cases=None, **effort):
    return check_named(name, backend).run(folder, backend, Effort(**effort), ([] if cases is None else cases).append)


@pytest.fixture
def small_budget(monkeypatch):
    """For tests that run the check to its end."""
    monkeypatch.setattr(growth, "_BUDGET", 2_000_000)


COVERAGE, CLIFFS = ("sanitized", "coverage"), ("emulator", "cliffs")
# fmt: off
FAULTS = {
    "a sum that is reset above its loop": (
        COVERAGE, [(f"{OUTER_LOOP} Real total = 0;", f"Real total = 0; {OUTER_LOOP}")], "out[0, 64] is"),
    "a loop that is only a test": (
        COVERAGE, [("for (int64 d = threadIdx.x; d < D; d += blockDim.x)", "if (int64 d = threadIdx.x; d < D)")],
        "the gradient of a"),
    "a grid capped at 1,024 with no stride loop": (
        COVERAGE, [("FORWARD, t.sizes.N,", "FORWARD, min(t.sizes.N, 1024),")], "out[1024, 0]"),
    "a grid capped at 20,000": (
        COVERAGE, [("FORWARD, t.sizes.N,", "FORWARD, min(t.sizes.N, 20_000),")], "out[20000, 0]"),
    "an index in a byte": (COVERAGE, [("int64 row =", "unsigned char row =")], "out[256, 0]"),
    "a branch for long rows": (COVERAGE, [(STORE, "out.store(D > 200 ? 0 : total, row, m);")], "out[0, 0] is 0.0"),
    "a variant for a likely width": (COVERAGE, [*special("t.sizes.D == 64"), WRONG_IF_SPECIAL], "shape (5, 64)"),
    "a variant whose sizes are named": (
        COVERAGE, [*special("(t.sizes.M, t.sizes.D) == (7, 48)", 'sizes={"M": 7, "D": 48}'), WRONG_IF_SPECIAL],
        "shape (7, 48)"),
    "a variant for Hopper": (
        COVERAGE, [*special("gpu.limits.arch == 90", 'min_arch=90, exact_arch="90a"'), WRONG_IF_SPECIAL],
        "'sanitized:90'"),
    "a variant for little shared memory": (
        COVERAGE, [*special("gpu.limits.shared_bytes < 99 * 1024"), WRONG_IF_SPECIAL], "'sanitized:75'"),
    "a variant for TF32": (
        COVERAGE,
        [*special("tf32_allowed()"), ("PTX, ", "from opkit.kernels.products import tf32_allowed\nPTX, "),
         WRONG_IF_SPECIAL],
        "TF32 allowed"),
    "a 32-bit offset": (
        CLIFFS, [("a.load(row, d)", "a.data[int(row) * int(a.strides[0]) + d * a.strides[1]]")], "32 bits"),
    "an unsigned 32-bit offset in backward": (
        CLIFFS, [("grad_out.load(n, m)", "grad_out.data[unsigned(n * grad_out.strides[0] + m * grad_out.strides[1])]")],
        "32 bits"),
    "rows on the grid's y axis": (
        CLIFFS, [("row = blockIdx.x", "row = blockIdx.y"), ("FORWARD, t.sizes.N,", "FORWARD, (1, t.sizes.N),")],
        "the grid (1, 65599, 1) is outside the limit"),
    "a race outside deterministic mode": (
        ("sanitized", "sanitizer"),
        [*special("not torch.are_deterministic_algorithms_enabled()"),
         (STORE, f"{STORE} if (variant::special) out(0, m) += 0.0f;")], "a race"),
    "a race only in deterministic mode": (
        ("sanitized", "sanitizer"),
        [*special("torch.are_deterministic_algorithms_enabled()"),
         (STORE, f"{STORE} if (variant::special) out(0, m) += 0.0f;")], "a race"),
}
# fmt: on


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught(fault, tmp_path):
    check, edits, words = FAULTS[fault]
    with pytest.raises(Failure) as caught:
        run(open_distances(tmp_path, *edits), *check, shrink=False)
    assert words in f"{caught.value} {caught.value.reproduce}"
    with pytest.raises(Failure) as again:
        exec(caught.value.reproduce, {})
    assert again.value.message == caught.value.message


def test_the_right_op_passes_with_nothing_unreached(tmp_path):
    folder = open_distances(tmp_path, *special("gpu.limits.arch == 90", "min_arch=90"))
    run(folder, *CLIFFS)
    assert run(folder, *COVERAGE) == Coverage([80, 90], [], [], [], [])


def test_what_was_not_reached_is_named_whatever_ran_before(tmp_path, small_budget):
    loop = ("const int64 n = blockIdx.x;", "for (int64 n = blockIdx.x; n < gridDim.x; n += gridDim.x + (M < 0))")
    folder = open_distances(tmp_path, *special("t.sizes.D == 77"), RARE_LINE, loop)
    first, second = [], []
    coverage = run(folder, *COVERAGE, first)
    assert coverage == Coverage([80], ["special"], ["op.cu:15"], ["op.cu:21"], [])
    run(folder, "emulator", "forward")
    assert run(folder, *COVERAGE, second) == coverage and first == second

    result = Result("distances", "sanitized", "coverage", "passed", launches=1, coverage=coverage)
    report = Report([OpReport("distances", "", [result])], 0, False, 0.0)
    assert report and "never launched: special\n  lines that never ran: op.cu:15\n" in str(report)
    assert json.loads(report.to_json())["ops"][0]["results"][0]["coverage"]["unreached_lines"] == ["op.cu:15"]


def test_an_own_test_reaches_a_line(tmp_path, small_budget):
    test = "def test_rare(device):\n    assert distances(torch.tensor([[77.0]]), torch.tensor([[76.0]])) == 1\n"
    folder = open_distances(tmp_path, RARE_LINE, ("def distances(", f"{test}\ndef distances("))
    assert run(folder, *COVERAGE).unreached_lines == []


def test_a_declared_bound_is_kept_and_a_cap_beyond_the_budget_is_named(tmp_path, small_budget, monkeypatch):
    monkeypatch.setattr(growth, "_CAP_BUDGET", 1_000_000)
    bounded = ("drawn=", 'axes={"D": integers(1, 32)}, drawn='), ("d += blockDim.x", "d += 2 * D")
    folder = open_distances(tmp_path, *bounded, ("FORWARD, t.sizes.N,", "FORWARD, min(t.sizes.N, 200_000),"))
    assert run(folder, *COVERAGE).untried_sizes == ["N = 262147"]


def test_deep_launches_each_variant_in_each_dtype(tmp_path):
    op = open_distances(tmp_path, BF16_TOO, *special("t.sizes.D == 64")).op
    for deep, count in ((False, 1), (True, 2)):
        points = Search(Space(op), ["sanitized"], deep).points({"f32-plain", "bf16-plain"})
        assert len({point.dtype for point in points}) == count


def test_an_asked_arch_is_the_only_one(tmp_path, small_budget):
    folder = open_distances(tmp_path, *special("gpu.limits.arch == 90", "min_arch=90"), WRONG_IF_SPECIAL)
    assert run(folder, "sanitized:86", "coverage") == Coverage([86], [], [], [], [])
    with pytest.raises(Failure, match="should be"):
        rerun(folder.path, "forward", "emulator", arch=90)
    with pytest.raises(UsageError, match="poses as 75, 80, 86, 89, 90, 100, 120, not as 70"):
        rerun(folder.path, "forward", "emulator", arch=70)
    assert set(ARCHS) == set(POSED_SHARED_BYTES)


def test_an_op_for_a_newer_gpu_gets_one_unless_another_is_asked_for(tmp_path):
    folder = open_distances(tmp_path, ('{"special": False}', '{"special": False}, min_arch=90'))
    run(folder, "emulator", "forward", cases := [], glance=True)
    assert "'emulator:90'" in cases[0]
    with pytest.raises(OldGpuError, match="needs compute_90 or later, and the emulator poses as compute_86"):
        run(folder, "emulator:86", "forward")


@pytest.mark.parametrize(("then", "raised"), [("total", NotEmulatedError), ("total + 1", Failure)])
def test_a_dtype_that_is_not_emulated_skips_no_other(then, raised, tmp_path):
    store = f"if (sizeof(*a.data) == 4) {NOT_EMULATED} out.store({then}, row, m);"
    with pytest.raises(raised):
        run(open_distances(tmp_path, BF16_TOO, (STORE, store)), "emulator", "forward", shrink=False)


@pytest.mark.parametrize(("sizes", "words"), [('{"K": 3}', r"name \['K'\], but"), ('{"D": 0}', "positive integers")])
def test_wrong_sizes_of_a_variant_are_named(sizes, words, tmp_path):
    with pytest.raises(FolderError, match=rf"cuda_kernel.py:\d+: the sizes of .*{words}"):
        run(open_distances(tmp_path, *special("False", f"sizes={sizes}")), *COVERAGE)


def test_one_mistake_is_reported_once():
    messages = {
        "forward": "out[0, 1] is 1.0, and should be 2.0 (3 of 9 values are wrong)",
        "memory": "out[3] was not written (1 of 4 values)",
        "replay": "in a replay: out is nan, and should be 0.5\nWith replay=True",
        "backward": "the gradient of out_scale[0] is 1.0, and should be 2.0",
        "saved": "the gradient of out_scale is -1.0, and should be 2.0",
        "races": "op: f32 failed in block 1: a race\n  at /op.cu:7: x = 1",
        "cliffs": "op: bf16 failed in block 9: a race\n  at /op.cu:7: x = 1",
        "fake": "op: f32 failed in block 1: a race\n  at /op.cu:70: y = 1",
    }
    results = [Result("op", "emulator", check, "failed", message) for check, message in messages.items()]
    report = Report([OpReport("op", "", results)], 0, False, 0.0)
    assert str(report).count("FAILED op,") == 4 and len(report.failures) == 8
    assert "also failed in this way: emulator memory, emulator replay\n" in str(report)


@pytest.mark.slow
def test_every_variant_of_every_builtin_is_reached():
    """By dry runs. The ops' own `coverage` checks then launch what this finds."""
    for name in builtin_names():
        space = Space(op := open_folder(name).op)
        search, launched = Search(space, backends_for(op, "sanitized"), deep=False), set()
        for point in search.points(set()):
            launched |= {launch.variant for launch in dry_run(op, space.case(point), point.backend).launches}
        assert launched and not search.unreached(launched), name
