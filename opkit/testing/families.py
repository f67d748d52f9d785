"""Which inputs an op gets."""

from collections.abc import Callable
from typing import Any

from opkit.core.op import Op
from opkit.testing.draw import Inputs
from opkit.testing.draw_custom import CustomInputs
from opkit.testing.draw_elementwise import ElementwiseInputs
from opkit.testing.draw_rowwise import RowwiseInputs

_FAMILIES: dict[str, Callable[[Any], Inputs]] = {
    "custom": CustomInputs,
    "elementwise": ElementwiseInputs,
    "rowwise": RowwiseInputs,
}


def inputs_for(op: Op) -> Inputs:
    return _FAMILIES[op.family](op)
