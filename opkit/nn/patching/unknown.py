"""Finding the large modules of a model that opkit has no layer for."""

from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn

_LEAST_SHARE = 0.001  # of the model's parameters. Layers on pairs have few, and still take much of the time.


def large_unknown_modules(model: nn.Module, judged: Collection[str]) -> dict[str, str]:
    """Their classes by their names, the largest class first. `judged` names those that opkit knows."""
    known = {id(module) for name, module in model.named_modules() if name in judged}
    layers = {id(layer) for layer in _layers_in(model, known)}
    found = {name: module for name, module in model.named_modules() if id(module) in layers}
    sizes: Counter[str] = Counter()
    for module in found.values():
        sizes[type(module).__name__] += _size(module)
    least = max(_LEAST_SHARE * _size(model), 1)
    large = [kind for kind, size in sizes.most_common() if size >= least]
    return {name: kind for kind in large for name, module in found.items() if type(module).__name__ == kind}


def _layers_in(parent: nn.Module, known: Collection[int]) -> Iterator[nn.Module]:
    """The outermost modules that are more than a single Linear or the like, and less than a block or a stack."""
    if id(parent) in known or type(parent).__module__.startswith("opkit."):
        return
    for module in parent.children():
        if id(module) in known or type(module).__module__.startswith("opkit.") or not _has_children(module):
            continue
        is_stack = any(isinstance(part, nn.ModuleList | nn.ModuleDict) for part in module.modules())
        holds_layers = any(id(part) in known and _has_children(part) for part in module.modules())
        if is_stack or holds_layers or type(module) is nn.Sequential:
            yield from _layers_in(module, known)
        else:
            yield module


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))
