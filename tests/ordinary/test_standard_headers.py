"""The stand-ins for the standard headers hold the right values, and NVIDIA's headers are found or asked for."""

import math
import sys
from dataclasses import replace

import pytest
import torch

from opkit.build import Target, Unit, build, headers, plan
from opkit.build.sources import Reader
from opkit.build.toolchain import find_compiler
from opkit.errors import ToolchainError

CONSTANTS = {
    **{"M_E": math.e, "M_LOG2E": math.log2(math.e), "M_LOG10E": math.log10(math.e), "M_LN2": math.log(2)},
    **{"M_LN10": math.log(10), "M_PI": math.pi, "M_PI_2": math.pi / 2, "M_PI_4": math.pi / 4, "M_1_PI": 1 / math.pi},
    **{"M_2_PI": 2 / math.pi, "M_2_SQRTPI": 2 / math.sqrt(math.pi), "M_SQRT2": 2**0.5, "M_SQRT1_2": 0.5**0.5},
    **{"INFINITY": math.inf, "HUGE_VAL": math.inf, "HUGE_VALF": math.inf, "NAN": math.nan, "offsetof(float4, z)": 8},
}
for prefix, info in {"FLT": torch.finfo(torch.float32), "DBL": torch.finfo(torch.float64)}.items():
    CONSTANTS |= {f"{prefix}_MAX": info.max, f"{prefix}_MIN": info.tiny, f"{prefix}_EPSILON": info.eps}
for bits, name in ((8, "CHAR"), (16, "SHRT"), (32, "INT"), (64, "LONG"), (64, "LLONG")):
    for signed, unsigned in ((f"INT{bits}", f"UINT{bits}"), ("SCHAR" if bits == 8 else name, f"U{name}")):
        half = 2.0 ** (bits - 1)
        CONSTANTS |= {f"{signed}_MIN": -half, f"{signed}_MAX": half - 1, f"{unsigned}_MAX": 2 * half - 1}

# C++ computes these in double, and keeps a float's own functions in float.
CALLS = {"sqrt(2)": 2**0.5, "std::fmax(0.5f, 0.1)": 0.5, "std::fabs(int64_t(-3))": 3, "sizeof(pow(2, 3))": 8}
CALLS |= {"sizeof(std::exp(1.0f))": 4, "sizeof(pow(1.0f, 2.0f))": 4, "sizeof(std::pow(1.0f, 2.0))": 8}


def test_the_constants_and_overloads(load_twice, kernel_device):
    stores = "".join(f"{{ constexpr double c = {name}; out[{i}] = c; }}\n" for i, name in enumerate(CONSTANTS))
    stores += "".join(f"out[{i}] = {call};\n" for i, call in enumerate(CALLS, len(CONSTANTS)))
    includes = "".join(f"#include <{name}.h>\n" for name in ("math", "float", "limits", "stdint", "stddef"))
    op = load_twice(
        f"{includes} __global__ void f(const double*, double* out, int) {{ if (!threadIdx.x) {{ {stores} }} }}", "f"
    )
    expected = torch.tensor([*CONSTANTS.values(), *CALLS.values()], dtype=torch.float64, device=kernel_device)
    torch.testing.assert_close(op(expected), expected, rtol=0, atol=0, equal_nan=True)


@pytest.fixture
def unit_of(tmp_path):
    def make(text):
        (tmp_path / "op.cu").write_text(text)
        return Unit("op", "op", "", tmp_path / "op.cu", prelude="", entries=())

    return make


def test_only_a_unit_with_outside_headers_depends_on_the_stand_ins(unit_of, monkeypatch):
    def keys():
        units = map(unit_of, ("#include <opkit/custom.cuh>", "#include <cmath>"))
        return [plan.plan(unit, Reader().snapshot(unit), Target("nvrtc")).key for unit in units]

    before = keys()
    monkeypatch.setattr(plan, "headers_identity", lambda *folders: "edited")
    assert [old == new for old, new in zip(before, keys(), strict=True)] == [True, False]


@pytest.fixture
def bare_nvrtc(monkeypatch):
    """NVRTC with none of NVIDIA's headers."""
    bare = replace(find_compiler("nvrtc"), include_dirs=())
    monkeypatch.setattr(plan, "find_compiler", lambda *_: bare)
    monkeypatch.setattr(headers, "_installed", lambda *_: None)


def test_the_c_headers_need_no_package(unit_of, bare_nvrtc):
    names = [path.name for path in headers.STAND_INS.glob("*.h")]
    (built,) = build([unit_of("".join(f"#include <{name}>\n" for name in [*names, "algorithm"]))], Target("nvrtc"))
    assert built.path.is_file()


@pytest.mark.parametrize(("header", "part"), [("limits", "cccl"), ("cuda_fp16.h", "runtime|cudart")])
def test_a_missing_package_is_named(unit_of, bare_nvrtc, header, part):
    with pytest.raises(ToolchainError, match=rf'was not found. Install it with: pip install ".*({part})'):
        build([unit_of(f"#include <{header}>")], Target("nvrtc"))


def test_each_cuda_names_its_packages_in_its_own_way():
    assert headers.install_command("crt/mma.h", (12, 6)) == 'pip install "nvidia-cuda-nvcc-cu12==12.6.*"'
    assert headers.install_command("crt/mma.h", (13, 0)) == 'pip install "cuda-toolkit[crt]==13.0.*"'


def test_copies_serve_only_where_nvidias_packages_are_absent(tmp_path, monkeypatch):
    for folder in ("cupy/_core/include/cupy/_cccl", "triton/backends/nvidia/include/crt", "own/cub", "own/crt"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "own/cub/version.cuh").write_text("#define CUB_VERSION 200802")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert [folder.name for folder in headers.nvrtc_folders([])] == ["nvrtc", "libcudacxx", "cub", "thrust"]
    assert headers.nvrtc_folders([tmp_path / "own"]) == [headers.STAND_INS, tmp_path / "own"]
    assert (headers.borrowed_crt([]).name, headers.borrowed_crt([tmp_path / "own"])) == ("crt", None)
    (tmp_path / "own/cub/version.cuh").write_text("#define CUB_VERSION 200700")  # too old for NVRTC
    assert [folder.name for folder in headers.nvrtc_folders([tmp_path / "own"])][-2:] == ["thrust", "own"]
