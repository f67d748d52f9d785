import math

import numpy as np
import pytest
import torch

import opkit
from opkit.errors import InputError, InputTypeError
from opkit.ops.neighbor_pairs import cells

pairs_of = opkit.neighbor_pairs
BOXES = {
    "open": None,
    "rectangular": [[9.0, 0, 0], [0, 4.5, 0], [0, 0, 7]],
    "triclinic": [[9.0, 0, 0], [-4, 6, 0], [4.5, -3, 5]],
    "smallest": [[3.0, 0, 0], [1.5, 3, 0], [1.5, 1.5, 3]],
}


def box_of(name, device, dtype=torch.float32):
    return BOXES[name] and torch.tensor(BOXES[name], device=device, dtype=dtype)


def brute_force(positions, cutoff, box=None, batch=None):
    """Each pair's delta by its indices, in NumPy and the positions' own precision."""
    points = positions.detach().cpu().numpy()
    first, second = np.tril_indices(len(points), -1)
    with np.errstate(invalid="ignore", over="ignore"):
        deltas = points[first] - points[second]
        for axis, vector in [] if box is None else reversed(list(enumerate(box.cpu().numpy()))):
            deltas = deltas - np.round(deltas[:, axis] / vector[axis])[:, None] * vector
        kept = np.sqrt((deltas**2).sum(1)) <= cutoff
    if batch is not None:
        kept &= batch.cpu().numpy()[first] == batch.cpu().numpy()[second]
    return {(i, j): tuple(d) for i, j, d in zip(first[kept], second[kept], deltas[kept], strict=True)}


def listed(neighbors, deltas, distances, count):
    padding = neighbors[0] < 0
    assert (neighbors[:, padding] == -1).all()
    assert deltas[padding].isnan().all()
    assert distances[padding].isnan().all()
    torch.testing.assert_close(distances[~padding], deltas[~padding].norm(dim=1))
    found = dict(zip(map(tuple, neighbors.T[~padding].tolist()), map(tuple, deltas[~padding].tolist()), strict=True))
    assert len(found) == (~padding).sum() == min(count.item(), len(padding))
    return found


def assert_as_brute_force(positions, cutoff, box=None, batch=None):
    expected = brute_force(positions, cutoff, box, batch)
    assert expected
    for room in (-1, len(expected) + 3):
        results = pairs_of(positions, cutoff, room, box, True, batch=batch)
        assert listed(*results) == expected
    firsts = results[0][0, :-3]
    assert torch.equal(firsts, firsts.sort().values)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("box", BOXES)
def test_against_brute_force(device, box, dtype):
    """Most atoms lie outside the box."""
    assert_as_brute_force(6 * torch.randn(200, 3, device=device, dtype=dtype), 1.5, box_of(box, device, dtype))


@pytest.mark.parametrize("box", BOXES)
def test_a_lattice_has_pairs_at_the_cutoff_and_at_half_the_box(device, box):
    points = 1.5 * torch.cartesian_prod(*[torch.arange(-2.0, 3.0, device=device)] * 3)
    assert_as_brute_force(points, 1.5, box_of(box, device))


def test_batches(device):
    batch = torch.randint(-2, 3, (150,), device=device) << 40
    assert_as_brute_force(torch.randn(150, 3, device=device), 1.0, box_of("triclinic", device), batch)


def test_far_apart_clusters(device):
    centers = torch.tensor([[0, 0, 0], [1e6, 0, 0], [0, -1e12, 1e9], [3e38, 0, -3e38]], device=device)
    assert_as_brute_force((centers[:, None] + torch.randn(4, 30, 3, device=device)).flatten(0, 1), 0.7)


@pytest.mark.parametrize("box", ["open", "triclinic"])
def test_atoms_that_are_not_finite_are_in_no_pair(device, box):
    positions = torch.randn(80, 3, device=device)
    positions[0, 1], positions[5, 0], positions[6, 0], positions[79] = math.nan, math.inf, math.inf, -math.inf
    assert_as_brute_force(positions, 1.0, box_of(box, device))
    pairs_of(positions.requires_grad_(), 1.0, 2000, box_of(box, device))[2].nansum().backward()
    assert positions.grad.isfinite().all()


