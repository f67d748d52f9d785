"""The scatter and the gather in torch. Skipped pairs use a spare row after the atoms', so no NaN needs masking."""

import torch
from torch import Tensor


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
    messages = rows.index_select(0, first)
    return messages if directed else messages + rows.index_select(0, second)
