"""NumPy's numbers as Python's. torch.compile takes NumPy's for tensors, so a module must not keep one."""

from typing import Any

from torch import nn

try:
    from numpy import generic, ndarray

    _NUMPY_TYPES: tuple[type, ...] = generic, ndarray  # torch.compile shows a number as an array without axes
except ImportError:  # opkit runs without NumPy
    _NUMPY_TYPES = ()


def _is_numpys(value: Any) -> bool:
    return isinstance(value, _NUMPY_TYPES) and value.ndim == 0  # type: ignore[attr-defined]


def plain(value: Any) -> Any:
    """Python's number for one of NumPy's, also inside a tuple or a list. Anything else stays as it is."""
    if type(value) in (tuple, list) and any(_is_numpys(item) for item in value):
        return type(value)(plain(item) for item in value)
    return value.item() if _is_numpys(value) else value


class PlainNumbers(nn.Module):
    """A module whose settings become Python's numbers, whether its constructor or its user sets them."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, plain(value))
