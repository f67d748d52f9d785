"""pass_messages and gather_messages against index_add and index_select in fp64."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch

from opkit import gather_messages, pass_messages
from opkit.backends.device import launch_counts
from opkit.backends.emulator import emulator
from opkit.errors import InputError
from opkit.kernels.messages.ordered import CHUNK


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(params=["atomic", "deterministic"])
def either_mode(request):
    if request.param == "deterministic":
        request.getfixturevalue("deterministic")


def draw(pairs, atoms, width, device, dtype=torch.float32):
    """Runs of one first end, some padding, and whole numbers, whose sums are exact in any order."""
    neighbors = torch.randint(-1, atoms, (2, pairs), dtype=torch.int32)
    neighbors[0] = neighbors[0].sort().values
    messages, states = (torch.randint(-8, 9, (rows, width)).to(device, dtype) for rows in (pairs, atoms))
    return neighbors.to(device), messages, states


def scattered(neighbors, messages, states, directed=False):
    kept, sums = (neighbors >= 0).all(0), states.double()
    for end in neighbors[: 1 if directed else 2]:
        sums = sums.index_add(0, end[kept], messages[kept].double())
    return sums.to(states.dtype)


def gathered(neighbors, states, directed=False):
    rows = states.double()[neighbors[: 1 if directed else 2]].sum(0)
    return rows.where((neighbors >= 0).all(0)[:, None], 0).to(states.dtype)


def assert_both_ops_exact(neighbors, messages, states, directed=False):
    out = pass_messages(neighbors, messages, states, directed=directed)
    assert torch.equal(out, scattered(neighbors, messages, states, directed))
    assert torch.equal(gather_messages(neighbors, states, directed=directed), gathered(neighbors, states, directed))


def test_a_self_pair_adds_twice(device, either_mode):
    neighbors = torch.tensor([[0, -1, 1], [0, -1, 3]], device=device)
    messages, states = (torch.tensor(values, device=device)[:, None] for values in ([1.0, 5, 1], [0.0, 3, 0, 0]))
    assert pass_messages(neighbors, messages, states).flatten().tolist() == [2, 4, 0, 1]
    assert pass_messages(neighbors, messages, states, directed=True).flatten().tolist() == [1, 4, 0, 0]


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("directed", [False, True])
def test_padding_and_stray_indices_are_skipped(device, either_mode, dtype, directed):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    pairs = [(0, 1), (-1, -1), (0, -1), (-1, 2), (3, 0), (0, 3), (-2, 1), (1, -2), (low, 0), (0, high)]
    neighbors = torch.tensor(pairs, dtype=dtype, device=device).T
    messages = torch.tensor([[1.0], *[[torch.nan]] * 9], device=device, requires_grad=True)
    out = pass_messages(neighbors, messages, torch.zeros(3, 1, device=device), directed=directed)
    assert out.flatten().tolist() == [1, 0 if directed else 1, 0]
    (grad,) = torch.autograd.grad(out, messages, torch.tensor([[1.0], [2.0], [torch.nan]], device=device))
    assert grad.flatten().tolist() == [1 if directed else 3, *[0] * 9]


def test_masked_padding_leaves_weight_gradients_finite(device):
    neighbors = torch.tensor([[0, -1], [1, -1]], device=device)
    weight = torch.ones(1, device=device, requires_grad=True)
    distances = torch.tensor([1.0, torch.nan], device=device).where(neighbors[0] >= 0, 0)
    out = pass_messages(neighbors, distances[:, None] * weight, torch.zeros(3, 1, device=device))
    assert torch.autograd.grad(out[0], weight)[0].tolist() == [1]


@pytest.mark.parametrize(("pairs", "atoms"), [(0, 3), (4, 0), (4, 1)])
def test_only_padding_changes_nothing(device, either_mode, pairs, atoms):
    messages = torch.full((pairs, 2), torch.nan, device=device, requires_grad=True)
    states = torch.randn(atoms, 2, device=device)
    out = pass_messages(torch.full((2, pairs), -1, device=device), messages, states)
    assert torch.equal(out, states)
    assert torch.equal(torch.autograd.grad(out.sum(), messages)[0], torch.zeros_like(messages))


@pytest.mark.parametrize("width", [1, 3, 48, 50, 80, 1025, 4096])
def test_any_width(kernel_device, either_mode, width):
    assert_both_ops_exact(*draw(139, 7, width, kernel_device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [slice(0, 8), slice(1, 9), slice(2, 10), slice(4, 12), slice(0, 16, 2)])
def test_any_alignment_and_strides(kernel_device, either_mode, dtype, columns):
    neighbors, messages, states = draw(40, 5, 16, kernel_device, dtype)
    assert_both_ops_exact(neighbors.T.contiguous().T, messages[:, columns], states[:, columns], directed=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_sums_are_rounded_once(device, either_mode, dtype):
    neighbors = torch.tensor([[0], [1]], device=device).expand(2, 4096)
    ones = torch.ones(4096, 2, dtype=dtype, device=device)
    assert pass_messages(neighbors, ones, 4096 * ones[:2]).unique().tolist() == [8192]


@pytest.mark.gpu
def test_cuda_autocast_sums_in_fp32():
    neighbors, messages, states = draw(9, 4, 4, "cuda")
    with torch.autocast("cuda", torch.bfloat16):
        out = pass_messages(neighbors, messages.bfloat16(), states + 1 / 1024)
    assert torch.equal(out, scattered(neighbors, messages, states + 1 / 1024))


def test_crowded_atoms_at_every_offset_from_a_chunk(kernel_device, deterministic):
    counts = torch.tensor([CHUNK, CHUNK - 1, 0, CHUNK + 1, 1, CHUNK, 3 * CHUNK + 5, 2, 2 * CHUNK])
    first = torch.arange(len(counts)).repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    _, messages, states = draw(len(first), len(counts), 6, kernel_device)
    assert_both_ops_exact(first.to(kernel_device).expand(2, -1), messages, states, directed=True)


def test_10000_messages_to_one_atom_give_the_same_bits(kernel_device, deterministic):
    neighbors, _, states = draw(10_000, 50, 4, kernel_device)
    neighbors[1] = 7
    messages = torch.randn(10_000, 4, device=kernel_device)
    out = pass_messages(neighbors, messages, states)
    with emulator().thread_order("reversed") if kernel_device == "cpu" else nullcontext():
        assert torch.equal(pass_messages(neighbors, messages, states), out)
    torch.testing.assert_close(out, scattered(neighbors, messages, states), atol=1e-3, rtol=1e-5)


def test_every_order_of_derivative_launches_a_kernel(kernel_device):
    neighbors, messages, states = draw(20, 5, 4, kernel_device)
    leaf = messages.requires_grad_()
    result = pass_messages(neighbors, leaf, states)
    for order in range(4):
        incoming = torch.randint_like(result, -8, 9).requires_grad_()
        before = launch_counts.total()
        (result,) = torch.autograd.grad(result, leaf, incoming, create_graph=True)
        assert launch_counts.total() == before + 1
        expected = scattered(neighbors, incoming, 0 * states) if order % 2 else gathered(neighbors, incoming)
        assert torch.equal(result, expected)
        leaf = incoming


def test_the_states_get_the_incoming_gradient_itself(device):
    neighbors, messages, states = draw(9, 4, 4, device)
    out, incoming = pass_messages(neighbors, messages, states.requires_grad_()), torch.randn_like(states)
    assert torch.autograd.grad(out, states, incoming)[0].data_ptr() == incoming.data_ptr()


def layer(neighbors, filters, states):
    return pass_messages(neighbors, filters * gather_messages(neighbors, states), states)


def with_gradients(function, neighbors, *floats):
    leaves = [tensor.detach().requires_grad_() for tensor in floats]
    out = function(neighbors, *leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, floats[-1])


def test_second_order(device):
    neighbors, *floats = draw(5, 4, 2, device, torch.float64)
    leaves = [tensor.requires_grad_() for tensor in floats]
    assert torch.autograd.gradgradcheck(partial(layer, neighbors), leaves, fast_mode=True, nondet_tol=1e-9)


def test_one_compiled_graph_serves_every_size(kernel_device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, sizes in enumerate([(20, 5, 4), (31, 9, 6)]):
        arguments = draw(*sizes, kernel_device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert all(map(torch.equal, with_gradients(compiled, *arguments), with_gradients(layer, *arguments)))


@pytest.mark.parametrize(
    ("position", "bad", "words"),
    [
        (0, torch.zeros(3, 9).long(), "neighbors has the shape"),
        (0, torch.zeros(2, 9), "use int64 or int32"),
        (1, torch.zeros(8, 4), "messages has the shape"),
        (2, torch.zeros(4, 5), "states has the shape"),
        (2, torch.zeros(4, 4).double(), "float64"),
        (2, torch.zeros(4).expand(2**31, 4), "A must lie in"),
    ],
)
def test_a_bad_argument_is_named(position, bad, words):
    arguments = list(draw(9, 4, 4, "cpu"))
    arguments[position] = bad
    with pytest.raises(InputError, match=words):
        pass_messages(*arguments)


@pytest.mark.gpu
def test_a_graph_replays_on_new_pairs(either_mode):
    arguments, graph = draw(5000, 300, 48, "cuda"), torch.cuda.CUDAGraph()
    with_gradients(layer, *arguments)
    with torch.cuda.graph(graph):
        replayed = with_gradients(layer, *arguments)
    for _ in range(2):
        for static, fresh in zip(arguments, draw(5000, 300, 48, "cuda"), strict=True):
            static.copy_(fresh)
        graph.replay()
        expected = with_gradients(layer, *(each.cpu() for each in arguments))
        assert all(map(torch.equal, (each.cpu() for each in replayed), expected))


@pytest.mark.gpu
def test_over_2_to_the_31_elements(either_mode, claim_gpu_memory):
    rows, width = 2**19 + 8, 4096
    claim_gpu_memory(24 * 2**30)
    neighbors = torch.full((2, rows), -1, device="cuda")
    neighbors[0, -1], neighbors[1, -1] = rows - 1, rows - 2
    values = torch.zeros(rows, width, dtype=torch.bfloat16, device="cuda")
    values[-1] = 3
    out = pass_messages(neighbors, values, values)
    assert out[-2:].T.tolist() == [[3, 6]] * width and not out[:-2].any()
    out = gather_messages(neighbors, values)
    assert out[-1].tolist() == [3] * width and not out[:-1].any()


def test_wide_rows_go_in_slabs(kernel_device, monkeypatch):
    monkeypatch.setattr("opkit.kernels.messages.tiling.CACHED_BYTES", 0)
    monkeypatch.setattr("opkit.kernels.messages.tiling.SLAB_BYTES", 5 * 128)
    neighbors = torch.randint(5, (2, 9), device=kernel_device)
    messages, states = (torch.randn(rows, 70, device=kernel_device) for rows in (9, 5))
    expected = states.index_add(0, neighbors[0], messages).index_add(0, neighbors[1], messages)
    torch.testing.assert_close(pass_messages(neighbors, messages, states), expected)
    torch.testing.assert_close(gather_messages(neighbors, states), states[neighbors].sum(0))
