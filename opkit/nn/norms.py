"""torch's norm modules on opkit's kernels. As subclasses, they count as norms wherever code asks `isinstance`."""

from torch import Tensor, nn

from opkit import layer_norm, rms_norm
from opkit.nn.plain_numbers import PlainNumbers


class LayerNorm(PlainNumbers, nn.LayerNorm):
    """`torch.nn.LayerNorm`, but the output keeps the input's dtype, with fp32 parameters and under autocast."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class PartlyAffineLayerNorm(PlainNumbers, nn.LayerNorm):
    """A base for norms that, unlike torch's, may have a bias and no weight."""

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class RMSNorm(PlainNumbers, nn.RMSNorm):
    """`torch.nn.RMSNorm`, but the output keeps the input's dtype, with fp32 parameters and under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)
