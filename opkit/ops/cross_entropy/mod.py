import torch
import torch.nn.functional as F
from torch import Tensor

from opkit.core import Rowwise, Sample, Workload, integers, one_of, per_row, reals, row
from opkit.errors import InputError

_TOKENS, _CLASSES = 4096, 128256

_op = Rowwise(
    __file__,
    tensors={"input": row(), "target": per_row(integer=True)},
    # Only smoothing needs the mean of a row, for which a long one is read again.
    scalars={
        "ignore_index": integers(-100, 3, strict=False),
        "label_smoothing": reals(0, 1),
        "smooths": one_of(False, True),
    },
    outputs={"loss": per_row(dtype="real")},
    statistics=["top", "log_total"],
    least_width=1,
    baseline=lambda input, target: F.cross_entropy(input.float(), target),
    workloads=[
        Workload(
            f"{_TOKENS}x{_CLASSES} bf16",
            (
                Sample((_TOKENS, _CLASSES), torch.bfloat16),
                lambda device: torch.randint(_CLASSES, (_TOKENS,), device=device),
            ),
            further_peers=("opkit.suite.liger:CROSS_ENTROPY",),
        )
    ],
)


def cross_entropy(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
) -> Tensor:
    """F.cross_entropy for class indices. The loss of 16-bit logits is fp32.

    Its kernels allocate nothing the size of the logits but their gradient. A target outside the classes raises on
    the CPU, and gives NaN on a GPU.

    >>> cross_entropy(torch.tensor([[0.0, 0.0], [5.0, 1.0]]), torch.tensor([1, -100]))
    tensor(0.6931)
    """
    if reduction not in ("mean", "sum", "none"):
        raise InputError(f"cross_entropy: reduction={reduction!r} is not one of 'mean', 'sum', 'none'")
    dim = 0 if isinstance(input, Tensor) and input.dim() == 1 else 1
    loss: Tensor = _op(input, target, ignore_index, label_smoothing, bool(label_smoothing), dim)
    if reduction == "none":
        return loss
    return loss.sum() / (target != ignore_index).sum() if reduction == "mean" else loss.sum()


def test_an_ignored_row_adds_nothing_whatever_it_holds(device: str) -> None:
    logits = torch.tensor([[torch.nan, 0.0], [0.0, 0.0]], device=device, requires_grad=True)
    loss = cross_entropy(logits, torch.tensor([1, 0], device=device), ignore_index=1)
    assert torch.autograd.grad(loss, logits)[0].tolist() == [[0.0, 0.0], [-0.5, 0.5]]
