"""Random inputs. A call passes only a key, from which the formula and the kernel work out the same numbers.

Value i of a tensor, counted in row-major order, comes from word i % 4 of Philox4x32-10 at the counter i // 4.
include/opkit/random.cuh is the same in CUDA.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Proxy

from opkit.errors import DimError, InputTypeError

KEYS = 2**62  # below this, so that a shard can add its number
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 2**32 - 1


@dataclass(frozen=True)
class Random:
    kind: str  # the function's name in random.cuh

    def numbers(self, key: Tensor, dtype: torch.dtype) -> Tensor:
        """For an argument from `random_like`."""
        count = key.numel()
        if not count:
            return key.to(dtype)
        counters = torch.arange((count + 3) // 4, device=key.device)
        values = (philox(key[(0,) * key.dim()], counters) >> 8).to(dtype) * 2.0**-24
        if self.kind == "normal":  # Box and Muller's pairs
            radius, angle = (-2 * (1 - values[:, 0::2]).log()).sqrt(), 2 * math.pi * values[:, 1::2]
            values = torch.stack((radius * angle.cos(), radius * angle.sin()), -1)
        return values.flatten()[:count].view(key.shape)


def philox(key: Tensor, counters: Tensor) -> Tensor:
    """Four 32-bit words for each counter, as int64. A product may wrap, which leaves its 64 bits right."""
    low, high = key & _WORD, key >> 32 & _WORD
    a, b, c, d = counters & _WORD, counters >> 32, torch.zeros_like(counters), torch.zeros_like(counters)
    for _ in range(10):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32 ^ b ^ low) & _WORD, second, (first >> 32 ^ d ^ high) & _WORD, first
        low, high = low + _KEY_STEPS[0], high + _KEY_STEPS[1]
    return torch.stack((a, b & _WORD, c, d & _WORD), -1)


def uniform() -> Random:
    """An input of random numbers from 0 up to, and without, 1. Its argument is `random_like(x)`."""
    return Random("uniform")


def normal() -> Random:
    """An input of standard normal numbers. Its argument is `random_like(x)`."""
    return Random("normal")


def random_like(tensor: Tensor, shared_dims: int | Sequence[int] = ()) -> Tensor:
    """The argument for a random input of this tensor's shape: one key from torch's generator, which takes 8 bytes.

    In an element-wise op, one number can serve all places along `shared_dims`.
    """
    if not isinstance(tensor, (Tensor, Proxy)):  # the compiler of torch 2.7 cannot trace a union
        raise InputTypeError(f"random numbers take their shape from a tensor, not from a {type(tensor).__name__}")
    dims = tuple(shared_dims) if isinstance(shared_dims, Sequence) else (shared_dims,)
    if not all(type(dim) is int for dim in dims):
        raise InputTypeError(f"shared_dims must be integers, not {shared_dims!r}")
    if isinstance(tensor, Tensor) and not all(-tensor.dim() <= dim < tensor.dim() for dim in dims):
        raise DimError(f"shared_dims={shared_dims} is out of range for the shape {tuple(tensor.shape)}")
    key = torch.randint(KEYS, (), device=tensor.device).expand(tensor.shape)
    for dim in dims:
        key = key.movedim(dim, 0)[:1].movedim(0, dim)
    return key
