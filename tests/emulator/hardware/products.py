"""Kernels for every tensor-core product. Their values are small whole numbers, so that every sum is exact."""

import itertools
import random
import re

import torch

from tests.emulator.hardware.lanewise import types_of

DTYPES = {
    **{"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "tf32": torch.float32, "f64": torch.float64},
    **{"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "s8": torch.int8, "u8": torch.uint8, "s32": torch.int32},
}
POOL = 2**15  # bytes of values of each type


def inputs():
    draw = random.Random(0)
    numbers = torch.tensor([draw.randint(-3, 4) for _ in range(POOL)])
    return torch.stack([numbers[: POOL // dtype.itemsize].to(dtype).view(torch.uint8) for dtype in DTYPES.values()])


def _pool(name):
    return list(DTYPES).index(name) * POOL


def _registers(name, kind, values):
    """A vector for so many values a lane: its declaration, its text, and its registers with their bytes."""
    width = 8 if kind == "f64" else 4
    names = [f"{name}{i}" for i in range(values * DTYPES[kind].itemsize // width)]
    return f".reg .b{8 * width} {name}<{len(names)}>;", f"{{{', '.join(names)}}}", [(each, width) for each in names]


def _load(registers, kind, start):
    return "".join(
        f"mad.wide.u32 at, %2, {width}, %1; ld.global.b{8 * width} {name}, [at+{_pool(kind) + start + 1024 * i}];"
        for i, (name, width) in enumerate(registers)
    )


def _store(registers):
    return "".join(f"st.global.b{8 * width} [%0+{8 * i}], {name};" for i, (name, width) in enumerate(registers))


def _shape(opcode):
    return map(int, re.search(r"m(\d+)n(\d+)k(\d+)", opcode).groups())


def _mma(opcode):
    (m, n, k), (d, a, b, _) = _shape(opcode), types_of(opcode)
    left, right, sums = (
        _registers("a", a, m * k // 32),
        _registers("b", b, n * k // 32),
        _registers("d", d, m * n // 32),
    )
    loads = _load(left[2], a, 0) + _load(right[2], b, 8192) + _load(sums[2], d, 16384)
    return f"{left[0]}{right[0]}{sums[0]}{loads}{opcode} {sums[1]}, {left[1]}, {right[1]}, {sums[1]};{_store(sums[2])}"


def _wmma(opcode):
    (m, n, k), (d, *rest) = _shape(opcode), types_of(opcode)
    kind, shape, orders = rest[0] if len(rest) > 1 else "f16", f"m{m}n{n}k{k}", re.findall("row|col", opcode)
    text, vectors = "", []
    for name, each, count, order in zip(
        "abc", (kind, kind, rest[-1]), (m * k, n * k, m * n), (*orders, orders[0]), strict=True
    ):
        declared, vector, _ = _registers(name, each, 16 if each == "f16" and name != "c" else count // 32)
        text += (
            f"{declared} wmma.load.{name}.sync.aligned.{order}.{shape}.global.{each} {vector}, [%1+{_pool(each)}], 64;"
        )
        vectors.append(vector)
    declared, sums, _ = _registers("d", d, m * n // 32)
    store = f"wmma.store.d.sync.aligned.{orders[1]}.{shape}.global.{d} [%3], {sums}, 32;"
    return f"{text}{declared}{opcode} {sums}, {', '.join(vectors)};{store}"


def _wgmma(opcode, draw):
    (_, n, k), (d, a, _) = _shape(opcode), types_of(opcode)
    left, sums = _registers("a", a, 16 * k // 32), _registers("d", d, n // 2)
    swizzle, in_registers = draw.randrange(4), draw.random() < 0.3
    descriptors = []
    for name, start in ("left", 0), ("right", 16384):
        leading, stride = draw.choice([64, 128]), draw.choice([64, 128])
        descriptors.append(f"add.u64 {name}, %4, {start // 16 + (leading << 16) + (stride << 32) + (swizzle << 62)};")
    options = [] if d == "s32" else draw.choices([1, -1], k=2)
    options += draw.choices([0, 1], k=2 - in_registers) if DTYPES[a].itemsize == 2 else []
    return (
        f"{left[0]}{sums[0]} .reg .b64 left, right; .reg .pred adds; setp.ne.u32 adds, {int(draw.random() < 0.8)}, 0;"
        f"{''.join(descriptors)}{_load(left[2], a, 0)}{_load(sums[2], d, 0)} wgmma.fence.sync.aligned;"
        f"{opcode} {sums[1]}, {left[1] if in_registers else 'left'}, right, {', '.join(['adds', *map(str, options)])};"
        f"wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;{_store(sums[2])}"
    )


def is_product(form):
    return form.pattern.startswith(("mma", "wmma mma", "wgmma mma_async"))


def opcodes(form):
    groups = [group.removesuffix("?").split("|") + [""] * group.endswith("?") for group in form.pattern.split()]
    names = [".".join(filter(None, words)) for words in itertools.product(*groups)]
    if form.pattern.startswith("wgmma"):  # each comes again and again, with other descriptors
        repeats = 32 if "k16" in form.pattern else 8
        return [
            name.replace("nN", f"n{(8, 24, 48)[i % 3]}") for name in names for i in range(max(repeats // len(names), 2))
        ]
    if form.pattern.startswith("mma"):
        return [name for name in names if types_of(name)[0] == types_of(name)[3]]
    return [name for name in names if len(set(types_of(name)[1:3])) == 1]


def kernel(symbol, form):
    """Each opcode writes 32 words for each of 128 threads."""
    draw, body = random.Random(0), ""
    for opcode in opcodes(form):
        base = opcode.split(".")[0]
        if base == "wgmma":
            body += f"  fill(tiles, in + {_pool(types_of(opcode)[1])}, in + {_pool(types_of(opcode)[2])});\n"
        text = _wgmma(opcode, draw) if base == "wgmma" else _wmma(opcode) if base == "wmma" else _mma(opcode)
        operands = '"l"(out + 32 * T), "l"(in), "r"(T), "l"(out + T / 32 * 1024), "l"(start)'
        body += f'  asm volatile("{{ .reg .b64 at; {text} }}" :: {operands} : "memory");\n'
        body += "  out += 32 * 128;\n"
    return f"""
KERNEL {symbol}(unsigned long long* out, const char* in) {{
  __shared__ __align__(1024) uint4 tiles[2560];
  const unsigned long long start = __cvta_generic_to_shared(tiles) / 16 % 16384;
{body}}}
"""


HEADER = """
#define T threadIdx.x
__device__ __forceinline__ void fill(uint4* tiles, const char* left, const char* right) {
  __syncthreads();
#pragma unroll 1
  for (int i = T; i < 2560; i += 128) tiles[i] = i < 1024 ? ((const uint4*)left)[i] : ((const uint4*)right)[i - 1024];
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
}
"""
