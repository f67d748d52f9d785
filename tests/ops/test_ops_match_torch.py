"""Each element-wise op against torch's own function, on every combination of edge values."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import opkit
from opkit.backends.torch_versions import SHARES_TIES
from opkit.core.declare.dtypes import FLOATS, compute_dtype
from opkit.core.discovery import builtin_names, open_folder
from opkit.errors import InputError, InputTypeError

INF, NAN = math.inf, math.nan


class Case(NamedTuple):
    name: str
    theirs: Callable
    tensors: int = 1
    options: tuple[dict, ...] = ({},)
    zero_has_sign: bool = True  # False where torch's own CPU and CUDA kernels disagree on it


def with_limits(function):
    """torch's GELU, except where its NaN comes only from an overflow, where opkit gives the limit."""

    def bounded(x, **options):
        flat = x.abs() > 40
        return torch.where(flat, x * (x > 0), function(x.masked_fill(flat, 0), **options))

    return bounded


def older_clamp(x, min=-INF, max=INF):
    """torch's values, with the gradients that it gave before 2.14."""
    low, high = (torch.as_tensor(bound, dtype=x.dtype, device=x.device) for bound in (min, max))
    value = torch.clamp(x, low, high)
    chosen = (low <= x) & (x <= high), (x < low) & (low < high), (x > high) | (high < low)
    moving = sum(each.where(mask, 0) for each, mask in zip((x, low, high), chosen, strict=True))
    moving.data = value.detach()
    return moving


CLAMP = older_clamp if SHARES_TIES else torch.clamp


def each(name, *values):
    return tuple({name: value} for value in values)


SAME_NAME = ("abs", "cos", "exp", "log", "neg", "reciprocal", "sigmoid", "sin", "sqrt", "square", "tanh")
BOUNDS = ({"min": -1, "max": 0.5}, {"min": 0}, {"max": 1}, {"min": 2, "max": 1}, {"min": NAN, "max": 1})
CASES = [
    *(Case(name, getattr(torch, name)) for name in SAME_NAME),
    Case("relu", F.relu, zero_has_sign=False),
    Case("leaky_relu", F.leaky_relu, options=({}, {"negative_slope": -2.0})),
    Case("silu", F.silu),
    Case("gelu", with_limits(F.gelu), options=each("approximate", "none", "tanh"), zero_has_sign=False),
    Case("pow", torch.pow, options=each("exponent", -3, -2, -1, -0.5, 0, 0.5, 1, 1.5, 1.75, 2, 3, 4, INF)),
    Case("nan_to_num", torch.nan_to_num, options=({}, {"nan": None}, {"nan": INF, "posinf": 2.0, "neginf": NAN})),
    Case("clamp", CLAMP, options=BOUNDS, zero_has_sign=False),
    Case("clamp", CLAMP, 3, zero_has_sign=False),
    Case("add", torch.add, 2, ({}, *each("alpha", 0.0, -0.5))),
    Case("sub", torch.sub, 2, ({}, *each("alpha", 0.0, -0.5))),
    Case("mul", torch.mul, 2),
    Case("div", torch.div, 2, each("rounding_mode", None, "trunc", "floor")),
    Case("maximum", torch.maximum, 2, zero_has_sign=False),
    Case("minimum", torch.minimum, 2, zero_has_sign=False),
    Case("prelu", F.prelu, 2),
    Case("swiglu", lambda gate, up: F.silu(gate) * up, 2),
    Case("sigmoid_gate", lambda gate, x: torch.sigmoid(gate) * x, 2),
    Case("bce_with_logits", partial(F.binary_cross_entropy_with_logits, reduction="none"), 2),
    Case("huber_error", partial(F.huber_loss, reduction="none"), 2, ({}, {"delta": 0.5})),
]
every_case = pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.name}-{case.tensors}")

