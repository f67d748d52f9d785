"""`triangle_multiplication`: dropout, the residual and b's own weights, and the modules' `add_to`."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opkit
from opkit.backends.device import Device
from opkit.errors import InputError, InputTypeError
from opkit.kernels.multiplication.samples import baseline
from tests.attention.plain import assert_near
from tests.nn.pairs import draw_pair, random_module
from tests.triangle.test_triangle_multiplication import draw, results

BF16, FP32 = torch.bfloat16, torch.float32
MODULE = "TriangleMultiplicationIncoming"


def apart(parameters):
    """With b's rows of p_in and g_in as parameters of their own."""
    of_a, of_b = zip(*(parameter.chunk(2) for parameter in parameters[2:6]), strict=True)
    return [*parameters[:2], *of_a, *parameters[6:], *of_b]


def own(x, direction, mask, *parameters, separate=True, **options):
    torch.manual_seed(3)
    return opkit.triangle_multiplication(
        x, direction, mask, *(apart(parameters) if separate else parameters), **options
    )


def plain(x, *arguments, residual=False, dropout=0.0, shared_axis=-3):
    torch.manual_seed(3)
    with opkit.backend("reference"):
        return opkit.dropout_add(baseline(x, *arguments), x * residual, dropout, shared_dims=shared_axis)


