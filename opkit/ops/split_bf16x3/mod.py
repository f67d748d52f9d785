import torch
from torch import Tensor

from opkit.core import Custom, Sample, Workload, one_of, shaped

from . import cpu_kernel


def _in_torch(x: Tensor, bias: Tensor, activation: str) -> Tensor:
    value = torch.nn.functional.gelu(x + bias, approximate="tanh") if activation == "gelu_tanh" else x + bias
    high = value.bfloat16()
    return torch.cat((high, high, (value - high).bfloat16()), -1)


def _workload(width: int, activation: str) -> Workload:
    arguments = Sample((32768, width), torch.float32), Sample((width,), torch.float32), activation
    return Workload(f"{activation} 32768x{width} fp32", arguments, backward=False, peers=("eager",))


_op = Custom(
    __file__,
    tensors={"x": shaped("... D", dtype=torch.float32), "bias": shaped("D", dtype=torch.float32, optional=True)},
    scalars={"activation": one_of("none", "gelu_tanh"), "side": one_of("left", "right")},
    outputs={"parts": shaped("... 3 D", dtype=torch.bfloat16)},
    backward=cpu_kernel.backward,
    dtypes=[torch.float32],
    drawn={"D": [16, 0, 1, 12, 264, 833]},
    baseline=_in_torch,
    replay=True,
    workloads=[_workload(3072, "gelu_tanh"), _workload(768, "none")],
)


def split_bf16x3(x: Tensor, bias: Tensor | None = None, activation: str = "none", side: str = "left") -> Tensor:
    """activation(x + bias) in fp32, as bf16 parts joined along the last axis, for a product with 16 bits of precision.

    The "left" side is (high, high, low) and the "right" side is (high, low, high), so left @ right.T, summed in fp32,
    lacks only low * low. `activation` is "none" or "gelu_tanh". A value beyond bf16's range gives parts that are not
    finite. This op is for inference: its gradient is computed in torch operations.

    >>> split_bf16x3(torch.tensor([257.0]))
    tensor([256., 256.,   1.], dtype=torch.bfloat16)
    """
    parts: Tensor = _op(x, bias, activation, side)
    return parts.flatten(-2)


def test_parts_add_up_to_16_bits_of_gelu(device: str) -> None:
    for width in (64, 33):
        x, bias = 2 * torch.rand(50, width, device=device) - 1, 2 * torch.rand(width, device=device)
        high, again, low = split_bf16x3(x, bias, "gelu_tanh").double().chunk(3, -1)
        expected = torch.nn.functional.gelu((x + bias).double(), approximate="tanh")
        assert torch.equal(high, again)
        torch.testing.assert_close(high + low, expected, rtol=2**-16, atol=0)


def test_the_sides_multiply_to_the_product(device: str) -> None:
    a, b = torch.rand(5, 64, device=device), torch.rand(7, 64, device=device)
    product = split_bf16x3(a).double() @ split_bf16x3(b, side="right").double().T
    torch.testing.assert_close(product, a.double() @ b.double().T, rtol=2**-16, atol=0)