# These formulas subtract terms of about 1, so torch's own result is exact only to a rounding error of 1.
CANCELLING = {"value": ("gelu", "bce_with_logits"), "gradient": ("gelu", "bce_with_logits", "tanh")}


def edge_grid(case, dtype, sizes=None):
    info = torch.finfo(dtype)
    sizes = sizes or [0.0, info.tiny / 2, info.tiny, 0.1, 0.5, 1.0, 2.0, 3.0, 88.0, 1000.0, info.max / 2, INF]
    values = torch.tensor([*sizes, *(-size for size in sizes), NAN], dtype=dtype)
    axes = [values] * case.tensors
    if case.name == "bce_with_logits":
        axes[1] = torch.tensor([0.0, 0.25, 1.0, NAN], dtype=dtype)
    grid = [axis.flatten() for axis in torch.meshgrid(*axes, indexing="ij")]
    if case.name == "prelu":  # each pair is a channel
        grid[0] = grid[0].unsqueeze(0)
    return grid


def value_and_gradients(function, tensors, upstream):
    tensors = [tensor.detach().requires_grad_() for tensor in tensors]
    value = function(*tensors)
    gradients = torch.autograd.grad(value, tensors, torch.full_like(value, upstream))
    return [result.detach().cpu() for result in (value, *gradients)]


def by_torch(case, options, tensors, upstream):
    """torch's results, from fp32 arithmetic for the 16-bit types."""
    dtype = tensors[0].dtype
    function = partial(case.theirs, **options)
    if case.name == "nan_to_num":  # its defaults depend on the dtype
        return value_and_gradients(function, tensors, upstream)
    wide = [tensor.to(compute_dtype(dtype)) for tensor in tensors]
    # Backward then sees the rounded output, in torch too.
    stored = open_folder(case.name).op.declaration.saves == ("output",)
    rounded = torch.autograd.graph.saved_tensors_hooks(
        lambda saved: saved.detach().to(dtype).to(saved.dtype) if stored else saved.detach(), lambda saved: saved
    )
    with rounded:
        return [result.to(dtype) for result in value_and_gradients(function, wide, upstream)]


def assert_matches(case, options, tensors, index, found, expected):
    """Within a few units in the last place, subnormal ones too, and equal at NaN and the infinities."""
    info, real = torch.finfo(expected.dtype), torch.finfo(compute_dtype(expected.dtype))
    kind = "gradient" if index else "value"
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    found, expected = found.double().flatten(), expected.double().flatten()
    relative = max(info.eps, 8 * real.eps)
    absolute = max(relative * info.tiny, 8 * real.eps if case.name in CANCELLING[kind] else 0)
    wrong = ~torch.isclose(found, expected, rtol=relative, atol=absolute, equal_nan=True)
    if kind == "value" and case.zero_has_sign:
        wrong |= (expected == 0) & (found == 0) & (found.signbit() != expected.signbit())
    rows = torch.stack([*(tensor.double().flatten() for tensor in tensors), found, expected], dim=1)[wrong]
    assert not wrong.any(), f"result {index} with {options}: [inputs..., found, expected] = {rows[:6].tolist()}"


@every_case
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values_and_gradients(case, dtype, device):
    tensors = edge_grid(case, dtype)
    for options in case.options:
        ours = partial(getattr(opkit, case.name), **options)
        found = value_and_gradients(ours, [tensor.to(device) for tensor in tensors], upstream=-1.0)
        expected = by_torch(case, options, tensors, upstream=-1.0)
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_matches(case, options, tensors, index, *pair)


@every_case
@pytest.mark.parametrize("upstream", [INF, NAN])
def test_gradients_under_a_non_finite_upstream_one(case, upstream, device):
    tensors = edge_grid(case, torch.float32, [0.0, 0.5, 1.0, 3.0])  # no partial here is 0 by underflow
    for options in case.options:
        ours = partial(getattr(opkit, case.name), **options)
        found = value_and_gradients(ours, [tensor.to(device) for tensor in tensors], upstream)
        expected = by_torch(case, options, tensors, upstream)
        for index in range(1, len(found)):
            if case.name == "prelu":  # every partial of 0 is a gate, where torch has one at x > 0 alone
                x, weight = tensors[0].flatten(), tensors[1]
                expected[index].view(-1)[(weight == 0) & ~(x > 0) if index == 1 else x == 0] = 0
            assert_matches(case, options, tensors, index, found[index], expected[index])


