"""KERNELS names a kernel as C++ does, and an op.cu may be saved as any editor saves it."""

import codecs

import pytest
import torch

import opkit
from opkit.build import Target, build, find_ptxas, write_prebuilt
from opkit.core.discovery import open_folder
from opkit.errors import BuildError, FolderError, LaunchError

BODY = "(const {0}* x, {0}* out, int count) {{ if (threadIdx.x < count) out[threadIdx.x] = x[threadIdx.x] * {1}; }}\n"
FLOATS = BODY.format("float", 2)
TEMPLATE = "template <class T, int By> __global__ void scale" + BODY.format("T", "T(By < 0 ? -By : By)")
EVERY_KIND = (
    f'__global__ void plain{FLOATS} __global__ void plain_too{FLOATS} extern "C" __global__ void in_c{FLOATS}'
    f"static __global__ void local{FLOATS} namespace {{ __global__ void unnamed{FLOATS} }}"
    f"namespace a::b {{ __global__ void plain{FLOATS} }} {TEMPLATE}"
)
NAMES = ["plain", "in_c", "local", "unnamed", "a::b::plain", "scale<config::Storage, 2>", "scale<float, -2>"]
NAMES += ["scale<float, 2>"]  # a second name for one kernel


def float_unit(tmp_path):
    return next(unit for unit in open_folder(tmp_path / "twice").units() if unit.variant == "f32")


def assert_doubles(twice, device="cpu", dtype=torch.float32):
    x = torch.randn(32, device=device).to(dtype)
    assert torch.equal(twice(x), 2 * x)


def test_every_kind_of_name(load_twice, kernel_device):
    assert_doubles(load_twice(EVERY_KIND, *NAMES), kernel_device)


@pytest.mark.skipif(not find_ptxas(), reason="needs nvcc")
def test_every_kind_of_name_under_nvcc(load_twice, kernel_device, monkeypatch):
    monkeypatch.setenv("OPKIT_COMPILER", "nvcc")
    assert_doubles(load_twice(EVERY_KIND, *NAMES), kernel_device)


def test_names_survive_shipping_and_machine_code(load_twice, tmp_path):
    load_twice(EVERY_KIND, *NAMES)
    unit = float_unit(tmp_path)
    (built,) = build([unit], Target("nvrtc", 80))
    write_prebuilt([built], tmp_path / "prebuilt")
    (shipped,) = build([unit], Target("nvrtc", 90))
    assert (shipped.arch, shipped.mangled) == ("80", built.mangled)
    assert set(built.mangled) == {entry.symbol for entry in unit.entries}


def test_one_kernel_serves_cudas_own_types(load_twice, kernel_device):
    source = """
        #include <opkit/cuda_types.cuh>
        #include <opkit/custom.cuh>
        template <class T> __global__ void viewed(const T* x, T* out, int count) {
          const opkit::View<const T, 1> from{x, {1}};
          if (threadIdx.x < count) opkit::View<T, 1>{out, {1}}.store(2 * from.load(threadIdx.x), threadIdx.x);
        }
    """
    twice = load_twice(source + TEMPLATE, "scale<config::CudaStorage, 2>", "viewed<config::CudaStorage>")
    for dtype in (torch.float16, torch.bfloat16, torch.float64):
        assert_doubles(twice, kernel_device, dtype)


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        (TEMPLATE, "scale", r'Name a template with its arguments, as in "scale<float>"'),
        (TEMPLATE, "scael<float, 2>", r'cuda_kernel.py:5: error: identifier "scael" is undefined'),
        (TEMPLATE, "scale<config::Storage, 2>", r"hint: .* config::CudaStorage"),
        (f"__global__ void f{FLOATS} __global__ void f() {{}}", "f", "has 2 kernels named f"),
        (f"__device__ void f{FLOATS}", "::f", "::f in .* is not a __global__ function"),
        ("template <int> __global__ void f(int) {}", "f<1>", "f<1> in .* takes 1 parameters, but is declared with 3"),
        ("#include <cuda_fp16.h>\nusing namespace opkit;\nhalf h;", "f", "hint: .* Write __half or opkit::half"),
        ("__global__ void f(uint32_t) {}", "f", "hint: .* Add <cstdint>"),
        ("#include <torch/extension.h>", "f", "hint: op.cu holds only device code"),
    ],
    ids=["no arguments", "misspelt", "arithmetic", "overloaded", "no kernel", "parameters", "half", "header", "host"],
)
def test_a_mistake_is_named(load_twice, source, name, message):
    with opkit.backend("emulator"), pytest.raises(BuildError, match=message):
        load_twice(source, name)(torch.ones(4, dtype=torch.float16))


@pytest.mark.parametrize("name", ["f(1)", "f<1>; int x", "2f", "é<1>"])
def test_what_is_no_name_is_refused(load_twice, name):
    with pytest.raises(FolderError, match="KERNELS must map each symbol"):
        load_twice("", name)


@pytest.mark.parametrize("compiler", ["nvrtc", "nvcc"])
def test_a_report_quotes_a_file_from_windows(load_twice, tmp_path, monkeypatch, compiler):
    source = """// größer, 大きい
        template <class T> __global__ void f(const T* x, T* out, int count) {
          out[threadIdx.x] = 2 * x[threadIdx.x];  // zu weit: ü
        }
    """
    monkeypatch.setenv("OPKIT_COMPILER", compiler)
    parent = tmp_path / "Übung 練習"
    twice = load_twice(
        source, "f<float>", parent=parent, encode=lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()
    )
    with opkit.backend("emulator"):
        assert_doubles(twice)
        with pytest.raises(LaunchError) as caught:
            twice(torch.ones(4))
    assert f"at {parent}/twice/op.cu:3: out[threadIdx.x] = 2 * x[threadIdx.x];  // zu weit: ü" in str(caught.value)
