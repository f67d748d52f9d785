"""`opkit check --mutate`, on an op with one small variant."""

import json
import shutil
from collections import Counter

import pytest

from opkit.build.cache import cache_dir
from opkit.cli import main
from opkit.core.folder.scaffold import new_op
from opkit.errors import UsageError
from opkit.testing import mutate, mutation_jobs
from opkit.testing.mutation_jobs import Gauntlet

FILES = {
    "mod.py": """
import torch
from opkit.core import Custom, reals, shaped
from . import cpu_kernel

_op = Custom(
    __file__,
    tensors={"x": shaped("N", values=reals(-9.0, 9.0))},
    outputs={"y": shaped("N")},
    backward=cpu_kernel.backward,
    dtypes=[torch.float32],
    drawn={"N": [5, 40]},
)

def ramp(x):
    return _op(x)
""",
    "cpu_kernel.py": """
def forward(x):
    return x.clamp(min=1)

def backward(grad_y, x):
    return grad_y * (x > 1)
""",
    "cuda_kernel.py": """
from opkit.core.custom import int64, view

PTX, FORWARD = "ramp", "ramp_forward"
KERNELS = {FORWARD: {"x": view(1), "y": view(1), "n": int64}}

def forward(gpu, t):
    gpu.launch(FORWARD, 1, 32, t.x, t.y, t.sizes.N)
""",
    "op.cu": """#include <opkit/custom.cuh>
#include "ramp.cuh"

OPKIT_KERNEL(ramp_forward)(opkit::View<const float, 1> x, opkit::View<float, 1> y, opkit::int64 n) {
  EACH(i) y(i) = ramp(x(i));
}
""",
    "ramp.cuh": """#define EACH(i) for (opkit::int64 i = threadIdx.x; i < n; i += 32)
__device__ float ramp(float x) { return x < 1 ? 1 : x; }
""",
}


@pytest.fixture
def ramp(tmp_path):
    (folder := tmp_path / "ramp").mkdir()
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


def test_each_fate(ramp, tmp_path):
    checks = (("emulator", "forward"), ("sanitized", "sanitizer"))
    gauntlet = Gauntlet(ramp, checks, seed=0, deep=False, launch_limit=0.3, cache=tmp_path / "cache")
    sources = mutation_jobs.own_sources(ramp, print)
    assert sources == {str(ramp / name): FILES[name] for name in ("op.cu", "ramp.cuh")}

    def judged(old, new):
        assert old in FILES["ramp.cuh"]
        return mutation_jobs.judge(gauntlet, str(ramp / "ramp.cuh"), FILES["ramp.cuh"].replace(old, new), print)

    usual_cache = cache_dir()
    assert judged("? 1", "? 2")[:2] == ("caught", "emulator forward")
    assert judged("i += 32", "i += 64")[:2] == ("caught", "emulator forward")  # not by the usual input
    assert judged("i += 32", "atomicAdd((float*)&x(i), 0.f), i += 32")[:2] == ("caught", "sanitized sanitizer")
    assert "time limit of 0.3 s" in judged("i += 32", "i += 32, y(0) += 1, i %= n")[2]
    assert judged("x < 1", "x <= 1") == ("survived", "", "")
    assert judged("x < 1 ?", "\n(x < 3 - 2) ?") == ("unchanged", "", "")
    fate, _, message = judged("? 1", "? z")
    assert fate == "uncompiled" and "ramp.cuh:2" in message
    assert cache_dir() == usual_cache and list(gauntlet.cache.glob("ramp*.ptx"))


def test_a_wrong_step_over_the_custom_templates_rows_is_caught(tmp_path):
    folder = new_op("unit", tmp_path, "custom")
    source = (folder / "op.cu").read_text().replace("row += gridDim.x", "row += gridDim.x + 1")
    gauntlet = Gauntlet(folder, (("sanitized", "coverage"),), seed=0, deep=False, launch_limit=60, cache=tmp_path)
    fate, _, message = mutation_jobs.judge(gauntlet, str(folder / "op.cu"), source, print)
    assert fate == "caught" and "out[512" in message


@pytest.mark.slow
def test_the_command_lists_survivors_and_leaves_the_folder_alone(ramp, tmp_path, capsys, edit):
    def state():
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in ramp.iterdir()}, ramp.stat().st_mtime_ns

    wrong = shutil.copytree(ramp, tmp_path / "wrong" / "ramp")
    edit(wrong / "ramp.cuh", "? 1", "? 2")
    before, out = state(), tmp_path / "mutants.json"
    options = ["--mutants", "5", "-j", "1", "-k", "emulator forward", "--json", str(out)]
    assert main(["check", "--mutate", str(ramp), str(wrong), *options]) == 1
    assert state() == before
    document, printed = json.loads(out.read_text()), capsys.readouterr().out
    op, unfit = document["ops"]
    assert (document["format"], document["status"], op["original"]["status"]) == ("opkit-mutate", "failed", "passed")
    fates = Counter(each["status"] for each in op["mutants"])
    assert (fates["caught"], fates["survived"]) == (4, 1) and fates["uncompiled"]  # those take no place
    line = "__device__ float ramp(float x) {{ return x {} 1 ? 1 : x; }}"
    assert f"SURVIVED {ramp}/ramp.cuh:2 (comparison)\n  - {line.format('<')}\n  + {line.format('<=')}\n" in printed
    assert printed.count("caught by emulator forward") == 4
    assert (unfit["status"], unfit["mutants"]) == ("failed", [])
    assert "is 2.0, and should be 1.0" in printed and "the unchanged op must pass first" in printed


@pytest.mark.parametrize(
    ("ops", "options", "message"),
    [
        ((), {}, "name the op"),
        (("relu",), {"mutants": 0}, "mutants must be at least 1"),
        (("relu",), {"jobs": 0}, "jobs must be at least 1"),
        (("relu",), {"backends": ["cuda"]}, "emulator and sanitized"),
        (("rleu",), {}, "did you mean relu"),
    ],
)
def test_a_wrong_call_is_refused(ops, options, message):
    with pytest.raises(UsageError, match=message):
        mutate(*ops, **options)


def test_mutants_needs_mutate(capsys):
    assert main(["check", "relu", "--mutants", "3"]) == 2
    assert "--mutants needs --mutate" in capsys.readouterr().err
