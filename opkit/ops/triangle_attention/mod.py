import torch
from torch import Tensor

from opkit.core import Custom, reals, shaped
from opkit.kernels.attention.counting import flops

from .workloads import WORKLOADS, baseline

# Tests keep to logits that fp32 and fp64 agree on. Those beside -1e9 have tests of their own.
_VALUES = reals(-6.0, 6.0, finite=True)

_op = Custom(
    __file__,
    tensors={
        "q": shaped("... N H Q D", values=_VALUES),
        "k": shaped("... N H K D", values=_VALUES),
        "v": shaped("... N H K E", values=_VALUES),
        "bias": shaped("... 1 H Q K", broadcasts=True, dtype="any", values=reals(-100.0, 100.0, finite=True)),
        "mask": shaped("... N 1 1 K", optional=True, broadcasts=True, dtype=torch.bool),
    },
    scalars={"scale": reals(0.05, 1.0, strict=False)},
    outputs={"out": shaped("... N H Q E", like="q")},
    statistics={name: shaped("... N H Q", dtype="real") for name in ("top", "log_total")},
    independent=["N", "H", "Q"],
    saves=["q", "k", "v", "bias", "mask", "out"],
    drawn={"N": (5, 1, 0), "H": (2, 1), "Q": (17, 1, 0, 130), "K": (33, 1, 0, 70), "D": (8, 5), "E": (8, 3)},
    flops=lambda s: flops(s, s.batch * s.N * s.H),
    autocast="lower",
    baseline=baseline,
    replay=True,
    workloads=WORKLOADS,
)


def triangle_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None = None, scale: float | None = None
) -> Tensor:
    """softmax(scale * q @ k.mT + bias) @ v for each of N rows, which share the bias, without storing the scores.

    q is [*, N, H, Q, D], k [*, N, H, K, D], v [*, N, H, K, E] and bias [*, 1, H, Q, K]. mask is a boolean
    [*, N, 1, 1, K]; where it is False, the logit is -1e9. scale defaults to D ** -0.5.

    >>> q, v = torch.zeros(1, 1, 2, 4), torch.tensor([[[[1.0], [3.0]]]])
    >>> triangle_attention(q, q, v, torch.zeros(1, 1, 2, 2), torch.tensor([[[[False, True]]]]))
    tensor([[[[3.],
              [3.]]]])
    """
    if scale is None:
        scale = max(q.shape[-1], 1) ** -0.5 if isinstance(q, Tensor) and q.dim() else 1.0
    out: Tensor = _op(q, k, v, bias, mask, scale)
    return out


def test_a_masked_row_gives_the_mean_of_v(device: str) -> None:
    q, k, v = torch.randn(3, 2, 1, 5, 8, device=device)
    out = triangle_attention(q, k, v, q.new_zeros(1, 1, 5, 5), q.new_zeros(2, 1, 1, 5, dtype=torch.bool))
    torch.testing.assert_close(out, v.mean(-2, keepdim=True).expand_as(out))
