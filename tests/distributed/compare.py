"""Holds a call on DTensors to the same call on whole tensors in one process."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

from opkit.backends.device import launch_counts


def spread(tensor, mesh, placements):
    """A DTensor leaf with this value. The terms of a Partial one differ between the processes."""
    placements = placements if isinstance(placements, list) else [placements]
    stored = [Replicate() if p.is_partial() else p for p in placements]
    local = distribute_tensor(tensor.detach().clone(), mesh, stored, src_data_rank=None).to_local()
    for axis, placement in enumerate(placements):
        if placement == Partial():
            local = local * (mesh.get_local_rank(axis) + 1) / sum(range(mesh.size(axis) + 1))
    strides = tensor.contiguous().stride()
    made = DTensor.from_local(local.contiguous(), mesh, placements, shape=tensor.shape, stride=strides)
    return made.requires_grad_(tensor.is_floating_point())


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def assert_same(found, expected):
    tolerance = 1e-9 if expected[0].dtype == torch.float64 else 1e-4
    torch.testing.assert_close(
        [*map(whole, found)], [*map(whole, expected)], rtol=tolerance, atol=tolerance, equal_nan=True
    )


def _derivatives(function, inputs, order):
    """The outputs and `order` rounds of gradients, and how many kernels each direction launched."""
    before = launch_counts.total()
    outputs = function(*inputs)
    forward = launch_counts.total() - before
    outputs = latest = list(outputs) if isinstance(outputs, tuple) else [outputs]
    found, leaves = list(outputs), [t for t in inputs if t.requires_grad]
    for left in reversed(range(order)):
        latest = [t for t in latest if t.requires_grad]
        # Not a constant, so that the next order passes through the incoming gradients too.
        incoming = [t.cos() for t in latest]
        latest = torch.autograd.grad(latest, leaves, incoming, create_graph=left > 0, materialize_grads=True)
        found += latest
    return outputs, found, (forward, launch_counts.total() - before - forward)


def agree(function, mesh, *placed, gives=None, order=1, on_shards=None, kernels=False):
    """`placed` holds (tensor, placement) pairs, and `gives` is the first output's placement. Returns the gradients."""
    plain = [t.clone().requires_grad_(t.is_floating_point()) for t, _ in placed]
    _, expected, _ = _derivatives(function, plain, order)
    outputs, found, launches = _derivatives(on_shards or function, [spread(t, mesh, p) for t, p in placed], order)
    assert_same(found, expected)
    if gives is not None:
        assert list(outputs[0].placements) == (gives if isinstance(gives, list) else [gives]), outputs[0].placements
    assert not kernels or all(launches), f"forward and backward launched {launches} kernels"
    return found[len(outputs) :]


@contextmanager
def collectives():
    """Gives a Counter that holds the collectives by name once the block has ended."""
    counts = Counter()
    with CommDebugMode() as mode:
        yield counts
    counts.update({str(op).split(".")[-1]: count for op, count in mode.get_comm_counts().items()})
