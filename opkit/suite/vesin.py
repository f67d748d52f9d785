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


def neighbor_list(eager: Call) -> Call:
    """It takes one structure at a time, so a batch is a loop."""
    from vesin import NeighborList

    positions, cutoff, cell = eager.args
    sizes = eager.kwargs["batch"].bincount().tolist() if "batch" in eager.kwargs else [len(positions)]
    finders = [NeighborList(cutoff=cutoff, full_list=True) for _ in sizes]  # each keeps its own results

    def find(positions: Tensor, cell: Tensor) -> Any:
        structures = zip(finders, positions.split_with_sizes(sizes), cell.view(-1, 3, 3), strict=True)
        return [finder.compute(points, box, True, "PSDd", copy=False) for finder, points, box in structures]

    return Call(find, (positions.double(), cell.double()), {})


NEIGHBOR_PAIRS, NEIGHBOR_LIST = libraries.vesin(neighbor_pairs), libraries.vesin(neighbor_list)
