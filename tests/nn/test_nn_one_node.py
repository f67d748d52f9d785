"""A layer that runs as one replayed node behaves as its steps would."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import opkit
import opkit.nn
from opkit.nn import one_node

STEPS = 6  # enough to record backward too, and then to replay it


@pytest.fixture
def block(kernel_device):
    one_node._known.clear()
    torch.manual_seed(0)
    block = opkit.nn.PairBlock(8, 8, 8, 2, 2).to(kernel_device)
    for parameter in block.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return block


def inputs(block):
    place = block.transition.linear_up.weight.device
    return torch.randn(5, 5, 8, device=place, requires_grad=True), (torch.rand(5, 5, device=place) > 0.2).float()


def results(run, block, z, mask, **options):
    out = run(z, mask)
    leaves = [t for t in (z, *block.parameters()) if t.requires_grad]
    return out, *torch.autograd.grad(out, leaves, out.detach().cos(), **options)


def assert_as_reference(run, block, tolerance=2e-4):
    for _ in range(STEPS):
        with torch.no_grad():
            for parameter in block.parameters():  # as an optimizer would
                parameter.add_(torch.randn_like(parameter), alpha=0.01)
        arguments = inputs(block)
        found = results(run, block, *arguments)
        with opkit.backend("reference"):
            torch.testing.assert_close(found, results(block, block, *arguments), rtol=tolerance, atol=tolerance)


def test_each_step_follows_its_own_inputs_and_weights(block):
    assert_as_reference(block, block)
    assert type(block.tri_att_end(*inputs(block)).grad_fn).__name__ == "_NodeBackward"


def test_a_changed_setting_or_frozen_parameter_is_seen(block):
    assert_as_reference(block, block)
    block.tri_att_start.layer_norm.eps, block.tri_att_end.starting = 0.5, True
    block.tri_mul_in.linear_a_p.weight.requires_grad_(False)
    assert_as_reference(block, block)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(block, reentrant):
    for _ in range(STEPS):
        z, mask = inputs(block)
        checkpoint(block, z, mask, use_reentrant=reentrant).square().sum().backward()
        with opkit.backend("reference"):
            (expected,) = torch.autograd.grad(block(z, mask).square().sum(), z)
        torch.testing.assert_close(z.grad, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_each_step_draws_its_own_dropout(block, checkpointed):
    block.dropout, (z, mask), outputs = 0.25, inputs(block), []
    for step in range(STEPS):
        torch.manual_seed(step)
        found = results(partial(checkpoint, block, use_reentrant=False) if checkpointed else block, block, z, mask)
        torch.manual_seed(step)
        with opkit.backend("reference"):
            torch.testing.assert_close(found, results(block, block, z, mask), rtol=5e-4, atol=5e-4)
        outputs.append(found[0])
    assert not torch.equal(outputs[-1], outputs[-2])


def test_saved_tensors_may_come_back_in_another_layout(block):
    def run(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous().clone(), lambda t: t):
            return block(*arguments)

    assert_as_reference(run, block)


def test_without_gradients_and_under_autocast(block):
    for _ in range(STEPS):
        z, mask = inputs(block)
        with torch.autocast(z.device.type, torch.bfloat16):
            with torch.no_grad():
                found = block(z, mask)
            with opkit.debug():  # which replays nothing
                assert torch.equal(found, block(z, mask))
            assert torch.equal(found, block(z, mask))


def test_second_order_and_a_second_backward(block):
    z, mask = inputs(block)

    def penalty():
        (gradient,) = torch.autograd.grad(block(z, mask).sin().sum(), z, create_graph=True)
        total = gradient.square().sum()
        return [torch.autograd.grad(total, [z, *block.parameters()], retain_graph=True) for _ in range(2)]

    found = penalty()
    with opkit.backend("reference"):
        torch.testing.assert_close(found, penalty(), rtol=2e-3, atol=2e-3)


def test_a_mode_sees_into_backward(block):
    out = block.tri_att_start(*inputs(block))
    with FlopCounterMode(display=False) as counter:
        out.sum().backward()
    assert counter.get_total_flops() > 0


def test_a_changed_input_is_refused_and_a_changed_result_is_not(block):
    for _ in range(2):
        z, mask = inputs(block)
        block.tri_att_start(z, mask).mul_(2).sum().backward()
        block.tri_att_start.add_to(z.transpose(0, 1), mask).mul_(2).sum().backward()
        out = block.tri_att_start(z, mask)
        z.detach().add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            out.sum().backward()


def test_no_tensor_outlives_its_step(block):
    storages = []
    for _ in range(STEPS):
        z, mask = inputs(block)

        def note(tensor):
            if tensor.shape[:2] == (5, 5):
                storages.append(weakref.ref(tensor.untyped_storage()))
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            results(block, block, z, mask)
    del z, mask
    gc.collect()
    assert storages and not any(storage() for storage in storages)
