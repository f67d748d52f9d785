"""The triangle multiplicative update, with the constructors and state-dict keys of Protenix, RNAPro and OpenFold."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from opkit import triangle_multiplication
from opkit.errors import InputError
from opkit.nn.libraries import call_cuequivariance
from opkit.nn.norms import LayerNorm
from opkit.nn.pair_layers import (
    LecunLinear,
    ZeroLinear,
    check_pair,
    check_sizes,
    checked_dropout,
    one_batch_axis,
    torch_linear,
    torch_norm,
    with_residual,
)
from opkit.nn.plain_numbers import PlainNumbers
from opkit.nn.precision import autocasted, cast, product_dtype, under_autocast
from opkit.nn.projections import Weights, in_pairs, weights_of
from opkit.nn.switches import MULTIPLICATION

_CUEQUIVARIANCE_WIDTH_STEP = 32


class TriangleMultiplicativeUpdate(PlainNumbers):
    """With y = layer_norm_in(z), a = mask * sigmoid(linear_a_g(y)) * linear_a_p(y), and b likewise:

        outgoing: t[i,j] = sum_k a[i,k] * b[j,k]        incoming: t[i,j] = sum_k a[k,i] * b[k,j]
        update = linear_z(layer_norm_out(t)) * sigmoid(linear_g(y))

    `bias=True` gives the six Linears the biases of OpenFold's.
    """

    def __init__(self, c_z: int, c_hidden: int, _outgoing: bool = True, *, bias: bool = False) -> None:
        super().__init__()
        c_z, c_hidden = check_sizes(self, c_z=c_z, c_hidden=c_hidden)
        self.c_z, self.c_hidden, self._outgoing = c_z, c_hidden, _outgoing
        self.linear_g = ZeroLinear(c_z, c_z, bias=bias)
        self.linear_z = ZeroLinear(c_hidden, c_z, bias=bias)
        self.layer_norm_in = LayerNorm(c_z)
        self.layer_norm_out = LayerNorm(c_hidden)
        self.linear_a_p = LecunLinear(c_z, c_hidden, bias=bias)
        self.linear_a_g = ZeroLinear(c_z, c_hidden, bias=bias)
        self.linear_b_p = LecunLinear(c_z, c_hidden, bias=bias)
        self.linear_b_g = ZeroLinear(c_z, c_hidden, bias=bias)

    @property
    def direction(self) -> Literal["outgoing", "incoming"]:
        return "outgoing" if self._outgoing else "incoming"

    def extra_repr(self) -> str:
        return f"direction={self.direction!r}"

    def forward(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        inplace_safe: bool = False,
        _add_with_inplace: bool = False,
        _inplace_chunk_size: int | None = 256,
        triangle_multiplicative: str | None = None,
    ) -> Tensor:
        """The update of z `[*, N, N, c_z]` under the mask `[*, N, N]`, or z + update if both in-place flags are set.

        `triangle_multiplicative` names the kernel. Unlike in Protenix and OpenFold, z is never changed, so use the
        result. `_inplace_chunk_size` has no effect.
        """
        kernel = MULTIPLICATION.choose(triangle_multiplicative)
        if inplace_safe and _add_with_inplace:
            return TriangleMultiplicativeUpdate.add_to(self, z, mask, kernel=kernel)
        return self._update(z, mask, self._checked_parts(z, mask), kernel)

    def add_to(
        self,
        z: Tensor,
        mask: Tensor | None = None,
        *,
        dropout: float = 0.0,
        shared_axis: int = -3,
        kernel: str | None = None,
    ) -> Tensor:
        """z + dropout(update), with one dropout mask for all places along `shared_axis` of z."""
        kernel, parts = MULTIPLICATION.choose(kernel), self._checked_parts(z, mask)
        dropout = checked_dropout(self, dropout, shared_axis)
        axis = shared_axis - z.dim() if shared_axis >= 0 else shared_axis
        # The kernels have no fp16 products for an fp32 residual, and share dropout only along a token axis.
        beside_z = (z.dtype, torch.bfloat16 if z.dtype == torch.float32 else z.dtype)
        if kernel == "opkit" and axis in (-3, -2) and product_dtype(z) in beside_z:
            return self._in_opkit(z, mask, parts, residual=True, dropout=dropout, shared_axis=axis)
        return with_residual(self._update(z, mask, parts, kernel), z, dropout, shared_axis)

    def _checked_parts(self, z: Tensor, mask: Tensor | None) -> Sequence[Any]:
        parts = self._parts()
        check_pair(self, "z", z, mask, parts[-1].weight)
        return parts

    def _update(self, z: Tensor, mask: Tensor | None, parts: Sequence[Any], kernel: str) -> Tensor:
        if kernel == "opkit":
            return self._in_opkit(autocasted(z), mask, parts)
        if kernel == "cuequivariance":
            return self._in_cuequivariance(z, mask, _by_role(weights_of(*parts)), self._one_eps(*parts[:2]))
        return self._in_torch(z, mask)

    def _in_opkit(self, z: Tensor, mask: Tensor | None, parts: Sequence[Any], **options: Any) -> Tensor:
        norm_in, norm_out, p_out, g_out, *inner = parts
        (p_in, *b_p), (g_in, *b_g) = _p_and_g(inner)
        weights = weights_of(norm_in, p_in, g_in, norm_out, p_out, g_out, *b_p, *b_g)
        eps = self._one_eps(norm_in, norm_out)
        return triangle_multiplication(z, self.direction, mask, *weights, eps=eps, **options)

    def _parts(self) -> Sequence[Any]:
        """The norms and the Linears. A patched module has its host's, where one Linear may give both a and b."""
        inner = self.linear_a_p, self.linear_b_p, self.linear_a_g, self.linear_b_g
        return self.layer_norm_in, self.layer_norm_out, self.linear_z, self.linear_g, *inner

    def _one_eps(self, norm_in: LayerNorm, norm_out: LayerNorm) -> float:
        first, second = norm_in.eps, norm_out.eps
        if first != second:
            raise InputError(
                f"{type(self).__name__}: the norms have eps={first} and eps={second}, but a fused kernel takes one; "
                'make them equal, or use the kernel "torch"'
            )
        return first

    def _in_cuequivariance(self, z: Tensor, mask: Tensor | None, parameters: dict[str, Any], eps: float) -> Tensor:
        c_z, c_hidden = parameters["p_out_weight"].shape
        if c_z % _CUEQUIVARIANCE_WIDTH_STEP or c_hidden % _CUEQUIVARIANCE_WIDTH_STEP:
            raise InputError(
                f'the kernel "cuequivariance" takes widths that are multiples of {_CUEQUIVARIANCE_WIDTH_STEP}, '
                f'not c_z={c_z} and c_hidden={c_hidden}; "opkit" takes any'
            )
        # What it puts in place of an omitted one is not documented.
        for norm, width in (("norm_in", c_z), ("norm_out", c_hidden)):
            for name, value in ((f"{norm}_weight", 1.0), (f"{norm}_bias", 0.0)):
                if parameters[name] is None:
                    parameters[name] = parameters["p_out_weight"].new_full((width,), value)
        if not under_autocast(z):
            parameters = {name: cast(tensor, z.dtype) for name, tensor in parameters.items()}
        leading = z.shape[:-3]
        update = call_cuequivariance(
            "triangle_multiplicative_update",
            one_batch_axis(z, leading, 3).contiguous(),
            direction=self.direction,
            mask=None if mask is None else one_batch_axis(mask, leading, 2).to(z.dtype).contiguous(),
            eps=eps,
            **parameters,
        )
        return update.reshape(z.shape).to(product_dtype(z))

    def _in_torch(self, z: Tensor, mask: Tensor | None) -> Tensor:
        norm_in, norm_out, p_out, g_out, *inner = self._parts()
        y = torch_norm(z, norm_in, norm_in.eps)
        halves = [torch_linear(y, g).sigmoid() * torch_linear(y, p) for p, g in zip(*_p_and_g(inner), strict=True)]
        a, b = halves if len(halves) == 2 else halves[0].chunk(2, -1)
        if mask is not None:
            factor = mask[..., None].to(y.dtype)
            a, b = factor * a, factor * b
        dtype = torch.float32 if y.dtype == torch.float16 else y.dtype  # the sums may pass fp16's largest value
        with torch.autocast(y.device.type, enabled=False) if under_autocast(y) else nullcontext():
            equation = "...ikc,...jkc->...ijc" if self._outgoing else "...kic,...kjc->...ijc"
            sums = torch.einsum(equation, a.to(dtype), b.to(dtype))
        normed = torch_norm(sums, norm_out, norm_out.eps).to(y.dtype)
        return torch_linear(normed, p_out) * torch_linear(y, g_out).sigmoid()


