"""Compiling: the three compilers, awkward input, and errors."""

import ctypes
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import opkit.build
from opkit.build import Entry, Param, Target, assemble, build, build_host_runtime, find_ptxas
from opkit.errors import BuildError, UsageError

needs_ptxas = pytest.mark.skipif(find_ptxas() is None, reason="ptxas is not installed")


def test_awkward_paths_and_encodings(make_unit, any_target, tmp_path, monkeypatch):
    monkeypatch.setenv("OPKIT_CACHE_DIR", str(tmp_path / "my caché $HOME: it's"))
    unit = make_unit('\ufeff#include "a b.cuh"\r\n// naïve ✓\r\n', folder="é $HOME: it's/op", factor="FROM_HEADER")
    header = unit.source.with_name("a b.cuh")
    header.write_bytes(b"\xef\xbb\xbf// caf\xe9\r\n#define FROM_HEADER \\\r\n 3")
    assert b"scale" in build([unit], any_target)[0].path.read_bytes()

    header.write_bytes(b"#define FROM_HEADER 3\r\n\r\n__device__ int f() { return nope; }\r\n")
    with pytest.raises(BuildError, match="nope") as caught:
        build([unit], any_target)
    assert f"{header}:3:" in str(caught.value)
    assert "unit.c" not in str(caught.value)


def test_misspelt_symbol_names_the_declaration_and_what_exists(make_unit, any_target):
    unit = make_unit(symbol="scael")
    with pytest.raises(BuildError, match=r"^cuda_kernel.py:2: .* no kernel named scael. Its kernels are: scale$"):
        build([unit], any_target)


def test_cuda_headers_and_cpp17(make_unit, nvrtc):
    before = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>\nstatic_assert(__cplusplus == 201703L);\n"
    (artifact,) = build([make_unit(before, factor="__half2float(__float2half(by)) / x[1]")], nvrtc)
    assert "cvt.rn.f16.f32" in artifact.path.read_text()
    assert "div.rn.f32" in artifact.path.read_text()  # fast-math would approximate it


def test_failure_is_reported_once_and_stops_nothing_else(make_unit, nvrtc):
    broken = [make_unit("\nint i = FACTOR;\n", folder="bad", variant=name, factor=name) for name in ("aa", "bb")]
    good = make_unit()
    seen = []
    with pytest.raises(BuildError) as caught:
        build([*broken, good], nvrtc, jobs=1, progress=lambda *step: seen.append(step))
    assert str(caught.value).count("does not compile") == 1
    assert f"{broken[0].source}:2: error" in str(caught.value)
    assert [step[:2] for step in seen] == [(1, 3), (2, 3), (3, 3)]
    assert {step[2] for step in seen} == {*broken, good}
    assert not build([good], nvrtc)[0].fresh


def test_distinct_failures_are_all_reported(make_unit, nvrtc):
    units = [make_unit(f"#error {word}\n", folder=word) for word in ("first", "second")]
    with pytest.raises(BuildError, match=r"(?s)#error first.*#error second"):
        build(units, nvrtc)


def test_artifacts_follow_the_order_of_the_units(make_unit, nvrtc):
    cached, new = make_unit(), make_unit(variant="other", factor="5")
    build([cached], nvrtc)
    artifacts = build([new, cached, new], nvrtc)
    assert [(each.unit, each.fresh) for each in artifacts] == [(new, True), (cached, False), (new, True)]


def test_missing_source_and_untrackable_include(make_unit, nvrtc):
    unit = make_unit('#define NAME "a.cuh"\n#include NAME\n')
    with pytest.raises(BuildError, match=r"op.cu:2: .*named directly"):
        build([unit], nvrtc)
    unit.source.unlink()
    with pytest.raises(BuildError, match=r"op\.cu does not exist"):
        build([unit], nvrtc)


