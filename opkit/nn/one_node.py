"""Runs a layer's many small steps as one autograd node that replays their launches.

In a layer such as triangle attention the host spends most of its time on views, casts and their autograd nodes. Here
the first call of each layout records forward, and keeps its autograd graph without the tensors. That graph is the
plan of backward, which is then recorded like any other.
"""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.compiler import is_dynamo_compiling

from opkit.backends import replay
from opkit.backends.debugging import debugging
from opkit.backends.selection import backend, chosen
from opkit.backends.torch_private import any_autocast, call_key, nobody_watches, raw_stream_getter
from opkit.backends.torch_versions import tf32_allowed
from opkit.core.recent import Recent
from opkit.nn.precision import product_dtype, under_autocast

Layer = Callable[[Sequence[Any]], Tensor]

_known: Recent[Layer] = Recent(most=256)


def as_one_node(function: Callable[..., Tensor], tensors: Sequence[Tensor | None], *settings: Any) -> Tensor:
    """`function(*tensors, *settings)`. It may read nothing else, draw no random numbers, and change no input."""
    first: Any = tensors[0]
    if is_dynamo_compiling() or debugging.on or not (first.is_cuda or chosen.backend.emulates):
        return function(*tensors, *settings)
    # A profiler may start between a checkpoint's two runs, which must save the same tensors.
    if (key := call_key((*tensors, *settings), chosen.backend, any_autocast(), profiler_counts=False)) is None:
        return function(*tensors, *settings)
    stream = first.is_cuda and raw_stream_getter()(first.get_device())  # a graph's nodes run where they were made
    key = function, key, stream, torch.is_inference_mode_enabled(), *_torch_settings()
    if (known := _known.get(key)) is not None:
        return known(tensors)

    def plain(tensors: Sequence[Any]) -> Tensor:
        return function(*tensors, *settings)

    wanted = [t is not None and t.requires_grad and torch.is_grad_enabled() for t in tensors]
    if not nobody_watches(tensors, profiler_counts=False) or (any(wanted) and torch.is_inference_mode_enabled()):
        return plain(tensors)
    if not any(wanted):
        run = replay.replaying(lambda tensors, _: [plain(tensors)], (), tuple, None)
        return _known.keep(key, lambda tensors: run(tensors)[0])(tensors)
    graph = _Graph(plain, wanted, first)
    results, forward = replay.record(graph.trace, tensors)
    if forward is None:
        del results
        return _known.keep(key, plain)(tensors)
    apply: Callable[..., Tensor] = _Node.apply
    _known.keep(key, lambda tensors: apply(graph, forward, *tensors))
    return apply(graph, lambda _: results, *tensors)


def _torch_settings() -> tuple[bool, bool]:
    return tf32_allowed(), torch.are_deterministic_algorithms_enabled()


class _Lent(threading.local):
    take: Callable[[int], Tensor]


_lent = _Lent()


class _Graph:
    """A layer's autograd graph for one layout. In place of each saved tensor it holds a position in a list."""

    def __init__(self, layer: Layer, wanted: list[bool], first: Tensor) -> None:
        self._layer, self._wanted, self._backend = layer, wanted, chosen.backend
        self._autocast = under_autocast(first) and partial(torch.autocast, first.device.type, product_dtype(first))
        self._uses: Counter[int] = Counter()
        self._backwards: Recent[replay.Run] = Recent(most=16)

    def trace(self, tensors: Sequence[Any]) -> list[Tensor]:
        """The output, and then what backward needs beside the inputs."""
        saved = list(tensors)

        def pack(tensor: Tensor) -> int | Tensor:
            if not tensor.numel():  # it has no values to follow, and no address, without which backward is not replayed
                return torch.empty_like(tensor, requires_grad=False)
            place = next((i for i, other in enumerate(saved) if other is not None and _same(tensor, other)), len(saved))
            if place == len(saved):
                saved.append(tensor.detach())
            self._uses[place] += 1
            return place

        anchor = torch.empty(0, device=tensors[0].device, requires_grad=True)
        # Each edge is a view's, since torch 2.7 lets the node of a Python function die with its tensor.
        linked = [_Link.apply(anchor, t).view_as(t) if w else t for t, w in zip(tensors, self._wanted, strict=True)]  # type: ignore[no-untyped-call]
        self._edges = [get_gradient_edge(t) for t, wants in zip(linked, self._wanted, strict=True) if wants]
        with saved_tensors_hooks(pack, lambda place: _lent.take(place) if isinstance(place, int) else place):
            out = self._layer(linked)
        self._root = get_gradient_edge(out.view_as(out))
        results = [out.detach(), *saved[len(tensors) :]]
        saved.clear()
        return results

    def backward(self, reads: list[Any]) -> Sequence[Tensor | None]:
        """`reads` holds the inputs, the other saved tensors and the incoming gradient. It is emptied."""
        watched = is_dynamo_compiling() or torch.is_grad_enabled()
        if watched or (key := call_key(reads, None, False, profiler_counts=False)) is None:
            return self._recomputed(reads[: len(self._wanted)], reads[-1])
        if debugging.on:
            return self._run(reads, ())
        if (run := self._backwards.get(key)) is None:
            run = self._backwards.keep(key, replay.replaying(self._run, (), _torch_settings, None, frees_reads=True))
        return run(reads)

    def _run(self, reads: Any, _: object) -> list[Any]:
        left = self._uses.copy()

        def take(place: int) -> Tensor:
            tensor: Tensor = reads[place]
            left[place] -= 1
            reads[place] = tensor if left[place] else None
            return tensor.detach()

        _lent.take = take
        try:
            with torch.autograd.set_multithreading_enabled(False):
                found = torch.autograd.grad([self._root], self._edges, reads[-1:], retain_graph=True, allow_unused=True)
        finally:
            del _lent.take
        return self._spread(found)

    def _recomputed(self, tensors: list[Any], grad: Tensor) -> list[Any]:
        """For a backward that is itself differentiated or watched."""
        again = torch.is_grad_enabled()
        with torch.enable_grad(), backend(self._backend.name), self._autocast() if self._autocast else nullcontext():
            # One tensor may fill two places, and each place has its own gradient.
            tensors = [t.view_as(t) if wants else t for t, wants in zip(tensors, self._wanted, strict=True)]
            out = self._layer(tensors)
        inputs = [t for t, wants in zip(tensors, self._wanted, strict=True) if wants]
        return self._spread(torch.autograd.grad(out, inputs, grad, create_graph=again, allow_unused=True))

    def _spread(self, gradients: Sequence[Any]) -> list[Any]:
        remaining = iter(gradients)
        return [next(remaining) if wants else None for wants in self._wanted]


def _same(a: Tensor, b: Tensor) -> bool:
    alike = (a.storage_offset(), a.shape, a.stride(), a.dtype) == (b.storage_offset(), b.shape, b.stride(), b.dtype)
    return alike and a.untyped_storage() is b.untyped_storage()


class _Link(torch.autograd.Function):
    """Makes a tensor need a gradient. The graph would keep a leaf alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        return tensor.detach()


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, run: replay.Run, *tensors: Any) -> Tensor:
        ctx.graph = graph
        results: list[Tensor] = run(tensors)
        ctx.save_for_backward(*tensors, *results[1:])
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        reads = [*ctx.saved_tensors, grad]
        if not is_dynamo_compiling():
            ctx.maybe_clear_saved_tensors()
        return None, None, *ctx.graph.backward(reads)
