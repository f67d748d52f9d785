"""What Inductor makes of element-wise ops. Most tests stop at the graphs that it would be given."""

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table

import opkit
from opkit.backends.device import launch_counts
from opkit.core.discovery import builtin_names, open_folder
from opkit.testing.checks import inputs_for
from opkit.testing.draw import Wish
from opkit.testing.trial import Trial


def with_inductors_table(function, dynamic=False):
    """The compiled function, and a list that gets the opkit operators left in its graphs."""
    kept = []

    def note(graph, inputs):
        kept.extend(str(node.target) for node in graph.graph.nodes if str(node.target).startswith("opkit"))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=note, decompositions=select_decomp_table)
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend), kept


def results(function, *tensors):
    leaves = [t.detach().requires_grad_() for t in tensors]
    out = function(*leaves)
    return out, *torch.autograd.grad(out.float().square().sum(), leaves)


def test_every_built_in_formula_is_shown():
    ops = [
        op for name in builtin_names() if (op := open_folder(name).op).family == "elementwise" and not op.keep_kernel
    ]
    ops = [op for op in ops if not (op.declaration.mutates or op.declaration.is_random)]  # tests/effects has those
    trials = [Trial(op, inputs_for(op).usual(Wish((torch.float32,), edges=False)), "reference") for op in ops]
    calls = [(trial.op, trial.scalars) for trial in trials]

    def everything(inputs):
        return [op(*tensors, *scalars) for (op, scalars), tensors in zip(calls, inputs, strict=True)]

    def with_gradients(function):
        outputs = function([trial.tensors for trial in trials])
        leaves = [t for trial in trials for t in trial.tensors]
        return outputs, torch.autograd.grad(outputs, leaves, [torch.ones_like(out) for out in outputs])

    compiled, kept = with_inductors_table(everything)
    torch.testing.assert_close(with_gradients(compiled), with_gradients(everything), equal_nan=True)
    assert kept == []


def test_the_formula_keeps_the_ops_strides_and_dtypes():
    def function(x, y):
        return opkit.mul(opkit.sigmoid_gate(x.mT, y), 2.0).mT.view(-1)

    compiled, kept = with_inductors_table(function, dynamic=True)
    tensors = torch.randn(3, 5).bfloat16(), torch.randn(3)
    torch.testing.assert_close(results(compiled, *tensors), results(function, *tensors))
    assert kept == []


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("mod.py", "Elementwise(__file__,", "Elementwise(__file__, keep_kernel=True,"),
        ("cpu_kernel.py", "limit * torch.tanh(x / limit)", "(x / limit).tanh_().mul(limit)"),
        ("cpu_kernel.py", "limit * torch.tanh(x / limit)", "limit * torch.tanh(x / limit) if x.any() else x"),
    ],
)
def test_an_op_keeps_its_kernel_if_it_asks_or_its_formula_cannot_be_traced(folder, edit, file, old, new):
    edit(folder / file, old, new)
    softclip, x = opkit.load(folder), torch.randn(4)
    compiled, kept = with_inductors_table(softclip)
    torch.testing.assert_close(results(compiled, x), results(softclip, x))
    assert any(name.endswith("_forward.default") for name in kept)


def test_the_emulator_keeps_the_kernel():
    gelu, x = opkit.gelu, torch.randn(4)
    with opkit.backend("emulator"):
        compiled, kept = with_inductors_table(gelu)
        torch.testing.assert_close(results(compiled, x), results(gelu, x), rtol=0, atol=0)
    assert len(kept) == 2
    assert not any(getattr(torch.ops.opkit, name.split(".")[1]).default in select_decomp_table() for name in kept)


@pytest.mark.gpu
def test_inductor_launches_no_kernel_of_a_fused_op():
    def function(x, y):
        return opkit.mul(opkit.sigmoid_gate(x, y.sin()), 2.0) + 1

    tensors = torch.randn(2, 33, 65, device="cuda")
    expected, before = results(function, *tensors), launch_counts.total()
    torch.testing.assert_close(
        results(torch.compile(function, fullgraph=True), *tensors), expected, rtol=1e-4, atol=1e-4
    )
    assert launch_counts.total() == before


def blocks():
    pair = opkit.nn.PairBlock(64, 64, 32, 2)
    for parameter in pair.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    return {"gpt": (opkit.nn.GPTBlock(64, 2, 0, 0, 32), (2, 20, 64)), "pair": (pair, (1, 20, 20, 64))}


@pytest.mark.parametrize("name", ["gpt", "pair"])
def test_a_compiled_block_never_joins_its_projections_gradients(name):
    block, shape = blocks()[name]
    compiled, kept = with_inductors_table(block)
    x = torch.randn(shape)
    torch.testing.assert_close(results(compiled, x), results(block, x), rtol=1e-4, atol=1e-4)
    assert "opkit._sum_of_products.default" in kept


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt", "pair"])
def test_reduce_overhead_replays_a_block_without_launching(name):
    block, shape = blocks()[name]
    block = block.cuda().bfloat16()
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x, before = torch.randn(shape, device="cuda").bfloat16(), launch_counts.total()
        found = [t.clone() for t in results(compiled, x)]
        launched = launch_counts.total() - before
        for ours, expected in zip(found, results(block, x), strict=True):
            assert (ours - expected).float().norm() < 0.02 * expected.float().norm()
    assert launched == 0
