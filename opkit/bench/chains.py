"""Chained host time: the wall time of many small calls with one backward, for each call."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opkit.bench.calls import Call, Step, tensors_in
from opkit.bench.results import Figures
from opkit.bench.timers import Announce, Timer, warm_up

CALLS = 30
# If more of a chain's time than this is spent waiting for the GPU after the last launch, the GPU set the pace.
MOST_WAITING = 0.15


class Chain:
    """CALLS calls and at most one backward. All that can be is prepared here, so that a run is little but the calls.

    With `fed`, each result is the next call's argument at that position. Without, backward starts from every result.
    """

    def __init__(self, step: Step, fed: int | None) -> None:
        self._call, self._device, self._fed = step.call, step.device, fed
        # With shared leaves, autograd would launch a kernel for each call to add up their gradients.
        links = [step.call.on_new_leaves() for _ in range(CALLS)]
        self._arguments = [(list(link.args), dict(link.kwargs)) for link in links]
        self._first = None if fed is None else links[0].args[fed]
        replaced = set() if fed is None else {id(link.args[fed]) for link in links[1:]}
        inputs = {id(x): x for link in links for x in link.inputs if x.requires_grad and id(x) not in replaced}
        self._leaves = list(inputs.values()) if step.leaves else []
        self._upstream: list[Tensor] = []  # the first run draws it

    def __call__(self) -> Sequence[Tensor | None]:
        """The gradients."""
        with torch.set_grad_enabled(bool(self._leaves)), self._call.precision(self._device):
            results = self._forward()
        if not self._leaves:
            return ()
        roots = [y for y in tensors_in(results) if y.requires_grad]
        if not self._upstream:
            self._upstream = [torch.randn_like(y) for y in roots]
        return torch.autograd.grad(roots, self._leaves, self._upstream, allow_unused=True)

    def _forward(self) -> Any:
        function, fed, result = self._call.function, self._fed, self._first
        if fed is None:
            return [function(*args, **kwargs) for args, kwargs in self._arguments]
        for args, kwargs in self._arguments:
            args[fed] = result
            result = function(*args, **kwargs)
            args[fed] = None  # else the next run would pay for freeing this one's results
        return result


def fed_position(call: Call, device: torch.device) -> int | None:
    """The first argument that the call's one result can replace, if the values then stay finite along a chain."""
    with torch.no_grad(), call.precision(device):
        args = list(call.args)
        result = call.function(*args, **call.kwargs)
        if not isinstance(result, Tensor):
            return None
        form = result.shape, result.dtype
        fitting = (i for i, x in enumerate(args) if isinstance(x, Tensor) and (x.shape, x.dtype) == form)
        if (position := next((i for i in fitting if args[i].requires_grad), None)) is None:
            return None
        for _ in range(CALLS - 1):
            if not result.isfinite().all():
                return None
            args[position] = result
            result = call.function(*args, **call.kwargs)
    return position


def chained_figures(steps: Mapping[str, Step], target: float | None, timer: Timer, announce: Announce) -> Figures:
    positions = {}
    for name, step in steps.items():
        announce(name)
        positions[name] = fed_position(step.call, timer.device)
    # The two forms cost the harness different amounts, so all contenders get the same.
    all_feed = None not in positions.values()
    chains = {name: Chain(step, positions[name] if all_feed else None) for name, step in steps.items()}
    warm_up(chains, announce)
    # The best round, because whatever else the machine does can only add time.
    best = {name: min(laps) for name, laps in timer.laps(chains, timer.chain_rounds, announce).items()}
    gpu_paced = [name for name, lap in best.items() if lap.waiting_us > MOST_WAITING * lap.wall_us]
    return Figures({name: lap.wall_us / CALLS for name, lap in best.items()}, target, gpu_paced=gpu_paced)
