"""NumPy's numbers as Python's. torch.compile takes NumPy's for tensors, so a module must not keep one."""

from typing import Any

import numpy as np
from torch import nn


def plain(value: Any) -> Any:
    """Python's number for one of NumPy's, also inside a tuple or a list. Anything else stays as it is."""
    if type(value) in (tuple, list) and any(isinstance(item, np.generic) for item in value):
        return type(value)(plain(item) for item in value)
    # torch.compile shows a number as an array without axes.
    is_number = isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.ndim == 0)
    return value.item() if is_number else value


class PlainNumbers(nn.Module):
    """A module whose settings become Python's numbers, whether its constructor or its user sets them."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, plain(value))
