"""The CPU path where `opkit check`'s small cases do not reach: torch's kernels on long rows and threads, and slices."""

import math
from dataclasses import replace

import pytest
import torch
from torch.utils._pytree import tree_leaves

import opkit
from opkit.backends.selection import AUTO
from opkit.backends.torch_private import EagerMode
from opkit.core.declare.gradients import Saving
from opkit.core.discovery import builtin_names, open_folder
from opkit.core.formula import slices
from opkit.core.rowwise.rule import shape_of
from opkit.errors import FolderError
from opkit.kernels.attention import flash
from opkit.ops.layer_norm import cpu_kernel as layer_norm
from opkit.testing.cases import Case, Drawn
from opkit.testing.checks import inputs_for
from opkit.testing.draw import Wish
from opkit.testing.trial import Trial

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
OPS = {name: open_folder(name).op for name in builtin_names()}
NATIVE = [name for name, op in OPS.items() if {"native_forward", "native_backward"} & set(vars(op.source.cpu))]
ROWWISE = [name for name in NATIVE if OPS[name].family == "rowwise"]
ELEMENTWISE = [name for name in NATIVE if OPS[name].family == "elementwise"]


def hold(op, case):
    trial = Trial(op, case, "reference")
    trial.check_forward()
    trial.check_backward()


def usual(op, dtype):
    return inputs_for(op).usual(Wish((dtype,)))


def reshaped(case, shapes):
    return replace(case, tensors=tuple(replace(t, shape=s) for t, s in zip(case.tensors, shapes, strict=True)))


@pytest.fixture
def threads():
    """torch splits more than 32,768 values among them, and then sums in another way."""
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize("name", [name for name in ROWWISE if name != "add_bias_layer_norm"])
def test_long_rows_and_many_rows_obey_the_rule(name, threads):
    op = OPS[name]
    for dtype in DTYPES[:2]:
        for shape, dim in (((500, 67), 1), ((500, 67), 0), ((1, 33_000), 1)):
            case = reshaped(usual(op, dtype), [shape_of(spec, shape, dim) for spec in op.tensors.values()])
            hold(op, replace(case, scalars=(*case.scalars[:-1], dim)))


@pytest.mark.parametrize("name", [name for name in ELEMENTWISE if len(OPS[name].tensors) > 1])
def test_numbers_and_broadcast_operands_keep_their_precision_in_16_bits(name):
    op = OPS[name]
    for dtype in DTYPES[1:]:
        case = reshaped(usual(op, dtype), [(50, 19)] * len(op.tensors))
        for index, drawn in enumerate(case.tensors):
            numbers = [Drawn((), torch.float64, planted=(value,), requires_grad=False) for value in (0.5, 0.3)]
            for other in (*numbers, replace(drawn, shape=(19,))):
                hold(op, replace(case, tensors=(*case.tensors[:index], other, *case.tensors[index + 1 :])))


@pytest.mark.parametrize("shape", [(), (67,)])
def test_a_large_gradient_is_summed_in_fp32(shape, threads):
    case = reshaped(usual(OPS["add"], torch.bfloat16), [(500, 67), shape])
    for seed in range(4):
        hold(OPS["add"], replace(case, scalars=(1.0,), seed=seed))


@pytest.mark.parametrize("name", ["layer_norm", "add_bias_layer_norm"])
def test_a_norm_sums_its_parameters_gradients_in_blocks(name, monkeypatch):
    for module in (layer_norm, OPS["layer_norm"].source.cpu):
        monkeypatch.setattr(module, "_MOST_ROWS", 4)
    for dtype in DTYPES:
        case = usual(OPS[name], dtype)
        for frozen in (None, *range(len(case.tensors))):
            hold(
                OPS[name],
                replace(case, tensors=[replace(t, requires_grad=i != frozen) for i, t in enumerate(case.tensors)]),
            )


@pytest.mark.parametrize("name", ["amax", "amin"])
def test_more_ties_than_bf16_can_count_share_the_gradient(name):
    x = torch.ones(2, 257, dtype=torch.bfloat16, requires_grad=True)
    getattr(opkit, name)(x, -1).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 1 / 257))


def attention_case(dtype, lead, queries, keys, bias=None, scale=0.3):
    q, k = (Drawn((*lead, size, 8), dtype) for size in (queries, keys))
    return Case((q, k, k, bias, None), (scale, 0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_torchs_attention_obeys_the_rule(dtype, monkeypatch):
    monkeypatch.setattr(flash, "cpu_multiplies_bf16", lambda: True)
    op, mask = OPS["attention_core"], Drawn((20,), dtype, requires_grad=False)
    hold(op, attention_case(dtype, (1,), 70, 530))  # several of the kernel's blocks
    hold(op, attention_case(dtype, (2,), 9, 20, scale=-0.3))
    hold(op, attention_case(dtype, (2,), 9, 20, scale=0.0))
    for shape in ((20,), (9, 1), (2, 9, 20), (2, 3, 1, 1, 20), (3, 1, 1, 20)):
        hold(op, attention_case(dtype, (2, 3, 2), 9, 20, replace(mask, shape=shape)))
    for hidden in (5, 20):
        hold(op, attention_case(dtype, (2,), 9, 20, replace(mask, shape=(9, 20), planted=(-math.inf,) * hidden)))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("keys", [3, 40])
def test_attention_keeps_what_is_not_finite(value, keys):
    case = attention_case(torch.float32, (2,), 5, keys, Drawn((5, keys), torch.float32, requires_grad=False))
    for bias in (case.tensors[3], None):
        for index in range(3 + (bias is not None)):
            tensors = [*case.tensors[:3], bias, None]
            tensors[index] = replace(tensors[index], planted=(value,))
            hold(OPS["attention_core"], replace(case, tensors=tensors))


def test_a_row_masked_by_a_huge_bias_keeps_its_gradient():
    q, k, v = torch.randn(3, 1, 4, 8).unbind()
    out = opkit.attention_core(q, k, v.requires_grad_(), torch.full((4,), -1e9))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), v)[0], torch.ones_like(v))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_statistics_that_a_caller_asks_for_are_the_formulas(requires_grad):
    q, k, v = torch.randn(3, 1, 4, 8, requires_grad=requires_grad)
    _, top, _ = OPS["attention_core"].with_statistics(q, k, v, None, None, 1.0, 0)
    torch.testing.assert_close(top, (q @ k.mT).amax(-1))


