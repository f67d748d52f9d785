import torch

from opkit.core.custom import Variant, float32, int32, int64, pointers

from .cpu_kernel import FORMULAS

PTX = "pasted"
FORWARD = "scale<config::Storage, 128>"

ROWS = pointers("x out") | {"rows": int32, "width": int32}
FLAT = pointers("x out") | {"count": int32}

# The kernels of each file, which is one compilation.
FILES = {
    "plain": {
        FORWARD: pointers("x out") | {"count": int64, "factor": float32},
        "softmax": ROWS,
        "sum_all": pointers("x partials finished total") | {"count": int32},
        "subtract_mean": pointers("x total out") | {"count": int32},
        "decoupled_scan": pointers("x out ticket flags sums prefixes") | {"count": int32},
        "inline_ptx": FLAT,
        "rare_maths": FLAT,
        "packed_integers": FLAT,
        "activations::gelu<float>": FLAT,
    },
    "libraries": {
        "layer_norm": ROWS,
        "tile_scan": FLAT,
        "coalesced_count": ROWS,
        "group_copy": ROWS,
        "barrier_copy": ROWS,
        "pipeline_copy": ROWS,
        "serving::rms_norm<__half2, 32>": ROWS,
        "block_scan": ROWS,
        "block_sort": ROWS,
        "warp_centre": FLAT,
        "wmma_product": ROWS,
        "through_fp8": FLAT,
        "squared_relu": FLAT,
    },
}
KERNELS = FILES["plain"] | FILES["libraries"]


def variants(dtype):
    return [Variant(name, {name: True}, list(kernels)) for name, kernels in FILES.items()]


def forward(gpu, t):
    x, out, case = t.x.contiguous(), t.out, list(FORMULAS)[t.case]
    (rows, width), count = x.shape, x.numel()
    match case:
        case "grid_stride":
            gpu.launch(FORWARD, 7, 128, x, out, count, 3.0)
        case "softmax":
            gpu.launch(case, rows, 64, x, out, rows, width, shared=64 * 4)
        case "last_block":
            partials, total = gpu.scratch(7, torch.float32), gpu.scratch(1, torch.float32)
            gpu.launch("sum_all", 7, 64, x, partials, gpu.scratch(1, torch.int32, zero=True), total, count)
            gpu.launch("subtract_mean", count // 128, 128, x, total, out, count)
        case "decoupled_scan":
            blocks = count // 128
            ticket, flags = (gpu.scratch(size, torch.int32, zero=True) for size in (1, blocks))
            sums, prefixes = (gpu.scratch(blocks, torch.float32) for _ in range(2))
            gpu.launch(case, blocks, 128, x, out, ticket, flags, sums, prefixes, count)
        case "inline_ptx" | "packed_integers":
            gpu.launch(case, count // 512, 128, x, out, count)
        case "standard_maths":
            gpu.launch("activations::gelu<float>", count // 128, 128, x, out, count)
        case "layer_norm":
            gpu.launch(case, rows // 4, 128, x, out, rows, width)
        case "rare_maths" | "tile_scan" | "warp_centre":
            gpu.launch(case, count // 128, 128, x, out, count)
        case "coalesced_count" | "group_copy" | "barrier_copy" | "block_scan" | "block_sort":
            gpu.launch(case, rows, 64, x, out, rows, width)
        case "pipeline_copy":
            gpu.launch(case, 5, 64, x, out, rows, width)
        case "rms_norm":
            gpu.launch("serving::rms_norm<__half2, 32>", rows, 32, x.half(), out, rows, width)
        case "wmma":
            gpu.launch("wmma_product", (width // 16, rows // 32), (32, 2), x.half(), out, rows, width)
        case "fp8":
            gpu.launch("through_fp8", count // 256, 128, x, out, count)
        case "bfloat_pairs":
            gpu.launch("squared_relu", count // 256, 128, x.bfloat16(), out, count)
