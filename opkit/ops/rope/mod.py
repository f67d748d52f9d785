import torch
from torch import Tensor

from opkit.core import Custom, Sample, Workload, flag, integers, reals, shaped, surely
from opkit.errors import InputError, InputTypeError


def _plain(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


_TABLE = shaped("... R", dtype="any", values=reals(-1, 1))


def _workload(*shape: int, chained: bool = False) -> Workload:
    table = Sample((shape[-2], shape[-1] // 2), torch.bfloat16, reals(-1, 1), requires_grad=False)
    label, arguments = "x".join(map(str, shape)) + " bf16", (Sample(shape, torch.bfloat16), table, table)
    return Workload(label, arguments, chained=chained, further_peers=() if chained else ("opkit.suite.liger:ROPE",))


_op = Custom(
    __file__,
    tensors={"x": shaped("... D"), "cos": _TABLE, "sin": _TABLE},
    scalars={"interleaved": flag(), "passed": integers(0, 16, strict=False)},
    outputs={"out": shaped("... D", like="x")},
    constants=["cos", "sin"],
    saves=["cos", "sin"],
    axes={"D": lambda sizes: 2 * sizes.R + sizes.passed},
    drawn={"R": [8, 0, 1, 3, 32, 520]},
    replay=True,
    baseline=_plain,
    workloads=[_workload(8, 32, 4096, 128), _workload(32, 32, chained=True)],
)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotary position embedding of x [*, S, D]. cos and sin are constants that broadcast to [*, S, R], with 2R <= D.

    With a and b the columns [:R] and [R:2R], or if `interleaved` the even and odd ones among those, they become
    a cos - b sin and b cos + a sin. The other columns pass. Of the doubled tables of transformers, pass the first half.

    >>> rope(torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[0.0]]), torch.tensor([[1.0]]))
    tensor([[-2.,  1.,  3.]])
    """
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        if not isinstance(tensor, Tensor):
            raise InputTypeError(f"rope: {name} must be a tensor, not {type(tensor).__name__}")
    if not (x.dim() and cos.dim() and sin.dim()) or surely(cos.shape[-1] != sin.shape[-1]):
        raise InputError(
            f"rope: x, cos and sin need a last axis, of one size in cos and sin, but {_shapes(x, cos, sin)}"
        )
    shape, passed = (*x.shape[:-1], cos.shape[-1]), x.shape[-1] - 2 * cos.shape[-1]
    if surely(passed < 0):
        raise InputError(f"rope: cos and sin may be at most half as wide as x, but {_shapes(x, cos, sin)}")
    if _misfits(cos, shape) or _misfits(sin, shape):
        raise InputError(f"rope: cos and sin must broadcast to {shape}, but {_shapes(x, cos, sin)}")
    out: Tensor = _op(x, cos.expand(shape), sin.expand(shape), interleaved, passed)
    return out


def _misfits(table: Tensor, shape: tuple[int, ...]) -> bool:
    sizes = zip(reversed(table.shape), reversed(shape), strict=False)
    return table.dim() > len(shape) or any(surely(own != 1) and surely(own != whole) for own, whole in sizes)


def _shapes(*tensors: Tensor) -> str:
    return f"the shapes are {', '.join(str(tuple(t.shape)) for t in tensors)}"


def test_interleaved_pairs_are_neighbours(device: str) -> None:
    x, cos = torch.arange(4.0, device=device), torch.zeros(2, device=device)
    assert rope(x, cos, cos + 1, interleaved=True).tolist() == [-1.0, 0.0, -3.0, 2.0]
