"""opkit.nn's layers of structure models, against their formulas in plain torch."""

import pytest
import torch

import opkit
from opkit.errors import InputError, InputTypeError
from opkit.nn import one_node, parts
from tests.nn import plain_layers as plain
from tests.nn.plain_layers import randomized, results

TOKENS, ATOMS = (2, 5), (2, 11)
SIZES = {"n_heads": 2, "c_a": 16, "c_s": 8, "c_z": 4}
WINDOWS = {"n_queries": 4, "n_keys": 8}
# For each case: opkit's class, the plain one, the constructor's arguments, the inputs' shapes, and a mask's.
CASES = {
    "transition": ("Transition", plain.Transition, {"c_in": 8, "n": 2}, [(*TOKENS, 8)], None),
    "adaptive norm": (
        *("AdaptiveLayerNorm", plain.AdaptiveLayerNorm, {"c_a": 16, "c_s": 8}),
        *([(*TOKENS, 16), (1, 5, 8)], None),
    ),
    "conditioned transition": (
        *("ConditionedTransition", plain.ConditionedTransitionBlock, {"c_a": 16, "c_s": 8}),
        *([(*TOKENS, 16), (*TOKENS, 8)], None),
    ),
    "attention": (
        *("AttentionPairBias", plain.AttentionPairBias, {"has_s": False, "create_offset_ln_z": True, **SIZES}),
        *([(*TOKENS, 16), None, (*TOKENS, 5, 4)], TOKENS),
    ),
    "samples": (
        *("DiffusionBlock", plain.DiffusionTransformerBlock, SIZES),
        *([(*TOKENS, 16), (*TOKENS, 8), (1, 5, 5, 4)], None),
    ),
    "atoms": (
        *("DiffusionBlock", plain.DiffusionTransformerBlock, {**SIZES, "cross_attention_mode": True}),
        *([(*ATOMS, 16), (1, 11, 8), (1, 3, 4, 8, 4)], None),
    ),
    "masked atoms": (
        *("AttentionPairBias", plain.AttentionPairBias, {"has_s": True, "create_offset_ln_z": False, **SIZES}),
        *([(*ATOMS, 16), (*ATOMS, 8), (2, 3, 4, 8, 4)], ATOMS),
    ),
    "outer product": (
        *("OuterProductMean", plain.OuterProductMean, {"c_m": 8, "c_z": 6, "c_hidden": 4}),
        *([(3, 5, 8)], None),
    ),
    "masked outer product": (
        *("OuterProductMean", plain.OuterProductMean, {"c_m": 8, "c_z": 6, "c_hidden": 4, "bias": True}),
        *([(2, 3, 8, 8)], (2, 3, 8)),
    ),
    "averaging": (
        *("PairWeightedAveraging", plain.MSAPairWeightedAveraging, {"c_m": 8, "c": 3, "c_z": 4, "n_heads": 2}),
        *([(2, 3, 5, 8), (2, 5, 5, 4)], (2, 5, 5)),
    ),
}
each_case = pytest.mark.parametrize("case", CASES)


def both(case, device="cpu", dtype=torch.float32):
    name, formula, sizes, _, _ = CASES[case]
    ours, theirs = getattr(opkit.nn, name)(**sizes), randomized(formula(**sizes))
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    return ours.to(device, dtype), theirs.to(device, dtype)


def draw(case, device="cpu", dtype=torch.float32):
    *_, shapes, mask = CASES[case]
    options = dict(WINDOWS) if "atoms" in case else {}
    if mask:
        options["mask"] = (torch.arange(torch.Size(mask).numel()).view(mask) % 4 != 1).to(device, dtype)
    return [shape and torch.randn(shape).to(device, dtype) for shape in shapes], options


def first(result):
    return result[0] if isinstance(result, tuple) else result


def error(found, expected):
    found, expected = (torch.cat([each.double().flatten() for each in tensors]) for tensors in (found, expected))
    return (found - expected).norm() / expected.norm()


@each_case
def test_outputs_and_gradients_follow_the_formula(case):
    (ours, theirs), (inputs, options) = both(case, dtype=torch.float64), draw(case, dtype=torch.float64)
    torch.testing.assert_close(results(ours, *inputs, **options), results(theirs, *inputs, **options))
    with torch.no_grad():
        torch.testing.assert_close(ours(*inputs, **options), first(theirs(*inputs, **options)))