@every_case
def test_torch_func_gives_the_gradients_of_backward(case):
    tensors = edge_grid(case, torch.float64)
    if case.name == "swiglu":  # autograd forms gate * up, which overflows before the gradient does
        tensors = [tensor[tensors[1].abs() <= 1] for tensor in tensors]
    for options in case.options:
        ours = partial(getattr(opkit, case.name), **options)
        value, pull_back = torch.func.vjp(ours, *tensors)
        found = value, *pull_back(torch.ones_like(value))
        for index, pair in enumerate(zip(found, value_and_gradients(ours, tensors, 1.0), strict=True)):
            assert_matches(case, options, tensors, index, *pair)


@every_case
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_autocast_gives_torchs_dtype(case, kind):
    if kind == "cpu" and case.name in ("bce_with_logits", "huber_error"):
        case = case._replace(theirs=torch.add)  # opkit casts up on CUDA alone
    torch.set_autocast_enabled(kind, True)  # torch.autocast would turn itself off without a GPU
    try:
        with FakeTensorMode():
            tensors = [torch.empty(1, dtype=torch.get_autocast_dtype(kind), device=kind)] * case.tensors
            options = case.options[0]
            assert getattr(opkit, case.name)(*tensors, **options).dtype == case.theirs(*tensors, **options).dtype
    finally:
        torch.set_autocast_enabled(kind, False)


@every_case
def test_out_and_integer_tensors_are_refused(case):
    function, x = partial(getattr(opkit, case.name), **case.options[0]), torch.ones(1)
    with pytest.raises(TypeError, match=f"{case.name}.*'out'"):
        function(*[x] * case.tensors, out=x)
    with pytest.raises(InputTypeError, match=f"{case.name}.*int64"):
        function(*[x.long()] * case.tensors)
    with pytest.raises(InputTypeError, match=f"{case.name}.*must be a tensor"):
        function(*[[1.0]] * case.tensors)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: opkit.relu(x, inplace=True), "inplace=True"),
        (lambda x: opkit.silu(x, inplace=True), "inplace=True"),
        (lambda x: opkit.clamp(x), "min and max"),
        (lambda x: opkit.div(x, x, rounding_mode="up"), "rounding_mode='up'"),
        (lambda x: opkit.huber_error(x, x, delta=0), "delta must be positive"),
        (lambda x: opkit.pow(x, x), "exponent must be a number"),
        (lambda x: opkit.prelu(x, torch.ones(2)), "3 channels"),
        (lambda x: opkit.prelu(x, torch.ones(1, 3)), r"\(1, 3\)"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((InputError, InputTypeError), match=message):
        call(torch.ones(2, 3))


@pytest.mark.parametrize("shape", [(), (3,), (0, 3), (2, 3, 4)])
@pytest.mark.parametrize("weight_shape", [(), (1,)])
def test_prelu_takes_one_weight_at_any_rank(shape, weight_shape, device):
    tensors = torch.randn(shape), torch.randn(weight_shape)
    found = value_and_gradients(opkit.prelu, [tensor.to(device) for tensor in tensors], 1.0)
    torch.testing.assert_close(found, value_and_gradients(F.prelu, tensors, 1.0))


def test_every_op_that_torch_has_is_in_the_table():
    folders = [open_folder(name) for name in builtin_names() if hasattr(torch, name) or hasattr(F, name)]
    assert {folder.name for folder in folders if folder.op.family == "elementwise"} <= {case.name for case in CASES}
