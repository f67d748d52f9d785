import itertools
import shutil

import pytest
import torch

import opkit
from opkit.backends.device import Device, Limits
from opkit.backends.emulator import Emulator
from opkit.core.discovery import BUILTIN_DIR, open_folder
from opkit.errors import InputError, InputTypeError
from opkit.kernels.multiplication import forms, fused
from opkit.kernels.multiplication.samples import baseline
from opkit.testing.cases import Case, Drawn
from opkit.testing.checks import CHECKS

NAME = "triangle_multiplicative_update"
RUN = {check.name: check for check in CHECKS}
HOPPER, CONSUMER = Limits(90, 1, 227 * 1024), Limits(89, 1, 99 * 1024)
update = opkit.triangle_multiplicative_update


def parameter_shapes(width, hidden):
    weights = (width,), (2 * hidden, width), (2 * hidden, width), (hidden,), (width, hidden), (width, width)
    return [shape for weight in weights for shape in (weight, weight[:1])]


def draw(device, tokens=5, width=8, hidden=6, dtype=torch.float32, leading=()):
    """x, a mask whose last token is padding, and the parameters."""
    x = torch.randn(*leading, tokens, tokens, width, device=device, dtype=dtype)
    kept = torch.arange(tokens, device=device) < tokens - 1
    parameters = [torch.randn(shape, device=device) for shape in parameter_shapes(width, hidden)]
    return x, kept & kept[:, None], [p / p.shape[1] ** 0.5 if p.dim() == 2 else p for p in parameters]


def results(function, x, mask, parameters, direction="outgoing", **options):
    leaves = [t.detach().requires_grad_() for t in (x, *parameters)]
    out = function(leaves[0], direction, mask, *leaves[1:], **options)
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return out, *torch.autograd.grad(out, leaves, upstream)


def error(x, mask, parameters, direction="outgoing", **options):
    """The largest relative error of the output and the gradients, against plain torch in fp64."""
    found = results(update, x, mask, parameters, direction, **options)
    assert [t.dtype for t in found] == [x.dtype, x.dtype, *(p.dtype for p in parameters)]
    expected = results(baseline, x.double(), mask, [p.double() for p in parameters], direction)
    return torch.stack([(f - e).norm() / e.norm() for f, e in zip(found, expected, strict=True)]).max().item()


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_it_is_the_plain_formula(device, direction):
    assert error(*draw(device, 11, leading=(2,)), direction) < 1e-5


@pytest.mark.parametrize(
    ("direction", "expected"), [("outgoing", [[17, 23], [39, 53]]), ("incoming", [[26, 30], [38, 44]])]
)
def test_the_direction(device, direction, expected):
    """The channels of x mark its four tokens, so a projection can give each any value."""
    x = torch.eye(4, device=device).view(2, 2, 4)
    mark = x.new_full((4,), 3**0.5 / 4), x.new_full((4,), 0.25)  # undoes the norm
    p_in, g_in = torch.arange(1.0, 9.0, device=device).view(2, 4), x.new_zeros(2, 4)
    tensors = x, None, *mark, p_in, None, g_in, x.new_full((2,), 50), None, None, x.new_ones(4, 1), None, x.view(4, 4)
    *_, t = open_folder(NAME).op.with_statistics(*tensors, None, direction == "incoming", 0.0, 0)
    torch.testing.assert_close(t[0, :2, :2].cpu(), torch.tensor(expected).float())


def test_omitted_parameters_are_ones_and_zeros(device):
    x, _, parameters = draw(device)
    filled = [p if p.dim() == 2 else torch.full_like(p, index in (0, 6)) for index, p in enumerate(parameters)]
    omitted = [p if p.dim() == 2 else None for p in parameters]
    ones = torch.ones(5, 5, device=device, dtype=torch.uint8)
    torch.testing.assert_close(update(x, "outgoing", None, *omitted), update(x, "outgoing", ones, *filled))


@pytest.mark.parametrize("width", [8, 64])
def test_t_may_pass_the_range_of_fp16(kernel_device, width):
    x, mask, parameters = draw(kernel_device, 7, width, width, torch.float16)
    parameters[2] *= 1000
    assert error(x, mask, parameters) < 0.02


