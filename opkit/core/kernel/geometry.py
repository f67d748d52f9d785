"""The arithmetic of launch geometry."""

from collections.abc import Sequence
from dataclasses import dataclass

WARP = 32


@dataclass
class LoopAxis:
    size: int
    strides: list[int]  # one for each operand


def merged_axes(shape: Sequence[int], order_by: Sequence[int], views: Sequence[Sequence[int]]) -> list[LoopAxis]:
    """The axes, innermost first, with those joined that every operand steps through as one."""
    axes: list[LoopAxis] = []
    for index in sorted((i for i, size in enumerate(shape) if size > 1), key=order_by.__getitem__):
        strides = [view[index] for view in views]
        if axes and strides == [stride * axes[-1].size for stride in axes[-1].strides]:
            axes[-1].size *= shape[index]
        else:
            axes.append(LoopAxis(shape[index], strides))
    return axes or [LoopAxis(1, [0] * len(views))]


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
