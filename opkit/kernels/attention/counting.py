"""For `Custom(flops=...)`."""

from typing import Any


def flops(sizes: Any, heads: int) -> tuple[int, int]:
    """As torch counts its own attention, whose backward makes the scores again."""
    scores = heads * sizes.Q * sizes.K
    return 2 * scores * (sizes.D + sizes.E), 2 * scores * (3 * sizes.D + 2 * sizes.E)
