"""DeepSpeed's Evoformer attention."""

from collections.abc import Sequence

from torch import Tensor

from opkit.compat._evoformer import evoformer_attention
from opkit.errors import InputError, InputTypeError

_NAME = "DS4Sci_EvoformerAttention"


def DS4Sci_EvoformerAttention(Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
    """softmax(Q.K / sqrt(D) + biases) @ V, for Q, K and V as [B, N, S, H, D].

    `biases` lists up to two, each of which may be None: [B, N, 1, 1, S] and [B, 1, H, S, S].
    """
    if not isinstance(biases, (list, tuple)):
        raise InputTypeError(f"{_NAME}: biases must be a list, not {type(biases).__name__}")
    if len(biases) > 2:
        raise InputError(f"{_NAME}: biases may list up to two, not {len(biases)}")
    first, second = (*biases, None, None)[:2]
    return evoformer_attention(_NAME, Q, K, V, {"biases[0]": first, "biases[1]": second}, scaled=True)
