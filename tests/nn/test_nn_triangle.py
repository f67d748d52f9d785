"""The triangle modules against their formulas, their checkpoints, their memory, and bad input."""

import copy
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import opkit
from opkit.errors import InputError
from tests.attention.plain import assert_near
from tests.nn.pairs import attention_formula, draw_pair, multiplication_formula, random_module, results

NODES = ["TriangleAttentionStartingNode", "TriangleAttentionEndingNode"]
DIRECTIONS = ["TriangleMultiplicationOutgoing", "TriangleMultiplicationIncoming"]
KINDS = {
    **dict.fromkeys(NODES, ((12, 8, 2), attention_formula, "triangle_attention")),
    **dict.fromkeys(DIRECTIONS, ((12, 20), multiplication_formula, "triangle_multiplicative")),
}
FP32, BF16 = 5e-5, 6e-2


def by_formula(name, module, x, mask):
    return results(copy.deepcopy(module).double(), x.double(), mask, call=KINDS[name][1])


@pytest.mark.parametrize(("name", "bias"), list(zip(KINDS, [False, True, False, True], strict=True)))
def test_opkit_gives_the_formula(name, bias, device):
    module, (x, mask) = random_module(name, *KINDS[name][0], bias=bias, device=device), draw_pair((2,), 6, 12, device)
    assert_near(results(module, x, mask), by_formula(name, module, x, mask), FP32)


@pytest.mark.parametrize("kernel", ["opkit", "torch"])
@pytest.mark.parametrize("name", KINDS)
def test_leading_axes_masks_and_precisions(name, kernel):
    sizes, _, switch = KINDS[name]
    module, (x, mask) = random_module(name, *sizes, bias=True), draw_pair((2, 3), 5, 12)
    for pair, pair_mask in [(x, mask[0].bool()), (x, mask[:, :1].long()), (x[0, 0].transpose(0, 1), None)]:
        assert_near(
            results(module, pair, pair_mask, **{switch: kernel}), by_formula(name, module, pair, pair_mask), FP32
        )
    x = x.bfloat16()
    for pair, autocast in [(x.float(), torch.bfloat16), (x, torch.bfloat16), (x, None), (x.half(), torch.float16)]:
        found = results(module, pair, mask, autocast=autocast, **{switch: kernel})
        assert found[0].dtype == (autocast or x.dtype)
        assert_near(found, by_formula(name, module, x, mask), BF16)
    assert module(x[:0], mask[:0], **{switch: kernel}).shape == (0, 3, 5, 5, 12)


@pytest.mark.parametrize("kernel", ["opkit", "torch"])
@pytest.mark.parametrize("name", [NODES[1], DIRECTIONS[1]])
def test_any_bias_or_norm_parameter_may_be_absent_or_present(name, kernel):
    module, (x, mask) = random_module(name, *KINDS[name][0]), draw_pair((), 5, 12)
    for key, layer in module.named_modules():
        if key in ("linear", "mha.linear_q", "linear_b_p"):
            layer.bias = torch.nn.Parameter(torch.randn(layer.out_features))
        elif isinstance(layer, torch.nn.LayerNorm):
            layer.weight, layer.bias, layer.eps = None, None, 0.5
    assert_near(results(module, x, mask, **{KINDS[name][2]: kernel}), by_formula(name, module, x, mask), FP32)


def test_a_small_inf_only_lowers_a_logit_and_a_true_one_gives_no_nan():
    x, mask = draw_pair((), 5, 12)
    module, soft = random_module(NODES[1], 12, 8, 2, inf=2.0), torch.rand(5, 5)
    assert_near(results(module, x, soft), by_formula(NODES[1], module, x, soft), FP32)
    module.inf = float("inf")
    assert_near(results(module, x, mask), results(module, x, mask, triangle_attention="torch"), FP32)


@pytest.mark.parametrize("kernel", ["opkit", "torch"])
@pytest.mark.parametrize("name", NODES)
def test_chunks_change_nothing(name, kernel):
    module, (x, mask) = random_module(name, 12, 8, 2), draw_pair((2,), 7, 12)
    assert_near(results(module, x, mask, 3, kernel), results(module, x, mask, None, kernel), FP32)
    before = x.clone()
    with torch.no_grad():
        torch.testing.assert_close(module(x, mask, 3, kernel, True), module(x, mask, None, kernel))
    assert torch.equal(x, before)


class Allocations(TorchDispatchMode):
    """The operator and size of each new tensor, and the most elements that were alive at once."""

    def __init__(self):
        super().__init__()
        self.made, self.peak, self._alive = [], 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        old = [t.untyped_storage() for t in tree_leaves(args) if torch.is_tensor(t)]
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.untyped_storage() not in old:
                self.made.append((func._schema.name, tensor.numel()))
                self._alive[tensor.untyped_storage()] = tensor.numel()
        self.peak = max(self.peak, sum(self._alive.values()))
        return result


