from contextlib import nullcontext

import pytest
import torch

import opkit
from opkit.backends.device import launch_counts
from opkit.kernels.messages import formulas, tiling
from opkit.testing.trial import deterministic

DIRECTIONS = {"both": {"directed": False}, "first": {"directed": True}, "second": {"directed": True, "reverse": True}}


def plain(neighbors, filters, states, directed, reverse=False):
    kept = (neighbors >= 0).all(0)
    (first, second), filters = (neighbors.flip(0) if reverse else neighbors)[:, kept], filters[kept]
    sums = torch.zeros_like(states).index_add(0, first, filters * states[second])
    return sums if directed else sums.index_add(0, second, filters * states[first])


def drawn(device, width, pairs=300, atoms=4):
    """The first atom has whole chunks of pairs, and the padding's filters are NaN."""
    neighbors = torch.randint(atoms, (2, pairs))
    neighbors[0, :270], neighbors[:, -3:] = 0, -1
    filters, states = torch.randn(pairs, width) / 8, torch.randn(atoms, width) / 8
    filters[-3:] = torch.nan
    return neighbors.to(device), filters.to(device).requires_grad_(), states.to(device).requires_grad_()


def three_orders(function, neighbors, *floats, **options):
    found = [values := [function(neighbors, *floats, **options)]]
    for _ in range(3):
        found.append(values := torch.autograd.grad(sum(v.sin().sum() for v in values), floats, create_graph=True))
    return found


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_every_order_runs_on_kernels(kernel_device, direction, in_order, monkeypatch):
    monkeypatch.delattr(formulas, "_rows")  # every formula needs it
    neighbors, *floats = drawn(kernel_device, 6)
    floats = [each.double() for each in floats]
    with deterministic() if in_order else nullcontext():
        found = three_orders(opkit.filter_messages, neighbors, *floats, **DIRECTIONS[direction])
    torch.testing.assert_close(found, three_orders(plain, neighbors, *floats, **DIRECTIONS[direction]))


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_rows_that_outgrow_the_cache_go_in_slabs(kernel_device, direction, monkeypatch):
    monkeypatch.setattr(tiling, "CACHED_BYTES", 0)
    monkeypatch.setattr(tiling, "SLAB_BYTES", 2 * 5 * tiling.LINE_BYTES)
    arguments, before = drawn(kernel_device, 100, atoms=5), launch_counts.total()
    found, expected = (f(*arguments, **DIRECTIONS[direction]) for f in (opkit.filter_messages, plain))
    assert launch_counts.total() - before == (4 if direction == "both" else 2)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.sum(), arguments[1:])] for out in (found, expected)))


def test_a_gradient_that_is_not_needed_is_not_computed(kernel_device):
    neighbors, filters, states = drawn(kernel_device, 4)
    out, before = opkit.filter_messages(neighbors, filters.detach(), states, directed=True), launch_counts.total()
    out.sum().backward()
    assert launch_counts.total() - before == 1


def test_a_full_list_directed_is_a_half_list_undirected():
    positions, cell, states = torch.randn(5, 3), 2 * torch.eye(3), torch.randn(5, 3)
    lists = [opkit.neighbor_list(positions, 2.5, cell, half=half) for half in (False, True)]
    full, half = ((pairs, distances[:, None].expand(-1, 3), states) for pairs, _, _, distances, _ in lists)
    torch.testing.assert_close(
        opkit.filter_messages(*full, directed=True), opkit.filter_messages(*half, directed=False)
    )
    with pytest.raises(TypeError, match="directed"):
        opkit.filter_messages(*full)
