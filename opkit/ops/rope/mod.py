import torch
from torch import Tensor

from opkit.core import Custom, Sample, Workload, flag, integers, reals, shaped, surely
from opkit.core.declare.layout import broadcast_shape, same_shape
from opkit.errors import InputError


def _plain(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


_TABLE = shaped("... R", dtype="any", values=reals(-1, 1))
_ANGLES = Sample((4096, 64), torch.bfloat16, reals(-1, 1), requires_grad=False)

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
    workloads=[Workload("8x32x4096x128 bf16", (Sample((8, 32, 4096, 128), torch.bfloat16), _ANGLES, _ANGLES))],
)


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotary position embedding of x [*, S, D]. cos and sin are constants that broadcast to [*, S, R], with 2R <= D.

    With a and b the columns [:R] and [R:2R], or if `interleaved` the even and odd ones among those, they become
    a cos - b sin and b cos + a sin. The other columns pass. Of the doubled tables of transformers, pass the first half.

    >>> rope(torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[0.0]]), torch.tensor([[1.0]]))
    tensor([[-2.,  1.,  3.]])
    """
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        _op.declaration.check_dense(name, tensor)
    if not (x.dim() and cos.dim() and sin.dim()) or surely(cos.shape[-1] != sin.shape[-1]):
        raise InputError(
            f"rope: x, cos and sin need a last axis, of one size in cos and sin, but {_shapes(x, cos, sin)}"
        )
    shape, passed = (*x.shape[:-1], cos.shape[-1]), x.shape[-1] - 2 * cos.shape[-1]
    if surely(passed < 0):
        raise InputError(f"rope: cos and sin may be at most half as wide as x, but {_shapes(x, cos, sin)}")
    if not same_shape(broadcast_shape([shape, cos.shape, sin.shape]) or (), shape):
        raise InputError(f"rope: cos and sin must broadcast to {shape}, but {_shapes(x, cos, sin)}")
    out: Tensor = _op(x, cos.expand(shape), sin.expand(shape), interleaved, passed)
    return out


def _shapes(*tensors: Tensor) -> str:
    return f"the shapes are {', '.join(str(tuple(t.shape)) for t in tensors)}"


def test_interleaved_pairs_are_neighbours(device: str) -> None:
    x, cos = torch.arange(4.0, device=device), torch.zeros(2, device=device)
    assert rope(x, cos, cos + 1, interleaved=True).tolist() == [-1.0, 0.0, -3.0, 2.0]
