"""The parts of mod.py that these ops have in common."""

from typing import Any

from torch import Tensor

from opkit.core import TensorSpec, integers, reals, shaped
from opkit.kernels.products import AUTOCASTS, autocast_of, operand_dtype

AUTOCAST = integers(0, len(AUTOCASTS) - 1)
WIDTHS = integers(1, 2**15)


def parameter(layout: str, optional: bool = True) -> TensorSpec:
    return shaped(layout, dtype="any", optional=optional, values=reals(-1.0, 1.0, finite=True))


NORMED = {
    "x": shaped("... C", values=reals(-100.0, 100.0, finite=True)),
    "norm_weight": parameter("C"),
    "norm_bias": parameter("C"),
}
NORM_SCALARS: dict[str, Any] = {"eps": reals(1e-5, 0.1, strict=False), "autocast": AUTOCAST}


def projected(layout: str) -> TensorSpec:
    """A result in the dtype of the products."""
    return shaped(layout, dtype=lambda s: operand_dtype(s.autocast, s.dtype))


def with_autocast(x: Tensor) -> tuple[Any, int]:
    """x and the scalar `autocast`. From one 16-bit dtype to the other, the way leads through fp32."""
    autocast = autocast_of(x)
    return x.float() if autocast and x.itemsize == 2 and x.is_floating_point() else x, autocast