def test_autocast_rounds_x_alone_and_precision_overrides_it(kernel_device):
    x, mask, parameters = draw(kernel_device)
    with torch.autocast(kernel_device, torch.bfloat16):
        found = [update(x, "outgoing", mask, *parameters, precision=precision) for precision in (None, "ieee")]
    for out, precision in zip(found, (None, "ieee"), strict=True):
        assert torch.equal(out, update(x.bfloat16(), "outgoing", mask, *parameters, precision=precision))
    assert not torch.equal(*found)


@pytest.mark.gpu
@pytest.mark.parametrize("allowed", [False, True])
def test_precision_on_the_gpu(allowed, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
    arguments = draw("cuda", 64, 128, 64)
    errors = {precision: error(*arguments, precision=precision) for precision in (None, "ieee", "tf32", "bfloat16")}
    assert errors["ieee"] < 1e-5 < errors["tf32"] < 2e-3 < errors["bfloat16"] < 2e-2
    assert errors[None] == errors["tf32" if allowed else "ieee"]
    assert torch.backends.cuda.matmul.allow_tf32 == allowed


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="it has one setting for all backends")
def test_a_precision_leaves_torchs_settings_alone(kernel_device):
    matmul = torch.backends.cuda.matmul
    own, general = matmul.fp32_precision, torch.backends.fp32_precision
    matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"  # the first follows the second
    try:
        assert error(*draw(kernel_device, 5, 8, 6), precision="ieee") < 1e-5
        torch.backends.fp32_precision = "ieee"
        assert matmul.fp32_precision != "tf32"
    finally:
        matmul.fp32_precision, torch.backends.fp32_precision = own, general


def test_nan_stays_in_its_example(kernel_device):
    x, mask, parameters = draw(kernel_device, 3, 64, 64, torch.bfloat16, leading=(2,))
    x[0, 0, 1, 0] = torch.nan
    expected = baseline(x.float(), "outgoing", mask, *parameters).isnan()
    assert torch.equal(update(x, "outgoing", mask, *parameters).isnan(), expected)


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    """An op keeps the limits that it first saw, so the built-in one must not see a test's."""
    return shutil.copytree(BUILTIN_DIR / NAME, tmp_path_factory.mktemp("fused") / NAME)


@pytest.fixture
def check_fused(kernel_device, copy, monkeypatch):
    """Holds a case to the formula on the fused kernels, with an emulator that has a Hopper GPU's shared memory."""
    monkeypatch.setattr(Emulator, "limits", HOPPER)
    variants, bind = set(), Device.launcher
    monkeypatch.setattr(
        Device, "launcher", lambda self, unit, *rest: (variants.add(unit.variant), bind(self, unit, *rest))[1]
    )

    def check(x, mask, hidden, checks=("forward", "backward"), frozen=False, incoming=0):
        shapes = parameter_shapes(x.shape[-1], hidden)
        parameters = [
            Drawn(s, torch.float32, scale=s[-1] ** (0.5 - len(s) / 2), requires_grad=not frozen) for s in shapes
        ]
        for name in checks:
            case = Case((x, mask, *parameters), (incoming, 1e-5, 3), "transposed")
            RUN[name].run_case(open_folder(copy), "cuda" if kernel_device == "cuda" else "emulator", case)
        assert {variant.split("_")[-3] for variant in variants} == {"forward", "backward"} & set(checks)

    yield check
    assert not any("staged" in variant for variant in variants)


def test_fused_with_more_tiles_than_warpgroups_and_scratch(check_fused, monkeypatch):
    monkeypatch.setattr(fused, "MOST_SCRATCH_TILES", 5)
    x, mask = Drawn((2, 9, 9, 64), torch.bfloat16, "transposed"), Drawn((9, 9), torch.float32, low=0, high=1)
    check_fused(x, mask, 128, ("forward", "backward", "memory", "races"))


def test_fused_from_fp32_with_frozen_parameters(check_fused):
    x, mask = Drawn((3, 3, 128), torch.float32, "misaligned"), Drawn((3, 3), torch.bool, low=0, high=1)
    check_fused(x, mask, 64, frozen=True, incoming=1)


def test_fused_with_slices_of_the_weights(check_fused):
    x, mask = Drawn((2, 9, 9, 256), torch.bfloat16), Drawn((9, 9), torch.float32, low=0, high=1)
    check_fused(x, mask, 256, ("forward",))


