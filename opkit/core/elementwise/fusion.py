"""Shows Inductor an element-wise op's formula, so that it can fuse it with its neighbours.

The formula is a decomposition in Inductor's own table. So every other compiler, and an exported program, keeps the op.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from opkit.backends import torch_private
from opkit.core import abi, layout
from opkit.core.binding import Binding, unflatten_wanted

if TYPE_CHECKING:
    from opkit.core.elementwise.op import Elementwise
    from opkit.core.op import Tensors


class FusingBinding(Binding):
    op: Elementwise
    _offered = False

    def _fake_all(self, *args: Any) -> list[Tensor]:
        # Tracing asks for fake results before Inductor reads its table, which takes a second to import.
        if not self._offered and "torch._dynamo" in sys.modules:
            self._offered = True
            # Inductor refuses to call an operator that is in its table, so a kernel that is kept needs another.
            self._kept_forward, self._kept_backward = self._define_passes(
                f"_{self.op.name}_{self.op.source.digest}_kept"
            )
            torch_private.add_inductor_decompositions(
                {
                    **({} if self.superseded else {self.public: lambda *args: self._fused_forward(*args)[0]}),
                    self.pinned: lambda *args: self._fused_forward(*args)[0],
                    self._forward: self._fused_forward,
                    self._backward: self._fused_backward,
                }
            )
        return super()._fake_all(*args)

    def _fuses(self, backend: str) -> bool:
        return not self.op.keep_kernel and backend != "emulator"  # whose whole purpose is to run op.cu

    def _fused_forward(self, *args: Any) -> Any:
        tensors, scalars, backend = self._split(args)
        (like,), scalars = self._fake_all(*args), self.op.accepted(scalars)
        self.op.runtime_scalars(scalars, abi.compute_dtype(like.dtype))
        fused = self._fuses(backend) and _traced(lambda: [self._formula(tensors, scalars)], [like], tensors)
        return fused or self._kept_forward(*tensors, *scalars, backend)

    def _fused_backward(self, grads: Tensors, saved: Tensors, *rest: Any) -> Any:
        gradients = partial(self.op.formula_gradients, grads, saved, unflatten_wanted(*rest[:3]), rest[3:-1])
        likes = self._fake_backward(grads, saved, *rest)
        fused = self._fuses(rest[-1]) and _traced(
            lambda: [g for g in gradients() if g is not None], likes, [*grads, *saved]
        )
        return fused or self._kept_backward(grads, saved, *rest)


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
