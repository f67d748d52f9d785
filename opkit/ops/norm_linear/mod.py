import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from opkit.core import Custom, Workload
from opkit.kernels.projections import samples
from opkit.kernels.projections.declaring import NORM_SCALARS, NORMED, WIDTHS, parameter, projected, with_autocast


def _workload(tokens: int, width: int, outputs: int) -> Workload:
    arguments = samples.pairs(tokens, width), *samples.norm(width), samples.weight(outputs, width)
    return Workload(f"N={tokens} C={width} P={outputs} bf16", arguments)


_op = Custom(
    __file__,
    tensors={**NORMED, "weight": parameter("P C", optional=False), "bias": parameter("P")},
    scalars=NORM_SCALARS,
    outputs={"out": projected("... P")},
    axes={"C": WIDTHS, "P": WIDTHS},
    drawn={"C": (8, 1, 37), "P": (4, 1, 19)},
    flops=lambda s: (2 * s.batch * s.C * s.P, 4 * s.batch * s.C * s.P),
    replay=True,
    baseline=lambda x, scale, shift, weight: linear(layer_norm(x, x.shape[-1:], scale, shift), weight),
    workloads=[_workload(768, 128, 16), _workload(500, 256, 8), _workload(768, 16, 4)],
)


def norm_linear(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """linear(layer_norm(x)) for x [*, C] and weight [P, C]. For a narrow result, such as a pair bias, it is one pass.

    Parameters may have any float dtype. The result has x's dtype, or autocast's.

    >>> norm_linear(torch.tensor([3.0, 1.0]), None, None, torch.tensor([[2.0, 0.0]]), eps=0)
    tensor([2.])
    """
    x, autocast = with_autocast(x)
    out: Tensor = _op(x, norm_weight, norm_bias, weight, bias, eps, autocast)
    return out


def test_the_result_has_the_dtype_of_autocast(device: str) -> None:
    x, weight = torch.randn(3, 16, device=device), torch.randn(4, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert {norm_linear(each, None, None, weight).dtype for each in (x, x.half())} == {torch.bfloat16}
