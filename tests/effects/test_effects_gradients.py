"""Constants, ops with no gradient, surrogates, dtypes, flags and numbers, under torch's transforms."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close

import opkit
from opkit.core.declare.dtypes import stored_as
from opkit.errors import FolderError, InputError, InputTypeError, UsageError
from tests.effects.samples import write_op
from tests.transforms import TRANSFORMS, inputs


def masked_arguments(x, gain=1.5):
    count = torch.arange(x.shape[-1], dtype=torch.int32, device=x.device) * 1001
    return torch.arange(x.shape[-1], device=x.device) % 2 == 0, x.new_ones(()), count, gain


def plain_masked(x, keep, shift, count, gain, twice):
    return torch.where(keep, (x + shift).sin() * gain, count) * (1 + twice)


def plain_rounding(x, w):
    """Its derivative by x is w cos(x), and that by w is round(x), whose own slope is 0."""
    return x.round() * w + (x.sin() - x.sin().detach()) * w.detach()


@pytest.mark.parametrize("name", TRANSFORMS)
def test_constants_under_each_transform(name, sample):
    def through(function):
        return TRANSFORMS[name](lambda x, w: function(x * w, *masked_arguments(w), True), *inputs("cpu"))

    assert_close(through(sample("masked")), through(plain_masked))


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "forward_over_backward"])
def test_a_surrogate_is_the_definition_under_each_transform(name, sample):
    def rounding(x, w):
        return sample("rounding")(x * w, torch.ones((), dtype=x.dtype))

    def plain(x, w):
        return plain_rounding(x * w, torch.ones((), dtype=x.dtype))

    assert_close(TRANSFORMS[name](rounding, *inputs("cpu")), TRANSFORMS[name](plain, *inputs("cpu")))


@pytest.mark.parametrize("name", ["backward2", "grad", "jvp"])
def test_a_surrogate_on_kernels(name, sample, kernel_device):
    found = TRANSFORMS[name](sample("rounding"), *inputs(kernel_device))
    with opkit.backend("reference"):
        assert_close(found, TRANSFORMS[name](sample("rounding"), *inputs(kernel_device)))


def test_a_surrogate_refuses_what_would_lose_a_tangent(sample):
    with pytest.raises(UsageError, match=r"rounding has a surrogate gradient.*torch\.func\.jvp"):
        TRANSFORMS["forward_over_backward"](sample("rounding"), *inputs("cpu"))


@pytest.mark.parametrize("name", ["backward", "grad", "jvp"])
def test_a_compiled_surrogate(name, sample):
    rounding = sample("rounding")
    if name == "backward":
        found = TRANSFORMS[name](torch.compile(rounding, fullgraph=True, backend="aot_eager"), *inputs("cpu"))
    else:
        found = torch.compile(TRANSFORMS[name], fullgraph=True, backend="aot_eager")(rounding, *inputs("cpu"))
    assert_close(found, TRANSFORMS[name](plain_rounding, *inputs("cpu")))


def test_a_constant_that_requires_a_gradient_is_named(sample):
    x, masked = torch.ones(4), sample("masked")
    keep, _, count, gain = masked_arguments(x)
    calls = [
        lambda: masked(x, keep, x.clone().requires_grad_(), count, gain, True),
        lambda: torch.func.grad(lambda shift: masked(x, keep, shift, count, gain, True).sum())(x),
        lambda: torch.func.jvp(lambda shift: masked(x, keep, shift, count, gain, True), (x,), (x,)),
    ]
    for call in calls:
        with pytest.raises(InputError, match=r"shift is a constant.*shift\.detach"):
            call()
    with torch.no_grad():
        assert not calls[0]().requires_grad


def test_an_op_with_no_differentiable_output_takes_any_input(sample, device):
    x = torch.ones(3, device=device, requires_grad=True)
    y = sample("inferred")(x)
    assert not y.requires_grad
    assert_close(y, x.tanh())
    assert_close(torch.func.grad(lambda x: (sample("inferred")(x) * x).sum())(x), y)
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(sample("inferred")(forward_ad.make_dual(y, y))).tangent is None


def test_a_number_may_be_a_tensor_of_any_real_dtype(sample, device):
    x = torch.linspace(-1, 1, 4, device=device).bfloat16()
    keep, shift, count, _ = masked_arguments(x)
    expected = plain_masked(x.float(), keep, shift, count, 3, False).bfloat16()
    for gain in (3, 3.0, torch.tensor(3), torch.tensor(3.0, device=device), torch.tensor(3.0).half()):
        assert_close(sample("masked")(x, keep, shift, count, gain, False), expected)


def test_vmap_over_a_number(sample):
    x, gains = torch.ones(4), torch.tensor([1.0, 2.0])
    found = torch.vmap(lambda gain: sample("masked")(x, *masked_arguments(x, gain), False))(gains)
    assert_close(found, plain_masked(x, *masked_arguments(x, gains[:, None]), False))


@pytest.mark.parametrize(
    ("position", "value", "error", "message"),
    [
        (1, torch.ones(4), InputTypeError, "keep has the unsupported dtype torch.float32; use bool"),
        (4, torch.ones(1), InputError, r"gain must be a number or 0-d, but has the shape \(1,\)"),
        (4, 5.0, InputError, "gain=5.0 is out of range"),
        (4, "1", InputTypeError, "gain must be a number, not str"),
        (5, 1, InputTypeError, "twice must be True or False, not int"),
    ],
)
def test_a_bad_argument_is_named(sample, position, value, error, message):
    arguments = [torch.ones(4), *masked_arguments(torch.ones(4)), True]
    arguments[position] = value
    with pytest.raises(error, match=message):
        sample("masked")(*arguments)


def test_stored_values_round_to_even_and_saturate():
    values = torch.tensor([0.5, 1.5, -2.5, 300.0, -torch.inf, torch.nan, 1e30])
    assert stored_as(values, torch.int8).tolist() == [0, 2, -2, 127, -128, 0, 127]
    assert stored_as(values, torch.int64).tolist() == [0, 2, -2, 300, -(2**63), 0, 2**63 - 1]
    assert stored_as(values[[3, 4, 6]], torch.float8_e4m3fn).float().tolist() == [288, -448, 448]


@pytest.mark.parametrize("backend", ["emulator:80", "emulator:90", pytest.param("auto", marks=pytest.mark.gpu)])
def test_every_bf16_value_is_stored_as_the_formula_stores_it(sample, backend):
    """Older GPUs convert to fp8 in software."""
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16).view(-1, 256)
    small = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    with opkit.backend(backend):
        found = sample("packed")(*(t.cuda() if backend == "auto" else t for t in (x, small)))
    for ours, theirs in zip(found, sample("packed")(x, small), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours.cpu().double(), theirs.double(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("masked", '["shift"]', '["sift"]', "constants must be a list of some of"),
        ("masked", '["shift"]', '"shift"', "constants must be a list of some of"),
        ("masked", "torch.int32", "torch.complex64", "count needs one dtype"),
        ("averaged", '["mean"]', '["rate"]', "mutates names rate, which must be a plain tensor"),
        ("averaged", "mutates=", 'autocast="lower", mutates=', "can have no autocast"),
        ("packed", 'element(dtype="real")', "uniform()", "only an input can be random"),
        ("packed", '"real"', 'dtype_by("kind", {1: torch.int8})', "a dtype for each option"),
        ("noisy_rows", "row(uniform())", "row(uniform(), broadcasts=True)", "must be a whole row"),
        ("centered", '"seen": per_row()', '"seen": column()', "can neither be mutated"),
    ],
)
def test_a_wrong_declaration_is_explained(tmp_path, edit, name, old, new, message):
    edit((folder := write_op(tmp_path, name)) / "mod.py", old, new)
    with pytest.raises(FolderError, match=message):
        opkit.load(folder)


@pytest.mark.parametrize(
    ("options", "written", "needed"), [("outputs=['y']", "derivative", "backward"), ("", "backward", "derivative")]
)
def test_a_gradient_under_the_other_name_is_not_replaced_by_a_derived_one(tmp_path, options, written, needed):
    (folder := tmp_path / "floored").mkdir()
    (folder / "mod.py").write_text(
        "from opkit.core import Elementwise, reals\n"
        f"floored = _op = Elementwise(__file__, {{'x': reals()}}, surrogate=True, {options})\n"
    )
    (folder / "cpu_kernel.py").write_text(f"def forward(x):\n    return x.floor()\ndef {written}(x):\n    return 1\n")
    with pytest.raises(FolderError, match=f"defines `{written}`, but this op needs `{needed}`"):
        opkit.load(folder)


def test_a_compiled_call_holds_a_changing_number_to_its_range(sample):
    averaged, counter = sample("averaged"), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    step, mean = torch.compile(lambda mean, rate: averaged(mean, torch.ones(1), rate), backend=counter), torch.zeros(1)
    for rate in (0.5, 0.25, 0.75, 0.125, 0.375):
        step(mean, rate)
    assert counter.frame_count <= 3 and mean.item() == 1 - 0.5 * 0.75 * 0.25 * 0.875 * 0.625
    with pytest.raises(InputError, match="out of range"):
        step(mean, -1.0)