@pytest.mark.slow
@each_case
def test_the_kernels_replay_them(case, kernel_device, monkeypatch):
    one_node._known.clear()
    ours, theirs = both(case, kernel_device)
    for step in range(6):
        if step == 5:  # by now nothing of the layer's own code runs
            monkeypatch.setattr("opkit.nn.linears.Linears.__init__", None)
        inputs, options = draw(case, kernel_device)
        found, expected = results(ours, *inputs, **options), results(theirs, *inputs, **options)
        with torch.no_grad():
            found.append(2 * ours(*inputs, **options))
        torch.testing.assert_close(found, [*expected, expected[0]], atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("backend", ["reference", pytest.param("emulator", marks=pytest.mark.slow)])
@each_case
def test_autocast_is_no_less_exact_than_torchs(case, backend):
    (ours, theirs), (inputs, options) = both(case), draw(case)
    exact = results(theirs, *inputs, **options)
    expected = results(theirs.eval(), *inputs, autocast=torch.bfloat16, **options)
    with opkit.backend(backend):
        found = results(ours, *inputs, autocast=torch.bfloat16, **options)
    assert [each.dtype for each in found] == [each.dtype for each in expected]
    assert error(found, exact) < 1.5 * error(expected, exact)


@pytest.mark.parametrize("case", ["outer product", "masked outer product", "averaging"])
@torch.no_grad()
def test_slices_give_the_whole(case, monkeypatch):
    monkeypatch.setattr(parts, "_MOST_VALUES", 60 if case == "averaging" else 400)
    (ours, theirs), (inputs, options) = both(case), draw(case)
    torch.testing.assert_close(ours(*inputs, **options), theirs(*inputs, **options))


@pytest.mark.parametrize("case", ["attention", "masked outer product", "averaging"])
def test_a_mask_may_be_boolean(case):
    (ours, _), (inputs, options) = both(case), draw(case)
    torch.testing.assert_close(ours(*inputs, mask=options["mask"].bool()), ours(*inputs, **options))


def test_the_outer_product_does_not_overflow_under_fp16_autocast():
    ours, theirs = both("outer product")
    m = torch.randn(1, 2, 8).expand(4096, -1, -1)
    with torch.no_grad():
        for module in (ours, theirs):
            module.layer_norm.weight *= 30
    with torch.autocast("cpu", torch.float16):
        assert not theirs(m).isfinite().all()
        found = ours(m)
    torch.testing.assert_close(found, theirs(m), rtol=1e-3, atol=1e-2)


def test_a_transition_adds_its_input():
    (ours, theirs), ((x,), _) = both("transition"), draw("transition")
    torch.testing.assert_close(ours(x, residual=True), x + theirs(x))


@pytest.mark.parametrize("case", ["transition", "attention", "outer product", "averaging"])
def test_a_fresh_layer_adds_nothing(case):
    (name, _, sizes, _, _), (inputs, options) = CASES[case], draw(case)
    assert not getattr(opkit.nn, name)(**sizes)(*inputs, **options).any()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["atoms", "masked outer product", "averaging"])
def test_a_layer_compiles(case):
    (ours, theirs), (inputs, options) = both(case), draw(case)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    found, expected = results(compiled, *inputs, **options), results(theirs, *inputs, **options)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("transition", lambda x: [x[..., :7]], r"x has the shape \(2, 5, 7\), and must be \(\*, 8\)"),
        ("transition", lambda x: [x.long()], "x must be a floating-point tensor, not torch.int64"),
        ("transition", lambda x: [x.to("meta")], "x is on meta, but the parameters are on cpu"),
        ("samples", lambda a, s, z: [a, None, z], "s must be a floating-point tensor, not NoneType"),
        ("samples", lambda a, s, z: [a, s, z[:, :4]], r"z has the shape \(1, 4, 5, 4\), and must be \(\*, 5, 5, 4\)"),
        ("samples", lambda a, s, z: [a, s, z.expand(3, -1, -1, -1)], r"z has the leading axes \(3,\)"),
        ("atoms", lambda a, s, z: [a, s, z, 4, 7], "n_keys=7 must be n_queries=4 plus an even number"),
        ("atoms", lambda a, s, z: [a, s, z, 4], "n_keys must be a positive integer, not None"),
        ("atoms", lambda a, s, z: [a, s, z[:, :2], 4, 8], r"must be \(\*, 3, 4, 8, 4\)"),
        ("outer product", lambda m: [m[0]], r"must be \(\*, S, N, 8\)"),
        ("outer product", lambda m: [m, torch.ones(5, 3)], r"mask has the shape \(5, 3\)"),
        ("averaging", lambda m, z: [m, z[..., :3]], r"z has the shape \(2, 5, 5, 3\)"),
    ],
)
def test_bad_input_is_named(case, change, message):
    with pytest.raises((InputError, InputTypeError), match=message):
        both(case)[0](*change(*draw(case)[0]))


def test_heads_must_divide_the_width():
    with pytest.raises(InputError, match="c_a=10 must be a multiple of n_heads=4"):
        opkit.nn.AttentionPairBias(n_heads=4, c_a=10)


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_an_empty_input_gives_what_the_formula_does(shape):
    batch, _, tokens = shape
    m, z = torch.randn(*shape, 8), torch.randn(batch, tokens, tokens, 4)
    for case, inputs in (("outer product", [m]), ("averaging", [m, z]), ("transition", [m])):
        ours, theirs = both(case)
        torch.testing.assert_close(ours(*inputs), theirs(*inputs))


def test_a_transition_adds_its_gates_bias_at_a_fused_width():
    layer, x = randomized(opkit.nn.Transition(64, 1)), torch.randn(3, 64)
    layer.linear_no_bias_a.bias = torch.nn.Parameter(torch.ones(64))
    expected = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert error([layer(x)], [expected]) < 0.02


def test_a_bias_that_the_averaging_cannot_add_is_refused():
    layer, (inputs, _) = both("averaging")[0], draw("averaging")
    layer.linear_no_bias_mg.bias = torch.nn.Parameter(torch.ones(6))
    with pytest.raises(InputError, match="Linear for gate has a bias"):
        layer(*inputs)


def test_parameters_may_have_the_other_16_bit_dtype():
    layer, (inputs, _) = both("conditioned transition")[0].bfloat16(), draw("conditioned transition")
    with torch.autocast("cpu", torch.float16):
        found = layer(*inputs)
    assert error([found], [layer.float()(*inputs)]) < 0.01
