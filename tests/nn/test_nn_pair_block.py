"""The pair block, its benchmark and its example."""

import pytest
import torch

import opkit
from examples import pairformer
from opkit.bench import verify
from opkit.bench.calls import Call, Step, make_calls
from opkit.suite import models, nodes, plain_pair
from opkit.suite.multiplication import PAIR_BLOCK_CUEQUIVARIANCE, UPDATE_CUEQUIVARIANCE
from tests.attention.plain import assert_near
from tests.nn.pairs import draw_pair, mock_libraries, results

SIZES = 32, 64, 8, 2


def test_the_block_its_baseline_and_its_peer_do_the_same_work(monkeypatch):
    monkeypatch.setattr(plain_pair, "_FP64_ROWS", 2)
    calls, (z, mask) = mock_libraries(monkeypatch), draw_pair((2,), 5, 32)
    ours, eager = opkit.nn.PairBlock(*SIZES), Call(plain_pair.PlainPairBlock(*SIZES), (z, mask), {})
    ours.load_state_dict(eager.function.state_dict())
    expected = results(eager.widened().function, z.double(), mask)
    for block, options in [
        (ours, {}),
        (ours, {"chunk_size": 2}),
        (eager.function, {}),
        (PAIR_BLOCK_CUEQUIVARIANCE.adapt(eager).function, {}),
    ]:
        assert_near(results(block, z, mask, **options), expected, 1e-4)
    assert calls == ["cuequivariance multiplication"] * 2 + ["cuequivariance attention"] * 2


@pytest.mark.parametrize(
    ("name", "shared_axis"), [("tri_mul_out", 1), ("tri_mul_in", 1), ("tri_att_start", 1), ("tri_att_end", 2)]
)
def test_dropout_shares_its_mask_along_one_token_axis(name, shared_axis, device):
    block, z = opkit.nn.PairBlock(8, 4, 4, 2, 1, dropout=0.25).to(device), torch.zeros(2, 9, 9, 8, device=device)
    getattr(block, name).register_forward_hook(lambda module, args, update: update + 3)  # a fresh update is zeros
    out = block(z)
    assert torch.equal(out.amin(shared_axis), out.amax(shared_axis)) and out.unique().tolist() == [0, 4]
    assert 0.6 < out.mean() / 4 < 0.9
    assert torch.equal(block.eval()(z), z + 3)


def test_whatever_wraps_a_layers_call_still_runs():
    block, z, seen = opkit.nn.PairBlock(8, 4, 4, 2, 1, dropout=0.25), torch.randn(5, 5, 8), []
    plain_pair.randomize(block)

    def run():
        torch.manual_seed(0)
        return block(z)

    expected = run()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, args: seen.append(module)):
        torch.testing.assert_close(run(), expected)
    assert set(block.children()) < set(seen)

    class Silent(opkit.nn.TriangleAttention):
        def forward(self, x, *args):
            return seen.append("subclass") or x * 0

    block.tri_att_start = Silent(8, 4, 2)
    block.tri_mul_in.forward = lambda z, mask, **options: seen.append("instance") or z * 0
    run()
    assert seen[-2:] == ["instance", "subclass"]


@pytest.mark.parametrize("residual", [torch.bfloat16, torch.float32])
def test_the_nodes_row_passes_its_checks(residual, monkeypatch):
    monkeypatch.setattr(verify, "launching", lambda run: run())  # the formulas stand in for the kernels
    ours, eager = make_calls(nodes.attention_node(7, 32, residual), torch.device("cpu"))
    step = Step(ours, torch.device("cpu"), backward=True)
    verify.verify(step, eager)
    ours.function.node.starting = False
    with pytest.raises(verify.WrongResultError):
        verify.verify(step, eager)


def test_the_benchmarks_row_passes_its_checks(monkeypatch):
    monkeypatch.setattr(verify, "launching", lambda run: run())  # the formulas stand in for the kernels
    ours, eager = make_calls(models.pair_block(6, SIZES), torch.device("cpu"))
    step = Step(ours, torch.device("cpu"), backward=True)
    verify.verify(step, eager)
    ours.function.tri_att_end.starting = True
    with pytest.raises(verify.WrongResultError):
        verify.verify(step, eager)
    assert [row.label.split()[0] for row in models.MODELS["pair_block"]()] == ["N=384", "N=768", "N=500"]


def test_the_multiplications_peer_gets_each_argument_by_name(monkeypatch):
    mock_libraries(monkeypatch)
    x, mask = draw_pair((1,), 3, 4)
    shapes = (4,), (4,), (12, 4), None, (12, 4), None, (6,), (6,), (4, 6), None, (4, 4), None
    arguments = x, "incoming", mask, *(shape and torch.randn(shape) for shape in shapes)
    eager = Call(opkit.triangle_multiplicative_update, arguments, {})
    torch.testing.assert_close(UPDATE_CUEQUIVARIANCE.adapt(eager).outputs(x.device), eager.outputs(x.device))


def test_the_example_compares_the_switches(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    pairformer.main(["--tokens", "10", "--blocks", "1", "--steps", "2"])
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines()[2:]}
    assert [rows[name][2] for name in ("cuequivariance", "deepspeed")] == ["skipped:"] * 2
    for name in ("opkit", "triattention"):
        *_, first, _, last, loss_gap, gradient_gap = rows[name]
        assert float(last) < float(first) and float(loss_gap) < 1e-3 and float(gradient_gap) < 1e-4


def test_the_transition_calls_a_norm_that_was_put_in_its_place():
    block, z = opkit.nn.PairBlock(8, 8, 4, 2), torch.randn(3, 3, 8)
    layer = block.transition
    layer.layer_norm = torch.nn.RMSNorm(8)
    plain_pair.randomize(layer)
    y = layer.layer_norm(z)
    update = layer.linear_out(torch.nn.functional.silu(layer.linear_gate(y)) * layer.linear_up(y))
    torch.testing.assert_close((layer(z), block(z)), (update, z + update))


def test_the_transitions_update_has_the_dtype_of_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert opkit.nn.PairBlock(64, 8, 4, 2).transition(torch.randn(2, 2, 64)).dtype == torch.bfloat16


def test_an_attentions_update_of_a_transposed_pair_is_contiguous():
    assert opkit.nn.TriangleAttention(8, 4, 2)(torch.randn(4, 4, 8).transpose(0, 1)).is_contiguous()


@pytest.mark.parametrize("name", ["tri_mul_out", "tri_att_start"])
@pytest.mark.parametrize("wrong", [{"dropout": -0.5}, {"shared_axis": None}])
def test_a_sums_wrong_argument_is_named(name, wrong):
    with pytest.raises(opkit.errors.OpkitError, match=next(iter(wrong))):
        getattr(opkit.nn.PairBlock(8, 8, 4, 2), name).add_to(torch.randn(3, 3, 8), kernel="torch", **wrong)
