import torch
from torch import Tensor

from opkit.core import Custom, integers, shaped

from .cpu_kernel import FORMULAS, backward

_op = Custom(
    __file__,
    tensors={"x": shaped("R C")},
    scalars={"case": integers(0, len(FORMULAS) - 1)},  # not one_of, which would compile once for each
    outputs={"out": shaped("R C")},
    dtypes=[torch.float32],
    backward=backward,
)


def pasted(x: Tensor, case: str) -> Tensor:
    """Run one of the kernels here, which are written as people write them outside opkit. Each takes 96 x 80 floats."""
    return _op(x, list(FORMULAS).index(case))
