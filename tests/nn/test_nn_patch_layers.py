"""`patch` on the other layers of structure models, and on whole blocks."""

import copy
import pickle
from dataclasses import replace
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import opkit
from opkit.errors import InputError, InputTypeError
from opkit.nn import patch
from opkit.nn.patching import hosts
from opkit.nn.patching.layers import PatchedLayer
from tests.nn import plain_layers as plain
from tests.nn.plain_layers import randomized, results
from tests.nn.test_nn_layers import CASES, both, draw
from tests.nn.test_nn_patch import operators
from tests.nn.test_nn_patch_gpus import pretend
from tests.nn.test_nn_patch_leaves import ignore, low_rank, reason_for_leaving, subclassed


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=2e-4)


def fork(kind, *sizes, **members):
    """A module of a class that has the name and the constructor of `kind`, and does not derive from it."""

    def __init__(self):
        nn.Module.__init__(self)
        vars(self).update(vars(randomized(kind(*sizes))))

    own = {name: member for name, member in vars(kind).items() if not name.startswith("__")}
    return type(kind.__name__, (nn.Module,), {**own, "__init__": __init__, **members})()


@cache
def _patched_once(name):
    shipped = randomized(plain.PairformerBlock()) if name == "pair" else both(name)[1]
    patched = copy.deepcopy(shipped)
    report = patch(patched)
    assert not report.left and isinstance(patched, PatchedLayer)
    return shipped, patched


def blocks(name="pair"):
    """The shipped module and the patched one, in eval mode."""
    return [copy.deepcopy(module).eval() for module in _patched_once(name)]


def pair_inputs(tokens=6):
    return torch.randn(2, tokens, 24), torch.randn(2, tokens, tokens, 16)


@pytest.fixture
def no_hosts_code(monkeypatch):
    """After this is called, no patched layer can pass a test by running its host's forward."""

    def forbid():
        for kind in vars(plain).values():
            if isinstance(kind, type) and issubclass(kind, nn.Module):
                monkeypatch.setattr(kind, "forward", None)

    return forbid


@pytest.mark.parametrize("case", CASES)
def test_a_layer_keeps_its_results_keys_and_class(case, no_hosts_code):
    (shipped, patched), (inputs, options) = blocks(case), draw(case)
    expected = results(shipped, *inputs, **options)
    no_hosts_code()
    assert_close(results(patched, *inputs, **options), expected)
    assert isinstance(patched, type(shipped)) and list(patched.state_dict()) == list(shipped.state_dict())


@pytest.mark.parametrize("mask", [None, torch.ones(2, 6, 6).tril(1)])
def test_a_pair_block_keeps_its_results(mask, no_hosts_code):
    (shipped, patched), inputs = blocks(), pair_inputs()
    expected = results(shipped, *inputs, pair_mask=mask)
    no_hosts_code()
    assert_close(results(patched, *inputs, pair_mask=mask), expected)
    assert_close(results(patched, *inputs, pair_mask=mask, chunk_size=4), expected)


@pytest.mark.slow
def test_a_checkpointed_block_drops_the_same_in_both_runs(kernel_device):
    block, inputs = blocks()[1].train().to(kernel_device), [x.to(kernel_device) for x in pair_inputs()]

    def gradients(run, seed):
        torch.manual_seed(seed)
        s, z = run(*(x.detach().requires_grad_() for x in inputs), None)
        return torch.autograd.grad(s.sin().sum() + z.sin().sum(), list(block.parameters()))

    for seed in range(5):
        assert_close(gradients(lambda *x: checkpoint(block, *x, use_reentrant=False), seed), gradients(block, seed))


@torch.no_grad()
def test_dropout_follows_the_hosts_rate_and_axes():
    block, (s, z) = blocks()[1], pair_inputs(32)
    for module in (block.tri_mul_out.linear_z, block.tri_mul_in.linear_z, block.tri_att_start.mha.linear_o):
        module.weight.zero_()
    block.pair_transition.linear_no_bias.weight.zero_()
    whole, block.p_drop = block(s, z, None)[1] - z, 0.75
    update = block.train()(s, z, None)[1] - z
    kept = update.any(-2, keepdim=True)  # the ending node's mask is the same for all columns
    assert_close(update, 4 * whole * kept)
    assert 0.2 < kept.float().mean() < 0.3


@pytest.mark.parametrize(
    "dropped",
    [
        lambda self, update: F.dropout(update, self.p_drop, self.training),
        lambda self, update: update * F.dropout(torch.ones_like(update[..., :1, :]), self.p_drop, self.training),
        lambda self, update: plain.PairformerBlock.dropped(self, update) * (1 - self.training * self.p_drop),
        lambda self, update: update * F.dropout(torch.ones_like(update[:1, :1]), self.p_drop, self.training),
        lambda self, update: update,
    ],
    ids=["each value", "columns", "unscaled", "the whole batch", "none"],
)
def test_a_block_with_another_dropout_has_only_its_parts_swapped(dropped):
    block = fork(plain.PairformerBlock, 16, 0, dropped=dropped)
    assert reason_for_leaving(block) == "it has another formula: its dropout differs from opkit's"
    assert isinstance(block.pair_transition, PatchedLayer) and isinstance(block.tri_att_end, opkit.nn.TriangleAttention)


