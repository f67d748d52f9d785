"""Hosts as data: the built-in descriptions, a user's own, and what the report says of the rest."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

import opkit
from opkit.errors import InputError
from opkit.nn import PatchReport, patch
from opkit.nn.patching.hosts import OPENFOLD3, Attention, Host, Multiplication
from tests.nn import other_hosts as others
from tests.nn import patch_hosts as hosts
from tests.nn.pairs import draw_pair, mock_libraries, results
from tests.nn.test_nn_patch import operators
from tests.nn.test_nn_patch_effects import assert_close
from tests.nn.test_nn_patch_leaves import reason_for_leaving, subclassed

CALLS = {
    "boltz outgoing": (lambda: others.boltz_multiplication("Outgoing"), {"use_kernels": True}),
    "boltz incoming": (lambda: others.boltz_multiplication("Incoming"), {}),
    "boltz attention": (others.boltz_attention, {"chunk_size": 2}),
    "fused": (others.fused_multiplication, {}),
    "openfold3": (others.openfold3_attention, {"transpose_bias": True, "use_cueq_triangle_kernels": True}),
    "openfold3 ending": (lambda: others.openfold3_attention(False), {"transpose_bias": True, "chunk_size": 2}),
    "esmfold": (others.esmfold_multiplication, {}),
}
MIXING = Multiplication(
    classes=["PairMixer"],
    norm_in="before",
    p_in=["values"],
    g_in=["gates"],
    norm_out="after",
    p_out="back",
    g_out="gate",
    outgoing="by_rows",
    arguments={"pair": "z", "kept": "mask", "overwrite": "inplace_safe"},
)
FORK = Host(layers=[MIXING], switches={"engine": "slow"})


def check_swap(name, device="cpu", **switches):
    make, options = CALLS[name]
    module, (x, mask) = make().to(device), draw_pair((2,), 5, 16, device)
    expected, state = results(module, x, mask, **options), module.state_dict(keep_vars=True)
    assert not patch(module, **switches).left and type(module).__name__.startswith("Patched")
    assert [(key, id(p)) for key, p in module.state_dict(keep_vars=True).items()] == [(k, id(state[k])) for k in state]
    assert_close(results(module, x, mask, **options), expected)


@pytest.mark.parametrize("name", CALLS)
def test_a_hosts_module_is_swapped(name):
    check_swap(name)


@pytest.mark.parametrize("name", ["boltz incoming", "openfold3"])
def test_the_kernels_take_stacked_weights_and_a_transposed_bias(name, kernel_device):
    check_swap(name, kernel_device)


@pytest.mark.parametrize("name", ["boltz incoming", "openfold3"])
def test_the_other_kernels_do_too(name, monkeypatch):
    monkeypatch.setattr("opkit.nn.triangle_multiplication._CUEQUIVARIANCE_WIDTH_STEP", 2)
    calls = mock_libraries(monkeypatch)
    check_swap(name, triangle_attention="cuequivariance", triangle_multiplicative="cuequivariance")
    assert calls


@pytest.mark.parametrize("add", [True, False])
@torch.no_grad()
def test_a_fused_multiplication_writes_only_its_sums(add):
    module, z = others.fused_multiplication(), torch.randn(1, 5, 5, 16)
    theirs, ours = z.clone(), z.clone()
    expected = module(theirs, None, True, add)
    assert "" in patch(module).swapped
    found = module(ours, None, True, add)
    assert_close((found, ours), (expected, theirs))
    assert (found is ours) == add == (not ours.equal(z))


def test_boltz_chunks_only_without_its_kernels():
    module, x = others.boltz_attention(), torch.randn(1, 6, 6, 16)
    patch(module)
    assert [operators(module, (x, None, 2, kernels))["attention"] for kernels in (False, True)] == [3, 1]


def test_a_module_without_openfolds_names_is_pickled_compiled_and_patched_again():
    module, (x, mask) = others.boltz_multiplication("Outgoing"), draw_pair((1,), 4, 16)
    expected = module(x, mask)
    patch(module)
    module = pickle.loads(pickle.dumps(module))
    assert_close(torch.compile(module, fullgraph=True, backend="eager")(x, mask), expected)
    assert list(patch(module, triangle_multiplicative="torch").swapped) == [""]
    assert_close(module(x, mask=mask), expected)


@torch.no_grad()
def test_a_described_fork_keeps_its_names():
    module, (z, mask) = others.PairMixer(), draw_pair((2,), 5, 16)
    expected = module(z, mask, engine="slow")
    assert "" not in patch(copy.deepcopy(module)).swapped
    assert patch(module, hosts=[FORK]).swapped[""] == "PairMixer"
    assert_close(module(pair=z, kept=mask), expected)
    assert module(z, mask, overwrite=True) is z
    assert_close(z, expected)
    with pytest.raises(InputError, match="no argument mask; it takes pair, kept, overwrite, engine"):
        module(z, mask=mask)


def test_a_fork_with_one_more_switch():
    def forward(self, x, mask=None, use_flash=True):
        return self.attend(x, mask)

    module = hosts.host(forward, None, bias=False).Starting(16, 8, 3)
    assert reason_for_leaving(module) == "it takes the unknown argument use_flash"
    fork = Host(layers=[Attention(classes=["TriangleAttention"])], switches={"use_flash": False})
    assert "subclass OpenfoldLinear" in reason_for_leaving(module, hosts=[fork])
    assert "" in patch(module, hosts=[replace(fork, linears=["OpenfoldLinear"])]).swapped


@pytest.mark.parametrize(("offset", "swapped"), [(0, True), (1, False)])
@pytest.mark.parametrize("name", ["MyNorm", "FusedLayerNorm"])
def test_a_described_norm_that_derives_from_torchs_is_tried(name, offset, swapped):
    norm = nn.LayerNorm(8)
    subclassed(norm, name, forward=lambda self, x: nn.functional.layer_norm(x, (8,), self.weight + offset, self.bias))
    assert bool(patch(norm, hosts=[Host(norms=["MyNorm"])]).swapped) == swapped


@pytest.mark.parametrize(
    ("mistake", "reason"),
    [
        ({"p_in": ["gates"], "g_in": ["values"]}, "its result differs from opkit's in a trial of inference"),
        ({"outgoing": True}, "its result differs"),
        ({"p_out": "gate", "g_out": "back"}, "cannot be compared"),
        ({"p_out": "out"}, "unknown variant, without out"),
        ({"p_out": "back.linear"}, "its back has the unknown parameter weight"),
        ({"outgoing": "rows"}, "without the setting rows"),
        ({"norm_in": "gate", "g_out": "before"}, "its before is a LayerNorm, not a torch.nn.Linear"),
        ({"arguments": {"pair": "z", "kept": "mask"}}, "unknown argument overwrite"),
        ({"arguments": {"pair": "z", "kept": "mask", "overwrite": "mask"}}, "meaning the same"),
    ],
)
def test_a_wrong_description_swaps_nothing(mistake, reason):
    assert reason in reason_for_leaving(others.PairMixer(), hosts=[replace(FORK, layers=[replace(MIXING, **mistake)])])


def test_descriptions_that_differ_only_in_a_switch_each_get_a_trial():
    assert "" in patch(others.PairMixer(), hosts=[replace(FORK, switches={"engine": "fast"}), FORK]).swapped


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda: Attention(classes="Mine"), "classes must be a list of strings"),
        (lambda: Attention(classes=[]), "classes is empty"),
        (lambda: Attention(classes=["A"], q="mha..q"), "not the path of a submodule"),
        (lambda: Attention(classes=["A"], q="mha.linear_k"), "named for two parts"),
        (lambda: Attention(classes=["A"], starting=1), "starting must be an attribute's name or a bool"),
        (lambda: Attention(classes=["A"], arguments={"rows": "chunks"}), "not to one of x, z, mask, chunk_size"),
        (lambda: Attention(classes=["A"], arguments={"mask": "chunk_size"}), "opkit knows that name"),
        (lambda: Multiplication(classes=["A"], p_in="p"), "p_in must be a list"),
        (lambda: Multiplication(classes=["A"], p_in=["p"]), "both list one Linear, or both list two"),
        (lambda: Host(layers=MIXING), "layers must be a list"),
        (lambda: Host(layers=["PairMixer"]), "Attention and Multiplication objects"),
        (lambda: Host(layers=[MIXING], switches=["engine"]), "switches must be a dict"),
        (lambda: Host(layers=[MIXING], switches={"overwrite": False}), "cannot be a switch"),
        (lambda: Host(layers=[Attention(classes=["A"], unchunked_by="fast")]), "not one of the switches"),
        (lambda: OPENFOLD3, "hosts must be a list of Host objects, not Host"),
        (lambda: [MIXING], "Host objects, not Multiplication"),
    ],
)
def test_a_malformed_description_is_an_error(describe, message):
    norm = nn.LayerNorm(4)
    with pytest.raises(InputError, match=message):
        patch(norm, hosts=describe())
    assert type(norm) is nn.LayerNorm


def test_the_reason_comes_from_the_closest_host():
    newer, grown = others.boltz_multiplication("Incoming"), others.openfold3_attention()
    type(newer).forward = lambda self, x, mask, use_kernels=False, scale=1.0: self.update(x, mask)
    grown.q_norm = nn.Identity()
    assert reason_for_leaving(newer) == "it takes the unknown argument scale"
    assert reason_for_leaving(grown) == "it has the unknown submodule q_norm"


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_product_that_is_kept_in_fp32(kind):
    def multiply(self, a, b):
        with torch.autocast(kind, enabled=False):
            return torch.einsum(self.equation, a.float(), b.float())

    module = others.boltz_multiplication("Outgoing")
    type(module).multiply = multiply
    assert "another precision: it keeps its einsum in fp32" in reason_for_leaving(module)
    assert not torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda") == torch.float16


def test_a_result_that_is_kept_in_fp32():
    module = hosts.host(lambda self, x, mask=None: self.attend(x, mask).float(), None, bias=False).Ending(16, 8, 3)
    assert "its result is torch.float32, and opkit's torch.bfloat16" in reason_for_leaving(module)


def test_a_failure_while_planning_changes_nothing(monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    model = nn.ModuleList([nn.LayerNorm(4), others.boltz_attention()])
    monkeypatch.setattr(type(model[1]), "attend", interrupt)
    with pytest.raises(KeyboardInterrupt):
        patch(model)
    assert not any(type(module).__module__.startswith("opkit") for module in model.modules())


def layer(name, **parts):
    module = type(name, (nn.Module,), {})()
    for key, part in parts.items():
        module.add_module(key, part)
    return module


def test_the_report_names_large_unknown_modules():
    def block():
        return layer(
            "Block",
            attention=others.boltz_attention(),
            outer=layer("OuterProductMean", out=nn.Linear(16, 16)),
            transition=layer("Transition", norm=nn.LayerNorm(16), swiglu=layer("SwiGLU", a=nn.Linear(16, 64))),
            scale=layer("Tiny", out=nn.Linear(1, 1)),
            own=opkit.nn.GPTBlock(16, 2, 0.0, 0.0, 4),
        )

    stack = layer("Stack", blocks=nn.ModuleList([block(), block()]))
    report = patch(layer("Model", trunk=stack, head=nn.Sequential(nn.Linear(16, 99), nn.LazyLinear(3))))
    assert report.unknown["trunk.blocks.1.outer"] == "OuterProductMean"
    assert [line for line in str(report).splitlines() if "does not know" in line] == [
        "  does not know trunk.blocks.0.transition and 1 more: Transition",
        "  does not know trunk.blocks.0.outer and 1 more: OuterProductMean",
    ]


def test_a_report_of_the_release_is_unpickled():
    report = PatchReport({"norm": "LayerNorm"})
    del vars(report)["unknown"]
    assert pickle.loads(pickle.dumps(report)) == PatchReport({"norm": "LayerNorm"})
