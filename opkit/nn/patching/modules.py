"""opkit's modules behind the calling conventions of the modules that they replace."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from opkit.errors import InputTypeError
from opkit.nn.norms import LayerNorm, PartlyAffineLayerNorm
from opkit.nn.pair_layers import ZeroLinear
from opkit.nn.switches import ATTENTION
from opkit.nn.triangle_attention import TriangleAttention, TriangleAttentionEndingNode, TriangleAttentionStartingNode
from opkit.nn.triangle_multiplication import (
    TriangleMultiplicationIncoming,
    TriangleMultiplicationOutgoing,
    TriangleMultiplicativeUpdate,
)


class PatchedLayerNorm(PartlyAffineLayerNorm, LayerNorm):
    def forward(self, input: Any = None, *, x: Any = None) -> Tensor:
        """OpenFold names the input x."""
        return super().forward(x if input is None else input)


class HostArguments:
    """Hosts order their arguments differently, so a patched module keeps the names and defaults of its old forward."""

    host_arguments: tuple[str, ...]
    host_defaults: dict[str, Any]
    # Pickles of opkit 0.1.0 lack the settings that have a default.
    host_names: Mapping[str, str] = {}
    """The host's name for each argument that opkit knows under another."""

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        # By hand: `Signature.bind` takes several times as long, and torch.compile would have to trace it.
        names, module = self.host_arguments, type(self).__name__
        if len(args) > len(names):
            raise InputTypeError(f"{module} takes at most {len(names)} arguments, not {len(args)}")
        given = dict(zip(names[: len(args)], args, strict=True))
        for name in kwargs:
            if name in given:
                raise InputTypeError(f"{module} was given {name} twice")
            if name not in names:
                raise InputTypeError(f"{module} has no argument {name}; it takes {', '.join(names)}")
        given = {**self.host_defaults, **given, **kwargs}
        for name in names:
            if name not in given:
                raise InputTypeError(f"{module} needs the argument {name}")
        return given


class HostCall(HostArguments):
    """A patched triangle module."""

    kernel: str
    host_parts: tuple[str, ...] = ()
    """The paths of the norms and Linears, unless they are opkit's own."""

    def _parts(self) -> Sequence[Any]:
        return [at(self, path) for path in self.host_parts] or super()._parts()  # type: ignore[misc]

    def _option(self, given: dict[str, Any], name: str) -> Any:
        """None if the host has no such argument."""
        return given.get(self.host_names.get(name, name))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel={self.kernel!r}"  # type: ignore[misc]


def at(owner: Any, path: str) -> Any:
    """`get_submodule` without its checks, which would double the lookups of every call."""
    for name in path.split("."):
        owner = getattr(owner, name)
    return owner


class PatchedAttention(HostCall, TriangleAttention):
    unchunked_by: tuple[str, object] | None = None
    """A switch and its plain value. With any other value, the host ignores `chunk_size`."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        given = self._bind(args, kwargs)
        x, mask = given[self.host_arguments[0]], self._option(given, "mask")
        unchunked = self.unchunked_by is not None and given[self.unchunked_by[0]] != self.unchunked_by[1]
        chunk_size = None if unchunked else self._option(given, "chunk_size")
        return self.update(x, mask, chunk_size, bool(self._option(given, "transpose_bias"))).contiguous()

    def update(self, x: Tensor, mask: Tensor | None, chunk_size: int | None, transpose_bias: bool) -> Tensor:
        return self._compute(x, mask, chunk_size, ATTENTION.choose(self.kernel), transpose_bias)


class PatchedMultiplication(HostCall, TriangleMultiplicativeUpdate):
    writes_input: bool
    """Whether `inplace_safe` puts the result into z. OpenFold's template blocks drop the result and read z."""
    writes_only_sums = False
    """Whether that also takes `_add_with_inplace`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Pickles of opkit 0.1.0 lack the setting. The hosts' modules write, and those that opkit.nn built never do.
        if "writes_input" not in state:
            self.writes_input = not isinstance(self.linear_g, ZeroLinear)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        given = self._bind(args, kwargs)
        z: Tensor = given[self.host_arguments[0]]
        inplace_safe = self._option(given, "inplace_safe")
        add = inplace_safe and self._option(given, "_add_with_inplace")
        update = self.update(z, self._option(given, "mask"))
        writes = self.writes_input and (add if self.writes_only_sums else inplace_safe)
        if writes and not update.requires_grad:  # else backward needs z as it is
            return z.add_(update) if add else z.copy_(update)
        return z + update if add else update

    def update(self, z: Tensor, mask: Tensor | None) -> Tensor:
        return super().forward(z, mask, triangle_multiplicative=self.kernel)


class PatchedStartingNode(PatchedAttention, TriangleAttentionStartingNode): ...


class PatchedEndingNode(PatchedAttention, TriangleAttentionEndingNode): ...


class PatchedOutgoing(PatchedMultiplication, TriangleMultiplicationOutgoing): ...


class PatchedIncoming(PatchedMultiplication, TriangleMultiplicationIncoming): ...
