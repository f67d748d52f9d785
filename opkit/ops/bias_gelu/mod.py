import torch
from torch import Tensor

from opkit.core import Elementwise, Sample, Workload, one_of, reals


def _workload(label: str, width: int, dtype: torch.dtype, speed_up: float) -> Workload:
    arguments = Sample((32768, width), dtype), Sample((width,), dtype), "tanh"
    return Workload(f"32768x{width} {label}", arguments, target=(1.0, speed_up), peers=("eager", "compile"))


_op = Elementwise(
    __file__,
    tensors={"x": reals(), "bias": reals()},
    scalars={"approximate": one_of("tanh", "none")},
    keep_kernel=True,  # it sits between two products, and Inductor sums the bias's gradient in a second pass
    baseline=lambda x, bias, approximate: torch.nn.functional.gelu(x + bias, approximate=approximate),
    workloads=[
        _workload("bf16", 3072, torch.bfloat16, 1.12),
        _workload("fp32", 3072, torch.float32, 1.1),
        _workload("bf16", 833, torch.bfloat16, 1.0),
    ],
)


def bias_gelu(x: Tensor, bias: Tensor, approximate: str = "tanh") -> Tensor:
    """gelu(x + bias), in one pass. Backward sums the gradient of bias in that same pass.

    >>> bias_gelu(torch.tensor([[-1.0, 0.0]]), torch.ones(2))
    tensor([[0.0000, 0.8412]])
    """
    return _op(x, bias, approximate)


def test_bias_gradient_is_summed_over_rows(device: str) -> None:
    bias = torch.zeros(2, device=device, requires_grad=True)
    bias_gelu(torch.zeros(3, 4, 2, device=device), bias).sum().backward()
    assert bias.grad is not None and bias.grad.tolist() == [6.0, 6.0]
