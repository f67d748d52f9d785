"""For each row of the tables that works on one lane at a time, a kernel that runs its opcodes on telling values."""

import itertools
import math
import random
import re
from typing import NamedTuple

import torch

LANES = 1024
KINDS = ("int", "count", "f16", "bf16", "f32", "f64")
FLOATS = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
TYPE = re.compile(r"pred|[bus]\d+(?:x2)?|(?:b?f16|e\dm\d)(?:x2)?|t?f32|f64")
NOT_LANEWISE = {
    "mov",
    "cvta",
    "isspacep",
    "mapa",
    "getctarank",
    "prefetch",
    "createpolicy",
    "activemask",
    "fence",
    "cp",
}
NOT_LANEWISE |= {"griddepcontrol"}
# One row may allow a few more combinations than the assembler does.
ILLEGAL = re.compile(
    r"""cvt\.(?:\w+\.)*ftz\.(?!.*f32) | cvt\.r[nzmp]\.(?:\w+\.)*(?:f64\.\w*f\d+|f32\.f(?:16|32)|f16\.f16|bf16\.bf16)$
    | cvt\.r[nzmp]i\.(?:\w+\.)*(b?f\d+)\.(?!\1$)\w+$ | cvt\.(?:ftz\.)?(?:sat\.)?(?:b?f16\.f(?:32|64)|f32\.f64)$
    | cvt\.sat\.(?:s(?:64\.(?!u64)|32\.(?:s32|.16|.8)|16\.(?:s16|.8)|8\.s8)|u(?:64\.u|32\.u(?!64)|16\.u(?:16|8)|8\.u8))
    | cvt\.(?:\w+\.)*(?:[su]8\.bf16|bf16\.[su]8)$ | cvt\.r[nzmp]\.(?:ftz\.)?f32\.bf16
    | (?:atom|red)\.\w+\.(?:add\.s64|.*v8\.\w+x2) | (?:atom|red)\.shared.*\.v\d""",
    re.VERBOSE,
)


class Operand(NamedTuple):
    kind: str  # of the values that it gets
    bits: int  # of its register; 1 is a predicate


def _floats(name, draw):
    dtype = FLOATS[name]
    info = torch.finfo(dtype)
    sizes = [0, 0.5, 1, 1.5, 2.5, 1 + info.eps, info.tiny, info.tiny * 0.75, info.max, math.inf, 65520, 2**31]
    edges = [*sizes, *(-float(size) for size in sizes), math.nan]
    pairs = list(itertools.product(edges, edges))
    powers = [draw.randint(-140, 128) if lane % 4 == 0 else draw.randint(-6, 9) for lane in range(LANES)]
    rows = [[math.ldexp(draw.uniform(-1, 1), power) for power in powers] for _ in range(4)]
    rows[0][: len(pairs)], rows[1][: len(pairs)] = zip(*pairs, strict=True)
    rows[2][:300] = draw.choices(edges, k=300)
    bits = torch.tensor(rows, dtype=torch.float64).to(dtype).view(INTEGERS[dtype.itemsize]).long()
    return bits if dtype.itemsize > 2 else bits & 0xFFFF | (bits.roll(7, 1) & 0xFFFF) << 16


def inputs():
    """For each kind of value, four operands for each lane."""
    draw = random.Random(0)
    edges = [sign * 2**power + step for power in (7, 15, 31, 63) for sign in (1, -1) for step in (0, -1)] + [
        0,
        1,
        -1,
        2,
        3,
    ]
    pairs = list(itertools.product(edges, edges))
    ints = [[draw.getrandbits(64) >> draw.choice([0, 0, 36, 58]) for _ in range(LANES)] for _ in range(4)]
    ints[0][: len(pairs)], ints[1][: len(pairs)] = zip(*pairs, strict=True)
    counts = [[draw.randrange(draw.choice([32, 32, 70, 256])) for _ in range(LANES)] for _ in range(4)]
    whole = [torch.tensor([[(v + 2**63) % 2**64 - 2**63 for v in row] for row in rows]) for rows in (ints, counts)]
    return torch.stack([*whole, *(_floats(name, draw) for name in FLOATS)])


def opcodes(form):
    """All of a row's opcodes, or a sample of them. Atomics keep to one ordering, which changes no value."""
    groups = [group.removesuffix("?").split("|") + [""] * group.endswith("?") for group in form.pattern.split()]
    if groups[0][0] in ("atom", "red"):
        groups[1:5] = [["global", "shared"]]
    names = [".".join(filter(None, words)) for words in itertools.product(*groups)]
    names = [name for name in names if not ILLEGAL.match(name)]
    return random.Random(0).sample(names, min(len(names), 400 if groups[0] == ["cvt"] else 48))


def is_lanewise(form):
    base = form.pattern.split()[0]
    return base in ("atom", "red") or (form.effect == "pure" and base not in NOT_LANEWISE)


def types_of(opcode):
    return [word for word in opcode.split(".") if TYPE.fullmatch(word)]


def _operand(name):
    kind = name.removesuffix("x2").replace("tf32", "f32")
    bits = 1 if name == "pred" else 16 if name[0] == "e" else max(int(re.search(r"\d+", name)[0]), 16)
    return Operand(kind if kind in KINDS else "int", 32 if name.endswith("16x2") else bits)


