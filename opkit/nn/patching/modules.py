"""opkit's modules behind the calling conventions of the modules that they replace."""

from typing import Any

from torch import Tensor

from opkit.errors import InputTypeError
from opkit.nn.norms import LayerNorm, PartlyAffineLayerNorm
from opkit.nn.pair_layers import ZeroLinear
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


class HostCall:
    """Hosts order their arguments differently, so a patched module keeps the names and defaults of its old forward."""

    host_arguments: tuple[str, ...]
    host_defaults: dict[str, Any]
    kernel: str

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

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel={self.kernel!r}"  # type: ignore[misc]


class PatchedAttention(HostCall, TriangleAttention):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        given = self._bind(args, kwargs)
        x, inplace_safe = given[self.host_arguments[0]], given.get("inplace_safe", False)
        return super().forward(x, given.get("mask"), given.get("chunk_size"), self.kernel, inplace_safe)


class PatchedMultiplication(HostCall, TriangleMultiplicativeUpdate):
    writes_input: bool
    """Whether `inplace_safe` puts the result into z. OpenFold's template blocks drop the result and read z."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        # Pickles of opkit 0.1.0 lack the setting. The hosts' modules write, and those that opkit.nn built never do.
        vars(self).setdefault("writes_input", not isinstance(self.linear_g, ZeroLinear))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        given = self._bind(args, kwargs)
        z: Tensor = given[self.host_arguments[0]]
        inplace_safe = given.get("inplace_safe", False)
        add = inplace_safe and given.get("_add_with_inplace", False)
        update = super().forward(z, given.get("mask"), triangle_multiplicative=self.kernel)
        if inplace_safe and self.writes_input and not update.requires_grad:  # else backward needs z as it is
            return z.add_(update) if add else z.copy_(update)
        return z + update if add else update


class PatchedStartingNode(PatchedAttention, TriangleAttentionStartingNode): ...


class PatchedEndingNode(PatchedAttention, TriangleAttentionEndingNode): ...


class PatchedOutgoing(PatchedMultiplication, TriangleMultiplicationOutgoing): ...


class PatchedIncoming(PatchedMultiplication, TriangleMultiplicationIncoming): ...
