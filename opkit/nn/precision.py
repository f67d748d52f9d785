"""The dtype that a module's products run in."""

import torch
from torch import Tensor


def under_autocast(tensor: Tensor) -> bool:
    """Whether autocast would cast `tensor` for a product."""
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64


def product_dtype(tensor: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(tensor.device.type) if under_autocast(tensor) else tensor.dtype


def autocasted(tensor: Tensor) -> Tensor:
    return tensor.to(product_dtype(tensor))


def cast(parameter: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if parameter is None else parameter.to(dtype)