def _by_role(weights: list[Any]) -> dict[str, Any]:
    """Under cuEquivariance's names."""
    norm_in, norm_out, p_out, g_out, *inner = in_pairs(weights)
    p, g = _p_and_g(inner)
    p_in, g_in = _stacked(*p), _stacked(*g)
    pairs = {"norm_in": norm_in, "p_in": p_in, "g_in": g_in, "norm_out": norm_out, "p_out": p_out, "g_out": g_out}
    return {
        f"{role}_{kind}": pair[index] for role, pair in pairs.items() for index, kind in enumerate(("weight", "bias"))
    }


def _p_and_g(inner: list[Any]) -> tuple[list[Any], list[Any]]:
    return inner[: len(inner) // 2], inner[len(inner) // 2 :]


def _stacked(a: Weights, b: Weights | None = None) -> tuple[Tensor, Tensor | None]:
    if b is None:
        return a
    weight = torch.cat([a.weight, b.weight])
    if a.bias is None and b.bias is None:
        return weight, None
    return weight, torch.cat(
        [part.weight.new_zeros(len(part.weight)) if part.bias is None else part.bias for part in (a, b)]
    )


class TriangleMultiplicationOutgoing(TriangleMultiplicativeUpdate):
    """Pair (i, j) is updated from the pairs (i, k) and (j, k)."""

    def __init__(self, c_z: int, c_hidden: int, *, bias: bool = False) -> None:
        super().__init__(c_z, c_hidden, True, bias=bias)


class TriangleMultiplicationIncoming(TriangleMultiplicativeUpdate):
    """Pair (i, j) is updated from the pairs (k, i) and (k, j)."""

    def __init__(self, c_z: int, c_hidden: int, *, bias: bool = False) -> None:
        super().__init__(c_z, c_hidden, False, bias=bias)
