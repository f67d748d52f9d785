"""The types of a kernel's parameters, and how a Python value is checked and encoded as each."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from struct import calcsize
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from opkit.backends.replay import address
from opkit.build.unit import Param
from opkit.core.declare.dtypes import DTYPES, FLOATS, dtype_names
from opkit.core.declare.tensors import DTypes, allowed_dtypes, is_dtype_declaration
from opkit.errors import LaunchError

Encoder = Callable[[Any], Sequence[Any]]


class Parameter(ABC):
    kind: ClassVar[Literal["int", "float", "struct"]]

    @abstractmethod
    def codes(self, own: torch.dtype) -> str:
        """Its `struct` codes, all of one width, in the unit for the op's dtype `own`."""

    @abstractmethod
    def encoder(self, where: str, own: torch.dtype, place: torch.device) -> Encoder:
        """The function from an argument to the values for `codes`. Its LaunchError starts with `where`."""

    def param(self, name: str, own: torch.dtype) -> Param:
        codes = self.codes(own)
        return Param(name, self.kind, calcsize(codes), calcsize(codes[0]))


@dataclass(frozen=True)
class _Integer(Parameter):
    bits: int
    kind = "int"

    def codes(self, own: torch.dtype) -> str:
        return "i" if self.bits == 32 else "q"

    def encoder(self, where: str, own: torch.dtype, place: torch.device) -> Encoder:
        low, high = -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

        def encode(value: Any) -> Sequence[Any]:
            if not isinstance(value, int):
                raise LaunchError(f"{where} must be an integer, not {type(value).__name__}")
            if not low <= value <= high:
                raise LaunchError(f"{where} is {value}, which does not fit an int{self.bits}")
            return (value,)

        return encode


@dataclass(frozen=True)
class _Float(Parameter):
    dtype: DTypes
    kind = "float"

    def codes(self, own: torch.dtype) -> str:
        return "d" if allowed_dtypes(self.dtype, own) == (torch.float64,) else "f"

    def encoder(self, where: str, own: torch.dtype, place: torch.device) -> Encoder:
        (dtype,) = allowed_dtypes(self.dtype, own)
        most = torch.finfo(dtype).max

        def encode(value: Any) -> Sequence[Any]:
            if not isinstance(value, (float, int)):
                raise LaunchError(f"{where} must be a number, not {type(value).__name__}")
            if most < abs(value) < math.inf:
                raise LaunchError(f"{where} is {value}, which does not fit a {dtype_names((dtype,))}")
            return (value,)

        return encode


class _Pointer(Parameter):
    kind = "int"

    def codes(self, own: torch.dtype) -> str:
        return "Q"

    def encoder(self, where: str, own: torch.dtype, place: torch.device) -> Encoder:
        def encode(value: Any) -> Sequence[Any]:
            if isinstance(value, Tensor) and value.device == place:
                return (address(value),)
            if value is None:
                return (0,)
            raise _misplaced(where, value, place)

        return encode


@dataclass(frozen=True)
class _View(Parameter):
    rank: int
    dtype: DTypes
    tagged: bool  # the dtype's code follows the strides
    kind = "struct"

    def codes(self, own: torch.dtype) -> str:
        return "Q" + "q" * (max(self.rank, 1) + self.tagged)  # C++ has no empty array

    def encoder(self, where: str, own: torch.dtype, place: torch.device) -> Encoder:
        rank, null, dtypes = self.rank, (0,) * len(self.codes(own)), allowed_dtypes(self.dtype, own)
        tails = {dtype: (0,) * (not rank) + ((DTYPES[dtype].code,) if self.tagged else ()) for dtype in dtypes}

        def encode(value: Any) -> Sequence[Any]:
            if value is None:
                return null
            if not isinstance(value, Tensor) or value.device != place:
                raise _misplaced(where, value, place)
            strides, tail = value.stride(), tails.get(value.dtype)
            if len(strides) != rank:
                raise LaunchError(f"{where} has the shape {tuple(value.shape)}, but KERNELS declares {rank} axes")
            if tail is None:
                raise LaunchError(f"{where} has the dtype {value.dtype}, but KERNELS declares {dtype_names(dtypes)}")
            return (address(value), *strides, *tail)

        return encode


class Boxes(NamedTuple):
    """The argument for a `tensor_map`: a tensor, the shape of one box, and the bytes over which rows are swizzled."""

    tensor: Tensor
    shape: Sequence[int]
    swizzle: int = 0


class _TensorMap(Parameter):
    """Its value stays `Boxes`, which only the device can encode."""

    kind = "struct"

    def codes(self, own: torch.dtype) -> str:
        return "128s"

    def param(self, name: str, own: torch.dtype) -> Param:
        return Param(name, self.kind, 128, 64)

    def encoder(self, where: str, own: torch.dtype, place: torch.device) -> Encoder:
        def encode(value: Any) -> Sequence[Any]:
            if not (isinstance(value, Boxes) and isinstance(value.tensor, Tensor)):
                raise LaunchError(f"{where} must be Boxes(tensor, shape), not {type(value).__name__}")
            if value.tensor.device != place:
                raise _misplaced(where, value.tensor, place)
            return (value,)

        return encode


def _misplaced(where: str, value: object, place: torch.device) -> LaunchError:
    if isinstance(value, Tensor):
        return LaunchError(f"{where} is on {value.device}, but the op runs on {place}")
    return LaunchError(f"{where} must be a tensor or None, not {type(value).__name__}")


pointer: Parameter = _Pointer()
tensor_map: Parameter = _TensorMap()
int32: Parameter = _Integer(32)
int64: Parameter = _Integer(64)
float32: Parameter = _Float(torch.float32)
float64: Parameter = _Float(torch.float64)
real: Parameter = _Float("real")


def pointers(names: str) -> dict[str, Parameter]:
    """A `pointer` for each of the space-separated names."""
    return dict.fromkeys(names.split(), pointer)


def view(rank: int, dtype: Literal["real"] | torch.dtype | None = None) -> Parameter:
    """`opkit::View<T, rank>`: a pointer and its strides. As in `shaped`, the dtype is the op's own by default."""
    if not is_dtype_declaration(dtype) or len(allowed_dtypes(dtype, torch.float32)) > 1:
        raise TypeError(f'a view has one dtype, "real" or torch\'s, not {dtype!r}; any_view takes several')
    return _View(rank, dtype, tagged=False)


def any_view(rank: int) -> Parameter:
    """`opkit::AnyView<rank>`: a view of any float, int32, int64 or bool, whose dtype is read at run time."""
    return _View(rank, (*FLOATS, torch.int32, torch.int64, torch.bool), tagged=True)
