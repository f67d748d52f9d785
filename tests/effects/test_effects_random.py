"""Random inputs."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import opkit
from opkit.core import normal, random_like, uniform
from opkit.core.declare.random import philox
from opkit.errors import DimError, InputError


def dropped(x, **options):
    return opkit.dropout_add(x, x.new_zeros(()), **options)


def test_philox_gives_its_known_answer():
    """The first vector of Random123's known-answer tests for Philox4x32-10."""
    words = philox(torch.tensor(0), torch.tensor([0]))
    assert words.tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]


@pytest.mark.parametrize(("kind", "cdf"), [(uniform(), lambda x: x), (normal(), torch.special.ndtr)])
def test_the_numbers_have_their_distribution(kind, cdf):
    values = kind.numbers(random_like(torch.empty(100_001)), torch.float64)
    assert (cdf(values.sort().values) - torch.linspace(0, 1, len(values))).abs().max() < 1.95 / len(values) ** 0.5
    for lag in range(1, 5):
        assert torch.corrcoef(torch.stack([values[lag:], values[:-lag]]))[0, 1].abs() < 4 / len(values) ** 0.5


def test_the_seed_decides_and_the_layout_does_not(device):
    def drawn(x, seed):
        torch.manual_seed(seed)
        return dropped(x)

    x = torch.ones(24, 40, device=device)
    first = drawn(x, 1)
    assert not torch.equal(first, dropped(x)) and not torch.equal(first, drawn(x, 2))
    for other in (x.t().contiguous().t(), x.repeat(1, 2)[:, ::2], x.new_ones(()).expand(24, 40), x.bfloat16()):
        assert torch.equal(drawn(other, 1).float(), first)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_numbers(reentrant, device):
    x = torch.ones(200, device=device, requires_grad=True)
    (y := checkpoint(dropped, x, use_reentrant=reentrant)).sum().backward()
    assert torch.equal(x.grad, y)


def test_backward_keeps_only_the_key(device):
    out = dropped(torch.ones(1000, device=device, requires_grad=True))
    saved = out.grad_fn.saved_tensors
    assert sum(t.untyped_storage().nbytes() for t in saved if t is not None) == 8


def test_vmap_follows_its_randomness():
    x = torch.ones(2, 100)
    same, different = (torch.vmap(dropped, randomness=mode)(x) for mode in ("same", "different"))
    assert torch.equal(*same) and not torch.equal(*different)
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropped)(x)


def test_transforms_see_the_numbers_of_the_value(device):
    x = torch.ones(100, device=device)
    assert torch.equal(*torch.func.jvp(dropped, (x,), (x,)))
    y, pull = torch.func.vjp(dropped, x)
    assert torch.equal(pull(x)[0], y)
    y = dropped(x.requires_grad_())
    (first,) = torch.autograd.grad(y.square().sum() / 2, x, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x)[0], y.square())


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_calls_draw_anew_and_backward_repeats_them(backend):
    function = torch.compile(lambda x: dropped(x, shared_dims=0) - dropped(x), fullgraph=True, backend=backend)
    x = torch.ones(3, 100, requires_grad=True)
    torch.manual_seed(1)
    first, second = function(x), function(x)
    assert first.any() and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(1)
    assert torch.equal(function(x), first)


def test_an_exported_program_draws_anew():
    class Dropped(torch.nn.Module):
        def forward(self, x):
            return dropped(x)

    x = torch.ones(100)
    program = torch.export.export(Dropped(), (x,)).module()
    assert not torch.equal(program(x), program(x))


@pytest.mark.gpu
def test_each_replay_of_a_graph_draws_anew():
    x, graph = torch.ones(100, device="cuda"), torch.cuda.CUDAGraph()
    dropped(x)
    with torch.cuda.graph(graph):
        y = dropped(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert not torch.equal(first, y)


def test_bad_arguments_are_named():
    with pytest.raises(DimError, match=r"shared_dims=\(0, 1\) is out of range"):
        dropped(torch.ones(3), shared_dims=(0, 1))
    with pytest.raises(InputError, match=r"p=1\.5 is out of range"):
        dropped(torch.ones(3), p=1.5, training=False)
    with pytest.raises(InputError, match="from a tensor, not from a float"):
        opkit.dropout_add(1.5, torch.ones(3))
