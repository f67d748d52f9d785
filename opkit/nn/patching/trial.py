"""A name proves no formula: forks keep their classes' names. So copies of the old and the new module are compared."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

import opkit
from opkit.backends.torch_private import detached_copy, without_autocast
from opkit.errors import describe_error
from opkit.nn.patching.dropout import Dropout
from opkit.nn.patching.inspection import Unsure
from opkit.nn.patching.precision import precision_difference
from opkit.nn.patching.swap import Swap

_TOLERANCE = 1e-4  # of the largest value; an unbiased variance over 768 channels is 7e-4 off
_GRADIENT_TOLERANCE = 1e-3
_TORCHS_ATTRIBUTES = frozenset(vars(nn.Module()))


class Drawn(NamedTuple):
    """Stands for a random tensor, whose gradient is compared too."""

    shape: tuple[int, ...]
    spread: float = 1.0
    dtype: torch.dtype = torch.float32


@dataclass(frozen=True)
class Call:
    """One way in which hosts call a module."""

    name: str  # ends the phrase "a trial of"
    options: Mapping[str, object] = field(default_factory=dict)  # the arguments after the input
    input: object = None
    training: bool = False  # in training mode with gradients, or in eval mode without
    optional: bool = False  # then a host that cannot make the call is not held to it
    autocast: bool = False  # then only the precision is compared
    in_fp32: Sequence[str] | None = None  # opkit too keeps attention in fp32, and the Linears within these parts
    spoils: bool = False  # the host may leave half-done work in an argument, which nobody can use


@dataclass(frozen=True)
class _Outcome:
    results: list[object]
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
        calls: Sequence[Call],
        norms: Mapping[str, Swap],
        subject: str = "it",
        *,
        layers: Mapping[str, Swap] | None = None,
        dropout: Dropout | None = None,
    ) -> None:
        """Raise unless the swap keeps all that these calls do on the CPU, where the module needs no kernels of its own.

        Both copies get the swaps in `norms`, and the new one those in `layers`. They go by the paths of submodules.
        """
        options = [(name, value) for name, value in calls[0].options.items() if not isinstance(value, Tensor)]
        key = _fingerprint(module), swap.kind, _frozen(swap.attributes), _frozen(options)
        if key not in self._objections:
            with _undisturbed():
                self._objections[key] = _objection(module, {**(layers or {}), "": swap}, calls, norms, dropout)
        if objection := self._objections[key]:
            raise Unsure(f"{subject} {objection}")


def _objection(
    module: nn.Module,
    swaps: Mapping[str, Swap],
    calls: Sequence[Call],
    norms: Mapping[str, Swap],
    dropout: Dropout | None,
) -> str | None:
    try:
        old = _with_swaps(_copied(module, random=True), norms)
        if dropout:  # the two draw other numbers, so it has a trial of its own
            dropout.set_rate(0.0, old)
        new, before = _with_swaps(_copied(old, random=False), swaps), _fingerprint(old)
        for call in calls:
            if difference := _compare_call(old, new, _with_tensors(call)):
                return f"{difference} in a trial of {call.name}"
            if _fingerprint(old) != before:
                return f"has another effect: it changes its own attributes in a trial of {call.name}"
        if dropout:
            call = _with_tensors(calls[0])
            if not dropout.is_alike(old, new, lambda module: _run(module, call, in_training_mode=True).results):
                return "has another formula: its dropout differs from opkit's"
    except Exception as error:
        return f"cannot be compared with opkit's: a trial on the CPU failed ({describe_error(error).splitlines()[0]})"
    return None


def _with_swaps(module: nn.Module, swaps: Mapping[str, Swap]) -> nn.Module:
    for path, swap in swaps.items():
        swap.apply(module.get_submodule(path))
    return module


def _with_tensors(call: Call) -> Call:
    def drawn(value: object) -> object:
        if not isinstance(value, Drawn):
            return value
        return (value.spread * torch.randn(value.shape, dtype=torch.float32)).to(value.dtype).requires_grad_()

    return replace(call, input=drawn(call.input), options={name: drawn(value) for name, value in call.options.items()})


def _compare_call(old: nn.Module, new: nn.Module, call: Call) -> str | None:
    if call.autocast:
        wide = (
            None if call.in_fp32 is None else [p for path in call.in_fp32 for p in old.get_submodule(path).parameters()]
        )
        return precision_difference(lambda: _run(old, call).results, lambda: _run(new, call).results, wide)
    try:
        expected = _run(old, call)
    except Exception:
        if call.optional:  # hosts chunk with helpers whose packages may be missing
            return None
        raise
    return _difference(expected, _run(new, call), call.spoils)


def _run(module: nn.Module, call: Call, in_training_mode: bool = False) -> _Outcome:
    module.train(call.training or in_training_mode)
    arguments = {"input": call.input, **call.options}
    originals = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    with torch.set_grad_enabled(call.training):
        tensors = {name: value.clone() for name, value in originals.items()}
        arguments |= tensors
        result = module(arguments.pop("input"), **arguments)
        results = list(result) if type(result) is tuple else [result]
        leaves = {name: value for name, value in originals.items() if value.requires_grad}
        gradients = _gradients(results, leaves, module) if call.training and not call.autocast else {}
    return _Outcome(results, tensors, gradients)


def _gradients(results: Sequence[object], leaves: dict[str, Tensor], module: nn.Module) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(1)
    # Given the upstream gradients themselves, torch would spend a second on importing SymPy.
    terms = [r * torch.randn(r.shape, dtype=r.dtype, generator=generator) for r in results if isinstance(r, Tensor)]
    if not terms:
        return {}
    loss = torch.stack([term.sum() for term in terms]).sum()
    found = torch.autograd.grad(loss, [*leaves.values(), *module.parameters()], materialize_grads=True)
    # As one tensor, since some parameters have a gradient of nothing but rounding errors.
    parameters = torch.cat([loss.new_zeros(1), *(each.flatten() for each in found[len(leaves) :])])
    return {**dict(zip(leaves, found, strict=False)), "parameters": parameters}


def _difference(old: _Outcome, new: _Outcome, spoils: bool) -> str | None:
    if len(old.results) != len(new.results) or not all(map(_same_result, old.results, new.results)):
        return "has another formula: its result differs from opkit's"
    for name, gradient in old.gradients.items():
        if not _close(gradient, new.gradients[name], _GRADIENT_TOLERANCE, least_scale=1.0):
            return f"has another formula: the gradient of its {name} differs from opkit's"
    for name, argument in old.arguments.items():
        is_used = not spoils or any(_same_result(result, argument) for result in old.results)
        if is_used and not _close(argument, new.arguments[name]):
            return f"has another effect: what it leaves in its {name} differs from opkit's"
        if _sharing(old.results, argument) != _sharing(new.results, new.arguments[name]):
            return f"has another effect: it differs from opkit's in whether its result shares memory with its {name}"
    return None


def _same_result(expected: object, found: object) -> bool:
    if isinstance(expected, Tensor) and isinstance(found, Tensor):
        return _close(expected, found)
    return expected is None and found is None


def _close(expected: Tensor, found: Tensor, tolerance: float = _TOLERANCE, least_scale: float = 0.0) -> bool:
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=least_scale))


def _sharing(results: Sequence[object], argument: Tensor) -> list[bool]:
    start = argument.untyped_storage().data_ptr()
    return [isinstance(result, Tensor) and result.untyped_storage().data_ptr() == start for result in results]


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


def _copied(module: nn.Module, random: bool) -> nn.Module:
    """With the same parameters or random ones. The real ones may be zeros, which hide any formula, or lie on a GPU."""
    copied = detached_copy(module)
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False) if random else ():
        scale = parameter.shape[-1] ** -0.5 if parameter.dim() > 1 else 1.0
        setattr(copied, name, nn.Parameter(scale * torch.randn(parameter.shape, dtype=torch.float32)))
    for name, child in module.named_modules(remove_duplicate=False):  # a child may have two names
        if name and "." not in name:
            setattr(copied, name, _copied(child, random))
    return copied
