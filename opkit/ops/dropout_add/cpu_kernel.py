from torch import Tensor


def forward(x: Tensor, residual: Tensor, noise: Tensor, p: float, scale: float) -> Tensor:
    return residual + (x * scale).where(noise >= p, 0)


def derivative(x: Tensor, residual: Tensor, noise: Tensor, p: float, scale: float) -> tuple[Tensor, float]:
    return (noise >= p).to(noise.dtype) * scale, 1
