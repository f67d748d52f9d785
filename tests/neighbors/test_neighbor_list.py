import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import opkit
from opkit.errors import InputError, InputTypeError, UsageError
from opkit.ops.neighbor_list import search
from opkit.testing.trial import deterministic

build = pytest.importorskip("ase.build")
ase = pytest.importorskip("ase")
ase_list = pytest.importorskip("ase.neighborlist").neighbor_list

list_of = opkit.neighbor_list
BAD = 2**63 - 1
SKEWED = [[2.5, 0.2, 0], [1.9, 2.2, -0.3], [-3.1, 0.4, -2.4]]  # and left-handed


def listed(pairs, shifts, deltas, distances, count):
    """The deltas by (i, j, *shift), of a list that holds together."""
    pairs, shifts, deltas, distances = (each.detach().cpu() for each in (pairs, shifts, deltas, distances))
    used = min(count.item(), len(distances))
    assert (pairs[:, used:] == -1).all() and not shifts[used:].any()
    assert deltas[used:].isnan().all() and distances[used:].isnan().all()
    assert (pairs[0, :used].diff() >= 0).all()
    torch.testing.assert_close(distances[:used], deltas[:used].norm(dim=1))
    found = dict(zip(map(tuple, torch.cat([pairs.T, shifts], 1)[:used].tolist()), deltas.tolist(), strict=False))
    assert len(found) == used
    return found


def by_ase(structures, cutoff, half=False):
    found, start = {}, 0
    for atoms in structures:
        for i, j, shift, delta in zip(*(each.tolist() for each in ase_list("ijSD", atoms, cutoff)), strict=True):
            if not half or (j - i, *shift) > (0, 0, 0, 0):
                found[start + i, start + j, *shift] = delta
        start += len(atoms)
    return found


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    np.testing.assert_allclose([found[key] for key in expected], list(expected.values()), atol=1e-6)


def tensors(structures, device):
    positions = np.concatenate([atoms.positions for atoms in structures])
    cell, pbc = np.stack([atoms.cell.array for atoms in structures]), np.stack([atoms.pbc for atoms in structures])
    batch = np.repeat(np.arange(len(structures)), [len(atoms) for atoms in structures])
    return [torch.tensor(each, device=device) for each in (positions, cell, pbc, batch)]


def assert_as_ase(structures, cutoff, device, half=False, spare=None):
    positions, cell, pbc, batch = tensors(structures, device)
    expected = by_ase(structures, cutoff, half)
    room = None if spare is None else len(expected) + spare
    results = list_of(positions, cutoff, cell, pbc, batch=batch, half=half, max_num_pairs=room)
    assert len(results[3]) == len(expected) + (spare or 0)
    assert_same(listed(*results), expected)


@pytest.fixture(scope="module")
def crystals():
    simple = ("fcc", "bcc", "hcp", "diamond", "sc", "bct", "rhombohedral", "orthorhombic")
    states = zip(ase.data.chemical_symbols, ase.data.reference_states, strict=False)
    found = [
        build.bulk(name)
        for name, state in states
        if state
        and state["symmetry"] in simple
        and "basis" not in state
        and name not in ("Ga", "P", "S", "Cl", "Br", "I", "U", "Np")
    ]
    assert len(found) > 60
    return found


def test_the_elements_bulk_crystals(device, crystals):
    assert_as_ase(crystals, 5.0, device)


@pytest.mark.parametrize(("half", "spare"), [(False, None), (True, None), (False, 0), (True, 45)])
def test_slabs_wires_and_molecules_in_one_batch(device, half, spare):
    slabs = build.fcc111("Cu", (2, 1, 3)), build.bcc110("Fe", (1, 1, 2), vacuum=1.0), build.mx2()
    others = build.nanotube(3, 3), build.molecule("C6H6"), build.molecule("H2O"), build.bulk("Si").repeat((4, 3, 1))
    assert not slabs[0].cell[2].any()
    assert_as_ase([*slabs, *others], 4.5, device, half, spare)


