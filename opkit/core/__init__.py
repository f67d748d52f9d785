"""What an op's mod.py declares itself with."""

from opkit.core.custom import Custom, indices, shaped
from opkit.core.domains import integers, one_of, reals
from opkit.core.elementwise import Elementwise
from opkit.core.rounding import may_round, rounded
from opkit.core.rowwise import Rowwise, column, per_row, row
from opkit.core.workload import Peer, Sample, Workload

__all__ = [
    "Custom",
    "Elementwise",
    "Peer",
    "Rowwise",
    "Sample",
    "Workload",
    "column",
    "indices",
    "integers",
    "may_round",
    "one_of",
    "per_row",
    "reals",
    "rounded",
    "row",
    "shaped",
]