def test_a_dense_cloud_among_lone_atoms_with_and_without_room(device):
    positions = torch.cat([50 * torch.randn(300, 3), torch.rand(60, 3)]).to(device)
    assert_as_brute_force(positions, 1.0)
    cut_short = pairs_of(positions, 1.0, 1000)
    assert listed(*cut_short).items() < brute_force(positions, 1.0).items()


def test_a_dense_cloud_is_searched_in_pieces(monkeypatch):
    monkeypatch.setattr(cells, "_ATOMS", 50)
    monkeypatch.setattr(cells, "_CANDIDATES", 100)
    assert_as_brute_force(torch.rand(130, 3), 0.6)


@pytest.mark.parametrize("periodic", [False, True])
def test_against_a_kd_tree(device, periodic):
    spatial = pytest.importorskip("scipy.spatial")
    atoms = 200_000 if device == "cuda" else 3000
    side = (atoms / 0.1) ** (1 / 3)
    positions = side * torch.rand(atoms, 3, device=device, dtype=torch.float64)
    tree = spatial.KDTree(positions.cpu().numpy(), boxsize=side if periodic else None)
    box = side * torch.eye(3, device=device, dtype=torch.float64) if periodic else None
    found = listed(*pairs_of(positions, 3.0, 7 * atoms, box, True))
    assert {(j, i) for i, j in found} == tree.query_pairs(3.0)


def test_a_pair_is_kept_at_its_own_distance(device):
    positions = torch.randn(70, 3, device=device)
    distances = pairs_of(positions, 100.0)[2]
    for cutoff in distances[:10].tolist():
        assert pairs_of(positions, cutoff, 1)[3] == pairs_of(positions, cutoff)[3] == (distances <= cutoff).sum()


def test_overflow_shows_in_the_count(device):
    positions = torch.rand(4, 3, device=device)
    results = pairs_of(positions, 5.0, 4)
    assert [t.shape for t in results] == [(2, 4), (4, 3), (4,), (1,)]
    assert results[3] == 6
    assert listed(*results).items() <= brute_force(positions, 5.0).items()
    with pytest.raises(InputError, match="6 pairs lie within the cutoff; raise max_num_pairs, which is 4"):
        pairs_of(positions, 5.0, 4, check_errors=True)


@pytest.mark.parametrize("room", [-1, 3])
@pytest.mark.parametrize("points", [[], [[1, 2, 3]], [[0, 0, 0], [9, 0, 0]], [[0, 0, 0], [0, 0, 0]]])
def test_no_pair_or_a_coincident_one_gives_zero_gradients(device, points, room):
    positions = torch.tensor(points, device=device, dtype=torch.float32).view(-1, 3).requires_grad_()
    results = pairs_of(positions, 1.0, room)
    assert listed(*results) == brute_force(positions, 1.0)
    for create_graph in (True, False):
        (gradient,) = torch.autograd.grad(results[2].nansum(), positions, create_graph=create_graph)
        assert torch.equal(gradient, torch.zeros_like(positions))


@pytest.mark.parametrize("room", [-1, 5])
@pytest.mark.parametrize(
    ("box", "rule"),
    [
        ([[4.0, 0, 0], [0, 9, 0], [0, 0, 9]], "at least twice the cutoff"),
        ([[9.0, 0, 0], [5, 9, 0], [0, 0, 9]], "be reduced"),
        ([[9.0, 1, 0], [0, 9, 0], [0, 0, 9]], "lower-triangular"),
        ([[9.0, 0, 0], [0, math.inf, 0], [0, math.nan, 9]], "be finite"),
    ],
)
def test_a_bad_box(kernel_device, box, rule, room):
    positions, box = torch.rand(3, 3, device=kernel_device), torch.tensor(box, device=kernel_device)
    neighbors, deltas, distances, count = pairs_of(positions, 3.0, room, box)
    assert count == -1
    assert (neighbors == -1).all() & deltas.isnan().all() & distances.isnan().all()
    with pytest.raises(InputError, match=rule):
        pairs_of(positions, 3.0, room, box, check_errors=True)
    with opkit.backend("auto"), pytest.raises(InputError, match=rule):
        pairs_of(positions.cpu(), 3.0, room, box.cpu())


