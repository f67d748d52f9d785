"""Under autocast, opkit's products are all 16 bits wide. So a module that asks for more is not swapped."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
# Hosts name "cuda" where they leave autocast. That changes nothing on the CPU, but its flag shows what they asked for.
_DEVICES = "cpu", "cuda"


def precision_difference(
    old: Callable[[], Sequence[object]], new: Callable[[], Sequence[object]], in_fp32: Collection[Tensor] | None
) -> str | None:
    """How two calls differ in their precision under bf16 autocast. Each gives a list of results.

    With `in_fp32`, opkit too keeps attention in fp32, and the Linears that have these weights.
    """
    with _autocast_everywhere():
        try:
            with _WideProducts(in_fp32) as watch:
                expected = old()
        except RuntimeError:  # code for CUDA's autocast may mix dtypes that the CPU's does not cast
            return None
        if watch.seen:
            return f"has another precision: it keeps its {watch.seen[0]} in fp32"
        results = new()
    for theirs, ours in zip(expected, results, strict=True):
        if (wanted := getattr(theirs, "dtype", None)) != (found := getattr(ours, "dtype", None)):
            return f"has another precision: its result is {wanted}, and opkit's {found},"
    return None


@contextmanager
def _autocast_everywhere() -> Iterator[None]:
    """`torch.autocast("cuda")` would refuse without a GPU, and start CUDA with one."""
    enabled, dtype = torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    try:
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            yield
    finally:
        torch.set_autocast_enabled("cuda", enabled)
        torch.set_autocast_dtype("cuda", dtype)


class _WideProducts(TorchFunctionMode):
    """Notes each product of fp32 tensors for which autocast was turned off."""

    def __init__(self, in_fp32: Collection[Tensor] | None) -> None:
        super().__init__()
        self._expected = None if in_fp32 is None else set(map(id, in_fp32))
        self.seen: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, dtypes = getattr(func, "__name__", ""), {arg.dtype for arg in args if isinstance(arg, Tensor)}
        wide = name in _PRODUCTS and dtypes == {torch.float32} and not all(map(torch.is_autocast_enabled, _DEVICES))
        if wide and (self._expected is None or (name == "linear" and self._expected.isdisjoint(map(id, args)))):
            self.seen.append(name.strip("_"))
        return func(*args, **(kwargs or {}))
