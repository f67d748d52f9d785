"""What the cuda_kernel.py of an op built on <opkit/multiplication.cuh> is made of."""

import torch

from opkit.core.custom import Call, Gpu, Variant

from . import forms, fused, problem, staged
from .precision import is_narrow, is_tf32

FORWARD = "triangle_project_in"  # each the first large kernel of several
BACKWARD = "triangle_project_out_backward"

KERNELS = problem.KERNELS | fused.KERNELS | staged.KERNELS


def variants(dtype: torch.dtype) -> list[Variant]:
    return staged.variants(dtype) + forms.variants(dtype)


def _problem(gpu: Gpu, t: Call, direction: str) -> fused.Fused | staged.Staged:
    tf32 = is_tf32(t.precision, gpu.dtype)
    if (tf32 or is_narrow(t.precision, gpu.dtype)) and (
        form := forms.form_for(direction, t.sizes.C, t.sizes.D, gpu.limits, tf32)
    ):
        return fused.Fused(gpu, t, form)
    return staged.Staged(gpu, t)


def forward(gpu: Gpu, t: Call) -> None:
    with problem.product_precision(t.precision):
        _problem(gpu, t, "forward").forward()


def backward(gpu: Gpu, t: Call) -> None:
    with problem.product_precision(t.precision):
        _problem(gpu, t, "backward").backward()
