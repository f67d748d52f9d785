from dataclasses import replace

import torch
from torch import Tensor

from opkit.core import Elementwise, Sample, Workload, one_of, reals

_op = Elementwise(
    __file__,
    tensors={"input": reals()},
    scalars={"approximate": one_of("none", "tanh")},
    baseline=lambda x, approximate: torch.nn.functional.gelu(x, approximate=approximate),
    workloads=[
        *Elementwise.rows("none", lambda x: (x, "none")),
        *(replace(row, peers=("eager", "compile")) for row in Elementwise.rows("tanh", lambda x: (x, "tanh"))),
        Workload(
            "32x32 bf16",
            (Sample((32, 32), torch.bfloat16),),
            baseline=torch.nn.functional.gelu,
            chained=True,
            host_target=(1.5, 1.4),
        ),
    ],
)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x * Phi(x), with the normal distribution function Phi or, for approximate="tanh", its tanh form.

    >>> gelu(torch.tensor([-1.0, 0.0, 1.0]))
    tensor([-0.1587,  0.0000,  0.8413])
    """
    return _op(input, approximate)


def test_the_two_forms_differ(device: str) -> None:
    x = torch.tensor(-3.0, device=device)
    assert abs(gelu(x).item() + 0.0040497) < 5e-7
    assert abs(gelu(x, "tanh").item() + 0.0036374) < 5e-7


def test_gradient_of_a_huge_input_is_the_limit(device: str) -> None:
    for approximate in ("none", "tanh"):
        x = torch.tensor([-1e20, 1e20], device=device, requires_grad=True)
        assert torch.autograd.grad(gelu(x, approximate).sum(), x)[0].tolist() == [0.0, 1.0]
