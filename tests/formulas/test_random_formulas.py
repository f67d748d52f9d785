"""Value, three orders and forward mode of drawn formulas, through the generated Python, against torch in fp64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from opkit.core.graph import nodes
from opkit.core.graph.derivatives import gradients, tangents
from opkit.core.graph.tracing import trace
from tests.formulas.graphs import evaluated, gradients_in_torch

SHAPES = {"x": (3, 5), "w": (5,), "r": (3, 1)}
# Each is defined for all numbers, and grows slowly.
UNARY = """-{0}; {0}.sin(); {0}.cos(); {0}.tanh(); {0}.sigmoid(); {0}.erf(); {0}.atan(); {0}.asinh(); {0}.abs();
{0}.tanh().exp(); {0}.sin().expm1(); ({0} ** 2).log1p(); ({0} ** 2 + n).sqrt(); ({0} ** 2 + 1).rsqrt(); {0}.sin() ** 3;
({0} ** 2 + 1) ** -n; n ** {0}.cos(); F.gelu({0}); F.gelu({0}, approximate='tanh'); F.silu({0}); F.softplus({0});
F.elu({0}); F.relu({0}); F.mish({0}); F.logsigmoid({0}); {0}.clamp(-0.41, n); {0} * n; 1 - {0}; {0}.sum(-1, True);
{0}.mean(-1, True); {0}.amax(-1, True); {0}.amin(-1, True); {0}.var(-1, False, True); {0}.logsumexp(-1, True);
{0}.softmax(-1); {0}.log_softmax(-1); {0} / {0}.shape[-1]; (2 + {0}.sin()).norm(2, -1, True); layer_norm({0});
F.rms_norm({0}, {0}.shape[-1:], eps=n)"""
BINARY = """{0} + {1}; {0} - {1}; {0} * {1}; {0} / (2 + {1}.sin()); torch.maximum({0}, {1} + 0.123);
torch.logaddexp({0}, {1}); torch.where({0} > 0.17, {0}, {1}); torch.where(x > 0, {0}, {1});
(2 + {0}.sin()) ** {1}.cos(); torch.atan2({0}, 2 + {1}.cos()); torch.lerp({0}, {1}, x.sigmoid());
({0} * {1}).sum(-1, True); torch.where(r < 0, {0}, {1}); {0} * {1}.detach()"""


def applied(templates, *operands):
    chosen = st.sampled_from([each.strip() for each in templates.split(";")])
    return st.builds(lambda template, *texts: template.format(*(f"({text})" for text in texts)), chosen, *operands)


def expressions(depth):
    if not depth:
        return st.sampled_from(["x", "x", "w", "r"])
    inner = expressions(depth - 1)
    return applied(UNARY, inner) | applied(BINARY, inner, inner) | applied(BINARY, inner, expressions(0))


def spelled_out_layer_norm(x):
    """torch's own is wrong at third order."""
    return (x - x.mean(-1, True)) * (x.var(-1, False, True) + 0.1).rsqrt()


def formula_of(text, layer_norm=spelled_out_layer_norm):
    return eval(f"lambda x, w, r, n: {text}", {"torch": torch, "F": F, "layer_norm": layer_norm})


def drawn(shapes):
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}


def along(slopes, directions):
    return sum((slope * direction).sum() for slope, direction in zip(slopes, directions, strict=True))


def orders_in_torch(formula, tensors):
    """The value; then three times the gradients of what came before, taken along a direction; then a tangent."""
    inputs = [tensors[name].clone().requires_grad_() for name in SHAPES]
    found = [formula(*inputs, 0.7).expand(SHAPES["x"])]
    total = along(found, [tensors["seed"]])
    for order in range(3):
        found += (slopes := gradients_in_torch(total, inputs, None, create_graph=True))
        total = along(slopes, [tensors[f"{name}{order}"] for name in SHAPES])
    moves = tuple(tensors[f"{name}2"] for name in SHAPES)
    tangent = torch.autograd.functional.jvp(lambda *moved: formula(*moved, 0.7) + 0 * moved[0], tuple(inputs), moves)[1]
    return [*found, tangent]


def orders_in_graph(formula, tensors):
    def leaves(suffix):
        return [nodes.tensor(f"{name}{suffix}", name != "r") for name in SHAPES]

    inputs, wide = leaves(""), [True, True, False]
    value = trace(formula, [*inputs, nodes.scalar("n")], along_rows=True).results
    first = gradients(value, [nodes.tensor("seed")], inputs, [True])
    second = gradients(first, leaves(0), inputs, wide)
    third = gradients(second, leaves(1), inputs, wide)
    found = evaluated([*value, *first, *second, *third, *tangents(value, inputs, leaves(2), [True])], **tensors, n=0.7)
    shapes = [SHAPES["x"], *[*SHAPES.values()] * 3, SHAPES["x"]]
    return [t.expand(3, shape[-1]).sum_to_size(shape) for t, shape in zip(found, shapes, strict=True)]


def operands():
    torch.manual_seed(0)
    return drawn(SHAPES | {"seed": SHAPES["x"]} | {f"{name}{i}": SHAPES[name] for name in SHAPES for i in range(3)})


@seed(0)
@settings(max_examples=50, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(expressions(3))
def test_drawn_formula(text):
    tensors = operands()
    found = orders_in_graph(formula_of(text, lambda x: F.layer_norm(x, x.shape[-1:], eps=0.1)), tensors)
    torch.testing.assert_close(found, orders_in_torch(formula_of(text), tensors), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    "text",
    [
        "torch.where(x > 0, {0}.sqrt(), w * x)",
        "torch.where(x <= 0, r, {0}.log() * w).sum(-1, True) ** 2",
        "({0} ** n * r).masked_fill(x <= 0, -1).softmax(-1)",
        "torch.where(x > 0, torch.where(x < 1, {0}.log(), {0}.log() ** 2), x.sin())",
        "torch.where(x > 0, w / {0}.relu(), 0) * torch.where(x > 0.5, {0}.rsqrt(), x)",
    ],
)
def test_unused_branch_gives_no_nan_at_any_order(text):
    """torch needs an operand that is safe in both branches."""
    tensors = operands()
    expected = orders_in_torch(formula_of(text.format("torch.where(x > 0, x, 1)")), tensors)
    torch.testing.assert_close(orders_in_graph(formula_of(text.format("x")), tensors), expected, rtol=1e-9, atol=1e-9)