def error(x, mask, parameters, precision=None, separate=True, **options):
    found = results(own, x, mask, parameters, precision=precision, separate=separate, **options)
    assert found[0].dtype == found[1].dtype == x.dtype
    expected = results(plain, x.double(), mask, [p.double() for p in parameters], **options)
    return max(((f - e).norm() / e.norm()).item() for f, e in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    "options",
    [
        {"residual": True, "dropout": 0.25, "shared_axis": -3},
        {"residual": False, "dropout": 0.5, "shared_axis": -2},
        {"residual": True, "separate": False},
    ],
)
def test_it_is_dropout_add_of_the_update(device, options):
    assert error(*draw(device, 5, 37, 6, leading=(2,)), **options) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "width", "dtype", "precision", "variants", "bound"),
    [
        (90, 128, FP32, "bfloat16", {"hopper_forward", "hopper_backward"}, 0.008),
        (90, 256, BF16, None, {"hopper_forward", "hopper_backward"}, 0.008),
        (89, 128, BF16, None, {"compact_forward", "compact_backward"}, 0.008),
        (90, 128, FP32, "tf32", {"hopper_tf32_forward", "staged"}, 0.001),
        (89, 128, FP32, "tf32", {"compact_tf32_forward", "staged"}, 0.001),
    ],
)
def test_fused_where_some_warpgroups_have_one_more_tile(arch, width, dtype, precision, variants, bound, monkeypatch):
    launched, bind = set(), Device.launcher
    monkeypatch.setattr(
        Device, "launcher", lambda self, unit, *rest: (launched.add(unit.variant), bind(self, unit, *rest))[1]
    )
    with opkit.backend(f"sanitized:{arch}"):
        found = error(*draw("cpu", 17, width, width, dtype), precision, residual=True, dropout=0.25, shared_axis=-2)
    assert found < bound
    assert {name.split("-")[-1].split("_c")[0] for name in launched} == variants


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("width", "dtype", "precision"),
    [(128, BF16, None), (128, FP32, "bfloat16"), (256, BF16, None), (128, FP32, "tf32")],
)
def test_many_tiles_give_the_formula_and_the_same_bits(width, dtype, precision):
    """In 16 bits the errors of so long a sum change much with the draw, so each is held to torch's own."""
    arguments, options = draw("cuda", 203, width, width, dtype, (2,)), {"residual": True, "dropout": 0.25}
    if precision == "tf32":
        assert error(*arguments, precision, **options) < 0.002
    else:
        x, mask, parameters = arguments
        found = results(own, *arguments, precision=precision, **options)
        torchs = results(torch.autocast("cuda", BF16)(plain), *arguments, **options)
        truths = results(plain, x.double(), mask, [p.double() for p in parameters], **options)
        for ours, theirs, truth in zip(found, torchs, truths, strict=True):
            assert (ours - truth).norm() <= 1.5 * (theirs - truth).norm()
    first, second = (results(own, *arguments, precision=precision, **options) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_dropped_nan_leaves_the_residual(device):
    x, mask, parameters = draw(device)
    parameters[9].fill_(torch.nan)
    assert torch.equal(own(x, "outgoing", mask, *parameters, residual=True, dropout=1.0), x)


@pytest.mark.parametrize(
    ("changed", "error_type", "message"),
    [
        ({"dropout": 1.5}, InputError, "triangle_multiplication: dropout"),
        ({"shared_axis": -1}, InputError, "shared_axis=-1 is not one of the token axes"),
        ({"b_g_weight": None}, InputTypeError, "b_g_weight must be a tensor"),
        ({"p_in_weight": torch.ones(12, 8)}, InputError, r"p_in_weight has the shape \(12, 8\).*must be \(6, 8\)"),
        ({"x": torch.ones(5, 4, 8), "dropout": 0.5}, InputError, r"x has the shape \(5, 4, 8\)"),
        ({"x": torch.ones(8), "dropout": 0.5}, InputError, r"x has the shape \(8,\)"),
    ],
)
def test_bad_input_is_named(changed, error_type, message):
    weights = {f"{name}_weight": torch.ones(6, 8) for name in ("p_in", "g_in", "b_p", "b_g")}
    weights |= {"p_out_weight": torch.ones(8, 6), "g_out_weight": torch.ones(8, 8)}
    with pytest.raises(error_type, match=message):
        opkit.triangle_multiplication(**{"x": torch.ones(5, 5, 8), **weights, **changed})


def added(module, z, mask, through=lambda function, z: function(z), **options):
    torch.manual_seed(3)
    z = z.detach().requires_grad_()
    out = through(lambda z: module.add_to(z, mask, **options), z)
    return out, *torch.autograd.grad(out, [z, *module.parameters()], z.detach().cos().to(out))


@pytest.mark.parametrize("shared_axis", [-3, 2, -1, 0])
def test_add_to_is_the_same_as_in_torch(device, shared_axis):
    module, pair = random_module(MODULE, 12, 20, bias=True, device=device), draw_pair((2,), 5, 12, device)
    options = {"dropout": 0.25, "shared_axis": shared_axis}
    assert_near(added(module, *pair, **options), added(module, *pair, kernel="torch", **options), 5e-5)


@pytest.mark.parametrize("autocast", [BF16, torch.float16])
def test_add_to_keeps_an_fp32_residual_under_autocast(device, autocast):
    module, (z, mask) = random_module(MODULE, 12, 20, device=device), draw_pair((), 5, 12, device)
    with torch.autocast(device, autocast):
        out = module.add_to(1000 * z, mask)
    assert out.dtype == FP32
    assert_near([out - 1000 * z], [module(z, mask)], 6e-2)


def test_a_checkpoint_draws_the_same_dropout_again(device):
    module, pair = random_module(MODULE, 12, 20, device=device), draw_pair((), 5, 12, device)
    found = added(module, *pair, lambda *call: checkpoint(*call, use_reentrant=False), dropout=0.5)
    assert all(map(torch.equal, found, added(module, *pair, dropout=0.5)))


def test_add_to_is_one_operator_on_the_stored_weights():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.extend([] if operator.is_view else [operator.namespace])
            return operator(*args, **kwargs or {})

    seen, module, (z, mask) = [], random_module(MODULE, 12, 20), draw_pair((), 5, 12)
    with torch.no_grad(), torch.autocast("cpu", BF16), Calls():
        module.add_to(z, mask)
    assert seen == ["opkit"]


def test_a_replayed_call_sees_a_changed_weight(kernel_device):
    module, (z, mask) = random_module(MODULE, 12, 20, device=kernel_device), draw_pair((), 3, 12, kernel_device)
    with torch.no_grad():
        for _ in range(6):
            module.linear_b_g.weight.data.add_(torch.randn_like(module.linear_b_g.weight))
            assert_near([module.add_to(z, mask)], [module.add_to(z, mask, kernel="torch")], 5e-5)
