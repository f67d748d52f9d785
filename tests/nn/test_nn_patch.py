"""What a patched model computes, and what it keeps."""

import copy
import pickle
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import opkit
from opkit.backends.device import launch_counts
from opkit.errors import InputError, InputTypeError, OpkitError
from opkit.nn import patch
from tests.nn.patch_hosts import OPENFOLD, PROTENIX, FusedLayerNorm, LayerNorm, PairBlock

each_host = pytest.mark.parametrize("host", [PROTENIX, OPENFOLD], ids=["protenix", "openfold"])
TRIANGLES = ["tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end"]


@pytest.fixture
def inputs():
    tokens = torch.arange(6) < torch.tensor([[6], [4]])
    return torch.randn(2, 6, 6, 16), (tokens[:, None] & tokens[:, :, None]).float()


def results(model, z, mask):
    """The output on real pairs, and every gradient."""
    z = z.clone().requires_grad_()
    out = model(z, mask) * mask[..., None]
    upstream = torch.linspace(0, 999, out.numel(), device=z.device).sin().view_as(out)
    return out, *torch.autograd.grad(out, [z, *model.parameters()], upstream)


def operators(model, inputs):
    seen = Counter()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func.name()] += "attention_inputs" not in func.name()
            return func(*args, **(kwargs or {}))

    with torch.no_grad(), Watch():
        model(*inputs)
    kinds = {"attention": "attention", "multiplicati": "multiplication"}
    return {kind: sum(n for op, n in seen.items() if "opkit" in op and word in op) for word, kind in kinds.items()}


@each_host
def test_outputs_and_gradients_stay(host, inputs):
    model = PairBlock(host)
    before, report = results(model, *inputs), patch(model)
    assert not report.left and {*TRIANGLES, "norm", "tri_mul_in.layer_norm_out"} <= set(report.swapped)
    torch.testing.assert_close(results(model, *inputs), before, atol=1e-4, rtol=1e-4)


def test_the_kernels_keep_outputs_and_gradients(inputs, kernel_device):
    model, inputs = PairBlock(OPENFOLD).to(kernel_device), [tensor.to(kernel_device) for tensor in inputs]
    before = results(model, *inputs)
    patch(model)
    earlier = launch_counts.copy()
    torch.testing.assert_close(results(model, *inputs), before, atol=1e-3, rtol=1e-3)
    launched = " ".join(map(str, launch_counts - earlier))
    assert all(word in launched for word in ("attention", "multipl", "layer_norm")), launched


@each_host
def test_only_patch_chooses_the_kernels(host, inputs, monkeypatch):
    monkeypatch.setenv("TRIANGLE_ATTENTION", "torch")
    monkeypatch.setenv("TRIANGLE_MULTIPLICATIVE", "torch")
    model = PairBlock(host)
    patch(model)
    assert operators(model, inputs) == {"attention": 2, "multiplication": 2}
    assert list(patch(model, triangle_attention=" Torch ").swapped) == TRIANGLES[2:]
    assert operators(model, inputs) == {"attention": 0, "multiplication": 2}
    patch(model, triangle_multiplicative="torch")
    assert operators(model, inputs) == {"attention": 2, "multiplication": 0}


def test_opkits_own_modules_stop_following_the_environment(inputs, monkeypatch):
    monkeypatch.setenv("TRIANGLE_ATTENTION", "torch")
    monkeypatch.setenv("TRIANGLE_MULTIPLICATIVE", "torch")
    modules = opkit.nn.TriangleAttentionEndingNode(16, 8, 3), opkit.nn.TriangleMultiplicationIncoming(16, 8)
    for module, kind in zip(modules, ("attention", "multiplication"), strict=True):
        original = type(module)
        assert "" in patch(module).swapped and isinstance(module, original)
        assert operators(module, inputs)[kind] == 1


@pytest.mark.parametrize(
    ("host", "name", "arguments"),
    [
        (PROTENIX, "tri_mul_in", (True, True, 4, "cuequivariance")),
        (OPENFOLD, "tri_mul_in", (True, True)),  # the second is a kernel flag here, so z is not added
        (OPENFOLD, "tri_mul_in", (True, False, True)),
        (PROTENIX, "tri_att_end", (4, "deepspeed", True)),
        (OPENFOLD, "tri_att_end", (4, True, True, True, True, False)),
    ],
)
@torch.no_grad()
def test_positional_calls_keep_the_hosts_order(host, name, arguments):
    module, z = getattr(PairBlock(host), name), torch.randn(5, 5, 16)
    before = module(z.clone(), None, *arguments)
    assert patch(module).swapped[""].startswith("Triangle")
    torch.testing.assert_close(module(z, None, *arguments), before)


def test_a_call_that_the_host_would_refuse_is_refused(inputs):
    module, z = PROTENIX.Outgoing(16, 8), inputs[0]
    patch(module)
    assert module(z=z).shape == z.shape
    for args, kwargs, message in [
        ((z,), {"use_lma": True}, "no argument use_lma"),
        ((z,), {"z": z}, "z twice"),
        ((z, *[None] * 6), {}, "at most 6"),
        ((), {}, "needs the argument z"),
    ]:
        with pytest.raises(InputTypeError, match=message):
            module(*args, **kwargs)


