"""Under autocast, opkit's products are all 16 bits wide. So a module that asks for more is not swapped."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum", "scaled_dot_product_attention"}
# Hosts name "cuda" where they leave autocast. That changes nothing on the CPU, but its flag shows what they asked for.
_DEVICES = "cpu", "cuda"


def precision_difference(old: Callable[[], object], new: Callable[[], object]) -> str | None:
    """How two calls on fp32 tensors differ in their precision under bf16 autocast."""
    with _autocast_everywhere():
        try:
            with _WideProducts() as watch:
                expected = old()
        except RuntimeError:  # code for CUDA's autocast may mix dtypes that the CPU's does not cast
            return None
        if watch.seen:
            return f"has another precision: it keeps its {watch.seen[0]} in fp32"
        wanted, found = getattr(expected, "dtype", None), getattr(new(), "dtype", None)
    return None if wanted == found else f"has another precision: its result is {wanted}, and opkit's {found},"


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

    def __init__(self) -> None:
        super().__init__()
        self.seen: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, dtypes = getattr(func, "__name__", ""), {arg.dtype for arg in args if isinstance(arg, Tensor)}
        if name in _PRODUCTS and dtypes == {torch.float32} and not all(map(torch.is_autocast_enabled, _DEVICES)):
            self.seen.append(name.strip("_"))
        return func(*args, **(kwargs or {}))