def _operands(opcode, letters):
    base, *words = opcode.split(".")
    types = [_operand(name) for name in types_of(opcode)]
    first, last, count, word, flag = types[0], types[-1], Operand("count", 32), Operand("int", 32), Operand("int", 1)
    wide = Operand("int", first.bits * 2)
    combined = [flag] * bool({"and", "or", "xor"} & set(words))
    sources = len(letters.partition("?")[0]) - 1
    if "wide" in words:
        return [wide, first, first, wide][: sources + 1]
    return {
        "cvt": [word if "pack" in words else first, *[last] * sources],
        **dict.fromkeys(["popc", "clz", "bfind"], (word, first)),
        **dict.fromkeys(["shl", "shr", "szext"], (first, first, count)),
        "shf": [word, word, word, count],
        "bfe": [first, first, count, count],
        "bfi": [first, first, first, count, count],
        "bmsk": [word, count, count],
        "testp": [flag, first],
        "setp": [flag, first, first, *combined],
        "set": [first, last, last, *combined],
        "selp": [first, first, first, flag],
        "slct": [first, first, first, last],
    }.get(base, [first] * (sources + 1))


def _register(name, bits):
    return f"{name}p" if bits == 1 else f"{name}{bits}"


def _loaded(operand, index):
    name = "abce"[index]
    bits, start = max(operand.bits, 16), (KINDS.index(operand.kind) * 4 + index) * LANES * 8
    load = f"ld.global.b{bits} {name}{bits}, [%1+{start}];"
    return load + (f"and.b16 {name}16, {name}16, 1; setp.ne.b16 {name}p, {name}16, 0;" if operand.bits == 1 else "")


def _atomic(opcode, place):
    """The result is what memory holds afterwards. Each value of a vector is the same."""
    operand, (space,) = _operand(types_of(opcode)[0]), re.findall("global|shared", opcode)
    count, bits = int((re.findall(r"\.v(\d)", opcode) or [1])[0]), operand.bits
    at = "%2" if space == "shared" else "%3"
    values, old = (f"{{{', '.join([f'{name}{bits}'] * count)}}}" if count > 1 else f"{name}{bits}" for name in "bd")
    text = "".join(_loaded(operand, index) for index in range(3))
    text += "".join(f"st.{space}.b{bits} [{at}+{i * bits // 8}], a{bits};" for i in range(count))
    text += (
        f"{opcode} {old + ',' if opcode.startswith('atom') else ''} [{at}], {values}{f', c{bits}' * ('cas' in opcode)};"
    )
    return text + f"ld.{space}.b{bits} d{bits}, [{at}+{(count - 1) * bits // 8}]; st.global.b{bits} {place}, d{bits};"


def _statement(opcode, letters, row):
    place, base = f"[%0+{row * LANES * 8}]", opcode.split(".")[0]
    if base in ("atom", "red"):
        return _atomic(opcode, place)
    result, *sources = _operands(opcode, letters)
    names = [_register(name, each.bits) for name, each in zip("dabce", (result, *sources), strict=False)]
    text = "".join(_loaded(each, index) for index, each in enumerate(sources))
    if base == "lop3":
        names[4] = "0x1b"
    if base == "fns":
        text += "and.b32 b32, b32, 31; rem.s32 c32, c32, 9;"
    if base == "setp" and opcode.endswith("x2"):
        names[0] = "ep|dp"
    if base in ("addc", "subc", "madc"):
        text += (
            f"{'sub' if base == 'subc' else 'add'}.cc.u{result.bits} e{result.bits}, b{result.bits}, a{result.bits};"
        )
    text += f"{opcode} {', '.join(names)};"
    if ".cc" in opcode:
        text += f"{'subc' if base.startswith('sub') else 'addc'}.u{result.bits} {names[0]}, {names[0]}, {names[0]};"
    bits = 8 if base == "cvt" and "pack" not in opcode and types_of(opcode)[0] in ("s8", "u8") else max(result.bits, 16)
    return text + "selp.b16 d16, 1, 0, dp;" * (result.bits == 1) + f"st.global.b{bits} {place}, d{max(bits, 16)};"


def kernel(symbol, form):
    declarations = "".join(f".reg .b{bits} a{bits}, b{bits}, c{bits}, d{bits}, e{bits};" for bits in (16, 32, 64))
    body = "".join(f'\n  "{_statement(opcode, form.operands, row)}\\n"' for row, opcode in enumerate(opcodes(form)))
    return f"""
KERNEL {symbol}(unsigned long long* out, const unsigned long long* in, uint4* spare) {{
  __shared__ uint4 own[256];
  const int i = blockIdx.x * 256 + threadIdx.x;
  asm volatile("{{ {declarations} .reg .pred ap, bp, cp, dp, ep;"{body} "}}"
    :: "l"(out + i), "l"(in + i), "r"(unsigned(__cvta_generic_to_shared(own + threadIdx.x))), "l"(spare + i)
    : "memory");
}}
"""


def as_numbers(opcode, results):
    """The values in a row of results if they are floats, and else None."""
    base, name = opcode.split(".")[0], types_of(opcode)[0]
    if base in ("setp", "testp", "selp", "slct") or (kind := _operand(name).kind) not in FLOATS:
        return None
    values = results.contiguous().view(FLOATS[kind]).view(LANES, -1)
    return values[:, : 2 if name.endswith("x2") else 1].double()


def comparable(opcode, results):
    """PTX does not say which NaN an instruction gives."""
    values = as_numbers(opcode, results)
    return results[:, None] if values is None else values.where(~values.isnan(), math.nan).view(torch.int64)
