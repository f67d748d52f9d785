from torch import Tensor


def forward(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Rows lie along the last axis. Returns the output, then the statistic."""
    scale = (x.square().sum(-1, keepdim=True) + eps).rsqrt()
    return x * scale * gain, scale


def backward(grad_y: Tensor, x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """A gradient for each input. opkit sums that of gain over the rows."""
    scale = forward(x, gain, eps)[1]
    unit, grad = x * scale, grad_y * gain
    return scale * (grad - unit * (grad * unit).sum(-1, keepdim=True)), grad_y * unit
