from torch import Tensor

from opkit.kernels.neighbors.formulas import gradients


def forward(
    pairs: Tensor,
    shifts: Tensor | None,
    positions: Tensor,
    cell: Tensor,
    batch: Tensor | None,
    by_deltas: Tensor,
    by_distances: Tensor,
) -> tuple[Tensor, Tensor]:
    vectors = cell if cell.shape[0] else None
    by_positions, by_cell = gradients(pairs, shifts, positions, vectors, batch, by_deltas, by_distances)
    return by_positions, cell.new_zeros(0, 3, 3) if by_cell is None else by_cell
