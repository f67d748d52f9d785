import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import opkit
from examples import train_gpt
from opkit.errors import InputError
from opkit.nn.qkv import project_qkv
from opkit.suite.plain_gpt import PlainGPTBlock

KERNELBENCH = {"atol": 1e-4, "rtol": 1e-4}


def blocks(device, width=32, heads=4, dropout=(0.0, 0.0), **options):
    """opkit's block and torch's, with one state in which no norm is the identity."""
    ours, plain = opkit.nn.GPTBlock(width, heads, *dropout, 16, **options), PlainGPTBlock(width, heads, *dropout, 16)
    ours.load_state_dict(
        {k: v.add_(torch.randn_like(v) / 4) if "ln_" in k else v for k, v in plain.state_dict().items()}
    )
    return ours.to(device), plain.to(device)


def results(block, x, autocast=None):
    """The output and every gradient, with the same dropout and upstream gradient on each call."""
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        y = block(x)
    upstream = torch.arange(y.numel(), device=y.device).sin().bfloat16().view(y.shape).to(y.dtype)
    return [y.detach(), *torch.autograd.grad(y, (x, *block.parameters()), upstream)]


def test_is_the_formula_of_mingpt():
    block = blocks("cpu")[0].double()
    x = torch.randn(2, 5, 32, dtype=torch.float64)
    q, k, v = (t.view(2, 5, 4, 8).transpose(1, 2) for t in block.attn.c_attn(block.ln_1(x)).split(32, 2))
    logits = (q @ k.mT / math.sqrt(8)).masked_fill(torch.ones(5, 5).tril() == 0, -math.inf)
    middle = x + block.attn.c_proj((logits.softmax(-1) @ v).transpose(1, 2).reshape(x.shape))
    expected = middle + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(middle)), approximate="tanh"))
    torch.testing.assert_close(block(x), expected)


@pytest.mark.parametrize(("shape", "heads"), [((2, 7, 32), 4), ((3, 5, 21), 3), ((1, 1, 8), 8)])
@pytest.mark.parametrize("dropout", [(0.0, 0.0), (0.25, 0.5)])
def test_trains_like_plain_torch(shape, heads, dropout, device):
    pair, x = blocks(device, shape[2], heads, dropout), torch.randn(shape, device=device)
    for training in (True, False):
        torch.testing.assert_close(*[results(block.train(training), x) for block in pair])


def test_an_empty_batch(device):
    pair, x = blocks(device), torch.randn(0, 3, 32, device=device)
    torch.testing.assert_close(*[results(block, x) for block in pair])


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_accurate_as_torchs(autocast, device):
    dtype = torch.float32 if autocast else torch.bfloat16
    ours, plain = (block.to(dtype) for block in blocks(device, 64))
    x = torch.randn(4, 16, 64, device=device, dtype=dtype)
    truths = results(copy.deepcopy(plain).double(), x.double())
    found, torchs = (results(block, x, torch.bfloat16 if autocast else None) for block in (ours, plain))
    for value, torchs_value, truth in zip(found, torchs, truths, strict=True):
        assert value.dtype == dtype
        assert (value - truth).norm() <= 2 * (torchs_value - truth).norm()


def test_autocast_keeps_the_wide_activation_in_16_bits(device, monkeypatch):
    made = []
    monkeypatch.setattr("opkit.nn.gpt.bias_gelu", lambda *args: made.append(opkit.bias_gelu(*args)) or made[0])
    results(blocks(device)[0], torch.randn(2, 7, 32, device=device), torch.bfloat16)
    assert made[0].dtype == torch.bfloat16


def test_one_seed_gives_torchs_weights_and_the_mask_is_optional():
    states = []
    for kind in (opkit.nn.GPTBlock, PlainGPTBlock):
        torch.manual_seed(0)
        states.append(torch.nn.Sequential(kind(8, 2, 0, 0, 4)).state_dict())
    torch.testing.assert_close(*states, atol=0, rtol=0)
    with_mask = states[1] | {"0.attn.bias": torch.ones(1, 1, 4, 4).tril()}
    torch.nn.Sequential(opkit.nn.GPTBlock(8, 2, 0, 0, 4)).load_state_dict(with_mask, strict=True)
    assert "0.attn.bias" in with_mask


