import math
from pathlib import Path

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


HUGE_BOXES = {
    "cube of 1e14": [[1e14, 0, 0], [0, 1e14, 0], [0, 0, 1e14]],
    "cube of 3e38": [[3e38, 0, 0], [0, 3e38, 0], [0, 0, 3e38]],
    "slab of 1e9": [[6.0, 0, 0], [0, 6, 0], [0, 0, 1e9]],
    "slab of 1e30": [[6.0, 0, 0], [0, 6, 0], [0, 0, 1e30]],
    "tilted wire": [[1e30, 0, 0], [2, 3, 0], [-1, 1.5, 4]],
    "triclinic": [[1e20, 0, 0], [-4e19, 1e20, 0], [5e19, 3e19, 1e20]],
    "steep": [[1e30, 0, 0], [4e29, 4, 0], [0, 0, 3]],
}
both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@both_precisions
@pytest.mark.parametrize("box", HUGE_BOXES)
def test_a_huge_box(device, box, dtype):
    """Negative coordinates wrap to the box's far side."""
    positions = 6 * torch.rand(100, 3, device=device, dtype=dtype) - 3
    assert_as_brute_force(positions, 1.5, torch.tensor(HUGE_BOXES[box], device=device, dtype=dtype))


@both_precisions
@pytest.mark.parametrize("sides", [(1e14, 1e14, 1e14), (6, 6, 1e9), (6, 6, 1e30)], ids=str)
def test_a_huge_side_gives_the_pairs_of_a_side_of_100(device, sides, dtype):
    positions = 6 * torch.rand(300, 3, device=device, dtype=dtype)
    box = positions.new_tensor(sides).diag()
    assert listed(*pairs_of(positions, 1.5, 4000, box, True)) == brute_force(positions, 1.5, box.clamp(max=100))


@both_precisions
@pytest.mark.parametrize("side", [1e9, 1e30])
def test_a_huge_side_leaves_the_cells_small(monkeypatch, side, dtype):
    tried, are_close = [], cells.are_close
    monkeypatch.setattr(cells, "are_close", lambda *args: tried.append(len(args[1])) or are_close(*args))
    positions = 20 * torch.rand(2000, 3, dtype=dtype) - 10
    count = pairs_of(positions, 1.5, 1, positions.new_tensor([20, 20, side]).diag())[3]
    assert count < sum(tried) < 20 * count  # 27 cells hold 6.4 times the volume of a ball that one spans


@both_precisions
@pytest.mark.parametrize("box", [None, "triclinic"])
def test_clusters_where_coordinates_are_coarse(device, box, dtype):
    """From where fp64 rounds a cell's index, to where neighbouring numbers lie cutoffs apart."""
    centers = torch.tensor([[1e14, 0, 0], [0, -2e15, 0], [0, 3e15, 7e15], [-1.5 * 2**54, 0, 0], [0, 0, 1e19]])
    positions = (centers.double()[:, None] + 2 * torch.randn(5, 40, 3).double()).flatten(0, 1).to(device, dtype)
    assert_as_brute_force(positions, 1.5, box and positions.new_tensor(HUGE_BOXES[box]))


@pytest.mark.parametrize(("dtype", "side"), [(torch.float32, 1e6), (torch.float64, 1e14)], ids=str)
def test_pairs_across_the_faces_of_a_huge_box(device, dtype, side):
    positions = (2 * torch.randn(150, 3, device=device, dtype=dtype)) % side
    assert_as_brute_force(positions, 1.5, positions.new_tensor([side] * 3).diag())


@both_precisions
def test_atoms_far_outside_the_box_disturb_no_others(device, dtype):
    """Their own nearest images are mostly rounding, but a pair that is listed lies within the cutoff."""
    positions, box = 3 * torch.randn(130, 3, device=device, dtype=dtype), box_of("triclinic", device, dtype)
    positions[100:] *= torch.logspace(4, 37, 30, device=device)[:, None]
    found = listed(*pairs_of(positions, 1.5, 2000, box, True))
    assert brute_force(positions[:100], 1.5, box).items() <= found.items() <= brute_force(positions, 1.5, box).items()


@pytest.mark.parametrize("box", ["open", "smallest"])
@pytest.mark.parametrize(
    ("dtype", "power"),
    [(torch.float32, p) for p in (-140, -55, 55, 64, 120)] + [(torch.float64, p) for p in (-1060, -500, 500, 1000)],
    ids=str,
)
def test_any_unit_of_length(device, box, dtype, power):
    """At the outer powers the formula's squares underflow or overflow. Atoms 0 and 1 are a pair all the same."""
    unit = 2.0**power
    positions = unit * torch.randn(70, 3, device=device, dtype=dtype)
    positions[1] = positions[0]
    box = None if box == "open" else unit * box_of(box, device, dtype)
    assert_as_brute_force(positions, 1.5 * unit, box)


def test_the_limits_of_fp64_and_of_batch_ids(device):
    positions = torch.randn(80, 3, device=device, dtype=torch.float64)
    batch = torch.tensor([-(2**63), 2**63 - 1, 2**53, 2**53 + 1], device=device).repeat(20)
    assert_as_brute_force(positions, 1.5, positions.new_tensor([1.7e308] * 3).diag(), batch)
    assert_as_brute_force(positions, 1.797e308, None, batch)
    positions[:40, 0], positions[40:, 0], positions[:, 1:] = 1e308, -1e308, 1e-10 * positions[:, 1:]
    assert_as_brute_force(positions, 1e-10, None, batch)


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


@pytest.mark.parametrize(("side", "capacity", "complete"), [(9.0, 6, True), (9.0, 5, False), (7.0, 6, False)])
def test_the_documented_test_catches_overflow_and_a_bad_box(kernel_device, side, capacity, complete):
    documented = "0 <= count.item() <= capacity"
    assert documented in (Path(__file__).parents[2] / "docs/neighbors.md").read_text()
    positions, box = torch.rand(4, 3, device=kernel_device), side * torch.eye(3, device=kernel_device)
    count = pairs_of(positions, 4.0, capacity, box)[3]
    assert eval(documented, {"count": count, "capacity": capacity}) == complete
    assert count == (-1 if side == 7 else 6)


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
