"""The kernel switches: their wiring on stand-ins, and the real libraries on a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch

from opkit.errors import InputError, MissingLibraryError, UsageError
from opkit.nn.switches import ATTENTION, MULTIPLICATION
from tests.attention.plain import assert_near
from tests.nn.pairs import draw_pair, mock_deepspeed, mock_libraries, random_module, results

ENDING, INCOMING = "TriangleAttentionEndingNode", "TriangleMultiplicationIncoming"
FP32, BF16 = 5e-5, 4e-2


@pytest.fixture
def calls(monkeypatch):
    return mock_libraries(monkeypatch)


@pytest.mark.parametrize(
    ("switch", "variable"), [(ATTENTION, "TRIANGLE_ATTENTION"), (MULTIPLICATION, "TRIANGLE_MULTIPLICATIVE")]
)
def test_the_argument_comes_before_the_environment(switch, variable, monkeypatch):
    monkeypatch.delenv(variable, raising=False)
    assert switch.choose() == "opkit"
    monkeypatch.setenv(variable, " ")
    assert switch.choose() == "opkit"
    monkeypatch.setenv(variable, " CuEquivariance\n")
    assert (switch.choose(), switch.choose("Torch ")) == ("cuequivariance", "torch")
    monkeypatch.setenv(variable, "flash")
    for given, source in [(None, f"{variable}='flash'"), (True, f"{variable.lower()}=True")]:
        with pytest.raises(UsageError, match=f"{source} names no kernel; use one of 'opkit', .*'torch'"):
            switch.choose(given)


def test_the_environment_is_read_on_each_call(calls, monkeypatch):
    block, x = random_module("PairBlock", 32, 32, 8, 2, 1), torch.randn(3, 3, 32, requires_grad=True)
    block(x, triangle_attention="triattention")
    assert calls == []
    monkeypatch.setenv("TRIANGLE_ATTENTION", "deepspeed")
    monkeypatch.setenv("TRIANGLE_MULTIPLICATIVE", "cuequivariance")
    block(x)
    assert calls == ["cuequivariance multiplication"] * 2 + ["deepspeed attention"] * 2


@pytest.mark.parametrize(("kernel", "bound"), [("cuequivariance", FP32), ("deepspeed", BF16)])
@pytest.mark.parametrize(("leading", "tokens", "width"), [((), 5, 3), ((2, 2), 24, 8)])
def test_attention_is_wired(kernel, bound, leading, tokens, width, calls):
    module, (x, mask) = random_module(ENDING, 12, width, 2), draw_pair(leading[1:], tokens, 12)
    x = torch.randn(*leading, *x.shape[-3:])
    for arguments in [(None, None), (mask, tokens - 2)]:
        assert_near(results(module, x, *arguments, kernel), results(module, x, *arguments, "torch"), bound)
    assert calls == [f"{kernel} attention"] * 3


def test_multiplication_is_wired(calls):
    module, (x, mask) = random_module(INCOMING, 32, 64, bias=True), draw_pair((2, 2), 4, 32)
    module.layer_norm_in.weight = module.layer_norm_out.bias = None
    for arguments in [(x, mask[0].bool()), (x[0, 0], None)]:
        found, expected = (results(module, *arguments, triangle_multiplicative=k) for k in ("cuequivariance", "torch"))
        assert_near(found, expected, FP32)
    assert calls == ["cuequivariance multiplication"] * 2


def test_a_librarys_limits_are_named(calls):
    x, mask = draw_pair((), 3, 12)
    for module, options, message in [
        (random_module(ENDING, 12, 72, 1), {"triangle_attention": "deepspeed"}, "up to 64 wide, not 72"),
        (random_module(ENDING, 12, 8, 1, inf=5), {"triangle_attention": "cuequivariance"}, "only a boolean mask"),
        (random_module(INCOMING, 12, 32), {"triangle_multiplicative": "cuequivariance"}, "multiples of 32, not c_z=12"),
    ]:
        with pytest.raises(InputError, match=message):
            module(x, mask, **options)
    with pytest.raises(InputError, match="takes no float64"):
        random_module(ENDING, 12, 8, 1)(x.double(), triangle_attention="deepspeed")
    assert calls == []


def raising(error):
    def function(*args, **kwargs):
        raise error

    return function


def test_a_missing_library_says_how_to_get_it(monkeypatch):
    block, x = random_module("PairBlock", 32, 32, 8, 2, 1), torch.randn(3, 3, 32)
    no_kernels = raising(ImportError("Error importing from cuequivariance_ops_torch."))
    for module in (None, SimpleNamespace(triangle_attention=no_kernels, triangle_multiplicative_update=no_kernels)):
        monkeypatch.setitem(sys.modules, "cuequivariance_torch", module)
        for switch in (ATTENTION, MULTIPLICATION):
            with pytest.raises(MissingLibraryError, match="pip install cuequivariance-torch cuequivariance-ops-torch"):
                block(x, **{switch.argument: "cuequivariance"})
    monkeypatch.setitem(sys.modules, "deepspeed.ops.deepspeed4science", None)
    with pytest.raises(MissingLibraryError, match="pip install deepspeed"):
        block(x, triangle_attention="deepspeed")
    mock_deepspeed(monkeypatch, raising(RuntimeError("Unable to JIT load the evoformer_attn op")))
    with pytest.raises(MissingLibraryError, match="set CUTLASS_PATH"):
        block(x, triangle_attention="deepspeed")
    mock_deepspeed(monkeypatch, raising(RuntimeError("out of memory")))
    with pytest.raises(RuntimeError, match=r"^out of memory$"):
        block(x, triangle_attention="deepspeed")


@pytest.mark.slow
def test_a_block_compiles_whole_with_the_environments_kernel(monkeypatch):
    block, (x, mask) = random_module("PairBlock", 8, 4, 4, 2, 1), draw_pair((), 4, 8)
    graphs = []
    compiled = torch.compile(block, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    monkeypatch.delenv("TRIANGLE_ATTENTION", raising=False)
    monkeypatch.setenv("TRIANGLE_MULTIPLICATIVE", " Torch")
    assert_near(results(compiled, x, mask), results(block, x, mask), FP32)
    (code,) = graphs
    assert "einsum" in code and "softmax" not in code


# cuEquivariance runs plain torch on short sequences.
TOKENS = 136


def require(kernel):
    if kernel != "opkit":
        pytest.importorskip({"cuequivariance": "cuequivariance_ops_torch", "deepspeed": "deepspeed"}[kernel])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["opkit", "cuequivariance", "deepspeed"])
@pytest.mark.parametrize(
    ("name", "tokens"), [("TriangleAttentionStartingNode", TOKENS), (ENDING, TOKENS), (ENDING, 13)]
)
def test_real_attention_agrees_with_torch(kernel, name, tokens):
    require(kernel)
    module, (x, mask) = random_module(name, 64, 32, 4, device="cuda"), draw_pair((2,), tokens, 64, "cuda")
    found = results(module, x, mask, None, kernel, autocast=torch.bfloat16)
    assert_near(found, results(module, x, mask, None, "torch"), BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["cuequivariance", "deepspeed"])
def test_real_attention_in_fp32_chunks_of_narrow_heads(kernel):
    require(kernel)
    module, (x, _) = random_module(ENDING, 64, 12, 2, device="cuda"), draw_pair((), TOKENS + 1, 64, "cuda")
    with torch.no_grad():
        assert_near([module(x, None, 50, kernel)], [module(x, None, None, "torch")], BF16)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["opkit", "cuequivariance"])
@pytest.mark.parametrize("name", ["TriangleMultiplicationOutgoing", INCOMING])
def test_real_multiplication_agrees_with_torch(kernel, name):
    require(kernel)
    module, (x, mask) = random_module(name, 64, 128, bias=True, device="cuda"), draw_pair((2,), TOKENS, 64, "cuda")
    found = results(module, x, mask, triangle_multiplicative=kernel, autocast=torch.bfloat16)
    assert_near(found, results(module, x, mask, triangle_multiplicative="torch"), BF16)