def test_gradients_to_second_order_reach_positions_and_the_box(device):
    positions = torch.tensor([[0.2, 0, 0], [8.7, 0.3, 0], [4.4, -3, 4.6], [0, 1, 0.5]], device=device).double()
    box = box_of("triclinic", device, torch.float64)

    def lists(positions, box):
        _, deltas, distances, count = pairs_of(positions, 2.0, 8, box.tril())
        return deltas[:count], distances[:count]

    arguments = positions.requires_grad_(), (box * torch.tensor([1.1, 1.05, 1.0]).to(box)[:, None]).requires_grad_()
    assert torch.autograd.grad(lists(*arguments)[1].sum(), arguments[1])[0].any()
    assert torch.autograd.gradcheck(lists, arguments, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(lists, arguments, nondet_tol=1e-12, fast_mode=True)


def energy(positions, box):
    neighbors, _, distances, _ = pairs_of(positions, 1.5, 1500, box)
    return distances.where(neighbors[0] >= 0, 0).square().sum()


def forces(function, positions, box):
    positions = positions.detach().requires_grad_()
    return torch.autograd.grad(function(positions, box), positions)[0]


def test_torch_func(device):
    positions, box = torch.randn(2, 70, 3, device=device), box_of("triclinic", device)
    torch.testing.assert_close(torch.func.grad(energy)(positions[0], box), forces(energy, positions[0], box))
    few = positions[:, :10]
    found = torch.vmap(torch.func.grad(energy), (0, None))(few, box)
    torch.testing.assert_close(found, torch.stack([forces(energy, each, box) for each in few]))


def test_it_compiles_whole_for_any_number_of_atoms(device):
    compiled, box = (
        torch.compile(energy, fullgraph=True, dynamic=True, backend="aot_eager"),
        box_of("triclinic", device),
    )
    for atoms in (20, 70):
        positions = torch.randn(atoms, 3, device=device)
        torch.testing.assert_close(forces(compiled, positions, box), forces(energy, positions, box))


@pytest.mark.gpu
def test_a_graph_follows_the_positions_and_the_box():
    positions, box, graph = torch.randn(70, 3, device="cuda"), box_of("triclinic", "cuda"), torch.cuda.CUDAGraph()
    forces(energy, positions, box)
    with torch.cuda.graph(graph):
        found = forces(energy, positions, box)
    positions.normal_()
    box.copy_(box_of("rectangular", "cuda"))
    graph.replay()
    torch.testing.assert_close(found, forces(energy, positions, box))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("atoms", [23_171, 46_342])
def test_the_last_slot_of_a_long_all_pairs_list(atoms, claim_gpu_memory):
    claim_gpu_memory(14 * atoms**2)
    positions = 2 * torch.arange(atoms, device="cuda")[:, None] * torch.tensor([1.0, 0, 0], device="cuda")
    positions[-1, 0] -= 1
    neighbors, deltas, _, count = pairs_of(positions, 1.5)
    assert (count.item(), neighbors[:, -1].tolist(), deltas[-1].tolist()) == (1, [atoms - 1, atoms - 2], [1, 0, 0])
    assert neighbors[1, :-1].max() == -1


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(
            ((torch.ones(2, 3), c), InputError, "cutoff must be positive and finite")
            for c in (0, -1, math.inf, math.nan)
        ),
        ((torch.ones(2, 3), "5"), InputTypeError, "cutoff must be a number"),
        ((torch.ones(2, 3), 1.0, 0), InputError, "unless it is -1, max_num_pairs=0 is out of range"),
        ((torch.ones(2, 3), 1.0, 2.5), InputTypeError, "max_num_pairs must be an integer"),
        ((torch.ones(2, 2), 1.0), InputError, 'positions has the shape .* "A 3"'),
        ((torch.ones(2, 3), 1.0, -1, torch.ones(3)), InputError, "box_vectors has the shape"),
        ((torch.ones(65_537, 3), 1.0), InputError, "more pairs than int32 can index; set max_num_pairs"),
    ],
)
def test_bad_input_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        pairs_of(*arguments)
