import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opkit
from opkit.errors import InputError, InputTypeError, UsageError

SCALE = 2.0


@opkit.fuse
def snake(x, alpha=1.0):
    return x + torch.sin(alpha * x) ** 2 / alpha


@opkit.fuse
def geglu(gate, up):
    return F.gelu(gate) * up


@opkit.fuse
def adaptive_norm(x, scale, shift, eps=1e-6):
    return F.layer_norm(x, x.shape[-1:], eps=eps) * (1 + scale) + shift


@opkit.fuse
def focal_loss(logit, target, alpha=0.25, gamma=2.0):
    p = logit.sigmoid()
    missed = 1 - (p * target + (1 - p) * (1 - target))
    loss = F.binary_cross_entropy_with_logits(logit, target, reduction="none")
    return (alpha * target + (1 - alpha) * (1 - target)) * missed**gamma * loss


@opkit.fuse
def radial_basis(distance, frequency, cutoff=0.8):
    d = distance / cutoff
    envelope = torch.where(d < 1, 1 - 28 * d**6 + 48 * d**7 - 21 * d**8, 0)
    return (2 / cutoff) ** 0.5 * torch.sin(math.pi * frequency * d) / distance * envelope


@opkit.fuse
def spread(a, b):
    mixed = a * b
    return mixed.softmax(-1), mixed.sum(-1), a.sum(-1, keepdim=True) / b.shape[-1]


def plain(x):
    return x.exp()


FIVE = [
    (snake, [(3, 4, 5), (4, 1)]),
    (geglu, [(3, 8), (3, 8)]),
    (adaptive_norm, [(2, 3, 8), (2, 1, 8), (8,)]),
    (focal_loss, [(3, 8), (3, 8)]),
    (radial_basis, [(7, 1), (8,)]),
]


def drawn(shapes, device="cpu", dtype=torch.float32):
    return [(torch.rand(shape, dtype=dtype, device=device) * 0.9 + 0.1).requires_grad_() for shape in shapes]


def with_gradients(function, tensors, *others):
    results = function(*tensors, *others)
    results = results if isinstance(results, tuple) else (results,)
    seeds = [torch.arange(t.numel(), device=t.device).view(t.shape).cos().to(t.dtype) for t in results]
    return *results, *torch.autograd.grad(results, tensors, seeds)


