"""The one formula for a pair's separation, and the rules for a box. geometry.cuh has the same, to the bit."""

import torch
from torch import Tensor

from opkit.errors import InputError

MOST_PAIRS = 2**31 - 1


def minimum_image(deltas: Tensor, box: Tensor | None) -> tuple[Tensor, Tensor]:
    """The shortest deltas, and how many of each box vector were taken from them."""
    if box is None:
        return deltas, torch.zeros_like(deltas)
    counts = []
    for axis in (2, 1, 0):
        counts.append((deltas[:, axis] / box[axis, axis : axis + 1]).detach().round())
        deltas = deltas - counts[-1][:, None] * box[axis]
    return deltas, torch.stack(counts[::-1], 1)


def lengths(deltas: Tensor) -> Tensor:
    """Every derivative is 0 where atoms coincide."""
    x, y, z = deltas.unbind(1)
    squares = x * x + y * y + z * z
    return squares.masked_fill(squares == 0, 1).sqrt().masked_fill(squares == 0, 0)


def are_close(positions: Tensor, first: Tensor, second: Tensor, box: Tensor | None, cutoff: float) -> Tensor:
    return lengths(minimum_image(positions[first] - positions[second], box)[0]) <= cutoff


def box_rules(box: Tensor, cutoff: float) -> dict[str, Tensor]:
    """What a box must be, and whether it is."""
    (a_x, _, _), (b_x, b_y, _), (c_x, c_y, _) = box.detach()
    return {
        "be finite": box.isfinite().all(),
        "be lower-triangular, with the rows a, b and c": (box.triu(1) == 0).all(),
        f"have a diagonal of at least twice the cutoff {cutoff}": (box.diagonal() >= 2 * cutoff).all(),
        "be reduced: a_x >= 2|b_x|, a_x >= 2|c_x| and b_y >= 2|c_y|": (
            (a_x >= 2 * b_x.abs()) & (a_x >= 2 * c_x.abs()) & (b_y >= 2 * c_y.abs())
        ),
    }


def check_box(box: Tensor, cutoff: float) -> None:
    for rule, holds in box_rules(box, cutoff).items():
        if not holds:
            raise InputError(f"neighbor_pairs: box_vectors must {rule}, but it is {box.tolist()}")


def check_count(count: Tensor | int, room: int) -> None:
    if (found := int(count)) > room:
        raise InputError(f"neighbor_pairs: {found} pairs lie within the cutoff; raise max_num_pairs, which is {room}")
