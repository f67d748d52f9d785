import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import opkit
from opkit.core import Custom, compute_dtype, counted, integers, reals, shaped
from opkit.errors import InputError, InputTypeError

from .lattice import binned
from .search import find_pairs
from .workloads import WORKLOADS, in_order

_ROOM, _ROOM_NAME = integers(0, 2**40), "neighbor_list: max_num_pairs"
_USUAL_ATOMS = 9


def _check(t: Any) -> None:
    """Symbols are checked when the graph runs."""
    if isinstance(t.cutoff, (int, float)) and not 0 < t.cutoff < math.inf:
        raise InputError(f"neighbor_list: cutoff must be positive and finite, not {t.cutoff}")
    if t.cell is not None and (t.batch is None or not t.own_cells) and t.sizes.B != 1:
        raise InputError(f"neighbor_list: there are {t.sizes.B} cells, so batch must say which one each atom is in")


def _fix_up(t: Any) -> None:
    """Keeps the density low. Backends drop different pairs where there is too little room, so surplus atoms are NaN."""
    spread = max(len(t.positions) / _USUAL_ATOMS, 1) ** (1 / 3)
    t.positions = spread * t.positions
    if t.cell is not None:
        sides = spread * t.cutoff * (0.9 + t.cell.diagonal(0, 1, 2).abs())
        t.cell = sides.diag_embed() + sides[:, :, None] * t.cell.tril(-1) + 0.02 * t.cell.triu(1)
        if t.batch is not None and t.own_cells:
            t.batch = t.batch % len(t.cell)
        else:
            t.cell, t.pbc = t.cell[:1], None if t.pbc is None else t.pbc[:1]
    kept = min(len(t.positions), 4 * _USUAL_ATOMS)
    while not t.exact and _most_pairs(t, kept) > t.room:
        kept //= 2
    if not t.exact:
        t.positions[kept:] = torch.nan


def _most_pairs(t: Any, atoms: int) -> int:
    positions, batch, cutoff = t.positions[:atoms], None if t.batch is None else t.batch[:atoms], 1.01 * t.cutoff
    found = binned(positions, t.cell, t.pbc, batch, cutoff, t.open_axes, t.own_cells)
    return len(find_pairs(found, positions, t.cell, cutoff, t.full)[1])


def _backward(
    grad_deltas: Tensor,
    grad_distances: Tensor,
    positions: Tensor,
    cell: Tensor | None,
    batch: Tensor | None,
    pairs: Tensor,
    shifts: Tensor,
    cutoff: float,
    open_axes: int,
    own_cells: int,
    *others: Any,
) -> tuple[Tensor, Tensor | None, None, None]:
    real = compute_dtype(positions.dtype)
    arguments = pairs, shifts, positions.to(real), cell, grad_deltas.to(real), grad_distances.to(real)
    return *opkit.pair_gradients(*arguments, batch=batch if own_cells else None), None, None


_op = Custom(
    __file__,
    tensors={
        "positions": shaped("A 3", values=reals(-20.0, 20.0)),
        "cell": shaped("B 3 3", optional=True, dtype="any", values=reals(-2.0, 2.0, finite=True)),
        "pbc": shaped("B 3", optional=True, dtype=torch.bool),
        "batch": shaped("A", optional=True, values=integers(0, 1)),
    },
    scalars={
        "cutoff": reals(1.5, 2.5, strict=False),
        "open_axes": integers(0, 7),
        "own_cells": integers(0, 1),
        "full": integers(0, 1),
        "exact": integers(0, 1),
        "room": integers(150, 150, strict=False),
    },
    outputs={
        "pairs": shaped("2 P", dtype=torch.int64),
        "shifts": shaped("P 3", dtype=torch.int32),
        "deltas": shaped("P 3"),
        "distances": shaped("P"),
        "count": shaped("1", dtype=torch.int64),
    },
    saves=["positions", "cell", "batch", "pairs", "shifts"],
    axes={"A": integers(0, 2**30), "B": integers(0, 2**30), "P": counted(unless=lambda s: None if s.exact else s.room)},
    check=_check,
    backward=_backward,
    dtypes=[torch.float32, torch.float64],
    drawn={"A": (_USUAL_ATOMS, 0, 1, 40), "B": (2, 1)},
    fix_up=_fix_up,
    canonical=in_order,
    replay=True,
    workloads=WORKLOADS,
)


