"""Attention's input projection, with a backward that never joins the three gradients."""

from torch import Tensor

from opkit.nn.precision import autocasted
from opkit.nn.projections import Projection, project


def project_qkv(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias).chunk(3, -1)`."""
    return project(autocasted(x), Projection(autocasted(weight), autocasted(bias), 3))