X = Param("x", "int", 8, 8)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ((X,), r"takes 2 parameters, but is declared with 1 \(x\)"),
        ((X, Param("by", "float", 8, 8)), r"takes float32 as parameter 2 \(by\), which is declared as float64"),
        ((X, Param("by", "int", 4, 4)), r"takes float32 as parameter 2 \(by\), which is declared as int32"),
    ],
)
def test_parameters_are_checked_on_a_cache_hit(make_unit, nvrtc, params, message):
    build([make_unit()], nvrtc)
    with pytest.raises(BuildError, match=f"^cuda_kernel.py:2: scale in .*{message}"):
        build([make_unit(params=params)], nvrtc, progress=lambda *step: pytest.fail("compiled again"))


@pytest.mark.parametrize("arch", [75, 120])
def test_struct_and_narrow_parameters(make_unit, nvrtc, arch):
    text = """struct S { long long a[3]; };
    extern "C" __global__ void __launch_bounds__(64) scale(bool on, S s, const float* __restrict__ x, double d) {}
    extern "C" __global__ void bare() {}"""
    params = (Param("on", "int", 1, 1), Param("s", "struct", 24, 8), X, Param("d", "float", 8, 8))
    unit, target = make_unit(text=text, params=params), replace(nvrtc, arch=arch)
    assert build([replace(unit, entries=(*unit.entries, Entry("bare", ())))], target)[0].fresh
    for wrong, message in [(Param("s", "struct", 16, 8), "24 bytes"), (Param("s", "struct", 24, 4), "aligns")]:
        with pytest.raises(BuildError, match=message):
            build([make_unit(text=text, params=(params[0], wrong, *params[2:]))], target)


def test_mangled_name_is_reported_once(make_unit, any_target):
    text = "__global__ void FACTOR(float* x, float by) {}"
    units = [make_unit(text=text, variant=name, factor=name, symbol=name) for name in ("k_f16", "k_f32")]
    with pytest.raises(BuildError) as caught:
        build(units, any_target)
    assert str(caught.value).count('Declare it extern "C"') == 1


@needs_ptxas
def test_assemble_reports_registers_or_the_reason(make_unit, nvrtc):
    assert "registers" in assemble(build([make_unit()], nvrtc)[0])
    text = 'extern "C" __global__ void scale(float* x, float by) { asm volatile("bogus.b32;"); }'
    (artifact,) = build([make_unit(text=text)], nvrtc)
    with pytest.raises(BuildError, match=r"(?s)ptxas refuses.*bogus"):
        assemble(artifact)


def test_host_runtime_is_a_cached_library_whose_build_is_announced(tmp_path, monkeypatch, capsys):
    (tmp_path / "runtime.cpp").write_text('extern "C" __attribute__((visibility("default"))) int one() { return 1; }')
    monkeypatch.setattr("opkit.build.runtime._SOURCE", tmp_path / "runtime.cpp")
    path = build_host_runtime(Target("host"))
    assert ctypes.CDLL(str(path)).one() == 1
    assert build_host_runtime(Target("host", checked=True)) == path
    assert capsys.readouterr().err.count("building the emulator") == 1


def test_the_emulator_gets_the_ptx_that_ships(make_unit, nvrtc):
    def instructions(target):
        text = build([make_unit()], target)[0].path.read_text().partition(".entry")[2].partition("}")[0]
        return [line for line in text.splitlines() if line.strip() and ".loc" not in line]

    assert instructions(Target("host", 90)) == instructions(Target("nvrtc", 90))


def test_wrong_calls(monkeypatch):
    for call in (lambda: Target("clang"), lambda: Target(checked=True), lambda: build([], Target(), jobs=0)):
        with pytest.raises(UsageError):
            call()
    monkeypatch.setenv("OPKIT_COMPILER", "nvcc")
    assert Target().compiler == "nvcc"
    monkeypatch.setenv("OPKIT_COMPILER", "gcc")
    with pytest.raises(UsageError, match="OPKIT_COMPILER"):
        Target()


def test_importing_needs_no_torch():
    code = "import sys, opkit.build; print('torch' in sys.modules)"
    root = Path(opkit.build.__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "False\n"