def _periodicity(pbc: Any, device: torch.device) -> tuple[Tensor | None, int]:
    """As a tensor [B, 3], or else as a bit for each axis that is open. Plain bools need no copy to the GPU."""
    if isinstance(pbc, bool):
        return None, 0 if pbc else 0b111
    if isinstance(pbc, (list, tuple)) and len(pbc) == 3 and all(isinstance(each, bool) for each in pbc):
        return None, sum(1 << k for k in range(3) if not pbc[k])
    try:
        flags = torch.as_tensor(pbc, device=device)
    except (TypeError, ValueError, RuntimeError):
        raise InputTypeError(f"neighbor_list: pbc must be a bool, or bools [3] or [B, 3], not {pbc!r}") from None
    if flags.is_floating_point() or flags.dim() > 2 or (flags.dim() and flags.shape[-1] != 3):
        raise InputError(f"neighbor_list: pbc must be a bool, or bools [3] or [B, 3], not {flags.dtype} {flags.shape}")
    return flags.bool(), 0


def neighbor_list(
    positions: Tensor,
    cutoff: float,
    cell: Tensor | None = None,
    pbc: bool | Sequence[bool] | Sequence[Sequence[bool]] | Tensor = True,
    *,
    batch: Tensor | None = None,
    half: bool = False,
    max_num_pairs: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """All pairs of images within `cutoff`: (pairs [2, P], shifts [P, 3], deltas [P, 3], distances [P], count [1]).

    With i, j = pairs, delta is positions[j] - positions[i] + shift @ cell, as in ASE. The pairs are sorted by i.

    Args:
        positions: [A, 3]. They may lie outside the cell.
        cell: any three vectors as rows: [3, 3], or [B, 3, 3] with `batch`. Without one nothing is periodic.
        pbc: which axes are periodic: a bool, [3] or [B, 3].
        batch: each atom's structure. Only atoms of the same one are paired.
        half: list each pair in one direction only.
        max_num_pairs: P. By default P is the count, for which the call waits for the GPU. With a number the rest is
            padding, and the list is complete only if `count <= P`: bad input gives the largest int64 as the count.

    >>> pairs, shifts, _, distances, _ = neighbor_list(torch.zeros(1, 3), 2.6, 2.5 * torch.eye(3), half=True)
    >>> pairs.tolist(), sorted(shifts.tolist()), distances.tolist()
    ([[0, 0, 0], [0, 0, 0]], [[0, 0, 1], [0, 1, 0], [1, 0, 0]], [2.5, 2.5, 2.5])
    """
    for name, tensor in (("positions", positions), ("cell", positions if cell is None else cell)):
        if not isinstance(tensor, Tensor):
            raise _op.not_a_tensor(name, tensor)
    flags, open_axes = _periodicity(pbc, positions.device)
    own_cells = cell is not None and (cell.dim() == 3 or (flags is not None and flags.dim() == 2))
    if cell is None:
        flags = None
    elif cell.dim() not in (2, 3) or cell.shape[-2:] != (3, 3):
        raise InputError(f"neighbor_list: cell must be [3, 3] or [B, 3, 3], not {list(cell.shape)}")
    else:
        if cell.dim() == 2:
            cell = cell.expand(flags.shape[0] if flags is not None and own_cells else 1, 3, 3)
        if flags is not None and flags.dim() < 2:
            flags = flags.expand(cell.shape[0], 3)
    exact = max_num_pairs is None
    room = 0 if exact else _ROOM.accept(max_num_pairs, _ROOM_NAME)
    options = open_axes, int(own_cells), int(not half), int(exact), room
    pairs, shifts, deltas, distances, count = _op(positions, cell, flags, batch, cutoff, *options)
    return pairs, shifts, deltas, distances, count


def test_a_pair_at_the_cutoff_is_left_out(device: str) -> None:
    positions = torch.tensor([[0.0, 0, 0], [3, 4, 0]], device=device)
    assert [neighbor_list(positions, cutoff)[4].item() for cutoff in (5.0, 5.000000001)] == [0, 2]


def test_an_atom_with_more_neighbours_than_are_noted(device: str) -> None:
    shifts = neighbor_list(torch.zeros(1, 3, device=device), 3.5, torch.eye(3, device=device))[1]
    assert len(shifts) == len(shifts.unique(dim=0)) == 178


def test_bad_input_gives_only_padding(device: str) -> None:
    ones = torch.ones(3, 3, device=device)
    pairs, *_, count = neighbor_list(ones, 1.0, ones, max_num_pairs=2)
    assert (pairs.tolist(), count.item()) == ([[-1, -1], [-1, -1]], 2**63 - 1)
