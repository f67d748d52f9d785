"""The attention inside `TriangleAttention`, once for each value of its switch.

Each function takes q, k and v as `[*, N, H, S, D]`, the pair bias as `[*, 1, H, S, S]`, and a mask as `[*, N, 1, 1, S]`
or None, which adds `inf * (mask - 1)` to the logits. The result has q's shape and dtype.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from opkit import attention_core, triangle_attention
from opkit.backends.selection import chosen
from opkit.errors import InputError, InputTypeError, LaunchError
from opkit.nn.libraries import call_cuequivariance, call_deepspeed
from opkit.nn.pair_layers import one_batch_axis

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, float], Tensor]

OLDEST_ARCHITECTURE = 80  # the compute capability that opkit's attention kernels need

# A key that lies this far below another gets the weight 0, so from this `inf` on a mask may as well be boolean.
_DROPS_A_KEY = 1e4
_PACK = 8  # 16-bit values in the 16 bytes that the libraries' kernels load at once
_DEEPSPEED_WIDEST_HEAD, _DEEPSPEED_FEWEST_TOKENS = 64, 17
_DEEPSPEED_LOWEST_BIAS = -3e4  # finite in fp16


def _additive(mask: Tensor, inf: float, q: Tensor) -> Tensor:
    dtype = torch.promote_types(q.dtype, torch.float32)
    return min(inf, torch.finfo(torch.float32).max) * (mask.to(dtype) - 1)  # a true infinity times 0 would be NaN


def _is_boolean(mask: Tensor, inf: float) -> bool:
    return inf >= _DROPS_A_KEY and not (mask.requires_grad and torch.is_grad_enabled())


def _kept(mask: Tensor) -> Tensor:
    return mask if mask.dtype == torch.bool else mask >= 1


def too_old(gpu: object, arch: int) -> str:
    return f"opkit's attention needs compute capability {OLDEST_ARCHITECTURE / 10}, and {gpu} has {arch / 10}"


def _opkit(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, inf: float) -> Tensor:
    try:
        if mask is None or _is_boolean(mask, inf):
            return triangle_attention(q, k, v, bias, None if mask is None else _kept(mask))
        return attention_core(q, k, v, _additive(mask, inf, q), bias, scale=q.shape[-1] ** -0.5)
    except LaunchError as error:
        device = chosen.backend.kernel_device("triangle_attention", q.device)
        if device is None or device.limits.arch >= OLDEST_ARCHITECTURE:
            raise
        raise LaunchError(
            f'{too_old(q.device, device.limits.arch)}. Call opkit.nn.patch(model, triangle_attention="torch"), or '
            "patch the original model once it is on this GPU, which leaves its attention alone"
        ) from error


def _torch(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, inf: float) -> Tensor:
    logits: Tensor = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is not None:
        logits = logits + _additive(mask, inf, q)
    return (logits + bias).softmax(-1).to(v.dtype) @ v


def _cuequivariance(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, inf: float) -> Tensor:
    leading, width = q.shape[:-4], q.shape[-1]
    if mask is not None:
        if not _is_boolean(mask, inf):
            raise InputError(
                f'the kernel "cuequivariance" takes only a boolean mask, so inf={inf:g} must be at least '
                f'{_DROPS_A_KEY:g} and the mask must need no gradient; "opkit" and "torch" have no such limit'
            )
        mask = one_batch_axis(_kept(mask), leading, 4).contiguous()
    # At other widths it would run plain torch.
    qkv = [_padded(one_batch_axis(part, leading, 4), -width % _PACK) for part in (q, k, v)]
    bias = one_batch_axis(bias, leading, 4).to(torch.promote_types(q.dtype, torch.float32)).contiguous()
    out = call_cuequivariance("triangle_attention", *qkv, bias, mask=mask, scale=width**-0.5)
    return out[..., :width].reshape(q.shape).to(q.dtype)


def _deepspeed(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, inf: float) -> Tensor:
    leading, (rows, _, tokens, width) = q.shape[:-4], q.shape[-4:]
    if width > _DEEPSPEED_WIDEST_HEAD:
        raise InputError(f'the kernel "deepspeed" takes heads up to {_DEEPSPEED_WIDEST_HEAD} wide, not {width}')
    if q.dtype == torch.float64:
        raise InputTypeError('the kernel "deepspeed" computes in 16 bits, and takes no float64; "opkit" does')
    dtype = torch.bfloat16 if q.dtype == torch.float32 else q.dtype
    least = max(tokens, _DEEPSPEED_FEWEST_TOKENS)
    more_tokens, more_width = least + -least % _PACK - tokens, -width % _PACK

    key_bias = q.new_zeros(rows, 1, 1, tokens) if mask is None else _additive(mask, inf, q)
    # Softmax ignores the shift. Without it, the one log-sum-exp that is saved ruins the gradients of padded rows.
    key_bias = (key_bias - key_bias.detach().amax(-1, keepdim=True)).clamp(min=_DEEPSPEED_LOWEST_BIAS)
    biases = [F.pad(key_bias, (0, more_tokens), value=_DEEPSPEED_LOWEST_BIAS), _padded(bias, more_tokens, more_tokens)]
    scaled = q * (1 + more_width / width) ** 0.5 if more_width else q  # it scales by the padded width
    qkv = [_padded(part, more_width, more_tokens).transpose(-2, -3) for part in (scaled, k, v)]
    Q, K, V, *biases = (one_batch_axis(tensor, leading, 4).to(dtype) for tensor in (*qkv, *biases))
    out = call_deepspeed(Q, K, V, biases)
    # Its backward takes the incoming gradient for contiguous. Passing through one axis makes it so.
    out = out.flatten().view(out.shape)
    return out.transpose(-2, -3)[..., :tokens, :width].reshape(q.shape).to(q.dtype)


def _padded(tensor: Tensor, columns: int, rows: int = 0) -> Tensor:
    return F.pad(tensor, (0, columns, 0, rows)) if columns or rows else tensor


KERNELS: dict[str, Attend] = {
    "opkit": _opkit,
    "triattention": _opkit,  # Protenix's name for its in-house kernel
    "cuequivariance": _cuequivariance,
    "deepspeed": _deepspeed,
    "torch": _torch,
}
OWN_KERNELS = tuple(name for name, attend in KERNELS.items() if attend is _opkit)
