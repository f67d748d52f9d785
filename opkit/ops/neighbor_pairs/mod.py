import math
from typing import Any

import torch
from torch import Tensor

import opkit
from opkit.core import Custom, as_number, compute_dtype, integers, reals, shaped, surely
from opkit.errors import InputError

from .cells import find_pairs
from .geometry import MOST_PAIRS
from .workloads import WORKLOADS, in_order

_ROOM, _ROOM_NAME = integers(1, MOST_PAIRS), "neighbor_pairs: unless it is -1, max_num_pairs"
_FEW_ATOMS = 33  # all their pairs fit the room that tests draw


def _pairs(sizes: Any) -> int:
    room: int = sizes.A * (sizes.A - 1) // 2 if sizes.every_pair else sizes.room
    return room


def _check(t: Any) -> None:
    """Symbols are checked when the graph runs."""
    if isinstance(t.cutoff, int | float) and not 0 < t.cutoff < math.inf:
        raise InputError(f"neighbor_pairs: cutoff must be positive and finite, not {t.cutoff}")
    if isinstance(t.room, int) and not t.every_pair:
        _ROOM.accept(t.room, _ROOM_NAME)
    if isinstance(t.sizes.P, int) and t.sizes.P > MOST_PAIRS:
        raise InputError(
            f"neighbor_pairs: {t.sizes.A} atoms make more pairs than int32 can index; "
            "set max_num_pairs to the most that may lie within the cutoff"
        )


def _fix_up(t: Any) -> None:
    """Reduces the box. Backends may drop different pairs where there is too little room, so surplus atoms are NaN."""
    if t.box_vectors is not None:
        sides = 2.1 * t.cutoff + t.box_vectors.diagonal().abs()
        t.box_vectors = sides.diag() + 0.45 * sides * t.box_vectors.tanh().tril(-1)
    kept = len(t.positions) if t.every_pair else _FEW_ATOMS
    while kept < len(t.positions) and _most_pairs(t, 2 * kept) <= t.room:
        kept *= 2
    t.positions[kept:] = torch.nan


def _most_pairs(t: Any, atoms: int) -> int:
    box = None if t.box_vectors is None else t.box_vectors.double()
    return find_pairs(t.positions[:atoms].double(), box, None, 1.01 * t.cutoff).shape[1]


def _differentiable_backward(
    grad_deltas: Tensor, grad_distances: Tensor, positions: Tensor, box: Tensor | None, neighbors: Tensor, *scalars: Any
) -> tuple[Tensor, Tensor | None, None]:
    real = compute_dtype(positions.dtype)
    grads = grad_deltas.to(real), grad_distances.to(real)
    return *opkit.pair_gradients(neighbors, None, positions.to(real), box, *grads), None


_op = Custom(
    __file__,
    tensors={
        "positions": shaped("A 3", values=reals(-20.0, 20.0)),
        "box_vectors": shaped("3 3", optional=True, dtype="any", values=reals(-3.0, 3.0, finite=True)),
        "batch": shaped("A", optional=True, values=integers(0, 1)),
    },
    scalars={
        "cutoff": reals(0.7, 2.0, strict=False),
        "room": integers(528, 540, strict=False),
        "every_pair": integers(0, 1),
        "check_errors": integers(0, 0, strict=False),
    },
    outputs={
        "neighbors": shaped("2 P", dtype=torch.int32),
        "deltas": shaped("P 3"),
        "distances": shaped("P"),
        "count": shaped("1", dtype=torch.int32),
    },
    saves=["positions", "box_vectors", "neighbors"],
    axes={"A": integers(0, 2**30), "P": _pairs},
    check=_check,
    differentiable_backward=_differentiable_backward,
    drawn={"A": (12, 0, 1, 2, 33)},
    fix_up=_fix_up,
    canonical=in_order,
    replay=True,
    workloads=WORKLOADS,
)


def neighbor_pairs(
    positions: Tensor,
    cutoff: float,
    max_num_pairs: int = -1,
    box_vectors: Tensor | None = None,
    check_errors: bool = False,
    *,
    batch: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The pairs of atoms within `cutoff`, each once: (neighbors [2, P], deltas [P, 3], distances [P], count [1]).

    neighbors[0] > neighbors[1], and delta is the first's position less the second's. Padding is -1 and NaN.

    Args:
        positions: [A, 3].
        max_num_pairs: P. The pairs come first, and the count is the true one even if they do not fit. With -1, P is
            A (A - 1) / 2 and the pair (i, j) has the slot i (i - 1) / 2 + j.
        box_vectors: a periodic box [3, 3]: lower-triangular, reduced, and at least two cutoffs wide. On a GPU a bad one
            gives the count -1 and no pairs, so the list is complete only if `0 <= count <= P`: test both ends.
        check_errors: wait for the GPU, and raise for a bad box or too many pairs.
        batch: an integer for each atom. Only atoms with the same one are paired.

    >>> neighbors, _, distances, count = neighbor_pairs(torch.tensor([[0.0, 0, 0], [1, 0, 0], [2, 0, 0]]), 1.5)
    >>> neighbors.tolist(), distances.tolist(), count.item()
    ([[1, -1, 2], [0, -1, 1]], [1.0, nan, 1.0], 2)
    """
    every_pair = surely(as_number(max_num_pairs) == -1)
    room = 0 if every_pair else _ROOM.accept(max_num_pairs, _ROOM_NAME)
    neighbors, deltas, distances, count = _op(
        positions, box_vectors, batch, cutoff, room, int(every_pair), int(bool(check_errors))
    )
    return neighbors, deltas, distances, count


def test_a_pair_at_the_cutoff_is_kept(device: str) -> None:
    positions = torch.tensor([[0.0, 0, 0], [3, 4, 0]], device=device)
    for room in (-1, 1):
        assert neighbor_pairs(positions, 5.0, room)[2].tolist() == [5.0]
