import torch
from torch import Tensor

from opkit.core import Rowwise, Sample, Workload, dtype_by, one_of, per_row, row
from opkit.errors import InputError

_FORMATS = {"int8": torch.int8, "e4m3": torch.float8_e4m3fn}


def _plain(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    top = x.abs().amax(-1, keepdim=True).float()
    scale = top / top.new_full((), 127 if dtype == torch.int8 else 448)
    return ((x.float() / scale).round() if dtype == torch.int8 else x.float() / scale).to(dtype), scale


_op = Rowwise(
    __file__,
    tensors={"x": row()},
    scalars={"format": one_of(*_FORMATS)},
    outputs={"q": row(dtype=dtype_by("format", _FORMATS)), "scale": per_row(dtype=torch.float32)},
    constants=["scale"],
    least_width=1,
    baseline=_plain,
    workloads=[
        Workload("32768x3072 bf16 to int8", (Sample((32768, 3072), torch.bfloat16), torch.int8), backward=False)
    ],
)


def quantize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row as int8 or float8_e4m3fn, and the fp32 scale that gives it back. Neither has a gradient.

    The scale is the row's largest magnitude over 127 or 448, and 1 for a row of zeros. A row that is not finite gets
    zeros and the scale NaN.

    >>> quantize(torch.tensor([[-254.0, 3.0]]), torch.int8)
    (tensor([[-127,    2]], dtype=torch.int8), tensor([[2.]]))
    """
    if dtype not in (torch.int8, torch.float8_e4m3fn):
        raise InputError(f"quantize: dtype must be torch.int8 or torch.float8_e4m3fn, not {dtype!r}")
    q, scale = _op.along(-1, x, "int8" if dtype == torch.int8 else "e4m3", keepdim=True)
    return q, scale


def test_rows_of_zeros_and_rows_that_are_not_finite(device: str) -> None:
    x = torch.tensor([[0.0, 0.0], [1.0, torch.inf], [torch.nan, 1.0]], device=device)
    for dtype in _FORMATS.values():
        q, scale = quantize(x, dtype)
        assert not q.float().any() and scale[0] == 1 and scale[1:].isnan().all()
