"""The ops on messages in torch. Skipped pairs use a spare row after the atoms', which takes their NaN."""

import torch
from torch import Tensor

from opkit.kernels.neighbors.formulas import rows_at


def _rows(neighbors: Tensor, atoms: int) -> Tensor:
    ends = neighbors.long()
    return ends.where(((ends >= 0) & (ends < atoms)).all(0), atoms)


def _with_spare_row(states: Tensor) -> Tensor:
    return torch.cat([states, states.new_zeros(1, states.shape[1])])


def scatter(neighbors: Tensor, messages: Tensor, states: Tensor, directed: int) -> Tensor:
    first, second = _rows(neighbors, states.shape[0])
    sums = _with_spare_row(states).index_add(0, first, messages)
    return (sums if directed else sums.index_add(0, second, messages))[:-1]


def gather(neighbors: Tensor, states: Tensor, directed: int) -> Tensor:
    first, second = _rows(neighbors, states.shape[0])
    rows = _with_spare_row(states)
    messages = rows_at(rows, first)
    return messages if directed else messages + rows_at(rows, second)


def filtered(neighbors: Tensor, filters: Tensor, states: Tensor, directed: int) -> Tensor:
    first, second = _rows(neighbors, states.shape[0])
    rows, filters = _with_spare_row(states), filters.where(first[:, None] < states.shape[0], 0)
    sums = torch.zeros_like(rows).index_add(0, first, filters * rows_at(rows, second))
    return (sums if directed else sums.index_add(0, second, filters * rows_at(rows, first)))[:-1]


def multiplied(neighbors: Tensor, left: Tensor, right: Tensor, directed: int) -> Tensor:
    first, second = _rows(neighbors, left.shape[0])
    left, right = _with_spare_row(left), _with_spare_row(right)
    products = rows_at(left, first) * rows_at(right, second)
    return products if directed else products + rows_at(left, second) * rows_at(right, first)
