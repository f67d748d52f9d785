"""Shows Inductor an element-wise op's formula, so that it can fuse it with its neighbours.

The formula is a decomposition in Inductor's own table. So every other compiler, and an exported program, keeps the op.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from opkit.backends import torch_private
from opkit.backends.selection import Backend
from opkit.core.binding.operators import Binding, split_backward
from opkit.core.declare import layout
from opkit.core.declare.declaration import Tensors, as_returned
from opkit.core.declare.dtypes import compute_dtype


class Fusion:
    def __init__(self, binding: Binding, keep_kernel: bool) -> None:
        self._binding, self._formula, self._keep_kernel = binding, binding.runner.formula, keep_kernel
        self._offered = False

    def offer(self) -> None:
        """Tracing asks for fake results before Inductor reads its table, which takes a second to import."""
        if self._offered or "torch._dynamo" not in sys.modules:
            return
        self._offered, binding = True, self._binding
        # Inductor refuses to call an operator that is in its table, so a kernel that is kept needs another.
        self._kept_forward, self._kept_backward = binding.define_passes("_kept")
        single = [binding.pinned] if binding.superseded else [binding.pinned, binding.public]
        passes = {binding.forward_pass: self._forward, binding.backward_pass: self._backward}
        torch_private.add_inductor_decompositions(
            dict.fromkeys(single, lambda *args: as_returned(self._forward(*args))) | passes
        )

    def _fuses(self, backend: Backend) -> bool:
        return not (self._keep_kernel or backend.emulates)  # the emulator's whole purpose is to run op.cu

    def _forward(self, *args: Any) -> Any:
        declaration, (backend, tensors, scalars) = self._binding.declaration, self._binding.split(args)
        likes, scalars = self._binding.fake_all(*args), declaration.accepted(scalars)
        declaration.runtime_scalars(scalars, compute_dtype(likes[0].dtype))
        fused = self._fuses(backend) and _traced(lambda: self._formula.results(tensors, scalars), likes, tensors)
        return fused or self._kept_forward(*tensors, *scalars, backend.name)

    def _backward(self, *args: Any) -> Any:
        backend, reads, wanted, scalars = split_backward(args)

        def gradients() -> list[Tensor]:
            return [each for each in self._formula.gradients(reads, wanted, scalars) if each is not None]

        fused = self._fuses(backend) and _traced(gradients, self._binding.fake_backward(*args), reads)
        return fused or self._kept_backward(*args)


_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _OnlyTraceable(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch_private.mutates(func) or _READS_VALUES & set(func.tags) or func is torch.ops.aten.is_nonzero.default:
            raise NotImplementedError(func)
        return func(*args, **(kwargs or {}))


def _traced(formula: Callable[[], list[Tensor]], likes: list[Tensor], reads: Tensors) -> list[Tensor]:
    """The formula's results, or none to keep the kernel."""
    try:
        # A decomposition may neither change a tensor nor read a value. cpu_kernel.py was never asked to avoid that.
        with torch_private.without_proxy_tracing(), _OnlyTraceable():  # type: ignore[no-untyped-call]
            formula()
    except Exception:
        return []
    results: list[Tensor] = []
    for value, like in zip(formula(), likes, strict=True):
        # The graph around was traced for a fresh tensor with the kernel's strides.
        shared = any(
            other is not None and other.untyped_storage() is value.untyped_storage() for other in (*reads, *results)
        )
        as_promised = not shared and value.device == like.device and layout.same_shape(value.stride(), like.stride())
        results.append(value if as_promised else torch.ops.aten.copy(like, value))
    return results