@pytest.mark.parametrize(
    "name",
    ["attention_core", "triangle_attention", "triangle_multiplicative_update", "gather_messages", "pass_messages"],
)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_slices_obey_the_rule(name, dtype, monkeypatch):
    op, cuts = OPS[name], []

    def halves(self, tensors, scalars):
        cuts.append({axis: size // 2 + size % 2 for axis, size in self._sizes.items()})
        return cuts[-1]

    monkeypatch.setattr(slices, "LEAST_CELLS", 0)
    monkeypatch.setattr(slices, "LEAST_WORK", 0)
    monkeypatch.setattr(slices._Slices, "_choose_steps", halves)
    monkeypatch.setattr(op.runner, "plans", type(op.runner.plans)())
    monkeypatch.setattr(op, "calls", type(op.calls)())
    case = usual(op, dtype)
    hold(op, case)
    for index, spec in enumerate(op.tensors.values()):
        if spec.broadcasts and (drawn := case.tensors[index]):
            narrow = replace(drawn, shape=(1, drawn.shape[-1]))
            hold(op, replace(case, tensors=(*case.tensors[:index], narrow, *case.tensors[index + 1 :])))
    assert any(cuts)


class LargestTensor(EagerMode):
    bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        made = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor) and not t.is_meta]
        self.bytes = max([self.bytes, *(t.untyped_storage().nbytes() for t in made)])
        return result


LONG = (1, 2, 1500, 8)
LARGE_CALLS = {
    "fused": ("attention_core", (LONG, LONG, LONG, None, None), (0.3, 0)),
    "biases": ("attention_core", (LONG, LONG, LONG, (1500,), (1500, 1)), (0.3, 0)),
    "triangle": ("triangle_attention", (*[(130, 2, 130, 8)] * 3, (1, 2, 130, 130), None), (0.3,)),
}


@pytest.mark.parametrize(("name", "shapes", "scalars"), LARGE_CALLS.values(), ids=LARGE_CALLS)
def test_attention_never_holds_all_its_scores(name, shapes, scalars):
    op, tensors = OPS[name], [shape and torch.randn(shape, requires_grad=True) for shape in shapes]
    wanted = op.declaration.wanted(tensors)
    with torch.no_grad(), LargestTensor() as largest:  # on the op's passes: a mode cannot see into an operator
        results = op.runner.forward(AUTO, tensors, scalars)
        saved = Saving(op.declaration, tensors, wanted).pick(tensors, results)
        op.runner.backward(AUTO, [torch.ones_like(results[0]), *saved], wanted, scalars)
    scores = math.prod(shapes[0][:-1]) * shapes[1][-2] * 4
    assert results[0].nbytes <= largest.bytes < scores / 2
    torch.testing.assert_close(results[0], op.formula(*tensors, *scalars))


def test_a_formula_without_large_intermediates_is_not_cut_fine(monkeypatch):
    """By its sizes alone, a gather could be an attention."""
    cpu, sizes = OPS["gather_messages"].source.cpu, []
    forward = cpu.forward
    monkeypatch.setattr(cpu, "forward", lambda pairs, *rest: sizes.append(pairs.shape[1]) or forward(pairs, *rest))
    opkit.gather_messages(torch.randint(5003, (2, 20_011)), torch.randn(5003, 8))
    assert [size for size in sizes if size > 2] == [20_011]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("x, x", "must return 1 values, but it returned 2"),
        ("x[:1]", r"gave \(1,\) for a tensor of the shape \(3,\)"),
        ("None", "gave NoneType"),
    ],
)
def test_a_native_function_that_returns_the_wrong_thing_is_named(returned, message, tmp_path):
    for file in OPS["neg"].source.folder.glob("*.*"):
        (tmp_path / file.name).write_text(file.read_text())
    with (tmp_path / "cpu_kernel.py").open("a") as file:
        file.write(f"\ndef native_forward(x):\n    return {returned}\n")
    with pytest.raises(FolderError, match=f"cpu_kernel.py: native_forward {message}"):
        opkit.load(tmp_path)(torch.ones(3))


@pytest.mark.gpu
def test_the_reference_backend_runs_the_formula_on_cuda(monkeypatch):
    for function in ("native_forward", "native_backward"):
        monkeypatch.setattr(OPS["silu"].source.cpu, function, lambda *args: pytest.fail("it is for the CPU"))
    x = torch.randn(7, 11, device="cuda", requires_grad=True)
    with opkit.backend("reference"):
        y = opkit.silu(x)
    y.sum().backward()
    assert torch.equal(y, x * x.sigmoid())
