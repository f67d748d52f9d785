"""How a call runs cpu_kernel.py when no derivative has to see inside it: the reference backend."""

from opkit.core.reference.native import formula_only
from opkit.core.reference.plans import backward_plan, forward_plan

__all__ = ["backward_plan", "formula_only", "forward_plan"]
