"""torch's tools see an op as they see torch's own, or say why they cannot."""

import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import opkit
from opkit.backends.device import launch_counts
from opkit.errors import InputError, InputTypeError


def patched(shape=8):
    plain = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(shape), nn.GELU(), nn.Linear(8, 8))
    nn.init.normal_(plain[1].weight)
    ours = nn.Sequential(plain[0], opkit.nn.LayerNorm(shape), opkit.nn.GELU(), plain[3])
    ours.load_state_dict(plain.state_dict())
    return ours, plain


def with_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y.sin().sum(), x)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("shape", [8, (2, 8)])
def test_jit_trace(shape, device):
    ours, plain = (model.to(device) for model in patched(shape))
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(ours, torch.randn(3, 2, 8, device=device)), file)
    traced, x = torch.jit.load(io.BytesIO(file.getvalue())), torch.randn(5, 2, 8, device=device)
    assert "opkit::layer_norm" in str(traced.inlined_graph)
    torch.testing.assert_close(with_gradient(traced, x), with_gradient(plain, x))


@pytest.mark.parametrize("shape", [8, (2, 8)])
def test_symbolic_trace(shape):
    ours, plain = patched(shape)
    traced, x = torch.fx.symbolic_trace(ours), torch.randn(5, 2, 8)
    assert torch.ops.opkit.layer_norm.default in {node.target for node in traced.graph.nodes}
    torch.testing.assert_close(with_gradient(traced, x), with_gradient(plain, x))


def test_symbolic_trace_of_functions():
    def function(x):
        y = opkit.softmax(opkit.mul(x, 2), -1, torch.float64)
        return opkit.amax(opkit.attention_core(y, y, y), 1, keepdim=True)

    x = torch.randn(2, 3, 4)
    assert torch.equal(torch.fx.symbolic_trace(function)(x), function(x))
    with pytest.raises(InputError, match=r"sum: torch\.fx\.symbolic_trace knows no shapes"):
        torch.fx.symbolic_trace(lambda x: opkit.sum(x))


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_gets_the_formula(dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    from onnx.reference import ReferenceEvaluator

    (ours, plain), x, path = patched(), torch.randn(5, 8), str(tmp_path / "model.onnx")
    rows = {"dynamic_shapes": [{0: "rows"}]} if dynamo else {"dynamic_axes": {"x": {0: "rows"}}}
    torch.onnx.export(ours.eval(), (torch.randn(3, 8),), path, input_names=["x"], dynamo=dynamo, **rows)
    (found,) = ReferenceEvaluator(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), plain(x))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.parametrize("layer", ["GELU", "LayerNorm"])
def test_a_nested_tensor_is_refused(layout, layer):
    module = opkit.nn.GELU() if layer == "GELU" else opkit.nn.LayerNorm(4)
    with pytest.raises(InputTypeError, match="input is a nested tensor"):
        module(torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)], layout=layout))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("saved", [False, True])
def test_selective_checkpointing_saves_the_op_that_its_policy_names(saved, compiled, kernel_device):
    def block(x):
        return opkit.layer_norm(x.cos(), 4).sin()

    def checkpointed(x):
        return checkpoint(block, x, use_reentrant=False, context_fn=policy)

    torch.compiler.reset()
    x = torch.randn(3, 4, device=kernel_device)
    expected, before = with_gradient(block, x), launch_counts.total()
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.opkit.layer_norm.default] * saved)
    found = with_gradient(torch.compile(checkpointed, backend="aot_eager") if compiled else checkpointed, x)
    assert launch_counts.total() - before == (2 if saved else 3)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("function", [opkit.sum, opkit.var, patched([3, 8])[0][1]], ids=["sum", "var", "norm"])
def test_dynamo_is_kept_from_the_table_of_modules(function):
    """It walks through every entry, and fails if something is imported meanwhile."""
    guards = torch._dynamo.explain(lambda x: function(x))(nn.Parameter(torch.randn(3, 8))).out_guards
    assert guards and not [guard.name for guard in guards if "sys.modules" in guard.name]


def flops_of(function, *tensors):
    with torch.inference_mode(), FlopCounterMode(display=False) as forward:
        function(*tensors)
    with FlopCounterMode(display=False) as both:
        function(*[tensor.clone().requires_grad_() for tensor in tensors]).sum().backward()
    return forward.get_total_flops(), both.get_total_flops()


def test_attention_counts_its_flops():
    q, k, v = torch.randn(3, 2, 5, 8), torch.randn(3, 2, 7, 8), torch.randn(3, 2, 7, 4)
    scores, values = 2 * 6 * 5 * 7 * 8, 2 * 6 * 5 * 7 * 4
    expected = scores + values, 3 * (scores + values) + scores  # backward makes the scores again
    assert flops_of(opkit.attention_core, q, k, v) == expected
    assert flops_of(opkit.triangle_attention, q, k, v, torch.zeros(1, 2, 5, 7)) == expected


def test_the_multiplication_counts_as_in_plain_torch():
    module, z = opkit.nn.TriangleMultiplicationOutgoing(6, 4), torch.randn(2, 5, 5, 6)
    ours, plain = (flops_of(partial(module, triangle_multiplicative=name), z) for name in ("opkit", "torch"))
    assert ours == plain


@pytest.mark.parametrize("gated", [True, False])
def test_the_transition_counts_as_in_plain_torch(gated):
    def plain(x, up, out, gate=None):
        hidden = (x @ up.mT).relu() if gate is None else torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)
        return hidden @ out.mT

    tensors = torch.randn(5, 6), torch.randn(4, 6), torch.randn(6, 4), *[torch.randn(4, 6)] * gated
    ours = flops_of(lambda x, *weights: opkit.transition(x, None, None, *weights), *tensors)
    assert ours == flops_of(plain, *tensors)


@pytest.mark.slow
def test_compiled_autograd(device):
    def loss(x, w):
        y, normed = opkit.add_bias_layer_norm(x, opkit.gelu(x), w, w)
        return opkit.add(opkit.attention_core(normed, x, x), y).sin().sum()

    torch.compiler.reset()
    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 8), (8,)))
    expected, value = torch.autograd.grad(loss(x, w), (x, w)), loss(x, w)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        value.backward()
    torch.testing.assert_close((x.grad, w.grad), expected)