@pytest.mark.parametrize("limits", [HOPPER, Limits(80, 1, 163 * 1024), CONSUMER, Limits(100, 1, 227 * 1024)])
def test_the_usual_widths_are_fused_on_every_gpu(limits):
    for width, hidden in itertools.product((64, 128), repeat=2):
        for direction, tf32 in (("forward", False), ("backward", False), ("forward", True)):
            assert forms.form_for(direction, width, hidden, limits, tf32), (direction, width, hidden, tf32)


def test_the_widest_are_fused_on_hopper():
    assert all(forms.form_for("forward", width, hidden, HOPPER) for width in forms.WIDTHS for hidden in forms.WIDTHS)
    assert forms.form_for("backward", 256, 256, HOPPER)


def test_nearly_closed_gates_keep_their_precision(kernel_device):
    """The norm after the product scales them up again."""
    x, mask, parameters = draw(kernel_device, 9, 64, 64, torch.bfloat16)
    parameters[5] -= 6
    assert error(x, mask, parameters) < 0.012


@pytest.mark.gpu
@pytest.mark.parametrize("posed", [HOPPER, CONSUMER, Limits(100, 1, 227 * 1024)])
@pytest.mark.parametrize(
    ("width", "hidden", "dtype"),
    [
        (128, 128, torch.bfloat16),
        (128, 128, torch.float16),
        (64, 128, torch.bfloat16),
        (128, 64, torch.float32),
        (256, 256, torch.bfloat16),
        (256, 128, torch.float16),
        (64, 256, torch.float32),
    ],
)
def test_fused_on_many_tiles(posed, width, hidden, dtype, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    form_for = forms.form_for
    monkeypatch.setattr(forms, "form_for", lambda *call: form_for(*call[:3], posed, *call[4:]))
    with opkit.debug():  # a replay would keep another test's form
        assert error(*draw("cuda", 203, width, hidden, dtype, leading=(2,)), "incoming", precision="bfloat16") < 0.012


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "width"), [(3000, 128), (4100, 128), (2900, 256)])
def test_sampled_entries_of_a_long_sequence(tokens, width, claim_gpu_memory):
    """The last two have over 2^31 values."""
    claim_gpu_memory(9 * 2 * tokens**2 * width)
    x, mask, parameters = draw("cuda", tokens, width, width, torch.bfloat16)
    picked = torch.tensor([0, 1234, tokens - 3, tokens - 2], device="cuda")
    found = update(x, "outgoing", mask, *parameters)[picked][:, picked]
    x, mask = x[picked].float(), mask[picked]
    torch.cuda.empty_cache()

    norm_in, p_in, g_in, norm_out, p_out, g_out = zip(parameters[::2], parameters[1::2], strict=True)
    linear, norm = torch.nn.functional.linear, torch.nn.functional.layer_norm
    y = norm(x, (width,), *norm_in)
    t = torch.einsum("ikd,jkd->ijd", *(mask[..., None] * linear(y, *g_in).sigmoid() * linear(y, *p_in)).chunk(2, -1))
    expected = linear(norm(t, (width,), *norm_out), *p_out) * linear(y[:, picked], *g_out).sigmoid()
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("changed", "error_type", "message"),
    [
        ({"x": torch.ones(5, 4, 8)}, InputError, r'x has the shape \(5, 4, 8\), but its layout is "... N N C"'),
        ({"mask": torch.ones(5)}, InputError, r"mask has the shape \(5,\).*must end in \(5, 5\)"),
        ({"mask": torch.ones(2, 5, 5)}, InputError, r"mask has the shape \(2, 5, 5\)"),
        ({"p_in_weight": torch.ones(6, 8)}, InputError, r"p_in_weight has the shape \(6, 8\).*must be \(12, 8\)"),
        ({"norm_out_bias": torch.ones(8)}, InputError, "norm_out_bias"),
        ({"g_out_weight": None}, InputTypeError, "g_out_weight must be a tensor"),
        ({"direction": "up"}, InputError, 'direction=.up. is not one of "outgoing", "incoming"'),
        ({"precision": "fp8"}, InputError, "precision=.fp8. is not one of None"),
    ],
)
def test_bad_input_is_named(changed, error_type, message):
    x, _, parameters = draw("cpu")
    weights = dict(zip(list(open_folder(NAME).op.tensors)[2:], parameters, strict=True))
    with pytest.raises(error_type, match=message):
        update(**{"x": x, **weights, **changed})