@pytest.mark.parametrize("name", NODES)
def test_chunks_bound_the_memory_of_inference(name):
    module, (x, mask) = random_module(name, 32, 8, 4), draw_pair((), 32, 32)
    peaks = []
    for chunk_size in (2, None):
        with torch.no_grad(), Allocations() as allocations:
            module(x, mask, chunk_size)
        peaks.append(allocations.peak / x.numel())
    assert peaks[0] < 2.2 and peaks[1] > 6


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("name", NODES)
def test_neither_node_copies_or_adds_a_whole_pair(name, adds, kernel_device):
    module, (x, mask) = random_module(name, 16, 8, 2, device=kernel_device), draw_pair((2,), 9, 16, kernel_device)
    x = (x.transpose(1, 2) if adds else x).detach().requires_grad_()
    upstream = torch.randn_like(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        out = module.add_to(x, mask, dropout=0.25) if adds else module(x, mask)
        torch.autograd.grad(out, [x, *module.parameters()], upstream)
    whole = {
        event.name
        for event in profile.events()
        if any(torch.Size(shape).numel() >= x.numel() for shape in event.input_shapes if shape)
    }
    assert "aten::addmm_" in whole and out.stride() == x.stride()
    assert not whole & {"aten::copy_", "aten::clone", "aten::add", "aten::add_", "aten::zero_", "aten::fill_"}


def added_by_formula(module, x, mask, dropout=0.0, shared_axis=-3, transposed=False, **_):
    seen = (x.transpose(-2, -3), mask.mT) if transposed else (x, mask)
    update = attention_formula(module, *seen)
    return opkit.dropout_add(update.transpose(-2, -3) if transposed else update, x, dropout, shared_dims=shared_axis)


@pytest.mark.parametrize(
    ("name", "swapped", "options"),
    [
        (NODES[0], False, {}),
        (NODES[0], False, {"dropout": 0.25, "transposed": True, "shared_axis": -2}),
        (NODES[0], True, {"dropout": 0.25}),
        (NODES[1], True, {"dropout": 0.5, "transposed": True, "shared_axis": -2}),
        (NODES[1], False, {"dropout": 0.25, "shared_axis": 0}),
        (NODES[1], True, {"chunk_size": 2}),
        (NODES[1], False, {"dropout": 0.25, "chunk_size": 2}),
        (NODES[0], True, {"transposed": True, "kernel": "torch"}),
        (NODES[0], False, {"dropout": 0.25, "kernel": "torch"}),
    ],
)
def test_add_to_is_the_sum_with_dropout_adds_mask(name, swapped, options, device):
    module, (x, mask) = random_module(name, 12, 8, 2, bias=True, device=device), draw_pair((2,), 5, 12, device)
    x = x.transpose(1, 2) if swapped else x
    torch.manual_seed(1)
    found = results(module, x, mask, call=type(module).add_to, **options)
    torch.manual_seed(1)
    with opkit.backend("reference"):
        expected = results(copy.deepcopy(module).double(), x.double(), mask, call=added_by_formula, **options)
    assert_near(found, expected, FP32)


def test_add_to_keeps_an_fp32_residual_under_autocast(device):
    module, (x, mask) = opkit.nn.TriangleAttention(12, 8, 2).to(device), draw_pair((), 5, 12, device)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(module.add_to(x, mask, dropout=0.25), x)  # a fresh update is zeros
        assert module.add_to(x.bfloat16(), mask).dtype == torch.bfloat16


def test_add_to_refuses_a_bad_dropout():
    with pytest.raises(InputError, match="TriangleAttention: dropout"):
        opkit.nn.TriangleAttention(12, 8, 2).add_to(torch.zeros(3, 3, 12), dropout=-0.5)


@pytest.mark.parametrize("flags", [(False, False), (True, False), (False, True), (True, True)])
def test_both_inplace_flags_add_the_input(flags):
    module, (z, mask) = random_module(DIRECTIONS[0], 12, 20), draw_pair((), 5, 12)
    before = z.clone()
    torch.testing.assert_close(module(z, mask, *flags), module(z, mask) + all(flags) * before)
    assert torch.equal(z, before)


def test_torchs_multiplication_holds_sums_beyond_fp16():
    module, z = random_module(DIRECTIONS[0], 12, 20), torch.randn(4, 4, 12)
    with torch.no_grad():
        module.linear_a_p.weight *= 1000
        module.linear_b_p.weight *= 1000
        assert_near([module(z.half(), triangle_multiplicative="torch")], [multiplication_formula(module, z)], 1e-2)


@pytest.mark.parametrize("openfold", [False, True])
def test_checkpoints_load_strictly(openfold):
    def state(norms, linears, biased):
        shapes = {f"{name}.{kind}": (width,) for name, width in norms.items() for kind in ("weight", "bias")}
        shapes |= {f"{name}.weight": shape for name, shape in linears.items()}
        shapes |= {f"{name}.bias": linears[name][:1] for name in biased if openfold}
        return {key: torch.randn(shape) for key, shape in shapes.items()}

    linears = {"linear": (2, 12), "mha.linear_o": (12, 16)} | {f"mha.linear_{part}": (16, 12) for part in "qkvg"}
    attention = state({"layer_norm": 12}, linears, ["mha.linear_g", "mha.linear_o"])
    linears = {"linear_z": (12, 20), "linear_g": (12, 12)} | {f"linear_{a}_{b}": (20, 12) for a in "ab" for b in "pg"}
    multiplication = state({"layer_norm_in": 12, "layer_norm_out": 20}, linears, linears)
    for name, (sizes, _, _) in KINDS.items():
        module, checkpoint = (
            getattr(opkit.nn, name)(*sizes, bias=openfold),
            attention if name in NODES else multiplication,
        )
        module.load_state_dict(checkpoint, strict=True)
        torch.testing.assert_close(dict(module.state_dict()), checkpoint)


@pytest.mark.parametrize(("name", "sizes"), [(NODES[0], (128, 8, 16)), (DIRECTIONS[0], (128, 64))])
def test_first_weights(name, sizes):
    module = getattr(opkit.nn, name)(*sizes, bias=True)
    for key, parameter in module.named_parameters():
        if key.endswith(("bias", "_g.weight", "_o.weight", "_z.weight")):
            assert not parameter.any(), key
        elif "norm" not in key:
            assert parameter.var().item() == pytest.approx(1 / 128, rel=0.1), key
            assert parameter.abs().max() < 2.28 * 128**-0.5
    assert not module(torch.randn(3, 3, 128)).any()


@pytest.mark.parametrize("name", [NODES[1], DIRECTIONS[1]])
def test_bad_input_is_named(name):
    module, x = random_module(name, *KINDS[name][0]), torch.randn(2, 5, 5, 12)
    for arguments, message in [
        ((x[:, :4],), r"\(2, 4, 5, 12\), and must be square"),
        ((x[..., :8],), r"must be square: \(\*, N, N, 12\)"),
        ((x.long(),), "floating-point tensor, not torch.int64"),
        ((x.to("meta"),), "is on meta, but the parameters"),
        ((x, torch.ones(2, 5)), r"mask has the shape \(2, 5\), and must be \(2, 5, 5\)"),
        ((x, torch.ones(3, 5, 5)), "mask has the shape"),
        ((x, torch.ones(1, 2, 5, 5)), "mask has the shape"),
        ((x, torch.ones(5, 5, device="meta")), "mask is on meta"),
        ((x, 1.0), "mask must be a tensor or None, not float"),
    ]:
        with pytest.raises(InputError, match=f"{name}: .*{message}"):
            module(*arguments)


def test_bad_settings_are_named():
    x, multiplication = torch.randn(5, 5, 12), random_module(DIRECTIONS[0], 12, 20)
    multiplication.layer_norm_out.eps = 0.1
    for call, message in [
        (lambda: opkit.nn.TriangleAttention(12, 8, 0), "no_heads must be a positive integer, not 0"),
        (lambda: opkit.nn.TriangleAttention(12, 8, 2, inf=-1e9), "inf is taken off"),
        (lambda: opkit.nn.TriangleAttention(12, 8, 2)(x, chunk_size=0), "chunk_size must be a positive integer"),
        (lambda: opkit.nn.TriangleMultiplicationIncoming(12, 2.5), "c_hidden must be a positive integer"),
        (lambda: multiplication(x), "eps=1e-05 and eps=0.1"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_second_derivatives():
    module, x = random_module(NODES[1], 4, 2, 2).double(), torch.randn(3, 3, 4, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(module, x.requires_grad_(), fast_mode=True)


@pytest.mark.gpu
@pytest.mark.slow
def test_inference_on_3000_tokens(claim_gpu_memory):
    claim_gpu_memory(20 * 2**30)
    x = torch.randn(3000, 3000, 128, device="cuda", dtype=torch.bfloat16)
    mask, column = torch.rand(3000, 3000, device="cuda") < 0.9, 2990
    module = random_module(NODES[1], 128, 32, 4, device="cuda")
    with torch.no_grad():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        found = module(x, mask, 128)[:, column]
        assert torch.cuda.max_memory_allocated() - before < 2 * x.nbytes

        y, mha = torch.nn.functional.layer_norm(x.float(), (128,), *module.layer_norm.parameters()), module.mha
        linears = mha.linear_q, mha.linear_k, mha.linear_v
        q, k, v = (linear(y[:, column]).view(3000, 4, 32).transpose(0, 1) for linear in linears)
        logits = (q @ k.mT / 32**0.5 + module.linear(y).permute(2, 1, 0)).masked_fill(~mask[:, column], -1e9)
        heads = (logits.softmax(-1) @ v).transpose(0, 1).flatten(1)
        assert_near([found], [mha.linear_o(mha.linear_g(y[:, column]).sigmoid() * heads)], BF16)
