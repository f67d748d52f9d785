"""The host's time for one call of an element-wise op, against torch.relu's."""

import inspect
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from opkit.bench.results import OPKIT, Figures, Row, judge_host
from opkit.bench.timers import Timer
from opkit.bench.verify import launching
from opkit.core.discovery import OpFolder
from opkit.errors import InputError

LABEL = "host time"
RELU = "torch.relu"
ELEMENTS = 1024
# Each pass: whether the inputs require grad, and the most that a call may take, in calls of torch.relu.
PASSES = {"no grad": (False, 1.6), "requires_grad": (True, 2.0)}
BATCHES = 30
CALLS_PER_BATCH = 200  # too few to fill the launch queue, which would make the host wait for the GPU


def tensor_count(folder: OpFolder) -> int:
    """How many tensors the folder's function takes, if it is element-wise and needs nothing else; else 0."""
    if folder.op.family != "elementwise":
        return 0
    required = [p for p in inspect.signature(folder.function).parameters.values() if p.default is p.empty]
    if len(required) != len(folder.op.tensors):
        return 0
    try:
        folder.function(*[torch.empty(ELEMENTS, device="meta")] * len(required))
    except InputError:  # its tensors may not all have one shape
        return 0
    return len(required)


def build(folder: OpFolder, device: torch.device) -> None:
    """Make the row's call once, so that its kernel is compiled."""
    folder.function(*torch.rand(tensor_count(folder), ELEMENTS, device=device))


def measure_host(folder: OpFolder, timer: Timer) -> Row:
    count = tensor_count(folder)
    row = Row(folder.name, LABEL, "host", [[ELEMENTS]] * count)
    with timer.session():
        for name, (requires_grad, target) in PASSES.items():
            tensors = [torch.rand(ELEMENTS, device=timer.device, requires_grad=requires_grad) for _ in range(count)]
            launching(partial(folder.function, *tensors))
            batches = [
                (_batch(folder.function, tensors, timer), _batch(torch.relu, tensors[:1], timer))
                for _ in range(BATCHES)
            ]
            # The best batch, because whatever else the machine does can only add time.
            ours, relu = map(min, zip(*batches, strict=True))
            row.passes[name] = Figures({OPKIT: ours, RELU: relu}, target)
            judge_host(row.passes[name], [RELU])
    return row


def _batch(function: Callable[..., Any], tensors: Sequence[Tensor], timer: Timer) -> float:
    args = tuple(tensors)
    timer.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS_PER_BATCH):
        function(*args)
    return (time.perf_counter() - start) * 1e6 / CALLS_PER_BATCH
