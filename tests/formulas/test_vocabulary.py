"""Each word against torch in fp64. A case is an expression of the tensors x and y and the number n."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

import opkit
from opkit.core.graph import nodes, values
from opkit.core.graph.rows import Row
from opkit.core.graph.tracing import trace
from opkit.core.graph.vocabulary import POINTWISE, SYNONYMS
from tests.formulas.graphs import generated, with_gradients

NUMBER, INF, NAN = 0.5, math.inf, math.nan
POINTS = [-INF, -30, -6, -3, -2, -1, -0.5, -0.0, 0, 0.03, 0.3, 0.5, 1, 2, 3, 6, 30, INF, NAN]
ROWS = [[0.3, -1, 2, 0.7], [2, 2, -2, -2], [0, 0, 0, 0], [5, 5, 5, 5], [0, 1, 0, -3], [900, 901, -900, 7]]
ROWS += [[-INF, 1, 2, -INF], [-INF] * 4, [INF, 1, 2, 3], [1, NAN, 2, 3]]

words = str.split
UNARY = words("""
neg exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv sigmoid
abs sign floor ceil trunc round reciprocal square frac exp2 log2 log10 logit relu sinc deg2rad rad2deg clone detach
isnan isinf isfinite isposinf isneginf logical_not
""")
UNARY_SYNONYMS = words("arcsin arccos arctan arcsinh arccosh arctanh absolute sgn negative positive fix")
BINARY = words("""
add sub mul div pow atan2 hypot logaddexp copysign floor_divide fmod remainder maximum minimum fmax fmin xlogy lt le gt
ge eq ne logical_and logical_or logical_xor
""")
BINARY_SYNONYMS = words("""
subtract multiply divide true_divide arctan2 max min greater greater_equal less less_equal not_equal
""")
ACTIVATIONS = words("""
relu6 leaky_relu hardtanh hardsigmoid hardswish hardshrink softshrink elu celu selu silu gelu softplus mish logsigmoid
softsign tanhshrink
""")


def cases(text):
    return [case.strip() for case in re.split(r"[;\n]", text) if case.strip()]


# These also run as C++.
MEANINGS = [f"torch.{name}(x)" for name in UNARY] + [f"torch.{name}(x, y)" for name in BINARY]
MEANINGS += [f"F.{name}(x)" for name in ACTIVATIONS]
MEANINGS += [f"F.{name}_loss(x, y, reduction='none')" for name in ("mse", "l1", "huber", "smooth_l1")]
MEANINGS += cases("""
x ** n; x ** 3; x ** -2; x ** 1.7; 2 ** x; 1 / x; n / 3 * x; x * (n > 0); -0.0 * x; x * 1e30
torch.div(x, y, rounding_mode='trunc'); torch.special.xlog1py(x, y); torch.special.ndtr(x)
x.clamp(-1, 2); x.clamp(min=y); x.clamp(max=y); x.clamp(y, y * 0.5); torch.nan_to_num(x, 1, 2, 3)
torch.where(x > y, x, 2 * y); torch.where(x > 0, torch.where(y > 0, 1, x), torch.where(y < 1, y, 2))
x.masked_fill((x > 0) & (y > 0) | (x < -1), -math.inf); x.masked_fill(~(x > y) & ((x > 0) | (y > 0)), math.nan)
x - (y - x); x / (y * 2); -(x + y); torch.lerp(x, y, 0.25); torch.addcmul(x, x, y); torch.addcdiv(x, x, y)
F.threshold(x, 1, 3); F.gelu(x, approximate='tanh'); F.binary_cross_entropy_with_logits(x, y, reduction='none')
""")
FORMS = [form for name in UNARY + UNARY_SYNONYMS for form in (f"x.{name}()", f"torch.{name}(input=x)")]
FORMS += [f"x.{name}(y)" for name in BINARY + BINARY_SYNONYMS]
FORMS += [f"torch.{name}(input=x, other=y)" for name in BINARY + BINARY_SYNONYMS if name != "pow"]
FORMS += [f"F.{name}(input=x)" for name in ACTIVATIONS]
FORMS += [
    f"{left} {sign} {right}"
    for sign in words("+ - * / // % ** < <= > >= == !=")
    for left, right in ("xy", "x2", "2x", "xn", "nx")
    if (left, sign) not in (("2", "%"), ("n", "%"))
]
FORMS += cases("""
-x; +x; abs(x); x ** 0; x ** 1; x ** 0.5; x ** -0.5; x ** -1; x ** 8; 0 ** x; pow(x, 2); 2 % x.detach()
(x > 0) ^ (y > 0); ((x > 0) + (y > 0)) * x.new_ones(()); (x > 0) * (y > 0) + (x > 1); (x > 0).detach() + (y > 0)
torch.bitwise_and(x > 0, y > 0); torch.bitwise_or(x > 0, y > 0); torch.bitwise_xor(x > 0, y > 0)
torch.bitwise_not(x > 0); (x > 0).float() + y; (x > 0).long() + y; (x > 0).type_as(y); x.bool(); x.to(y); x.to(y.dtype)
x.type(y.dtype); x.to(y > 0); torch.where(x > 0, y > 0, y < -1) + (x > 1); x.data * x; x.contiguous(); x.expand_as(y)
torch.add(x, y, alpha=3); x.sub(y, alpha=n); torch.rsub(x, y, alpha=2); torch.pow(input=x, exponent=y); torch.pow(2, x)
x.div(y, rounding_mode='floor'); x.clip(max=n); torch.clamp(x, min=-n, max=1); x.clamp_min(y); x.clamp_max(max=1)
x.where(y > 0, y); x.where(condition=y > 0, other=y); torch.where(condition=x > 0, input=x, other=y)
x.masked_fill(mask=y > 0, value=n); x.lerp(end=y, weight=n); x.addcmul(x, y, value=n); x.addcdiv(x, y, value=2)
torch.zeros_like(x) + y; torch.ones_like(x, dtype=y.dtype); torch.full_like(x, n); x.new_tensor(2.0) * y
torch.special.expit(x); torch.special.erf(x); torch.special.logit(x, eps=0.1); x.nan_to_num(posinf=n, neginf=-n)
F.relu(x); F.relu(x * 1, inplace=True); (x + y).mul_(2); x.clone().clamp_(min=0); F.sigmoid(x); F.tanh(x)
F.leaky_relu(x, n); F.elu(x, alpha=n); F.celu(x, n); F.hardtanh(x, -n, max_val=2); F.softshrink(x, lambd=1)
F.hardshrink(x, 1); F.softplus(x, beta=2, threshold=4); F.softplus(x, n); torch.nn.SiLU()(x); torch.nn.GELU('tanh')(x)
F.huber_loss(x, y, reduction='none', delta=n); F.smooth_l1_loss(x, y, reduction='none', beta=n)
F.binary_cross_entropy_with_logits(x, y, y.detach(), reduction='none', pos_weight=y.detach())
F.binary_cross_entropy(x.clamp(-6, 6).nan_to_num(0, 0, 0).sigmoid(), (y > 0).to(x.dtype), reduction='none')
F.kl_div(x, y, reduction='none'); F.kl_div(x, y, reduction='none', log_target=True)
x * torch.sym_max(n, 1) * torch.sym_min(n, 1); x * (1 - n) ** 2 / n; x * (2 if isinstance(n, float) else 3)
""")

REDUCING = words("sum mean var std amax amin logsumexp any all")
ROW_MEANINGS = [f"x.{name}(-1, keepdim=True)" for name in REDUCING]
ROW_MEANINGS += [f"F.{name}(x, -1)" for name in ("softmax", "log_softmax", "softmin")]
ROW_MEANINGS += [f"x.norm({order}, -1, True)" for order in ("1", "2", "3", "math.inf")]
ROW_MEANINGS += cases("""
F.normalize(x, dim=-1); F.layer_norm(x, x.shape[-1:]); F.rms_norm(x, x.shape[-1:], eps=n); x / x.shape[-1]
F.cosine_similarity(x, y, -1)[..., None]; torch.linalg.vecdot(x, y).unsqueeze(-1)
""")
ROW_FORMS = [f"torch.{name}(input=x, dim=-1).unsqueeze(-1)" for name in REDUCING]
ROW_FORMS += cases("""
x.sum(axis=-1, keepdims=True); x.mean([-1], True); x.mean(-1, True).squeeze(-1)[..., None]; x * x.size(-1) ** -0.5
x.var(-1, False, True); x.var(-1, correction=n, keepdim=True); x.std(dim=-1, unbiased=False, keepdim=True)
torch.sub(*torch.var_mean(x, -1, keepdim=True)); torch.sub(*torch.std_mean(x, dim=-1, keepdim=True, correction=0))
torch.norm(x, dim=-1, keepdim=True); torch.linalg.norm(x, ord=1, dim=-1, keepdim=True); x.softmax(dim=-1)
torch.linalg.vector_norm(x, -math.inf, -1, True); torch.linalg.vector_norm(x, ord=2, dim=-1, keepdim=True)
torch.log_softmax(x, -1, dtype=x.dtype); torch.special.softmax(x, -1); torch.special.logsumexp(x, -1, True)
F.normalize(x, 1, -1, n); F.layer_norm(x, (4,), eps=n); torch.layer_norm(x, [4]); torch.nn.Softmax(-1)(x)
x.sum(-1, True).sum(-1, True); x.amax(-1, True).softmax(-1); torch.ones_like(x).sum(-1, True)
F.cosine_similarity(x1=x, x2=y, dim=-1, eps=1e-6)[..., None]; (x > 0).sum(-1, True) * y
""")


# torch has no gradient for floor_divide, and that of its hardsigmoid has only the digits of fp32.
REFERENCES = {case: "torch.div(x, y, rounding_mode='floor')" for case in MEANINGS + FORMS if "floor_divide" in case}
REFERENCES |= {
    case: "torch.div({}, {}, rounding_mode='floor')".format(*case.split(" // ")) for case in FORMS if "//" in case
}
REFERENCES |= dict.fromkeys(("F.hardsigmoid(x)", "F.hardsigmoid(input=x)"), "F.relu6(x + 3) / 6")
if torch.__version__ < "2.8":  # it takes the other slope at the kinks
    REFERENCES |= dict.fromkeys(("F.hardswish(x)", "F.hardswish(input=x)"), "x * F.relu6(x + 3) / 6")
REFERENCES["x ** -0.5"] = "x.rsqrt()"  # as in torch's value, but at -0 its slope has the other sign


def formula_of(case):
    function = eval(f"lambda x, y, n: {case}", {"torch": torch, "F": F, "math": math})

    def formula(x, y, n):
        return function(x, y, n).to(x.dtype)

    return formula


def operands(points):
    points = torch.tensor(points, dtype=torch.float64)
    index = torch.arange(len(points))
    first, second = torch.cartesian_prod(index, index).unbind(1)
    return points[first], points[second], NUMBER, torch.rand_like(points[first]) + 0.5


def mismatches(case, found, inputs):
    """Values must agree everywhere. So must gradients, except at a NaN or where torch's own is not a number.

    At a NaN, torch's gradient may depend on whether its loop is vectorized.
    """
    x, y = inputs[:2]
    expected = with_gradients(formula_of(REFERENCES.get(case, case)), *inputs)
    at_nan = expected[0].isnan() | x.isnan() | y.isnan()
    if "xlog" in case:  # 0 * log(inf) counts as the constant 0, to which torch gives an infinite slope
        at_nan |= (x == 0) & (y == INF)
    at_nan = at_nan.any(-1, keepdim=True) if x.dim() > 1 else at_nan
    for what, ours, theirs in zip(("value", "grad_x", "grad_y"), found, expected, strict=True):
        wrong = ~torch.isclose(ours, theirs, rtol=1e-11, atol=1e-13, equal_nan=True)
        wrong = wrong if what == "value" else wrong & ~at_nan & ~theirs.isnan()
        if wrong.any():
            yield f"{case}: {what} (x, y, ours, torch's) {torch.stack([x, y, ours, theirs], -1)[wrong][:3].tolist()}"


@pytest.mark.parametrize(("listed", "points"), [(MEANINGS + FORMS, POINTS), (ROW_MEANINGS + ROW_FORMS, ROWS)])
def test_generated_python(listed, points):
    inputs, problems = operands(points), []
    for case in listed:
        try:
            problems += mismatches(case, generated(formula_of(case), *inputs), inputs)
        except Exception as error:
            problems.append(f"{case}: {error!r}")
    assert not problems, "\n".join(problems)


@pytest.mark.slow
@pytest.mark.parametrize(("listed", "points"), [(MEANINGS, POINTS), (ROW_MEANINGS, ROWS)])
def test_generated_kernel(listed, points, kernel_device):
    """One kernel holds every case, and `which` chooses. So no case that is not chosen may leak a NaN."""

    @opkit.fuse
    def any_case(x, y, n, which):
        value = torch.full_like(x, x.shape[-1])  # so it is row-wise, and builds one loop where the other builds three
        for index, case in enumerate(listed):
            value = torch.where(which == index, formula_of(case)(x, y, n), value)
        return value

    inputs, problems = operands(points), []
    moved = [each.to(kernel_device) if torch.is_tensor(each) else each for each in inputs]
    for index, case in enumerate(listed):
        found = with_gradients(lambda *given: any_case(*given, index), *moved)  # noqa: B023
        problems += mismatches(case, [t.cpu() for t in found], inputs)
    assert not problems, "\n".join(problems)


def test_every_word_has_a_case(monkeypatch):
    used, apply = set(), values._apply
    monkeypatch.setattr(values, "_apply", lambda name, *rest: used.add(name) or apply(name, *rest))
    for case in MEANINGS + FORMS + ROW_MEANINGS + ROW_FORMS:
        trace(formula_of(case), [nodes.tensor("x"), nodes.tensor("y"), nodes.scalar("n")], along_rows=True)
    assert not {*POINTWISE, *SYNONYMS.values(), *Row.REDUCING, *Row.SPREADING, *Row.NORMS} - used
