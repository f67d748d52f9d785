"""What a patched module does beside giving a result, and the trials that hold it to its host's."""

import copy
import pickle

import pytest
import torch
from torch import nn

import opkit
from opkit.nn import patch
from tests.nn import patch_hosts as hosts
from tests.nn.patch_hosts import OPENFOLD, PROTENIX, PairBlock, TemplateBlock
from tests.nn.test_nn_patch_leaves import reason_for_leaving

IN_PLACE = {"inplace_safe": True, "_add_with_inplace": True}


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("host", [PROTENIX, OPENFOLD], ids=["protenix", "openfold"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_template_block_that_drops_its_results(host, mode, device):
    block = TemplateBlock(host).to(device)
    with mode():
        templates, mask = torch.randn(2, 6, 6, 16, device=device), torch.ones(6, 6, device=device)
        expected = block(templates, mask)
        assert_close(block(templates.clone(), mask, inplace_safe=True), expected)
        assert not patch(block).left
        assert_close(block(templates, mask, inplace_safe=True), expected)


@pytest.mark.parametrize("add", [True, False])
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_the_result_goes_into_a_strided_view(add, compiled):
    module, whole = OPENFOLD.Incoming(16, 8), torch.randn(5, 5, 2, 16)
    expected = whole.clone()
    module(expected[:, :, 1], inplace_safe=True, _add_with_inplace=add)
    patch(module)
    call, z = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module, whole[:, :, 1]
    assert call(z, inplace_safe=True, _add_with_inplace=add).data_ptr() == z.data_ptr()
    assert_close(whole, expected)


def test_nothing_is_written_where_a_gradient_is_recorded():
    module, z = OPENFOLD.Outgoing(16, 8), torch.randn(5, 5, 16, requires_grad=True)
    expected = torch.autograd.grad((z + module(z)).square().sum(), z)
    patch(module)
    assert_close(torch.autograd.grad(module(z, **IN_PLACE).square().sum(), z), expected)


def writes(module):
    z = torch.randn(5, 5, 16)
    given = z.clone()
    with torch.no_grad():
        assert_close(module(given, **IN_PLACE), z + module(z))
    return not given.equal(z)


def multiplication(change):
    """A fork, whose in-place calls end with `change(z, update, add, chunk size)`."""

    def forward(self, z, mask=None, inplace_safe=False, _add_with_inplace=False, _inplace_chunk_size=256):
        update = self.update(z, mask)
        return change(z, update, _add_with_inplace, _inplace_chunk_size) if inplace_safe else update

    return hosts.host(None, forward, bias=True).Outgoing(16, 8)


def opkits_own():
    module = opkit.nn.TriangleMultiplicationOutgoing(16, 8)
    nn.init.normal_(module.linear_z.weight)
    return module


@pytest.mark.parametrize("make", [opkits_own, lambda: multiplication(lambda z, u, add, size: z + u if add else u)])
def test_a_module_that_never_wrote_still_does_not(make):
    module = make()
    assert "" in patch(module).swapped and not writes(module) and not writes(copy.deepcopy(module))


@pytest.mark.parametrize(("make", "expected"), [(lambda: OPENFOLD.Outgoing(16, 8), True), (opkits_own, False)])
def test_a_pickle_without_the_setting_acts_as_its_host(make, expected):
    module = make()
    patch(module)
    del module.writes_input
    assert writes(pickle.loads(pickle.dumps(module))) == expected


@pytest.mark.parametrize(
    ("change", "difference", "trial"),
    [
        (lambda z, u, add, size: z.add_(2 * u) if add else z.copy_(u), "its result differs", "an in-place call"),
        (lambda z, u, add, size: z.add_(u), "its result differs", "an in-place call"),
        (
            lambda z, u, add, size: z.add_(u * (size > 9)) if add else z.copy_(u),
            "its result",
            "a chunked in-place call",
        ),
        (
            lambda z, u, add, size: (z + u, z.zero_())[0] if add else z.copy_(u),
            "leaves in its input",
            "an in-place call",
        ),
        (lambda z, u, add, size: z.add_(u).clone() if add else z.copy_(u), "shares memory", "an in-place call"),
    ],
    ids=["another sum", "always adds", "chunked", "uses z as scratch", "returns a copy"],
)
def test_a_multiplication_that_differs_only_in_place(change, difference, trial):
    reason = reason_for_leaving(multiplication(change))
    assert difference in reason and reason.endswith(f"a trial of {trial}")


def attention(change):
    def forward(self, x, mask=None, chunk_size=None, inplace_safe=False):
        out = self.attend(x, mask)
        changed = change(self, x, mask, out, chunk_size, inplace_safe)
        return out if changed is None else changed

    return hosts.host(forward, None, bias=False).Ending(16, 8, 3)


def only_in_training(self, x, mask, out, chunk_size, inplace_safe):
    return out * 0.9 if self.training else None


def only_in_inference(self, x, mask, out, chunk_size, inplace_safe):
    return None if self.training else out * 0.9


def only_in_gradients(self, x, mask, out, chunk_size, inplace_safe):
    return self.attend(x.detach(), mask)


def only_without_a_mask(self, x, mask, out, chunk_size, inplace_safe):
    return self.attend(x, 1 - torch.eye(x.shape[-2])) if mask is None else None


def only_when_chunked(self, x, mask, out, chunk_size, inplace_safe):
    return self.attend(x, None) if chunk_size else None


def overwrites_its_input(self, x, mask, out, chunk_size, inplace_safe):
    if chunk_size and inplace_safe:
        x.copy_(out)


def overwrites_its_mask(self, x, mask, out, chunk_size, inplace_safe):
    if inplace_safe:
        mask.sub_(1)


def keeps_its_result(self, x, mask, out, chunk_size, inplace_safe):
    self.latest = out


@pytest.mark.parametrize(
    ("change", "difference", "trial"),
    [
        (only_in_training, "its result differs", "training"),
        (only_in_inference, "its result differs", "inference"),
        (only_in_gradients, "the gradient of its input differs", "training"),
        (only_without_a_mask, "its result differs", "inference without a mask"),
        (only_when_chunked, "its result differs", "a chunked call"),
        (overwrites_its_input, "what it leaves in its input differs", "a chunked in-place call"),
        (overwrites_its_mask, "what it leaves in its mask differs", "an in-place call"),
        (keeps_its_result, "changes its own attributes", "inference"),
    ],
)
def test_an_attention_that_differs_in_one_way(change, difference, trial):
    reason = reason_for_leaving(attention(change))
    assert difference in reason and reason.endswith(f"a trial of {trial}")


def cannot_chunk(self, x, mask, out, chunk_size, inplace_safe):
    if chunk_size:
        raise ModuleNotFoundError("optree")


def cannot_work_in_place(self, x, mask, out, chunk_size, inplace_safe):
    if inplace_safe:
        raise RuntimeError("this needs a GPU")


def test_only_a_chunked_call_may_be_beyond_the_host():
    assert not patch(nn.Sequential(attention(cannot_chunk))).left
    assert "this needs a GPU" in reason_for_leaving(attention(cannot_work_in_place))


def test_a_norm_that_differs_only_in_its_parameters_gradients(monkeypatch):
    def forward(self, x):
        return nn.functional.layer_norm(x, self.c_in, self.weight.detach(), self.bias, self.eps)

    monkeypatch.setattr(hosts.LayerNorm, "forward", forward)
    assert "the gradient of its parameters differs" in reason_for_leaving(hosts.LayerNorm(16))


def test_alike_modules_share_a_trial_and_others_do_not():
    calls = []

    def scaled(self, x, mask, out, chunk_size, inplace_safe):
        calls.append(self.factor)
        return out * self.factor

    first = attention(scaled)
    first.factor = 1
    patch(copy.deepcopy(first))
    one_trial, model = len(calls), nn.Sequential(*(copy.deepcopy(first) for _ in range(4)))
    model[2].factor = 2
    assert list(patch(model).left) == ["2"] and calls.count(1) == 2 * one_trial


@pytest.mark.parametrize("width", [1, 2, 3])
def test_rounding_refuses_no_narrow_module(width):
    modules = hosts.LayerNorm(width), OPENFOLD.Outgoing(width, width), OPENFOLD.Ending(width, width, 1)
    assert not patch(nn.ModuleList(modules)).left


@torch.no_grad()
def test_a_norms_result_can_be_viewed_as_its_hosts_could(device):
    """The hosts' chunked attention uses a view of the normalised, transposed input as its output."""
    norm, x = hosts.LayerNorm(16).to(device), torch.randn(2, 5, 5, 16, device=device).transpose(1, 2)
    patch(norm)
    assert norm(x).is_contiguous()


def test_the_trial_leaves_torchs_settings():
    with torch.no_grad():
        patch(PairBlock(PROTENIX))
        assert torch.backends.mkldnn.enabled and not torch.is_grad_enabled()
