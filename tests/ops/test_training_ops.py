"""The training ops against torch's own."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import opkit
from opkit.cli import main
from opkit.core.discovery import BUILTIN_DIR, open_folder
from opkit.errors import InputError
from opkit.optim import AdamW
from opkit.testing.run import folder_of


def with_gradient(function, x, *others, **options):
    y = function(x := x.detach().requires_grad_(), *others, **options)
    return y, torch.autograd.grad(y, x, torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(y.dtype))[0]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("shape", "smoothing"), [((5,), 0.0), ((6, 5), 0.0), ((6, 5), 0.2), ((2, 5, 3, 2), 0.0)])
def test_cross_entropy(device, shape, smoothing, reduction):
    x = torch.randn(shape, device=device)
    target = torch.randint(5, (shape[0], *shape[2:]) if len(shape) > 1 else (), device=device)
    options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": smoothing}
    found, expected = (with_gradient(f, x, target, **options) for f in (opkit.cross_entropy, F.cross_entropy))
    assert_close(found, expected, equal_nan=True)


def test_the_loss_of_16_bit_logits_is_fp32_and_its_gradient_is_all_that_is_large(kernel_device):
    x, target = torch.randn(8, 999, device=kernel_device).bfloat16(), torch.arange(8, device=kernel_device)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss, gradient = with_gradient(opkit.cross_entropy, x, target)
    made = [max(event.self_cpu_memory_usage, event.self_device_memory_usage) for event in profile.events()]
    assert len([size for size in made if size >= x.nbytes]) == 1
    expected = with_gradient(F.cross_entropy, x.float(), target)
    assert_close((loss, gradient), (expected[0], expected[1].bfloat16()))


@pytest.mark.parametrize("bad", [-1, 3, 2**40])
def test_a_target_outside_the_classes(kernel_device, bad):
    x, target = torch.zeros(2, 3, device=kernel_device), torch.tensor([0, bad], device=kernel_device)
    loss, gradient = with_gradient(opkit.cross_entropy, x, target, reduction="none")
    assert loss.isnan().tolist() == gradient.isnan().all(1).tolist() == [False, True]
    with opkit.backend("reference"), pytest.raises(InputError, match=f"the target {bad} is outside the 3 classes"):
        opkit.cross_entropy(x.cpu(), target.cpu())


def turned_as_complex(x, cos, sin, interleaved):
    width = 2 * cos.shape[-1]
    a, b = (x[..., :width:2], x[..., 1:width:2]) if interleaved else x[..., :width].chunk(2, -1)
    turned = torch.view_as_real(torch.complex(a, b) * torch.complex(cos, sin))
    return torch.cat(((turned if interleaved else turned.transpose(-1, -2)).flatten(-2), x[..., width:]), -1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("shape", "half"), [((5, 16), 8), ((2, 3, 5, 24), 8), ((2, 2, 3, 5, 7), 3)])
def test_rope(device, shape, half, interleaved):
    x, angles = torch.randn(shape, device=device), torch.randn(5, half, device=device)
    x = x.transpose(0, -2).contiguous().transpose(0, -2)
    found, expected = (
        with_gradient(f, x, angles.cos(), angles.sin(), interleaved) for f in (opkit.rope, turned_as_complex)
    )
    assert_close(found, expected)


@pytest.mark.parametrize(
    ("cos", "sin", "message"),
    [((5, 8), (5, 8), "at most half as wide"), ((5, 4), (5, 2), "of one size"), ((4, 4), (5, 4), "must broadcast to")],
)
def test_rope_names_a_wrong_table(cos, sin, message):
    with pytest.raises(InputError, match=message):
        opkit.rope(torch.ones(5, 8), torch.ones(cos), torch.ones(sin))


def test_dropout_add_has_the_distribution_of_dropout(device):
    x, residual = torch.full((20000,), 3.0, device=device), torch.ones(20000, device=device)
    y = opkit.dropout_add(x, residual, 0.25)
    assert set(y.tolist()) == {1.0, 5.0} and abs((y == 1).float().mean() - 0.25) < 0.01
    assert torch.equal(opkit.dropout_add(x, residual, 0.25, training=False), x + residual)
    assert torch.equal(opkit.dropout_add(x * torch.inf, residual, 1.0), residual)
    gradient = torch.ones_like(x)
    y = opkit.dropout_add(x.requires_grad_(), residual.requires_grad_())
    assert torch.autograd.grad(y, residual, gradient)[0].data_ptr() == gradient.data_ptr()


@pytest.mark.parametrize(("dtype", "most"), [(torch.int8, 127), (torch.float8_e4m3fn, 448)])
def test_quantize(device, dtype, most):
    x = torch.randn(3, 5, 40, device=device).bfloat16().requires_grad_()
    (q, scale), exact = opkit.quantize(x, dtype), x.detach().float().cpu()
    assert (
        torch.equal(scale.cpu(), exact.abs().amax(-1, keepdim=True) / torch.tensor([most])) and not scale.requires_grad
    )
    ratio = exact / scale.cpu()
    assert q.dtype == dtype and torch.equal(
        q.cpu().float(), (ratio.round() if most == 127 else ratio).to(dtype).float()
    )


def stepped(optimizer, steps):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        for index, param in enumerate(params):
            param.grad = None if (step, index) == (1, 0) else (param.detach() * (step + 1)).sin()
        optimizer.step()
    return params


def optimizer_of(kind, device, **options):
    torch.manual_seed(0)
    first, *others = (torch.randn(shape, device=device, requires_grad=True) for shape in [(3,), (), (40, 30), (0,)])
    return kind([{"params": [first, others[0]]}, {"params": others[1:], "lr": 0.01}], 0.1, weight_decay=0.1, **options)


@pytest.mark.parametrize("kinds", [(torch.optim.AdamW, AdamW), (AdamW, torch.optim.AdamW)])
def test_adamw_steps_as_torch_s_and_each_goes_on_from_the_other(device, kinds):
    first, second = (optimizer_of(kind, device) for kind in kinds)
    with torch.no_grad():
        for theirs, ours in zip(stepped(first, range(3)), stepped(second, ()), strict=True):
            ours.copy_(theirs)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_close(stepped(second, range(3, 6)), stepped(optimizer_of(torch.optim.AdamW, device), range(6)))


def test_adamw_refuses_a_state_that_it_would_misread():
    ours = optimizer_of(AdamW, "cpu")
    with pytest.raises(InputError, match="amsgrad=True is not supported"):
        ours.load_state_dict(optimizer_of(torch.optim.AdamW, "cpu", amsgrad=True).state_dict())
    with pytest.raises(InputError, match="this group is of Adam"):
        ours.load_state_dict(optimizer_of(torch.optim.Adam, "cpu").state_dict())


@pytest.mark.gpu
def test_a_graph_replays_a_schedule():
    ours, theirs = ([[torch.ones(5, device="cuda")] for _ in range(4)] for _ in range(2))
    step, lr, graph = torch.ones((), device="cuda"), torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    opkit.adamw_step(*copy.deepcopy(ours), step, lr)
    with torch.cuda.graph(graph):
        opkit.adamw_step(*ours, step, lr)
    for number in (1, 2):
        step.fill_(number), lr.fill_(0.1 / number), graph.replay()
        opkit.adamw_step(*theirs, number, 0.1 / number)
    assert_close(ours, theirs)


def test_a_user_s_op_keeps_the_name_of_a_later_built_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quantize").mkdir()  # it is no op folder
    assert main(["new", "rope"]) == main(["new", "gelu"]) == 0
    for find in (folder_of, lambda name: open_folder(name).path):
        assert find("rope") == tmp_path / "rope"
        assert [find(name).parent for name in ("opkit.rope", "quantize", "gelu")] == [BUILTIN_DIR] * 3
    assert opkit.__getattr__("rope").__module__ == "opkit.ops.rope.mod"
