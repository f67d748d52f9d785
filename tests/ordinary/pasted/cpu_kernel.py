import torch
import torch.nn.functional as F


def _rounded(x, dtype):
    return x.to(dtype).to(x.dtype)


def _rms_norm_of_twice(x):
    twice = 2 * _rounded(x, torch.float16)
    return twice * twice.square().mean(-1, keepdim=True).rsqrt()


FORMULAS = {
    "grid_stride": lambda x: 3 * x,
    "softmax": lambda x: x.softmax(-1),
    "last_block": lambda x: x - x.mean(),
    "decoupled_scan": lambda x: x.flatten().cumsum(0).view_as(x),
    "inline_ptx": lambda x: torch.where(x > 0, x * x + 1, x.abs()),
    "standard_maths": lambda x: F.gelu(x.clamp(-2, 2), approximate="tanh"),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "tile_scan": lambda x: x.view(-1, 16).cumsum(-1).view_as(x),
    "coalesced_count": lambda x: (x > 0).sum(-1, keepdim=True).expand_as(x).to(x.dtype),
    "group_copy": lambda x: x.flip(-1),
    "barrier_copy": lambda x: x.flip(-1),
    "pipeline_copy": lambda x: x.flip(-1),
    "rms_norm": _rms_norm_of_twice,
    "block_scan": lambda x: x.cumsum(-1),
    "block_sort": lambda x: x.sort(-1).values,
    "warp_centre": lambda x: (x.view(-1, 16) - x.view(-1, 16).mean(-1, keepdim=True)).view_as(x),
    "wmma": lambda x: _rounded(x, torch.float16) @ _rounded(x[:80], torch.float16).T,
    "fp8": lambda x: _rounded((300 * x).clamp(-448, 448), torch.float8_e4m3fn) + _rounded(x, torch.float8_e5m2),
    "bfloat_pairs": lambda x: _rounded(_rounded(x, torch.bfloat16).relu().square(), torch.bfloat16),
}


def forward(x, case):
    return list(FORMULAS.values())[case](x)


def backward(grad_out, x, case):
    return torch.func.vjp(lambda x: forward(x, case), x)[1](grad_out)[0]
