"""The `t` that a custom op's cuda_kernel.py receives, and how its results are collected."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from torch import Tensor

from opkit.core.custom.signature import Sizes
from opkit.core.declare.layout import Layout
from opkit.core.declare.tensors import TensorSpec
from opkit.errors import FolderError

RESERVED_NAMES = ("sizes", "folded")


class Call:
    """One call's tensors and scalars by name, and its `sizes`.

    A result is allocated when it is first read, so assigning another tensor in its place costs no memory.
    """

    sizes: Sizes

    def __init__(
        self,
        values: dict[str, Any],
        targets: Mapping[str, Layout],
        specs: Mapping[str, TensorSpec],
        mutated: Sequence[str] = (),
    ) -> None:
        self.__dict__ = values
        self._mutated = {name: values[name] for name in mutated}
        self._targets, self._specs = targets, specs
        self._allocated: dict[str, Tensor] = {}

    def __getattr__(self, name: str) -> Any:
        if name not in self._targets:
            known = [each for each in {**vars(self), **self._targets} if not each.startswith("_")]
            raise AttributeError(f"t has no {name}; it has {', '.join(known)}")
        tensor = self.__dict__[name] = self._allocated[name] = self._targets[name].empty()
        return tensor

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...

    def folded(self, name: str) -> Any:
        """The tensor `name` with its "..." as exactly one axis, or None if it is None.

        This is a view where the strides allow, and else a copy. What is written to the copy of a result or of a mutated
        input reaches that.
        """
        tensor, rank = getattr(self, name), len(self._specs[name].axes)
        if tensor is None or tensor.dim() == rank + 1:
            return tensor
        shape = (1,) * (rank - tensor.dim()) + tuple(tensor.shape)  # the gradient of a broadcast input may be short
        split = len(shape) - rank
        folded = tensor.reshape(prod(shape[:split]), *shape[split:])
        if (name in self._targets or name in self._mutated) and folded.data_ptr() != tensor.data_ptr():
            self.__dict__[name] = folded.view(tensor.shape)
            self._allocated.pop(name, None)
        return folded


def collected(call: Call, names: Sequence[str], reads: Sequence[Tensor | None], where: str) -> list[Any]:
    """The results `names` after the function `where` has run, with None for those that have no target."""
    for name, tensor in call._mutated.items():
        if (value := call.__dict__[name]) is not tensor:
            tensor.copy_(value)
    results: list[Any] = []
    for name in names:
        target, value = call._targets.get(name), call.__dict__.get(name)
        if target is None:
            value = None
        elif value is None:
            if 0 not in target.shape:
                raise FolderError(f"{where} did nothing with t.{name}")
            value = target.empty()
        elif value is not call._allocated.get(name):
            expected = target.dtype, target.shape, target.device
            is_tensor = isinstance(value, Tensor)
            found = (value.dtype, tuple(value.shape), value.device) if is_tensor else type(value).__name__
            if found != expected:
                raise FolderError(
                    f"{where}: t.{name} must have the dtype, shape and device {expected}, but it is {found}"
                )
            value = target.adopt(value, [*reads, *results, *call._allocated.values()])
        results.append(value)
    return results
