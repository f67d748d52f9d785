import torch
from torch import Tensor

from opkit.core import Custom, integers, reals, shaped
from opkit.kernels.attention.counting import flops

from .workloads import WORKLOADS, baseline

# Tests keep to logits that fp32 and fp64 agree on. Those beside -1e9 have tests of their own.
_VALUES = reals(-6.0, 6.0, finite=True)
_BIAS = shaped("... H Q K", optional=True, broadcasts=True, dtype="any", values=reals(-100.0, 100.0, finite=True))

_op = Custom(
    __file__,
    tensors={
        "q": shaped("... H Q D", values=_VALUES),
        "k": shaped("... H K D", values=_VALUES),
        "v": shaped("... H K E", values=_VALUES),
        "bias_1": _BIAS,
        "bias_2": _BIAS,
    },
    scalars={"scale": reals(0.05, 1.0, strict=False), "deterministic": integers(0, 1)},
    outputs={"out": shaped("... H Q E", like="q")},
    statistics={name: shaped("... H Q", dtype="real") for name in ("top", "log_total")},
    independent=["H", "Q"],
    saves=["q", "k", "v", "bias_1", "bias_2", "out"],
    drawn={"H": (2, 1, 3), "Q": (17, 1, 0, 33, 130), "K": (33, 1, 0, 16, 70), "D": (8, 5), "E": (8, 3)},
    flops=lambda s: flops(s, s.batch * s.H),
    autocast="lower",
    baseline=baseline,
    replay=True,
    workloads=WORKLOADS,
)


def attention_core(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias_1: Tensor | None = None,
    bias_2: Tensor | None = None,
    *,
    scale: float = 1.0,
    deterministic: bool = False,
) -> Tensor:
    """softmax(scale * q @ k.mT + bias_1 + bias_2) @ v, without storing the scores.

    q is [*, H, Q, D], k [*, H, K, D] and v [*, H, K, E]. Each bias broadcasts to [*, H, Q, K].
    `deterministic` does for this call what `torch.use_deterministic_algorithms(True)` does for all.

    >>> attention_core(torch.zeros(1, 1, 4), torch.zeros(1, 2, 4), torch.tensor([[[1.0], [3.0]]]))
    tensor([[[2.]]])
    """
    out: Tensor = _op(q, k, v, bias_1, bias_2, scale, int(deterministic))
    return out


def test_a_row_with_no_key_gives_zeros(device: str) -> None:
    q, k, v = (torch.randn(1, 3, 8, device=device, requires_grad=True) for _ in range(3))
    out = attention_core(q, k, v, torch.full((3,), -torch.inf, device=device))
    assert not any(t.any() for t in (out, *torch.autograd.grad(out.sum(), (q, k, v))))
