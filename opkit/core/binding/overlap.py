"""Whether tensors that are written to share memory, with themselves or with other arguments."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import gcd
from operator import add, attrgetter, le
from typing import NamedTuple

import torch
from torch import Tensor

from opkit.backends.debugging import byte_span


class _Places(NamedTuple):
    """In bytes, with the last axis for those of one value."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "_Places":
        return cls((*tensor.shape, tensor.itemsize), (*(stride * tensor.itemsize for stride in tensor.stride()), 1))


def overlaps(tensors: Sequence[Tensor | None], written: Sequence[bool]) -> Iterator[tuple[int, int]]:
    """Pairs of positions, with one that is written first. A tensor that overlaps itself is paired with itself."""
    if _lie_apart([tensor for tensor in tensors if tensor is not None]):
        return
    spans = []
    for index, tensor in enumerate(tensors):
        if tensor is not None and (size := tensor.nbytes):
            if not tensor.is_contiguous():
                size = byte_span(tensor)[1]
                if written[index] and _meets_itself(_Places.of(tensor)):
                    yield index, index
            spans.append((tensor.get_device(), (start := tensor.data_ptr()), start + size, index, tensor))
    spans.sort()
    for place, (device, start, end, index, tensor) in enumerate(spans, 1):
        while place < len(spans) and spans[place][:2] < (device, end):
            _, later_start, _, other, later = spans[place]
            place += 1
            if written[index] or written[other]:
                solid = tensor.is_contiguous() and later.is_contiguous()
                if solid or _meet(_Places.of(tensor), _Places.of(later), later_start - start):
                    yield (index, other) if written[index] else (other, index)


def _lie_apart(tensors: Sequence[Tensor]) -> bool:
    """The usual case, which an optimizer's hundreds of tensors need found with no loop in Python."""
    if not all(map(Tensor.is_contiguous, tensors)):
        return False
    starts = list(map(Tensor.data_ptr, tensors))
    ends = sorted(map(add, starts, map(attrgetter("nbytes"), tensors)))
    return all(map(le, ends, sorted(starts)[1:]))


@lru_cache(maxsize=1024)
def _meets_itself(places: _Places) -> bool:
    reach = 1
    for stride, size in sorted(zip(places.strides, places.shape, strict=True)):
        if size > 1 and stride < reach:
            marks, (own,) = _canvas((places, 0))
            return stride == 0 or int(own.fill_(True).numel()) > int(marks.count_nonzero())
        reach += (size - 1) * stride
    return False


@lru_cache(maxsize=1024)
def _meet(first: _Places, second: _Places, distance: int) -> bool:
    """Views that interleave, as the halves of one projection do, share no byte."""
    _, (one, other) = _canvas((first, 0), (second, distance))
    one[tuple(slice(None if stride else 1) for stride in one.stride())].fill_(True)
    return bool(other.any())


def _canvas(*views: tuple[_Places, int]) -> tuple[Tensor, list[Tensor]]:
    """A False for each piece of memory, and the views of them, each from its offset."""
    piece = gcd(*(n for places, offset in views for n in (offset, places.shape[-1])))
    laid = [
        ((*shape[:-1], shape[-1] // piece), (*(stride // piece for stride in strides[:-1]), 1), offset // piece)
        for (shape, strides), offset in views
    ]
    ends = [offset + sum((n - 1) * step for n, step in zip(*view, strict=True)) for *view, offset in laid]
    marks = torch.zeros(max(ends) + 1, dtype=torch.bool, device="cpu")
    return marks, [marks.as_strided(*view) for view in laid]
