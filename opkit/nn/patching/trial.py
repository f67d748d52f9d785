"""A name proves no formula: forks keep their classes' names. So copies of the old and the new module are compared."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

import opkit
from opkit.backends.torch_private import detached_copy, without_autocast
from opkit.errors import describe_error
from opkit.nn.patching.inspection import Unsure
from opkit.nn.patching.swap import Swap

_TOLERANCE = 1e-4  # of the largest value; an unbiased variance over 768 channels is 7e-4 off


def compare(
    module: nn.Module,
    swap: Swap,
    make_input: Callable[[], tuple[Tensor, Mapping[str, object]]],
    norms: Mapping[str, Swap] | None = None,
    subject: str = "it",
) -> None:
    """Raise unless the swap keeps the module's result on the CPU, where it must run without its own kernels.

    `make_input` gives a small fp32 tensor and the other arguments. Both copies get the swaps in `norms`, which go by
    the names of children.
    """
    with _undisturbed():
        try:
            old = _with_random_parameters(module)
            for name, norm_swap in (norms or {}).items():
                norm_swap.apply(old.get_submodule(name))
            new = detached_copy(old)
            swap.apply(new)
            x, options = make_input()
            expected, result = old(x.clone(), **options), new(x, **options)
        except Exception as error:
            cause = describe_error(error).splitlines()[0]
            raise Unsure(f"{subject} cannot be compared with opkit's: a trial on the CPU failed ({cause})") from error
        comparable = isinstance(expected, Tensor) and expected.shape == result.shape
        if not (comparable and (result - expected).abs().max() <= _TOLERANCE * expected.abs().max()):
            raise Unsure(f"{subject} has another formula: its result differs from opkit's in a trial")


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The trial neither feels the caller's settings nor moves its random numbers."""
    # oneDNN would follow set_float32_matmul_precision down to bf16.
    exact = torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None)
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad(), without_autocast(), exact:
        torch.default_generator.manual_seed(0)
        with opkit.backend("reference"):
            yield


def _with_random_parameters(module: nn.Module) -> nn.Module:
    """The real ones may be zeros, which hide any formula, or lie on another device."""
    copied = detached_copy(module)
    copied.training = True  # so that dropout shows
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 1.0
        setattr(copied, name, nn.Parameter(scale * torch.randn(parameter.shape, dtype=torch.float32)))
    for name, child in module.named_modules(remove_duplicate=False):  # a child may have two names
        if name and "." not in name:
            setattr(copied, name, _with_random_parameters(child))
    return copied
