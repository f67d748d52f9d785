"""Which pairs are close, and the rules for a box. <opkit/neighbors/geometry.cuh> has the same, to the bit."""

from torch import Tensor

from opkit.errors import InputError
from opkit.kernels.neighbors.formulas import lengths as lengths
from opkit.kernels.neighbors.formulas import listed
from opkit.kernels.neighbors.formulas import minimum_image as minimum_image

MOST_PAIRS = 2**31 - 1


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
            raise InputError(f"neighbor_pairs: box_vectors must {rule}, but it is {listed(box)}")


def check_count(count: Tensor | int, room: int) -> None:
    if (found := int(count)) > room:
        raise InputError(f"neighbor_pairs: {found} pairs lie within the cutoff; raise max_num_pairs, which is {room}")