@st.composite
def drawn_atoms(draw):
    generator = np.random.default_rng(draw(st.integers(0, 999)))
    pbc = np.array(draw(st.tuples(*[st.booleans()] * 3)))
    cell = generator.normal(size=(3, 3)) * [[draw(st.sampled_from([0.7, 2.0, 6.0]))] for _ in range(3)]
    assume(1 / np.linalg.norm(np.linalg.inv(cell), axis=0).max() > 0.3)  # ASE is slow for thinner ones
    positions = generator.normal(size=(draw(st.integers(1, 6)), 3)) * draw(st.sampled_from([1.0, 3.0]))
    positions += generator.integers(-40, 40, positions.shape) * pbc @ cell * draw(st.booleans())
    return ase.Atoms(positions=positions, cell=cell * (pbc | draw(st.booleans()))[:, None], pbc=pbc)


def test_drawn_cells(device):
    @settings(max_examples=15, derandomize=True, database=None, deadline=None)
    @given(st.lists(drawn_atoms(), min_size=1, max_size=2), st.booleans())
    def holds(structures, half):
        assert_as_ase(structures, 2.0, device, half)

    holds()


def test_any_basis_of_a_lattice_gives_the_same_pairs(device):
    atoms = ase.Atoms(positions=np.random.default_rng(0).normal(size=(3, 3)), cell=SKEWED, pbc=True)
    basis = np.array([[1, 0, 0], [900, 1, 0], [-70, 31, 1]]) @ np.array([[1, 2, 0], [0, 1, 0], [0, -1, 1]])
    positions, cell, *_ = tensors([atoms], device)
    found = listed(*list_of(positions, 3.0, cell.new_tensor(basis) @ cell[0]))
    assert_same({(i, j, *(shift @ basis)): delta for (i, j, *shift), delta in found.items()}, by_ase([atoms], 3.0))


@pytest.mark.parametrize("pbc", [True, False, (True, False, True)], ids=str)
def test_many_atoms_in_fp32(device, pbc):
    """The pairs are those of the same numbers in fp64, even at the cutoff of a lattice that lies far out."""
    positions = 1000 + 1.1 * torch.cartesian_prod(*[torch.arange(7.0)] * 3)[torch.randperm(343)]
    cell = 7.7 * torch.eye(3)
    atoms = ase.Atoms(positions=positions.double().numpy(), cell=cell.double().numpy(), pbc=pbc)
    assert_same(listed(*list_of(positions.to(device), 2.2, cell.to(device), pbc)), by_ase([atoms], 2.2))


def test_a_pair_is_left_out_at_its_own_distance_and_kept_just_beyond(device):
    """These are lengths whose root torch gets a last bit wrong on some CPUs, and a few others."""
    points = torch.randn(400, 3, dtype=torch.float64)
    squares = sum(points.square().unbind(1))
    exact = np.sqrt(squares.numpy())
    for index in np.argsort(squares.sqrt().numpy() == exact)[:6]:
        pair = torch.stack([0 * points[index], points[index]]).to(device)
        assert [list_of(pair, cutoff)[4] for cutoff in (exact[index], np.nextafter(exact[index], 9))] == [0, 2]


def test_the_forms_of_cell_pbc_and_batch(device):
    positions, cell = torch.randn(8, 3, device=device), torch.tensor(SKEWED, device=device)
    batch, slab = torch.arange(8, device=device) % 2, [True, True, False]
    expected = listed(*list_of(positions, 2.0, cell.expand(2, 3, 3), cell.new_tensor([slab] * 2).bool(), batch=batch))
    assert any(key[2:] != (0, 0, 0) for key in expected) and all((key[0] - key[1]) % 2 == 0 for key in expected)
    for pbc in (slab, [slab] * 2, np.array(slab), torch.tensor([1, 1, 0])):
        assert listed(*list_of(positions, 2.0, cell.double(), pbc, batch=batch.int())) == expected
    assert listed(*list_of(positions, 2.0, cell, slab, batch=(batch << 40) - 3)) == expected
    assert listed(*list_of(positions, 2.0)) == listed(*list_of(positions, 2.0, cell * 0, False))


@pytest.mark.parametrize("side", [1e9, 1e30])
def test_a_huge_side_is_an_open_one(device, side):
    positions, cell = 3 * torch.randn(40, 3, device=device), torch.tensor([3, 3, side], device=device).diag()
    assert listed(*list_of(positions, 2.0, cell)) == listed(*list_of(positions, 2.0, cell, (True, True, False)))