def test_parameters_keys_modes_and_sharing_stay(inputs):
    model = PairBlock(OPENFOLD)
    model.alias, model.tri_mul_in.linear_z.weight = model.tri_att_end, model.tri_mul_out.linear_z.weight
    model.tri_mul_out.eval().linear_g.requires_grad_(False)
    optimizer, state = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())

    def facts():
        parameters = [(key, id(p), p.requires_grad) for key, p in model.state_dict(keep_vars=True).items()]
        return parameters, [module.training for module in model.modules()], torch.get_rng_state().tolist()

    before = facts()
    assert not patch(model).left
    assert facts() == before and all(p.grad is None for p in model.parameters())
    assert model.alias is model.tri_att_end and isinstance(model.alias, opkit.nn.TriangleAttentionEndingNode)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    model(*inputs).square().sum().backward()
    optimizer.step()
    assert not model.tri_mul_in.linear_a_p.weight.equal(state["tri_mul_in.linear_a_p.weight"])


def test_patching_again_changes_nothing():
    model = PairBlock(PROTENIX)
    first, second = patch(model), patch(model)
    assert not second.swapped and second.left == dict.fromkeys(first.swapped, "it is opkit's already")


def test_a_meta_model_is_patched_before_it_is_loaded(inputs):
    trained = PairBlock(OPENFOLD)
    with torch.device("meta"):
        model = PairBlock(OPENFOLD)
        assert not patch(model).left
    model.load_state_dict(trained.state_dict(), assign=True)
    torch.testing.assert_close(model(inputs[0], None), trained(inputs[0], None), atol=1e-4, rtol=1e-4)


def test_patching_ignores_the_callers_modes():
    model = PairBlock(PROTENIX).bfloat16()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert not patch(model).left


def test_under_autocast_the_output_keeps_its_dtype(inputs):
    model = PairBlock(OPENFOLD)
    with torch.autocast("cpu"):
        before = [getattr(model, name)(*inputs) for name in TRIANGLES]
        patch(model)
        after = [getattr(model, name)(*inputs) for name in TRIANGLES]
    for new, old in zip(after, before, strict=True):
        assert new.dtype == old.dtype and (new - old)[0].norm() < 0.03 * old[0].norm()


class Checkpointed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return checkpoint(self.model, *inputs, use_reentrant=False)


@pytest.mark.parametrize(
    "transform",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        Checkpointed,
        lambda model: torch.compile(model, fullgraph=True, backend="eager"),
    ],
    ids=["deepcopy", "pickle", "checkpoint", "compile"],
)
def test_the_patched_model_is_an_ordinary_module(transform, inputs):
    model = PairBlock(OPENFOLD)
    patch(model)
    torch.testing.assert_close(results(transform(model), *inputs), results(model, *inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [FusedLayerNorm, opkit.compat.protenix.TorchLayerNorm])
@pytest.mark.parametrize(("scale", "offset"), [(True, True), (True, False), (False, True), (False, False)])
def test_protenixs_norms_run_the_kernel(kind, scale, offset, kernel_device):
    norm, x = kind(16, scale, offset, 0.1).to(kernel_device), torch.randn(5, 16, device=kernel_device)
    state = {key: value.normal_() for key, value in norm.state_dict().items()}
    assert patch(norm).swapped == {"": kind.__name__} and list(norm.state_dict()) == list(state)
    torch.testing.assert_close(norm(x), F.layer_norm(x, (16,), state.get("weight"), state.get("bias"), 0.1))
    norm.reset_parameters()
    torch.testing.assert_close(norm(x), F.layer_norm(x, (16,), eps=0.1))


def test_openfolds_norm_keeps_the_name_of_its_input():
    norm, x = LayerNorm(16), torch.randn(5, 16)
    assert patch(norm).swapped
    torch.testing.assert_close(norm(x=x), F.layer_norm(x, (16,)))


def test_a_triangle_module_may_hold_a_cuda_only_norm():
    assert list(patch(PROTENIX.Starting(16, 8, 3, norm=FusedLayerNorm)).swapped) == ["", "layer_norm"]


@torch.no_grad()
def test_torchs_own_layers_still_read_their_norms():
    layer, x = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True, layer_norm_eps=0.1).eval(), torch.randn(2, 3, 16)
    before = layer(x)
    assert list(patch(layer).swapped) == ["norm1", "norm2"]
    torch.testing.assert_close(layer(x), before)


@pytest.mark.parametrize("switch", ["triangle_attention", "triangle_multiplicative"])
def test_a_wrong_switch_fails_first(switch):
    norm = nn.LayerNorm(4)
    with pytest.raises(OpkitError, match=r"cuequivariance.*torch"):
        patch(norm, **{switch: "fast"})
    assert type(norm) is nn.LayerNorm


def test_only_modules_are_patched():
    with pytest.raises(InputError, match=r"must be a torch\.nn\.Module, not OrderedDict"):
        patch(nn.LayerNorm(4).state_dict())


def test_an_interrupted_patch_is_undone(monkeypatch):
    model = PairBlock(PROTENIX)
    before = [(type(module), dict(vars(module))) for module in model.modules()]

    def interrupt(module, name, value):
        if module is model.norm:  # the last to be swapped
            raise KeyboardInterrupt
        nn.Module.__setattr__(module, name, value)

    monkeypatch.setattr(nn.LayerNorm, "__setattr__", interrupt, raising=False)
    with pytest.raises(KeyboardInterrupt):
        patch(model)
    assert [(type(module), vars(module)) for module in model.modules()] == before


def test_the_report_groups_alike_modules():
    model = nn.Sequential(*(nn.LayerNorm(4) for _ in range(4)))
    model[1].register_forward_hook(print)
    assert str(patch(model)).splitlines() == [
        "opkit swapped 3 and left 1 of the modules that it knows",
        "  swapped 0 and 2 more: LayerNorm",
        "  left 1: it has hooks",
    ]