def test_a_described_dropout_of_whole_rows():
    def dropped(self, update):
        return update * F.dropout(torch.ones_like(update[..., :1, :1]), self.p_drop, self.training)

    rows = hosts.PairBlock(classes=["PairformerBlock"], shared_axes=[-2, -1])
    assert "" in patch(fork(plain.PairformerBlock, 16, 0, dropped=dropped), hosts=[hosts.Host(layers=[rows])]).swapped


@torch.no_grad()
def test_a_block_that_returns_its_input_still_does():
    def forward(self, z, pair_mask, inplace_safe=False):
        new = plain.PairformerBlock.forward(self, None, z, pair_mask)[1]
        return z.copy_(new) if inplace_safe else new

    block, z = fork(plain.PairformerBlock, 16, 0, forward=forward).eval(), pair_inputs()[1]
    expected = block(z, None)
    assert "" in patch(block).swapped and block(z, None, True) is z
    assert_close(z, expected)


def gelu_transition(self, x):
    y = self.layernorm1(x)
    return self.linear_no_bias(F.gelu(self.linear_no_bias_a(y)) * self.linear_no_bias_b(y))


def fp32_transition(self, x):
    with torch.autocast("cuda", enabled=False):
        return plain.Transition.forward(self, x)


def one_sided_windows(self, a, s, z, n_queries=None, n_keys=None):
    return plain.AttentionPairBias.forward(self, a, s, z.roll(1, -2) if n_queries else z, n_queries, n_keys)


@pytest.mark.parametrize(
    ("kind", "sizes", "forward", "reason"),
    [
        (plain.Transition, (8, 2), gelu_transition, "its result differs"),
        (plain.Transition, (8, 2), fp32_transition, "it keeps its linear in fp32"),
        (plain.Transition, (8, 2), lambda self, x, scale=1: x, "it takes the unknown argument scale"),
        (plain.AttentionPairBias, (False, True, 2, 8, 8, 4), one_sided_windows, "a trial of inference in windows"),
        (
            *(plain.AdaptiveLayerNorm, (8, 4)),
            *(lambda self, a, s: plain.AdaptiveLayerNorm.forward(self, a, s.detach()), "the gradient of its s differs"),
        ),
        (
            *(plain.OuterProductMean, (8, 4, 2)),
            *(lambda self, m, mask=None: plain.OuterProductMean.forward(self, m), "its result differs"),
        ),
    ],
)
def test_another_formula_is_left_with_the_reason(kind, sizes, forward, reason):
    assert reason in reason_for_leaving(fork(kind, *sizes, forward=forward))


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda m: m.register_forward_hook(ignore), "it has hooks"),
        (lambda m: subclassed(m, "Mine", forward=ignore), "subclass Mine, which has its own forward"),
        (lambda m: m.attention.register_forward_hook(ignore), "its attention has hooks"),
        (lambda m: low_rank(m.attention.linear_v), "its attention.linear_v has the unknown parameter lora_A"),
        (lambda m: m.attention.add_module("q_norm", nn.LayerNorm(8)), "unknown submodule attention.q_norm"),
        (lambda m: m.layernorm_a.linear_s.register_forward_hook(ignore), "its layernorm_a is left alone"),
        (lambda m: setattr(m, "layernorm_a", nn.RMSNorm(16)), "its layernorm_a is the unknown variant RMSNorm"),
        (lambda m: delattr(m, "n_heads"), "without the setting n_heads"),
    ],
)
def test_an_altered_layer_is_left(alter, reason):
    module = plain.AttentionPairBias(True, False, 2, 16, 8, 4)
    alter(module)
    assert reason in reason_for_leaving(module)


class Doubled(nn.Module):
    """As a LoRA wrapper does, it shows its Linear's weight."""

    def __init__(self, linear):
        super().__init__()
        self.linear, self.weight, self.bias = linear, linear.weight, linear.bias

    def forward(self, x):
        return 2 * self.linear(x)


def doubling_hook(module, inputs, result):
    return 2 * result


@pytest.mark.parametrize(
    "alter",
    [
        lambda m: m.tri_att_end.register_forward_hook(doubling_hook),
        lambda m: m.pair_transition.layernorm1.register_forward_hook(doubling_hook),
        lambda m: setattr(m.pair_transition, "linear_no_bias", Doubled(m.pair_transition.linear_no_bias)),
        lambda m: setattr(m.attention_pair_bias.attention.linear_o, "forward", torch.sin),
    ],
    ids=["a hooked layer", "a hooked norm", "a wrapped Linear", "a replaced forward"],
)
def test_what_is_added_after_patch_still_runs(alter):
    (shipped, patched), inputs = blocks(), (*pair_inputs(), None)
    before = patched(*inputs)
    alter(shipped), alter(patched)
    assert_close(patched(*inputs), shipped(*inputs))
    assert not patched(*inputs)[0].allclose(before[0], atol=1e-2)


