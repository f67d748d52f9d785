"""Protenix's modules and functions, with its arguments and state-dict keys."""

import os
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

import opkit.nn
from opkit.compat._evoformer import evoformer_attention
from opkit.errors import InputTypeError
from opkit.nn.norms import PartlyAffineLayerNorm


class _OptionalAffine(PartlyAffineLayerNorm):
    """With Protenix's constructor."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        create_scale: bool = True,
        create_offset: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__(normalized_shape, eps, bias=create_offset)  # type: ignore[arg-type]
        if not create_scale:
            self.register_parameter("weight", None)


class FusedLayerNorm(_OptionalAffine, opkit.nn.LayerNorm):
    """LayerNorm on opkit's kernel. The keys `weight` and `bias` are each absent when their flag is off."""


class TorchLayerNorm(_OptionalAffine):
    """The same in plain torch."""

    def forward(self, input: Tensor) -> Tensor:
        # On CUDA torch refuses fp32 parameters beside a 16-bit input, and under autocast it would give fp32.
        weight, bias = (None if p is None else p.to(input.dtype) for p in (self.weight, self.bias))
        return F.layer_norm(input, self.normalized_shape, weight, bias, self.eps).to(input.dtype)


def LayerNorm(
    normalized_shape: int | Sequence[int] | None = None,
    create_scale: bool = True,
    create_offset: bool = True,
    eps: float = 1e-5,
    *,
    c_in: int | None = None,
) -> nn.LayerNorm:
    """A `FusedLayerNorm`, or a `TorchLayerNorm` if LAYERNORM_TYPE is now set to anything but fast_layernorm.

    `c_in` is Protenix's name for the first argument.
    """
    shape = c_in if normalized_shape is None else normalized_shape
    if shape is None or (normalized_shape is not None and c_in is not None):
        raise InputTypeError("LayerNorm: give the width once, as normalized_shape or as c_in")
    fused = os.environ.get("LAYERNORM_TYPE", "fast_layernorm") == "fast_layernorm"
    return (FusedLayerNorm if fused else TorchLayerNorm)(shape, create_scale, create_offset, eps)


class TriAttentionFunction:
    """Called as Protenix's autograd function is. The op beneath brings its own derivatives."""

    @staticmethod
    def apply(
        Q: Tensor, K: Tensor, V: Tensor, Bias1: Tensor | None, Bias2: Tensor | None, deterministic: bool = False
    ) -> Tensor:
        """softmax(Q.K + Bias1 + Bias2) @ V, with no scale.

        Q, K and V are [B, N, S, H, D], Bias1 is [B, N, 1, 1, S] and Bias2 is [B, 1, H, S, S].
        """
        biases = {"Bias1": Bias1, "Bias2": Bias2}
        return evoformer_attention("TriAttentionFunction", Q, K, V, biases, scaled=False, deterministic=deterministic)
