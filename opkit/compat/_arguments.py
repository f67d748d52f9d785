"""Checks that name an argument and its layout as the caller wrote them, not as the op beneath receives them."""

from collections.abc import Sequence

from torch import Tensor

from opkit.errors import InputError, InputTypeError


def check_tensors(function: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise InputTypeError(f"{function}: {name} must be a tensor, not {type(value).__name__}")


def misfit(function: str, name: str, tensor: Tensor, layout: str, detail: str) -> InputError:
    return InputError(f'{function}: {name} has the shape {tuple(tensor.shape)}, but its layout is "{layout}", {detail}')


def check_broadcasts(function: str, name: str, tensor: Tensor, layout: str, full: Sequence[int]) -> None:
    shape = tensor.shape
    if len(shape) > len(full) or any(shape[axis] != 1 and shape[axis] != full[axis] for axis in range(-len(shape), 0)):
        raise misfit(function, name, tensor, layout, f"so it must broadcast to {tuple(full)}")
