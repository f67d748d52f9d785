"""Building and loading units, passing arguments, and launching from threads and forks."""

import os
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from struct import Struct

import pytest
import torch

import opkit
from opkit.backends.device import POSED_SHARED_BYTES, launch_counts
from opkit.backends.emulator import emulator
from opkit.backends.emulator.library import TAKEN, Module, Setup
from opkit.backends.emulator.watching import Memory
from opkit.backends.replay import address
from opkit.build import Entry, Param, Target, Unit, build
from opkit.errors import BuildError, LaunchError, NotEmulatedError, UsageError

SOURCE = """
KERNEL rotate(int* out, int base) {
  __shared__ int values[64];
  values[threadIdx.x] = base + threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = values[(threadIdx.x + 1) % 64];
}
KERNEL hold(volatile int* flags) { for (flags[0] = 1; !flags[1];) ++flags[2]; }
KERNEL halve(float* out, float x) { *out = x / 2; }
KERNEL greet() { printf("%s %d: %5.2f%% %llx\\n", "thread", threadIdx.x, 0.5f, 1ll << 40); }
"""
ONE = (1, 1, 1)
POINTER = Param("out", "int", 8, 8)


def rotated(base):
    return [base + (i + 1) % 64 for i in range(64)]


def test_arguments_are_unpacked_at_natural_alignment(tmp_path):
    (tmp_path / "op.cu").write_text("""
        struct Shape { int rank; long long sizes[2]; };
        extern "C" __global__ void k(bool a, double* out, short b, const __grid_constant__ Shape s, float c, float4 v) {
          double values[] = {double(a), double(b), double(s.rank), double(s.sizes[1]), c, v.w};
          memcpy(out, values, sizeof values);
        }""")
    layout = [("int", 1, 1), ("int", 8, 8), ("int", 2, 2), ("struct", 24, 8), ("float", 4, 4), ("struct", 16, 16)]
    unit = Unit("bare", "bare", "", tmp_path / "op.cu", "", (Entry("k", tuple(Param("p", *p) for p in layout)),))
    out = torch.zeros(6, dtype=torch.float64)
    launch = emulator().launcher(unit, "k", Struct("?Qh6xi2qf12x4f"), ONE, ONE)
    launch(True, address(out), -3, 2, 0, 2**40, 0.5, 0, 0, 0, 7)
    assert out.tolist() == [1, -3, 2, 2**40, 0.5, 7]


@pytest.mark.parametrize(
    ("params", "codes", "message"),
    [
        ((POINTER,), "Q", r"takes 2 parameters, but is declared with 1 \(out\)"),
        ((POINTER, Param("base", "int", 8, 8)), "Qq", r"int32 as parameter 2 \(base\), which is declared as int64"),
        ((POINTER, Param("base", "float", 4, 4)), "Qf", r"2 \(base\), which is declared as float32"),
    ],
)
def test_parameters_must_match_the_declaration(kernels, params, codes, message):
    unit = replace(kernels.unit, entries=(Entry("rotate", params, "cuda_kernel.py:3"),))
    with pytest.raises(BuildError, match=f"cuda_kernel.py:3: rotate.*{message}"):
        emulator().launcher(unit, "rotate", Struct(codes), ONE, ONE)


def test_a_new_unit_picks_up_an_edit(kernels_of):
    kernels = kernels_of("KERNEL k(int* out) { *out = 1; }")
    assert kernels.ints("k", 1) == [1]
    kernels.unit.source.write_text("KERNEL k(int* out) { *out = 2; }")
    assert kernels.ints("k", 1) == [1]
    kernels.unit = replace(kernels.unit)
    assert kernels.ints("k", 1) == [2]


REFUSED = {
    'asm volatile("pmevent 1;");': (
        NotEmulatedError,
        "bare uses the instruction pmevent, which the emulator cannot run",
    ),
    'asm("min.xorsign.abs.f32 %0, %0, %0;" : "+f"(*x));': (NotEmulatedError, "the instruction min.xorsign.abs.f32"),
    'asm("mov.b32 %0, %%pm0;" : "=f"(*x));': (NotEmulatedError, "the operand %pm0"),
    "*(void**)x = malloc(4);": (NotEmulatedError, "the function malloc"),
    "*x = tex1Dfetch<float>(7, 0);": (NotEmulatedError, "the instruction tex.1d"),
    'asm volatile("wgmma.fence.sync.aligned;");': (BuildError, "needs compute_90a, but it is built for compute_80"),
    'asm volatile("fence.proxy.async;");': (BuildError, "needs compute_90 or later"),
    'asm volatile("add.f32 %0, %0;" : "+f"(*x));': (BuildError, "add.f32 has too few operands"),
    'asm volatile("add.s32 1, 2, 3;");': (BuildError, "must write to a register"),
    'asm volatile("bra nowhere;");': (BuildError, "the label nowhere is not defined"),
    "__shared__ float s[20000]; s[threadIdx.x] = *x; __syncthreads(); *x = s[1];": (BuildError, "more than 48 KiB"),
}


