"""What an op's mod.py declares itself with."""

from opkit.backends.torch_versions import SHARES_TIES
from opkit.core.custom import Custom, indices, shaped
from opkit.core.declare.counted import counted
from opkit.core.declare.domains import as_number, flag, integers, is_symbolic, one_of, reals
from opkit.core.declare.dtypes import compute_dtype
from opkit.core.declare.layout import surely
from opkit.core.declare.random import normal, random_like, uniform
from opkit.core.declare.tensors import TensorSpec, dtype_by, element, number
from opkit.core.declare.workload import Peer, Sample, Workload
from opkit.core.elementwise import Elementwise
from opkit.core.formula.rounding import Format, may_round, rounded
from opkit.core.kernel.geometry import ceil_div
from opkit.core.rowwise import Rowwise, column, per_row, row

__all__ = [
    "SHARES_TIES",
    "Custom",
    "Elementwise",
    "Format",
    "Peer",
    "Rowwise",
    "Sample",
    "TensorSpec",
    "Workload",
    "as_number",
    "ceil_div",
    "column",
    "compute_dtype",
    "counted",
    "dtype_by",
    "element",
    "flag",
    "indices",
    "integers",
    "is_symbolic",
    "may_round",
    "normal",
    "number",
    "one_of",
    "per_row",
    "random_like",
    "reals",
    "rounded",
    "row",
    "shaped",
    "surely",
    "uniform",
]