def test_the_cpus_work_grows_with_the_pairs(monkeypatch):
    tried, spread = [], search._spread
    monkeypatch.setattr(search, "_PIECE", 5000)
    monkeypatch.setattr(search, "_spread", lambda starts, counts: tried.append(counts.sum()) or spread(starts, counts))
    positions, cell = 12 * torch.rand(2000, 3), torch.tensor([[12.0, 0, 0], [1200, 12, 0], [0, 0, 1e6]])
    count = list_of(positions, 1.5, cell, half=True)[4]
    assert count == opkit.neighbor_pairs(positions, 1.5, 1, cell.diagonal().diag())[3]
    assert count < sum(tried) < 10 * count


def test_overflow_shows_in_the_count(device):
    positions, cell = torch.rand(3, 3, device=device), torch.tensor(SKEWED, device=device)
    whole = listed(*list_of(positions, 4.0, cell))
    for room in (0, 1, 70):
        results = list_of(positions, 4.0, cell, max_num_pairs=room)
        assert results[4] == len(whole) > room == len(results[3])
        assert listed(*results).items() < whole.items()


def test_atoms_that_are_not_finite_are_in_no_pair(device):
    positions, cell = torch.randn(9, 3, device=device), torch.tensor(SKEWED, device=device)
    positions[6, 1], positions[7, 0], positions[8] = math.nan, math.inf, -math.inf
    results = list_of(positions.requires_grad_(), 2.0, cell.requires_grad_(), max_num_pairs=300)
    assert listed(*results) == listed(*list_of(positions[:6], 2.0, cell))
    assert all(each.isfinite().all() for each in torch.autograd.grad(results[3].nansum(), (positions, cell)))


@pytest.mark.parametrize(
    ("cell", "atom", "structure", "words"),
    [
        ([[3.0, 0, 0], [0, 3, 0], [0, 0, 0]], 0.5, 1, "cell 1 has no volume"),
        ([[3.0, 1, 0], [0, 3, 1], [3, 4, 1]], 0.5, 1, "cell 1 has no volume"),
        ([[3.0, 0, 0], [0, math.nan, 0], [0, 0, math.inf]], 0.5, 1, "cell 1 must be finite"),
        ([[0.01, 0, 0], [0, 0.01, 0], [0, 0, 0.01]], 0.5, 1, "cell 1 is so small that .* over 1048576 of its images"),
        (SKEWED, 0.5, 2, "batch holds 2, which has no cell"),
        (SKEWED, 0.5, -1, "batch holds -1, which has no cell"),
        (SKEWED, 1e30, 1, "atom 2 lies over"),
        (SKEWED, 5e9, 1, "atom 2 lies over"),
    ],
)
def test_bad_values(device, cell, atom, structure, words):
    positions = torch.tensor([[0.0, 0, 0], [1, 0, 0], [atom, 0, 0]], device=device, requires_grad=True)
    cells, batch = torch.tensor([SKEWED, cell], device=device), torch.tensor([0, 0, structure], device=device)
    with pytest.raises(InputError, match=words):
        list_of(positions, 2.0, cells, batch=batch)
    pairs, shifts, deltas, distances, count = list_of(positions, 2.0, cells, batch=batch, max_num_pairs=40)
    assert count == BAD and listed(pairs, shifts, deltas, distances, 0 * count) == {}
    assert not torch.autograd.grad(distances.nansum(), positions)[0].any()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        *(({"cutoff": cutoff}, InputError, "positive and finite") for cutoff in (0, math.inf, math.nan)),
        ({"positions": [[0, 0, 0]]}, InputTypeError, "positions must be a tensor"),
        ({"cell": np.eye(3)}, InputTypeError, "cell must be a tensor"),
        ({"cell": torch.ones(3)}, InputError, r"cell must be \[3, 3\] or"),
        ({"cell": torch.ones(2, 3, 3)}, InputError, "there are 2 cells, so batch must say"),
        ({"cell": torch.ones(2, 3, 3), "pbc": [[True] * 3] * 3}, InputError, "pbc has the shape"),
        ({"pbc": [True, False]}, InputError, "pbc must be a bool"),
        ({"pbc": "yes"}, InputTypeError, "pbc must be a bool"),
        ({"batch": torch.zeros(2)}, InputTypeError, "batch has the unsupported dtype"),
        ({"max_num_pairs": -1}, InputError, "max_num_pairs=-1 is out of range"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=words):
        list_of(**{"positions": torch.ones(2, 3), "cutoff": 1.0, "cell": torch.eye(3), **arguments})