def test_what_cannot_run_is_refused_by_name_and_line(kernels_of):
    kernels = kernels_of(
        "".join(f"KERNEL k{i}(float* x) {{ {text} }}\n" for i, text in enumerate([*REFUSED, "*x = 1;"]))
    )
    for index, (kind, message) in enumerate(REFUSED.values()):
        with pytest.raises(BuildError, match=rf"(?s){message}.*op\.cu:{index + 1}\b") as caught:
            kernels.launcher(f"k{index}")
        assert type(caught.value) is kind
    assert kernels.run(f"k{len(REFUSED)}", torch.zeros(1)).item() == 1


def test_damaged_ptx_never_harms_the_process(kernels, tmp_path):
    (artifact,) = build([kernels.unit], Target("host"))
    words, draw, outcomes = re.split(r"([\s,;]+)", artifact.path.read_text()), random.Random(0), set()
    for _ in range(1500):
        damaged = list(words)
        damaged[draw.randrange(len(words))] = draw.choice([*draw.sample(words, 4), "", "-1", "99999999999", "{", "}"])
        (tmp_path / "damaged.ptx").write_text("".join(damaged))
        out = torch.zeros(64, dtype=torch.int32)
        try:
            kernel = Module(replace(artifact, path=tmp_path / "damaged.ptx")).kernel("rotate")
            setup, regions = Setup(ONE, (64, 1, 1), 0, 1, True, False), Memory([address(out)]).regions
            kernel.run(setup, Struct("Qi").pack(out.data_ptr(), 5), regions, lambda ended: "too slow")
            outcomes.add(out.tolist() == rotated(5))
        except (BuildError, LaunchError) as error:
            outcomes.add(type(error))
    assert outcomes == {True, False, BuildError, NotEmulatedError, LaunchError}


@pytest.mark.parametrize(("arch", "kib"), POSED_SHARED_BYTES.items())
def test_it_poses_as_other_gpus(kernels_of, arch, kib):
    kernels = kernels_of("KERNEL k(int* out) { *out = __CUDA_ARCH__; }")
    assert kernels.ints("k", 1, shared=kib, device=emulator(arch)) == [10 * arch]
    with pytest.raises(LaunchError, match=f"the limit is {kib}"):
        kernels.launcher("k", shared=kib + 1, device=emulator(arch))


def test_an_unknown_gpu_is_refused():
    with pytest.raises(UsageError, match="poses as 75, 80, 86, 89, 90, 100, 120, not as 70"):
        emulator(70)
    with pytest.raises(UsageError, match="may end in :75"), opkit.backend("emulator:70"):
        pass


def test_coverage_tells_the_ways_of_a_branch_apart(kernels_of):
    kernels = kernels_of(
        "KERNEL k(int* out, int n) {\n#pragma unroll 1\nfor (int i = 0; i < n; ++i) atomicAdd(out, i); }"
    )

    def repeated(n):
        with emulator().noting_kernels() as launched:
            kernels.ints("k", 1, n)
        (kernel,) = launched
        (back,) = (pc for pc, each in enumerate(kernel.instructions) if 0 <= each.target <= pc)
        assert kernel.instructions[back].lines == (f"{kernels.unit.source}:3",)
        return bool(kernel.coverage[back] & TAKEN)

    assert [repeated(1), repeated(2)] == [False, True]


def test_the_hosts_arithmetic_modes_neither_count_nor_change(kernels):
    torch.set_flush_denormal(True)
    try:
        assert kernels.ints("halve", 1, 2.0**-126, block=1) == [1 << 22]
        assert torch.tensor(2.0**-126).div(2).view(torch.int32).item() == 0
    finally:
        torch.set_flush_denormal(False)


def test_printf(kernels, capfd):
    kernels.run("greet", block=2)
    assert capfd.readouterr().out == "thread 0:  0.50% 10000000000\nthread 1:  0.50% 10000000000\n"


def test_launches_from_many_threads_are_right_and_counted(kernels):
    before = launch_counts["emulator", "bare"]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda base: kernels.ints("rotate", 64, base, grid=20, block=64), range(200)))
    assert results == [rotated(base) for base in range(200)]
    assert launch_counts["emulator", "bare"] == before + 200


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_launch_can_launch(kernels):
    flags = torch.zeros(3, dtype=torch.int32)
    holder = threading.Thread(target=kernels.launcher("hold", block=64), args=(address(flags),))
    holder.start()
    while not flags[0]:
        pass
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if kernels.ints("rotate", 64, 5, block=64) == rotated(5) else 1)
        finally:
            os._exit(2)
    flags[1] = 1
    holder.join()
    assert os.waitpid(child, 0)[1] == 0
