import torch

from opkit.core.custom import Call, Gpu, Variant
from opkit.ops.triangle_multiplicative_update import fused, problem, staged
from opkit.ops.triangle_multiplicative_update.precision import is_narrow

PTX = "triangle_multiplicative_update"
FORWARD = "triangle_project_in"  # each the first large kernel of several
BACKWARD = "triangle_project_out_backward"

KERNELS = problem.KERNELS | fused.KERNELS | staged.KERNELS


def variants(dtype: torch.dtype) -> list[Variant]:
    return staged.variants(dtype) + fused.variants(dtype)


def _problem(gpu: Gpu, t: Call, direction: str) -> fused.Fused | staged.Staged:
    if is_narrow(t.precision, gpu.dtype) and (form := fused.form_for(direction, t.sizes.C, t.sizes.D, gpu.limits)):
        return fused.Fused(gpu, t, form)
    return staged.Staged(gpu, t)


def forward(gpu: Gpu, t: Call) -> None:
    with problem.product_precision(t.precision):
        _problem(gpu, t, "forward").forward()


def backward(gpu: Gpu, t: Call) -> None:
    with problem.product_precision(t.precision):
        _problem(gpu, t, "backward").backward()