def assert_as_in_torch(fused, tensors, *others, through=None):
    exact = [t.detach().double().requires_grad_() for t in tensors]
    expected = [t.to(tensors[0].dtype) for t in with_gradients(fused.__wrapped__, exact, *others)]
    assert_close(with_gradients(through or fused, tensors, *others), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(("fused", "shapes"), FIVE)
def test_five_formulas(fused, shapes, device):
    dtype = torch.float64 if fused is radial_basis else torch.float32  # its envelope cancels, in torch too
    assert_as_in_torch(fused, drawn(shapes, device, dtype))


@pytest.mark.parametrize(
    "shapes",
    [[(3, 4), other] for other in ((3, 4), (4,), (3, 1), (1, 4), ())]
    + [[(4,), (4,)], [(4,), ()], [(3, 1), (3, 1)], [(2, 1, 4), (3, 1)], [(3, 1), (4,)], [(0, 4), (4,)], [(3, 0), (0,)]],
)
def test_roles_follow_from_shapes(shapes):
    @opkit.fuse
    def formula(a, b):
        return (a * b).softmax(-1) * a.sum(-1, keepdim=True) + b, (a + b).sum(-1)

    assert_as_in_torch(formula, drawn(shapes))
    if shapes[1]:
        assert_as_in_torch(formula, drawn(shapes[::-1]))


def test_several_results_along_rows(device):
    assert_as_in_torch(spread, drawn([(3, 1), (4,)], device))


@pytest.mark.parametrize("shapes", [[(), ()], [(0,), ()], [(2, 0), (2, 1)], [(), (3,)]])
def test_empty_and_0d_tensors(shapes, device):
    assert_as_in_torch(geglu, drawn(shapes, device))


def test_several_results_have_the_broadcast_shape():
    x, y = drawn([(3, 4), (4,)])
    assert_close(opkit.fuse(lambda x, y: (x * y, y.exp(), x))(x, y), (x * y, y.exp().expand(3, 4), x))
    assert_close(opkit.fuse(lambda x: (x + 1,))(x), (x + 1,))
    assert_close(opkit.fuse(lambda x, y: (x + 1, y.sum(-1)))(x, y), (x + 1, y.sum().expand(3)))


@pytest.mark.parametrize("fused", [geglu, opkit.fuse(lambda a, b: (a * b).softmax(-1))])
@pytest.mark.parametrize(
    ("first", "second", "shape"),
    [
        (torch.bfloat16, torch.bfloat16, (4,)),
        (torch.bfloat16, torch.float32, (4,)),
        (torch.float32, torch.float16, (3, 4)),
        (torch.bfloat16, torch.float16, (3, 1)),
        (torch.float32, torch.float64, (3, 4)),
        (torch.float64, torch.bfloat16, (4,)),
        (torch.float16, torch.float64, ()),
    ],
)
def test_dtypes_promote_as_in_torch(fused, first, second, shape):
    tensors = [*drawn([(3, 4)], dtype=first), *drawn([shape], dtype=second)]
    found, expected = with_gradients(fused, tensors), with_gradients(fused.__wrapped__, tensors)
    assert_close(found, expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("shape", [(3, 4), (4,), (3, 1)])
def test_masks(shape):
    @opkit.fuse
    def masked_softmax(x, mask):
        return x.masked_fill(~mask, -9.0).softmax(-1) * mask

    @opkit.fuse
    def masked(x, mask):
        return torch.where(mask, x, 2 * x) + (mask + mask)

    for fused in (masked_softmax, masked):
        assert_as_in_torch(fused, drawn([(3, 4)]), torch.rand(shape) > 0.5)
        assert fused(torch.ones(3, 4, dtype=torch.bfloat16), torch.rand(shape) > 0.5).dtype == torch.bfloat16


def test_a_residual_gets_the_incoming_gradient_itself(device):
    x, scale, shift = (torch.randn(3, 8, device=device, requires_grad=True) for _ in range(3))
    grad = torch.randn(3, 8, device=device)
    assert torch.autograd.grad(adaptive_norm(x, scale, shift), (x, shift), grad)[1].data_ptr() == grad.data_ptr()
    narrow = shift[:1].detach().requires_grad_()
    assert_close(torch.autograd.grad(adaptive_norm(x, scale, narrow), narrow, grad)[0], grad.sum(0, keepdim=True))


def test_only_a_forgiving_division_is_shortened():
    assert "stored_quotient(x, y)" in opkit.fuse(lambda x, y: x / y + 1).source
    assert "floor(x / y)" in opkit.fuse(lambda x, y: (x / y).floor()).source


def test_short_waves_round_as_the_exact_ones(kernel_device):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)  # every value
    found = opkit.fuse(lambda x: (x.sin(), x.cos()))(x.to(kernel_device))
    assert_close(
        [t.cpu() for t in found],
        [x.double().sin().bfloat16(), x.double().cos().bfloat16()],
        rtol=0,
        atol=0,
        equal_nan=True,
    )


def test_numbers_build_no_new_kernel():
    fused, (x,) = opkit.fuse(snake.__wrapped__), drawn([(5,)])
    for alpha in (1, 0.3, -7.0):
        assert_as_in_torch(fused, [x], alpha)
    assert_close(fused(alpha=1.0, x=x), fused(x))
    assert len(fused.variants) == 1
    assert "T alpha" in fused.source


def test_none_bool_and_string_choose_a_formula():
    @opkit.fuse
    def formula(x, bias=None, kind="none", negate=False, *, scale=2):
        y = F.gelu(x if bias is None else x + bias, approximate=kind) * scale
        return -y if negate else y

    x, bias = drawn([(3, 4), (4,)])
    for others in ((), (None, "tanh"), (bias, "tanh", True), (0.5, "none", False)):
        assert_close(formula(x, *others, scale=3), formula.__wrapped__(x, *others, scale=3))
    assert len(formula.variants) == 4


def test_names_that_cxx_and_the_families_reserve():
    @opkit.fuse
    def formula(y, row, width, grad_y, int, e=2.0):
        pow = T = y * row
        return (pow * width + T * grad_y * int).sum(-1) * e

    assert_as_in_torch(formula, drawn([(3, 4)] * 5))


def test_no_grad_writes_to_temporaries_and_nested_formulas():
    @opkit.fuse
    def formula(x, n=2.0):
        with torch.no_grad():
            size = x.abs() + 1
        y = same = x + size
        y += 1
        n *= 2
        return snake(same, n) * size

    with torch.no_grad():  # the caller's mode must not reach the trace
        formula(torch.ones(1))
    assert_as_in_torch(formula, drawn([(5,)]))


def test_a_global_that_changes_later_moves_neither_value_nor_gradient(monkeypatch):
    fused, tensors = opkit.fuse(lambda x: x * SCALE), drawn([(3,)])
    before = with_gradients(fused, tensors)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_close(with_gradients(fused, tensors), before)


def test_bad_arguments():
    x = torch.ones(3, 4)
    for call, error, text in (
        (lambda: opkit.fuse(torch.nn.ReLU()), UsageError, "takes a function"),
        (lambda: opkit.fuse(lambda *x: x), UsageError, "must name each argument"),
        (lambda: snake(1.0), InputTypeError, "must be a tensor"),
        (lambda: snake(x, [1]), InputTypeError, "not list"),
        (lambda: snake(x.long()), InputTypeError, "int64"),
        (lambda: spread(x, x.long()), InputTypeError, "int64"),
        (lambda: spread(x.long(), x), InputTypeError, "int64"),
        (lambda: snake(x > 0), InputTypeError, "floating"),
        (lambda: snake(x, beta=1), TypeError, "beta"),
        (lambda: geglu(x, x.T), InputError, "broadcast"),
        (lambda: spread(x, x.T), InputError, "broadcast"),
        (lambda: spread(x[0, 0], x[0, 0]), InputError, "at least one axis"),
    ):
        with pytest.raises(error, match=text):
            call()


def test_pickle_and_deepcopy():
    x = torch.randn(4)
    assert pickle.loads(pickle.dumps(snake)) is snake
    assert_close(pickle.loads(pickle.dumps(opkit.fuse(plain)))(x), x.exp())
    for fused in (snake, opkit.fuse(plain), opkit.fuse(lambda x: x + 1)):
        assert_close(copy.deepcopy([fused])[0](x), fused(x))


@pytest.mark.parametrize(("fused", "shapes"), [FIVE[0], (spread, [(3, 4), (4,)])])
def test_compile_as_the_first_call_export_and_vmap(fused, shapes):
    fresh, tensors = opkit.fuse(fused.__wrapped__), drawn(shapes)
    torch.compiler.reset()
    compiled = torch.compile(lambda *given: fresh(*given), fullgraph=True, backend="aot_eager")
    assert_as_in_torch(fused, tensors, through=compiled)
    assert_as_in_torch(fused, drawn([(*shape[:-1], 6) for shape in shapes]), through=compiled)

    class Model(torch.nn.Module):
        def forward(self, *given):
            return unused(*given)

    unused = opkit.fuse(fused.__wrapped__)
    assert_close(torch.export.export(Model(), tuple(tensors)).module()(*tensors), fused.__wrapped__(*tensors))
    batch, axes = torch.stack([tensors[0], tensors[0] + 1]), (0, *[None] * (len(shapes) - 1))
    found, expected = (
        torch.vmap(f, axes)(batch, *tensors[1:]) for f in (opkit.fuse(fused.__wrapped__), fused.__wrapped__)
    )
    assert_close(found, expected)


def test_compile_the_fused_function_itself_with_changing_numbers():
    torch.compiler.reset()
    compiled = torch.compile(opkit.fuse(snake.__wrapped__), fullgraph=True, backend="aot_eager")
    for alpha in (1.5, 2.5, 3.5):
        assert_as_in_torch(snake, drawn([(5,)]), alpha, through=compiled)
