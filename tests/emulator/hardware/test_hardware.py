"""Holds every instruction form to a Hopper GPU: directly where there is one, and else to the digests of its results.

To write the digests again, run this file on such a GPU with OPKIT_RECORD_HARDWARE set to the new file's path.
"""

import hashlib
import json
import os
from functools import cache
from pathlib import Path

import pytest
import torch

from opkit.backends.cuda import gpu
from opkit.backends.emulator import emulator
from opkit.backends.emulator.library import forms
from tests.emulator.hardware import lanewise, products

HERE = Path(__file__).parent
FAMILIES = ("lanewise", "products", "others")

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hardware")]


def rows_of(family):
    belongs = lanewise.is_lanewise if family == "lanewise" else products.is_product
    return {f"form_{index}": form for index, form in enumerate(forms()) if belongs(form)}


@pytest.fixture(scope="module")
def built(kernels_of):
    @cache
    def kernels(family):
        if family == "others":
            return kernels_of((HERE / "others.cu").read_text(), "90a")
        module = lanewise if family == "lanewise" else products
        return kernels_of(products.HEADER + "".join(module.kernel(*row) for row in rows_of(family).items()), "90a")

    return kernels


def run_rows(family, kernels, device, place):
    """For each row of the tables, the results of each of its opcodes."""
    module = lanewise if family == "lanewise" else products
    values, spare, results = module.inputs().to(place), torch.zeros(2 * lanewise.LANES, device=place).long(), {}
    for symbol, form in rows_of(family).items():
        names = module.opcodes(form)
        out = torch.zeros(len(names), lanewise.LANES if module is lanewise else 4096, dtype=torch.int64, device=place)
        if module is lanewise:
            kernels.run(symbol, out, values, spare, grid=lanewise.LANES // 256, block=256, device=device)
        else:
            kernels.run(symbol, out, values, block=128, device=device)
        results[form.pattern] = list(zip(names, out.cpu(), strict=True))
    return results


def run_others(kernels, device, place):
    values = torch.tensor([int.from_bytes(hashlib.sha256(b"%d" % i).digest()[:4], signed=True) for i in range(4096)])
    values, results = values.int().to(place), {}
    for symbol in kernels.packers.keys() - {"tensors"}:
        out = torch.zeros(256 * 64, dtype=torch.int32, device=place)
        results[symbol] = [(symbol, kernels.run(symbol, out, values, grid=2, block=128, device=device).cpu())]
    for width, swizzle in (12, 0), (8, 32), (16, 64), (32, 128):
        source = torch.arange(1080.0, device=place).view(3, 10, 36)
        out, target = torch.zeros(2048, device=place), source * 1000
        maps = b"".join(device.tensor_map(each, (2, 8, width), swizzle) for each in (source, target))
        maps = torch.tensor(list(maps), dtype=torch.uint8, device=place)
        kernels.run("tensors", out, maps, source, target, width, grid=2, block=128, device=device)
        results[f"tensors, swizzle {swizzle}"] = [("loaded", out.cpu()), ("stored", target.flatten().cpu())]
    return results


def run(family, kernels, device, place):
    return run_others(kernels, device, place) if family == "others" else run_rows(family, kernels, device, place)


def is_approximate(opcode):
    return ".approx" in opcode or ".full" in opcode


def comparable(family, opcode, results):
    if family == "products":  # a sum of zeros may have either sign
        return without_negative_zeros(opcode, results)[:, None]
    return lanewise.comparable(opcode, results) if family == "lanewise" else results[:, None]


def without_negative_zeros(opcode, results):
    return (results.view(products.DTYPES[lanewise.types_of(opcode)[0]]) + 0).view(torch.int64)


def digests(family, results):
    exact = {
        row: [comparable(family, *each) for each in found if not is_approximate(each[0])]
        for row, found in results.items()
    }
    return {
        row: hashlib.sha256(b"".join(each.numpy().tobytes() for each in found)).hexdigest()[:12]
        for row, found in exact.items()
        if found
    }


def differing(family, opcode, emulated, real):
    if not is_approximate(opcode):
        return (comparable(family, opcode, emulated) != comparable(family, opcode, real)).any(1)
    # What PTX promises. The sine and cosine are only good for small arguments.
    kind = lanewise.types_of(opcode)[0].removesuffix("x2")
    ours, theirs = (lanewise.as_numbers(opcode, each) for each in (emulated, real))
    relative = {"f16": 2**-9, "bf16": 2**-6, "f64": 2**-19}.get(kind, 2**-11 if "tanh" in opcode else 2**-21)
    absolute = 2**-20 if opcode[:3] in ("sin", "cos", "lg2") else torch.finfo(lanewise.FLOATS[kind]).tiny
    close = torch.isclose(ours, theirs, relative, absolute, equal_nan=True).all(1)
    if opcode[:3] in ("sin", "cos"):
        close |= lanewise.as_numbers(opcode, lanewise.inputs()[lanewise.KINDS.index("f32"), 0])[:, 0].abs() > 3.2
    return ~close


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_gpu_gives_the_same_results(family, built):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    real = run(family, built(family), gpu(0), "cuda")
    if path := os.environ.get("OPKIT_RECORD_HARDWARE"):
        recorded = json.loads(Path(path).read_text()) if os.path.exists(path) else {}
        recorded |= {"device": torch.cuda.get_device_name(), family: digests(family, real)}
        Path(path).write_text(json.dumps(recorded, indent=0, sort_keys=True) + "\n")
    wrong = []
    for row, found in run(family, built(family), emulator(90), "cpu").items():
        for (opcode, ours), (_, theirs) in zip(found, real[row], strict=True):
            if len(places := differing(family, opcode, ours, theirs).nonzero().flatten().tolist()):
                wrong.append(
                    f"{opcode}, {len(places)} places: {[(i, ours[i].item(), theirs[i].item()) for i in places[:3]]}"
                )
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_results_are_those_recorded_on_a_gpu(family, built):
    found = run(family, built(family), emulator(90, checked=family != "lanewise"), "cpu")
    assert digests(family, found) == json.loads((HERE / "digests.json").read_text())[family]


def test_these_kernels_have_every_form(built):
    kernels = [
        emulator(90).kernel(built(family).unit, symbol) for family in FAMILIES for symbol in built(family).packers
    ]
    used = {instruction.form for kernel in kernels for instruction in kernel.instructions}
    assert [form.pattern for index, form in enumerate(forms()) if index not in used] == []
