"""What `patch` leaves alone, and the reason that it gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import opkit
from opkit.nn import patch
from tests.nn import patch_hosts as hosts
from tests.nn.patch_hosts import OPENFOLD, PROTENIX


def reason_for_leaving(module, **switches):
    before = type(module), dict(vars(module))
    report = patch(nn.ModuleDict({"it": module}), **switches)
    assert (type(module), vars(module)) == before and "it" not in report.swapped
    return report.left["it"]


def subclassed(module, name, **members):
    module.__class__ = type(name, (type(module),), members)


def low_rank(linear):
    linear.lora_A = nn.Parameter(torch.zeros(2, linear.in_features))


def quantise(linear):
    linear.weight = nn.Parameter(linear.weight.to(torch.int8), requires_grad=False)


def ignore(*arguments):
    return None


@pytest.mark.parametrize(
    "make", [lambda: nn.LayerNorm(16), lambda: PROTENIX.Ending(16, 8, 3), lambda: OPENFOLD.Outgoing(16, 8)]
)
@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda m: subclassed(m, "Mine", forward=ignore), "subclass Mine, which has its own forward"),
        (lambda m: subclassed(m, type(m).__name__, forward=ignore), "has its own forward"),
        (lambda m: subclassed(m, "Mine", helper=ignore), "has its own helper"),
        (lambda m: setattr(m, "forward", ignore), "its own forward, set on the instance"),
        (lambda m: m.register_forward_pre_hook(ignore), "it has hooks"),
        (lambda m: m.register_full_backward_hook(ignore), "it has hooks"),
        (lambda m: m.register_buffer("scale", torch.ones(1)), "unknown buffer scale"),
        (lambda m: m.register_parameter("scale", nn.Parameter(torch.ones(1))), "unknown parameter scale"),
        (lambda m: m.add_module("drop", nn.Dropout()), "unknown submodule drop"),
    ],
)
def test_an_altered_module(make, alter, reason):
    module = make()
    alter(module)
    assert reason in reason_for_leaving(module)


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda m: m.mha.register_forward_hook(ignore), "its mha has hooks"),
        (lambda m: m.mha.sigmoid.register_forward_hook(ignore), "sigmoid has hooks"),
        (lambda m: m.layer_norm.register_forward_hook(ignore), "its layer_norm has hooks"),
        (lambda m: m.mha.linear_q.register_forward_hook(ignore), "its mha.linear_q has hooks"),
        (lambda m: weight_norm(m.mha.linear_k), "its mha.linear_k has a parametrization"),
        (lambda m: low_rank(m.mha.linear_v), "its mha.linear_v has the unknown parameter lora_A"),
        (lambda m: quantise(m.mha.linear_o), "other than a plain floating Parameter"),
        (lambda m: subclassed(m.linear, "LoRALinear", forward=ignore), "subclass LoRALinear"),
        (lambda m: setattr(m, "linear", nn.Sequential(m.linear)), "its linear is a Sequential"),
        (lambda m: setattr(m.linear, "precision", torch.float32), "its linear has its own precision"),
        (lambda m: setattr(m, "layer_norm", nn.RMSNorm(16)), "its layer_norm is a RMSNorm"),
        (lambda m: setattr(m.mha, "linear_g", None), "without linear_g"),
        (lambda m: delattr(m, "starting"), "without the setting starting"),
    ],
)
def test_an_altered_part(alter, reason):
    module = PROTENIX.Starting(16, 8, 3)
    alter(module)
    assert reason in reason_for_leaving(module)


def test_the_norms_of_a_left_module_are_judged_alone():
    module = OPENFOLD.Outgoing(16, 8)
    module.layer_norm_out.eps = 1e-6
    z = torch.randn(4, 4, 16)
    before = module(z)
    assert "differ in eps" in reason_for_leaving(module)
    assert isinstance(module.layer_norm_in, opkit.nn.LayerNorm) and isinstance(
        module.layer_norm_out, opkit.nn.LayerNorm
    )
    torch.testing.assert_close(module(z), before)


def test_an_unknown_variant():
    sparse = type("SparseTriangleMultiplication", (hosts.BaseTriangleMultiplicativeUpdate,), {"forward": ignore})
    assert reason_for_leaving(sparse(16, 8)) == "it is the unknown variant SparseTriangleMultiplication"
    assert "unknown variant LayerNorm2d" in reason_for_leaving(type("LayerNorm2d", (nn.Module,), {})())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_scripted_module():
    assert "TorchScript" in reason_for_leaving(torch.jit.script(nn.LayerNorm(4)))


def test_a_container_of_norms_is_no_variant():
    report = patch(type("AdaptiveLayerNorm", (nn.Sequential,), {})(nn.LayerNorm(4)))
    assert (report.swapped, report.left) == ({"0": "LayerNorm"}, {})


def test_heads_too_wide_for_the_kernels():
    module = PROTENIX.Starting(16, 136, 1)
    assert "136 wide" in reason_for_leaving(module)
    assert "" in patch(module, triangle_attention="torch").swapped


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x, mask=None, window=None: self.attend(x, mask), "unknown argument window"),
        (lambda self, x, mask=None, transpose_bias=False: self.attend(x, mask), "a call with a transposed bias"),
        (lambda self, x, mask=None, **options: self.attend(x, mask), "unknown argument **options"),
        (lambda self, x, mask=None: x + self.attend(x, mask), "its result differs"),
        (lambda self, x, mask=None: self.attend(x, None), "its result differs"),
        (lambda self, x, mask=None: F.dropout(self.attend(x, mask), 0.1, self.training), "its result differs"),
        (lambda self, x, mask=None: (self.attend(x, mask), None), "its result differs"),
        (lambda self, x, mask=None: self.missing, "a trial on the CPU failed"),
    ],
)
def test_a_fork_under_the_same_name(forward, reason):
    module = hosts.host(forward, ignore, bias=False).Starting(16, 8, 3).eval()
    random_state = torch.get_rng_state()
    assert reason in reason_for_leaving(module)
    assert torch.get_rng_state().equal(random_state)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.layer_norm(x, self.c_in, 1 + self.weight, self.bias, self.eps),
        lambda self, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + self.eps).sqrt() * self.weight + self.bias,
        lambda self, x: (x - x.mean(-1, True)) / (x.std(-1, False, True) + self.eps) * self.weight + self.bias,
    ],
    ids=["zero-centred weight", "unbiased variance", "eps outside the root"],
)
def test_another_formula_named_layer_norm(forward):
    def __init__(self):
        nn.Module.__init__(self)
        vars(self).update(vars(hosts.LayerNorm(768)))

    other = type("LayerNorm", (nn.Module,), {"__init__": __init__, "forward": forward})
    assert "its result differs" in reason_for_leaving(other())
