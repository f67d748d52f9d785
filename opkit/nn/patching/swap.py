"""Turning a module into one of opkit's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class Swap:
    """A new class for a module, and the attributes which that class needs.

    The object stays, so its parameters, keys and mode do too, and so does every reference to it: the root's, a
    second parent's, or one in a plain list.
    """

    kind: type[nn.Module]
    attributes: Mapping[str, object]

    def having(self, **attributes: object) -> "Swap":
        return Swap(self.kind, {**self.attributes, **attributes})

    def apply(self, module: nn.Module) -> None:
        module.__class__ = self.kind
        vars(module).update(self.attributes)

    def changes(self, module: nn.Module) -> bool:
        return type(module) is not self.kind or any(getattr(module, k) != v for k, v in self.attributes.items())


def apply_all(swaps: Sequence[tuple[nn.Module, Swap]]) -> None:
    """Apply every swap, or none."""
    originals = [(module, type(module), dict(vars(module))) for module, _ in swaps]
    try:
        for module, swap in swaps:
            swap.apply(module)
    except BaseException:
        for module, kind, attributes in originals:
            object.__setattr__(module, "__class__", kind)
            object.__setattr__(module, "__dict__", attributes)
        raise
