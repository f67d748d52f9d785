"""The row-wise family."""

from opkit.core.declare.tensors import column, per_row, row
from opkit.core.rowwise.op import Rowwise

__all__ = ["Rowwise", "column", "per_row", "row"]
