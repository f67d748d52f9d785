"""vesin's neighbour list in place of the eager call. It works in fp64, and keeps its own memory between calls."""

from typing import Any

from torch import Tensor

from opkit.bench.calls import Call
from opkit.suite import libraries


def neighbor_pairs(eager: Call) -> Call:
    from vesin import NeighborList

    positions, cutoff, _, box = eager.args
    finder = NeighborList(cutoff=cutoff, full_list=False)

    def find(positions: Tensor, box: Tensor) -> Any:
        return finder.compute(positions, box, True, "PDd", copy=False)

    return Call(find, (positions.double(), box.double()), {})


NEIGHBOR_PAIRS = libraries.vesin(neighbor_pairs)
