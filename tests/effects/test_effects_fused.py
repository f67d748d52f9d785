"""Effects that a fused function's own operations declare."""

import pytest
import torch
from torch.testing import assert_close

import opkit
from opkit.core.generate.functions import new_op_from
from opkit.errors import FormulaError, InputError
from opkit.testing import check


@opkit.fuse
def fake_quantize(x, scale):
    step = scale.detach()
    q = (x / step).round().clamp(-127, 127)
    return x + (q * step - x).detach(), q.to(torch.int8), (q * step).detach()


@opkit.fuse
def dropout(x, bias, p=0.5):
    return torch.where(torch.rand_like(x) >= p, x / (1 - p), 0) + bias


@opkit.fuse
def gumbel_softmax(x, dtype=torch.float32):
    return (x - (-(torch.rand_like(x) + 1e-9).log()).log()).softmax(-1).to(dtype)


def test_detach_makes_constants_and_a_straight_through_gradient(device):
    x, scale = torch.tensor([0.26, 99.0], device=device).requires_grad_(), torch.tensor(0.25).requires_grad_()
    found = fake_quantize(x, scale)
    assert_close(found, fake_quantize.__wrapped__(x, scale))
    assert [t.requires_grad for t in found] == [True, False, False]
    found[0].sum().backward()
    assert x.grad.tolist() == [1, 1] and scale.grad is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.bool])
def test_a_cast_of_a_result_is_torch_s(dtype):
    cast = opkit.fuse(lambda x, dtype: ((x * 3).to(dtype), (x > 0).to(dtype), x > 1))
    x = torch.tensor([-0.5, 0.0, 1.25], dtype=torch.float16)
    assert_close(cast(x, dtype), cast.__wrapped__(x, dtype))


def test_rand_like_has_the_shape_of_its_argument(device):
    x = torch.ones(200, device=device, requires_grad=True)
    y = dropout(x, torch.zeros(2, 1, device=device))
    assert torch.equal(*y) and set(y[0].tolist()) == {0, 2}
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y[0])


def test_a_row_wise_function_draws_and_casts():
    logits = torch.tensor([0.2, 0.8]).log().bfloat16().expand(4000, 2)
    y = torch.compile(gumbel_softmax, fullgraph=True, backend="aot_eager")(logits)
    assert y.dtype == torch.float32 and abs(y.argmax(-1).float().mean() - 0.8) < 0.03
    with pytest.raises(InputError, match="random numbers must have the whole shape"):
        opkit.fuse(lambda x, w: (x * torch.rand_like(w)).sum(-1))(torch.ones(2, 3), torch.ones(3))


def test_a_variant_with_a_mask_can_be_checked(tmp_path):
    chosen = opkit.fuse(lambda x, mask: torch.where(mask, x, -x))
    chosen(torch.ones(2), torch.tensor([True, False]))
    folder = new_op_from(chosen, "chosen", tmp_path, *chosen.variants)
    assert opkit.load(folder)(torch.ones(2), torch.tensor([1.0, 0.0])).tolist() == [1, -1]


def test_a_cast_that_is_used_further_is_refused():
    with pytest.raises(FormulaError, match="casts to a fixed dtype, which only a result may"):
        opkit.fuse(lambda x: x.half() + 1)(torch.ones(1))


@pytest.mark.slow
def test_they_pass_their_checks():
    report = check(fake_quantize, dropout, gumbel_softmax, backends=["reference"], jobs=1)
    assert not [str(result) for op in report.ops for result in op.results if result.status == "failed"]
    skipped = [{result.check for result in op.results if result.status == "skipped"} - {"own"} for op in report.ops]
    assert skipped[0] == {"derivative", "differences"} and not skipped[-1]
