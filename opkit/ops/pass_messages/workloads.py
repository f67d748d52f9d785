"""The rows of `opkit bench pass_messages`: random pairs, in order of their first ends as a neighbour list has them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkit.core import Sample, Workload
from opkit.kernels.messages.samples import ATOMS, PAIRS, random_pairs


def baseline(neighbors: Tensor, messages: Tensor, states: Tensor) -> Tensor:
    return states.index_add(0, neighbors[0], messages).index_add(0, neighbors[1], messages)


def workload(width: int, shuffled: bool = False, **fields: Any) -> Workload:
    floats = Sample((PAIRS, width), torch.float32), Sample((ATOMS, width), torch.float32)
    label = f"1.6M {'shuffled' if shuffled else 'sorted'} pairs F={width} fp32"
    return Workload(label, (partial(random_pairs, shuffled=shuffled), *floats), baseline=baseline, **fields)


WORKLOADS = [
    *(workload(width, target=(1.5, 1.3)) for width in (48, 128)),
    *(workload(width, shuffled=True, backward=False) for width in (48, 128)),
    *(workload(width, peers=("eager",)) for width in (50, 64, 80)),
    Workload(
        "256 sorted pairs F=48 fp32",
        (partial(random_pairs, pairs=256, atoms=32), Sample((256, 48), torch.float32), Sample((32, 48), torch.float32)),
        baseline=baseline,
        chained=True,
        host_target=(1.0, 2.0),
    ),
]
