"""The rows of `opkit bench filter_messages`: random pairs, sorted by their first ends as a neighbour list's are."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkit.core import Sample, Workload
from opkit.kernels.messages.samples import ATOMS, PAIRS, random_pairs


def baseline(neighbors: Tensor, filters: Tensor, states: Tensor, *, directed: bool) -> Tensor:
    first, second = neighbors
    sums = torch.zeros_like(states).index_add(0, first, filters * states.index_select(0, second))
    return sums if directed else sums.index_add(0, second, filters * states.index_select(0, first))


def gradients(
    function: Callable[..., Tensor], neighbors: Tensor, *floats: Tensor, directed: bool
) -> tuple[Tensor, ...]:
    """Those of an energy, as forces are. Their backward is the second order."""
    with torch.enable_grad():
        energy = function(neighbors, *floats, directed=directed).square().sum()
        return torch.autograd.grad(energy, floats, create_graph=True)


def workload(width: int, directed: bool = True, order: str = "", **fields: Any) -> Workload:
    floats = Sample((PAIRS, width), torch.float32), Sample((ATOMS, width), torch.float32)
    label = f"1.6M sorted pairs F={width} fp32{'' if directed else ' undirected'}{order}"
    return Workload(label, (random_pairs, *floats), {"directed": directed}, **{"baseline": baseline, **fields})


def workloads(function: Callable[..., Tensor]) -> list[Workload]:
    """torch.compile cannot differentiate its own backward, so the second order has only eager torch as a peer."""
    twice: dict[str, Any] = {"function": partial(gradients, function), "baseline": partial(gradients, baseline)}
    return [
        *(workload(width, directed, target=(1.5, 1.3)) for directed in (True, False) for width in (48, 128)),
        workload(50, peers=("eager",)),
        *(
            workload(width, order=", second order", target=(1.0, 3.0), peers=("eager",), floor=False, **twice)
            for width in (48, 128)
        ),
    ]
