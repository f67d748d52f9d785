from typing import Any

import torch
from torch import Tensor

from opkit.core import Custom, indices, integers, reals, shaped
from opkit.errors import InputError

_VALUES = reals(-20.0, 20.0, finite=True)


def _check(t: Any) -> None:
    if t.shifts is None and t.batch is not None:
        raise InputError("pair_gradients: batch needs shifts, since the atoms of neighbor_pairs share one box")
    if t.batch is None and t.sizes.B > 1:
        raise InputError(f"pair_gradients: there are {t.sizes.B} cells, so batch must say which one each atom is in")


def _fix_up(t: Any) -> None:
    if t.shifts is None:
        t.batch, t.cell = None, (1 + t.cell.diagonal(0, 1, 2).abs()).diag_embed() + 0.4 * t.cell.tanh().tril(-1)
    if t.batch is None:
        t.cell = t.cell[:1]


_op = Custom(
    __file__,
    tensors={
        "pairs": shaped("2 P", values=indices("A", padding=-1)),
        "shifts": shaped("P 3", optional=True, dtype=torch.int32, values=integers(-1, 1)),
        "positions": shaped("A 3", values=_VALUES),
        "cell": shaped("B 3 3", values=_VALUES),  # B is 0 where nothing is periodic
        "batch": shaped("A", optional=True, values=indices("B", padding=-1)),
        "by_deltas": shaped("P 3", values=_VALUES),
        "by_distances": shaped("P", values=_VALUES),
    },
    outputs={"by_positions": shaped("A 3"), "by_cell": shaped("B 3 3")},
    axes={"A": integers(0, 2**30), "B": integers(0, 2**30)},
    check=_check,
    dtypes=[torch.float32, torch.float64],
    drawn={"P": (11, 0, 1, 70), "A": (5, 0, 1), "B": (2, 0, 1)},
    fix_up=_fix_up,
    replay=True,
)


def pair_gradients(
    pairs: Tensor,
    shifts: Tensor | None,
    positions: Tensor,
    cell: Tensor | None,
    by_deltas: Tensor,
    by_distances: Tensor,
    *,
    batch: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """From an energy's gradients by a list's deltas [P, 3] and distances [P], those by the positions and the cell.

    This is the backward of `neighbor_list`, or with `shifts=None` of `neighbor_pairs`. Padding is skipped.

    >>> pairs, shifts = torch.tensor([[0], [1]]), torch.zeros(1, 3, dtype=torch.int32)
    >>> positions = torch.tensor([[0.0, 0, 0], [2, 0, 0]])
    >>> pair_gradients(pairs, shifts, positions, None, torch.zeros(1, 3), torch.ones(1))[0].tolist()
    [[-1.0, 0.0, 0.0], [1.0, 0.0, 0.0]]
    """
    for name, tensor in (("positions", positions), ("cell", positions if cell is None else cell)):
        if not isinstance(tensor, Tensor):
            raise _op.not_a_tensor(name, tensor)
    if cell is None:
        return _op(pairs, shifts, positions, positions.new_empty(0, 3, 3), None, by_deltas, by_distances)[0], None
    cells, batch = (cell[None], None) if cell.dim() == 2 else (cell, batch)
    by_positions, by_cell = _op(pairs, shifts, positions, cells.to(positions.dtype), batch, by_deltas, by_distances)
    return by_positions, (by_cell[0] if cell.dim() == 2 else by_cell).to(cell.dtype)


def test_padding_may_hold_nan(device: str) -> None:
    pairs, positions = torch.tensor([[0, -1], [1, -1]], device=device), torch.eye(3, device=device).requires_grad_()
    by_distances = torch.tensor([1.0, torch.nan], device=device, requires_grad=True)
    found = pair_gradients(pairs, None, positions, None, by_distances[:, None].expand(2, 3), by_distances)[0]
    assert all(each.isfinite().all() for each in (found, *torch.autograd.grad(found[0, 0], (positions, by_distances))))
