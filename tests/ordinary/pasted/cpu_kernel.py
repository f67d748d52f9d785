import torch
import torch.nn.functional as F


def _rounded(x, dtype):
    return x.to(dtype).to(x.dtype)


def _rms_norm_of_twice(x):
    twice = 2 * _rounded(x, torch.float16)
    return twice * twice.square().mean(-1, keepdim=True).rsqrt()


def _rare_maths(x):
    special = (x / 8).erfinv() + torch.special.bessel_j1(x) + (1 + x.abs() / 4).lgamma().exp()
    return special + (2 * torch.pi * x).sin() / 2 + (x.double() * 2.0**900).sin()


def _packed_integers(x):
    a, b = (x.float().view(-1, 4)[:, i : i + 1].contiguous() for i in range(2))
    (a8, b8), (a16, b16) = ((a.view(dtype).int(), b.view(dtype).int()) for dtype in (torch.uint8, torch.int16))
    unsigned = a16 & 0xFFFF, b16 & 0xFFFF
    results = [
        (a8 + b8).byte(),
        (a8 - b8).abs().byte(),
        *(pair.short() for pair in (a16 + b16, a16.maximum(b16), torch.minimum(*unsigned), a16.minimum(b16).relu())),
        *((p - q).abs().sum(-1, keepdim=True).int() for p, q in ((a8, b8), unsigned)),
    ]
    chosen = [result.view(torch.uint8)[i::8] for i, result in enumerate(results)]
    return torch.stack(chosen, 1).view_as(x).to(x.dtype)


FORMULAS = {
    "grid_stride": lambda x: 3 * x,
    "softmax": lambda x: x.softmax(-1),
    "last_block": lambda x: x - x.mean(),
    "decoupled_scan": lambda x: x.flatten().cumsum(0).view_as(x),
    "inline_ptx": lambda x: torch.where(x > 0, x * x + 1, x.abs()),
    "rare_maths": _rare_maths,
    "packed_integers": _packed_integers,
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