def crystals_energy(positions, cells, room=None):
    batch = torch.arange(positions.shape[0], device=positions.device) % 2
    pairs, _, deltas, distances, _ = list_of(positions, 2.0, cells, batch=batch, max_num_pairs=room)
    kept = pairs[0] >= 0
    return (distances.where(kept, 0).sin() * deltas.where(kept[:, None], 0)[:, 0].cos()).sum()


def box_energy(positions, cells):
    pairs, deltas, distances, _ = opkit.neighbor_pairs(
        positions, 2.0, 30, cells[0].abs().diagonal().diag() + 2 * torch.eye(3).to(cells)
    )
    kept = pairs[0] >= 0
    return (distances.where(kept, 0).sin() * deltas.where(kept[:, None], 0)[:, 0].cos()).sum()


def system(device, atoms=7):
    cells = torch.tensor([SKEWED] * 2, dtype=torch.float64) + 0.1 * torch.rand(2, 3, 3)
    return [each.to(device).requires_grad_() for each in (2 * torch.randn(atoms, 3).double(), cells)]


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("energy", [crystals_energy, box_energy])
def test_second_derivatives_run_on_kernels(kernel_device, energy, in_order, monkeypatch):
    def second(*inputs):
        first = torch.autograd.grad(energy(*inputs), inputs, create_graph=True)
        return *first, *torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    inputs = system(kernel_device)
    with opkit.backend("reference"):
        assert torch.autograd.gradgradcheck(energy, inputs, fast_mode=True, nondet_tol=1e-12)
        expected = second(*inputs)
    monkeypatch.delattr("opkit.kernels.neighbors.formulas.separations")  # every formula needs it
    with deterministic() if in_order else nullcontext():
        torch.testing.assert_close(second(*inputs), expected)
    assert all(each.any() for each in expected)


@pytest.mark.parametrize("room", [None, 200])
def test_it_compiles_whole_for_any_number_of_atoms(room):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(crystals_energy, fullgraph=True, dynamic=True, backend="aot_eager")
        for inputs in (system("cpu", 5), system("cpu", 9)):
            found, expected = (torch.autograd.grad(f(*inputs, room), inputs) for f in (compiled, crystals_energy))
            torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, cell: opkit.neighbor_list(x, 1.0, 0 * cell), r"it is \[\[0.0, 0.0, 0.0\], "),
        (lambda x, cell: opkit.neighbor_list(x + 2.0**40, 1.0, cell), r"at \[1099511627776.0, "),
        (lambda x, cell: opkit.neighbor_pairs(x, 1.0, 50, -cell), r"it is \[\[-4.0, "),
    ],
)
def test_bad_input_is_shown_under_torch_func(call, words):
    with pytest.raises(InputError, match=words):
        torch.func.grad(lambda *leaves: call(*leaves)[-2].sum(), (0, 1))(torch.rand(5, 3), 4 * torch.eye(3))


def test_torch_func():
    positions, cells = system("cpu")
    expected = torch.autograd.grad(crystals_energy(positions, cells), (positions, cells))
    torch.testing.assert_close(torch.func.grad(crystals_energy, (0, 1))(positions, cells), expected)
    both, mapped = torch.stack([positions, -positions]).detach(), torch.vmap(crystals_energy, (0, None, None))
    torch.testing.assert_close(mapped(both, cells, 200), crystals_energy(positions, cells).expand(2))
    with pytest.raises(UsageError, match="under vmap"):
        mapped(both, cells, None)


@pytest.mark.gpu
def test_a_graph_captures_a_fixed_length_and_follows_the_cells():
    (positions, cells), graph = system("cuda"), torch.cuda.CUDAGraph()
    torch.autograd.grad(crystals_energy(positions, cells, 300), positions)
    with torch.cuda.graph(graph):
        found = torch.autograd.grad(crystals_energy(positions, cells, 300), (positions, cells))
    cells.detach().mul_(0.9)
    graph.replay()
    torch.testing.assert_close(found, torch.autograd.grad(crystals_energy(positions, cells), (positions, cells)))