@pytest.mark.parametrize("frozen", range(4))
def test_qkv_gradients(frozen):
    shapes = (2, 3, 2), (6, 2), (6,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=i != frozen) for i, shape in enumerate(shapes)]
    assert torch.autograd.gradcheck(project_qkv, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(project_qkv, inputs)


def test_transforms():
    x = torch.randn(2, 1, 3, 32)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(*[torch.func.jvp(torch.vmap(block), (x,), (x.sin(),)) for block in blocks("cpu")])


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_compiles_whole(autocast, device):
    block, x = blocks(device, dropout=(0.0, 0.5))[0], torch.randn(2, 7, 32, device=device)
    torch.compiler.reset()
    found, expected = (
        results(f, x, autocast) for f in (torch.compile(block, fullgraph=True, backend="aot_eager"), block)
    )
    for value, wanted in zip(found, expected, strict=True):
        assert (value - wanted).norm() <= 2 * torch.finfo(autocast or torch.float32).eps * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "bf16x3"])
def test_a_cuda_graph_sees_new_inputs_and_weights(precision):
    block, x = blocks("cuda", precision=precision)[0], torch.randn(2, 7, 32, device="cuda")

    def step():
        with torch.set_grad_enabled(precision is None):
            y = block(x)
        return [y] if precision else [y.detach(), *torch.autograd.grad(y, list(block.parameters()), x)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        x.normal_()
        block.mlp.c_fc.weight.data.neg_()
        graph.replay()
        torch.testing.assert_close(captured, step())


@pytest.mark.parametrize(("shape", "heads"), [((2, 16, 96), 4), ((3, 5, 21), 3), ((0, 5, 8), 2)])
@torch.no_grad()
def test_bf16x3_follows_the_weights_within_kernelbenchs_bound(shape, heads, device):
    ours, plain = blocks(device, shape[2], heads, (0.1, 0.1), precision="bf16x3")
    x = torch.rand(shape, device=device)
    torch.testing.assert_close(ours.eval()(x), plain.eval()(x), **KERNELBENCH)
    for parameter in (*ours.parameters(), *plain.parameters()):
        parameter.data.neg_()  # which leaves no trace, not even in the version counter
    torch.testing.assert_close(ours(x), plain(x), **KERNELBENCH)


@torch.no_grad()
def test_bf16x3_compiles_whole(device):
    block, x = blocks(device, precision="bf16x3")[0], torch.rand(2, 7, 32, device=device)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", [None, "bf16x3"])
@torch.no_grad()
def test_kernelbenchs_case(precision):
    ours, plain = opkit.nn.GPTBlock(768, 8, 0, 0, 1024, precision=precision), PlainGPTBlock(768, 8, 0, 0, 1024)
    ours.load_state_dict(plain.state_dict())
    x = torch.rand(128, 512, 768, device="cuda")
    assert torch.allclose(ours.cuda()(x), plain.cuda()(x), **KERNELBENCH)


def test_bf16x3_says_what_it_cannot_do():
    block, x = blocks("cpu", dropout=(0.1, 0.0), precision="bf16x3")[0], torch.rand(2, 7, 32)
    with pytest.raises(InputError, match="no_grad"):
        block(x)
    block.requires_grad_(False)
    with pytest.raises(InputError, match="eval"):
        block(x)
    with pytest.raises(InputError, match="autocast"), torch.autocast("cpu"):
        block.eval()(x)
    with pytest.raises(InputError, match=r"float32.*bfloat16"):
        block.bfloat16()(x)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"n_head": 3}, "multiple"),
        ({"n_head": 0}, "multiple"),
        ({"attn_pdrop": 2}, "lie in"),
        ({"precision": "tf32"}, "tf32"),
    ],
)
def test_bad_settings(change, complaint):
    with pytest.raises(InputError, match=complaint):
        opkit.nn.GPTBlock(**{"n_embd": 8, "n_head": 2, "attn_pdrop": 0, "resid_pdrop": 0, "max_seqlen": 4} | change)


@pytest.mark.parametrize("shape", [(7, 32), (1, 17, 32), (1, 7, 31)])
def test_bad_shapes(shape):
    with pytest.raises(InputError, match="at most 16 tokens, 32"):
        blocks("cpu")[0](torch.zeros(shape))


def test_the_examples_curves_stay_together(kernel_device, monkeypatch):
    monkeypatch.setattr(train_gpt, "BATCH", 2)
    text = "The quick brown fox jumps over the lazy dog. " * 4
    ours, plain = (list(train_gpt.train(kind, text, 20, kernel_device)) for kind in (train_gpt.OPKIT, train_gpt.PLAIN))
    assert ours == pytest.approx(plain, abs=1e-4)
    assert ours[-1] < ours[0] / 2


def test_the_example_draws_its_picture(tmp_path):
    for package in ("matplotlib", "rich"):
        pytest.importorskip(package)
    train_gpt.main(["--steps", "2", "--plot", str(tmp_path / "loss.png")])
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