def test_a_block_is_pickled_and_patched_again():
    (shipped, patched), (inputs, options) = blocks("atoms"), draw("atoms")
    loaded = pickle.loads(pickle.dumps(patched))
    assert type(loaded) is type(patched) and set(patch(loaded).left.values()) == {"it is opkit's already"}
    assert_close(loaded(*inputs, **options), shipped(*inputs, **options))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pair", "atoms"])
def test_a_block_compiles(name):
    shipped, patched = blocks(name)
    inputs, options = (pair_inputs(), {"pair_mask": None}) if name == "pair" else draw(name)
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, *inputs, **options), results(shipped, *inputs, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pair", "atoms", "masked outer product", "averaging"])
@torch.no_grad()
def test_a_cuda_graph_replays_it_on_new_inputs(name):
    shipped, patched = (module.cuda() for module in blocks(name))
    inputs, options = ([x.cuda() for x in pair_inputs()], {"pair_mask": None}) if name == "pair" else draw(name, "cuda")
    patched(*inputs, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = patched(*inputs, **options)
    inputs[0].normal_()
    graph.replay()
    assert_close(found, shipped(*inputs, **options))


def test_a_block_follows_the_kernels_of_its_triangles():
    block, inputs = blocks()[1], (*pair_inputs(), None)
    patch(block, triangle_attention="torch", triangle_multiplicative="torch")
    assert operators(block, inputs) == {"attention": 1, "multiplication": 0}  # that over s


def test_layers_can_be_kept():
    block = plain.PairformerBlock(16, 0)
    report = patch(block, layers=False)
    assert type(block) is plain.PairformerBlock and "tri_mul_in" in report.swapped
    assert report.unknown == {"pair_transition": "Transition"}


def test_an_old_gpu_keeps_the_hosts_attention(monkeypatch):
    (shipped, patched), (inputs, _) = blocks("samples"), draw("samples")
    pretend(monkeypatch, (7, 5))
    expected, report = shipped(*inputs), patch(shipped)
    assert "needs compute capability 8.0" in report.left["attention_pair_bias"]
    assert report.left[""] == "its attention_pair_bias is left alone"
    assert "conditioned_transition_block" in report.swapped
    assert list(patch(patched).swapped) == ["", "attention_pair_bias"]
    assert operators(patched, inputs)["attention"] == 0
    assert_close(patched(*inputs), expected)


def test_a_described_fork():
    def forward(self, pair, kept=None, fast=False):
        update = self.down(self.up(self.norm(pair)).relu())
        return update.to(pair.dtype) if kept is None else update * kept[..., None]

    module = type("FeedForward", (nn.Module,), {"forward": forward})()
    module.norm, module.up, module.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)
    names = {"norm": "norm", "gate": None, "up": "up", "out": "down", "arguments": {"pair": "x", "kept": "mask"}}
    layer = hosts.Transition(classes=["FeedForward"], keeps_dtype="always", **names)
    host, inputs = hosts.Host(layers=[layer], switches={"fast": False}), (torch.randn(3, 8), torch.tensor([1.0, 0, 1]))
    expected = results(module, *inputs)
    narrow = replace(host, layers=[replace(layer, keeps_dtype="never")])
    assert "its result is torch.float32" in reason_for_leaving(module, hosts=[narrow])
    assert "" in patch(module, hosts=[host]).swapped
    assert_close(results(module, *inputs, fast=True), expected)
    with pytest.raises(InputTypeError, match="has no argument mask; it takes pair, kept, fast"):
        module(inputs[0], mask=None)


@pytest.mark.parametrize(
    ("describe", "message"),
    [
        (lambda: hosts.Transition(classes=["A"], up=None), "up must be the path of a submodule"),
        (lambda: hosts.Transition(classes=["A"], keeps_dtype=True), "keeps_dtype=True is not"),
        (lambda: hosts.AdaptiveNorm(classes=["A"], arguments={"s": "z"}), "maps 's' to 'z'"),
        (lambda: hosts.PairBiasAttention(classes=["A"], in_fp32="yes"), "in_fp32 must be a bool"),
        (lambda: hosts.PairBiasAttention(classes=["A"], inf=None), "inf must be an attribute's name or a number"),
        (lambda: hosts.PairBlock(classes=["A"], shared_axes=[0]), "shared_axes must list some of -3, -2 and -1"),
        (lambda: hosts.Host(layers=[hosts.PairBlock(classes=["A"], unchunked_by=["fast"])]), "not one of the switches"),
    ],
)
def test_a_malformed_description_is_an_error(describe, message):
    with pytest.raises(InputError, match=message):
        describe()
