"""A name proves no formula: forks keep their classes' names. So copies of the old and the new module are compared."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import opkit
from opkit.backends.torch_private import detached_copy, without_autocast
from opkit.errors import describe_error
from opkit.nn.patching.inspection import Unsure
from opkit.nn.patching.precision import precision_difference
from opkit.nn.patching.swap import Swap

_TOLERANCE = 1e-4  # of the largest value; an unbiased variance over 768 channels is 7e-4 off
_GRADIENT_TOLERANCE = 1e-3
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


@dataclass(frozen=True)
class Call:
    """One way in which hosts call a module."""

    name: str  # ends the phrase "a trial of"
    options: Mapping[str, object] = field(default_factory=dict)  # the arguments after the input
    training: bool = False  # in training mode with gradients, or in eval mode without
    chunked: bool = False  # then a host that cannot make the call is not held to it
    autocast: bool = False  # then only the precision is compared


@dataclass(frozen=True)
class _Outcome:
    result: object
    arguments: dict[str, Tensor]  # as the call left them
    gradients: dict[str, Tensor]


class Trials:
    """The trials of one model. It repeats its blocks dozens of times, so alike modules share a verdict."""

    def __init__(self) -> None:
        self._objections: dict[object, str | None] = {}

    def compare(
        self,
        module: nn.Module,
        swap: Swap,
        make_input: Callable[[], Tensor],
        calls: Sequence[Call],
        norms: Mapping[str, Swap],
        subject: str = "it",
    ) -> None:
        """Raise unless the swap keeps all that these calls do on the CPU, where the module needs no kernels of its own.

        `make_input` gives a small fp32 tensor. Both copies get the swaps in `norms`, which go by the names of children.
        """
        options = [(name, value) for name, value in calls[0].options.items() if not isinstance(value, Tensor)]
        key = _fingerprint(module), swap.kind, _frozen(swap.attributes), _frozen(options)
        if key not in self._objections:
            with _undisturbed():
                self._objections[key] = _objection(module, swap, make_input, calls, norms)
        if objection := self._objections[key]:
            raise Unsure(f"{subject} {objection}")


def _objection(
    module: nn.Module, swap: Swap, make_input: Callable[[], Tensor], calls: Sequence[Call], norms: Mapping[str, Swap]
) -> str | None:
    try:
        old = _with_random_parameters(module)
        for name, norm_swap in norms.items():
            norm_swap.apply(old.get_submodule(name))
        new, before = detached_copy(old), _fingerprint(old)
        swap.apply(new)
        for call in calls:
            if difference := _compare_call(old, new, make_input(), call):
                return f"{difference} in a trial of {call.name}"
            if _fingerprint(old) != before:
                return f"has another effect: it changes its own attributes in a trial of {call.name}"
    except Exception as error:
        return f"cannot be compared with opkit's: a trial on the CPU failed ({describe_error(error).splitlines()[0]})"
    return None


def _compare_call(old: nn.Module, new: nn.Module, x: Tensor, call: Call) -> str | None:
    if call.autocast:
        return precision_difference(lambda: _run(old, x, call).result, lambda: _run(new, x, call).result)
    try:
        expected = _run(old, x, call)
    except Exception:
        if call.chunked:  # hosts chunk with helpers whose packages may be missing
            return None
        raise
    return _difference(expected, _run(new, x, call))


def _run(module: nn.Module, x: Tensor, call: Call) -> _Outcome:
    module.train(call.training)
    leaf = x.detach().requires_grad_(call.training)
    tensors = {name: value.clone() for name, value in call.options.items() if isinstance(value, Tensor)}
    with torch.set_grad_enabled(call.training):
        given = leaf.clone()
        result = module(given, **{**call.options, **tensors})
        gradients = _gradients(result, leaf, module) if call.training and isinstance(result, Tensor) else {}
    return _Outcome(result, {"input": given, **tensors}, gradients)


def _gradients(result: Tensor, leaf: Tensor, module: nn.Module) -> dict[str, Tensor]:
    upstream = torch.randn(result.shape, dtype=result.dtype, generator=torch.Generator().manual_seed(1))
    loss = (result * upstream).sum()  # given `upstream` itself, torch would spend a second on importing SymPy
    first, *others = torch.autograd.grad(loss, [leaf, *module.parameters()], materialize_grads=True)
    # As one tensor, since some parameters have a gradient of nothing but rounding errors.
    return {"input": first, "parameters": torch.cat([first.new_zeros(1), *(other.flatten() for other in others)])}


def _difference(old: _Outcome, new: _Outcome) -> str | None:
    expected, result = old.result, new.result
    if not (isinstance(expected, Tensor) and isinstance(result, Tensor) and _close(expected, result)):
        return "has another formula: its result differs from opkit's"
    for name, gradient in old.gradients.items():
        if not _close(gradient, new.gradients[name], _GRADIENT_TOLERANCE, least_scale=1.0):
            return f"has another formula: the gradient of its {name} differs from opkit's"
    for name, argument in old.arguments.items():
        if not _close(argument, new.arguments[name]):
            return f"has another effect: what it leaves in its {name} differs from opkit's"
        if _share_memory(expected, argument) != _share_memory(result, new.arguments[name]):
            return f"has another effect: it differs from opkit's in whether its result shares memory with its {name}"
    return None


def _close(expected: Tensor, found: Tensor, tolerance: float = _TOLERANCE, least_scale: float = 0.0) -> bool:
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=least_scale))


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def _fingerprint(module: nn.Module) -> object:
    """All that a trial sees of a module: its classes, its settings and its parameters' shapes."""
    return tuple(
        (
            name,
            type(part),
            tuple((key, value.shape) for key, value in part.named_parameters(recurse=False, remove_duplicate=False)),
            _frozen({key: value for key, value in vars(part).items() if key not in _TORCHS_ATTRIBUTES}),
        )
        for name, part in module.named_modules(remove_duplicate=False)
    )


def _frozen(value: object) -> object:
    if isinstance(value, Mapping):
        return type(value), _frozen(list(value.items()))
    if isinstance(value, tuple | list):
        return type(value), tuple(map(_frozen, value))
    # What is not known to be a plain value equals only itself.
    return type(value), value if isinstance(value, int | float | str) else id(value)


@contextmanager
def _undisturbed() -> Iterator[None]:
    """The trial neither feels the caller's settings nor moves its random numbers."""
    with torch.random.fork_rng([]), torch.device("cpu"), torch.inference_mode(False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        quietly = warnings.catch_warnings(action="ignore")  # hosts warn of a missing GPU
        with without_autocast(), _without_onednn(), opkit.backend("reference"), quietly:
            yield


@contextmanager
def _without_onednn() -> Iterator[None]:
    """It would follow set_float32_matmul_precision down to bf16. Its `flags()` would reset other settings too."""
    enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = enabled


def _with_random_parameters(module: nn.Module) -> nn.Module:
    """The real ones may be zeros, which hide any formula, or lie on another device."""
    copied = detached_copy(module)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 1.0
        setattr(copied, name, nn.Parameter(scale * torch.randn(parameter.shape, dtype=torch.float32)))
    for name, child in module.named_modules(remove_duplicate=False):  # a child may have two names
        if name and "." not in name:
            setattr(copied, name, _with_random_parameters(child))
    return copied
