"""A kernel that goes wrong gives an error that says where, with the checks on or off, and the process goes on."""

import signal
import subprocess
import sys

import pytest
import torch

from opkit.backends.emulator import checked_environment, device, emulator, sanitizer_summary
from opkit.backends.replay import address
from opkit.errors import LaunchError, UsageError

SOURCE = """#define T threadIdx.x
extern __shared__ int dynamic[];
KERNEL divergent_shuffle(int* out) {
  if (T < 16) out[T] = __shfl_xor_sync(~0u, T, 1);  // shuffle
  __syncthreads();  // after the shuffle
}
KERNEL divergent_barrier(int* out) {
  if (T < 32) { __syncthreads(); out[T] = 1; }  // one barrier
  else { out[T] = 2; __syncthreads(); }  // another barrier
}
KERNEL asserts(int* out) { __syncthreads(); assert(blockIdx.x != 1 || T != 37); }  // assert
KERNEL traps(int* out) { if (T == 2) __trap(); }  // trap
KERNEL not_in_mask(int* out) { __syncwarp(0xffff); }  // mask
KERNEL half_a_product(int* out) {
  if (T < 16) asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(out[T]));
}
KERNEL past_dynamic(int* out) { dynamic[T] = 1; }  // dynamic
KERNEL past_tensor(int* out) { out[T + 1] = 1; }  // past
KERNEL before_tensor(int* out) { out[T] = __ldg(out + T - 1); }  // before
__device__ __forceinline__ void put(int* to) { *to = 1; }  // put
KERNEL past_shared(int* out) { __shared__ int tile[64]; put(tile + T + 1); __syncthreads(); out[T] = tile[T]; }  // tile
KERNEL null(int* out) { ((int* volatile*)out)[0][T] = 1; }
KERNEL wild(int* out) { out[T + (1ll << 44)] = 1; }
KERNEL misaligned(int* out) { if (!T) *(int4*)(out + 1) = {}; }  // vector
KERNEL just_past_local(int* out) { int own[4] = {}; own[out[T] + 4] = 1; out[T] = own[T % 4]; }
KERNEL past_local(int* out) { int own[4] = {}; own[out[T] + 1000] = 1; out[T] = own[T % 4]; }
__constant__ int fixed[2];
KERNEL writes_constant(int* out) { asm volatile("st.u32 [%0], 1;" ::"l"(fixed)); }
__device__ __noinline__ int deeper(volatile int* n) { return *n ? 0 : deeper(n) / 3 + *n; }
KERNEL recurses(int* out) { out[T] = deeper(out); }
KERNEL calls_nothing(int* out) { ((void (*)())out)(); }
KERNEL spins(volatile int* out) { while (!*out) {} }  // spin
KERNEL spins_at_barrier(volatile int* out) { while (!*out) __syncthreads(); }
KERNEL cycles(int* out) { int i = out[T]; while (i != 5) i = (i + 2) % 6; out[T] = i; }  // cycle
KERNEL counts(int* out) { for (;;) atomicAdd(out, 1); }
KERNEL divides(int* out) { out[T] = (T ? 7 : int(0x80000000)) / (out[T] - !T); }

KERNEL neighbours(int* out, int barrier) {
  __shared__ int values[64];
  values[T] = T;
  if (barrier == 1) __syncwarp();
  if (barrier == 2) __syncthreads();
  out[T] = values[(T + 1) % 64];
}
KERNEL last_block_wins(int* out) { *out = blockIdx.x + 10 * blockIdx.y; }
KERNEL __launch_bounds__(96, 2) bounded(int* out) { out[T] = 1; }
"""
ROTATED = [*range(1, 64), 0]

FAILURES = {
    "divergent_shuffle": (
        r"deadlock.*thread \(0, 0, 0\) and 15 more are waiting in shfl.* lanes 0xffffffff",
        *("// shuffle", r"\(16, 0, 0\) and 47 more are waiting in bar.sync", "// after the shuffle"),
    ),
    "divergent_barrier": ("a divergent barrier", "// another barrier", "// one barrier"),
    "asserts": (r"block \(1, 0, 0\), thread \(37, 0, 0\): assert\(blockIdx.x != 1 ", "// assert"),
    "traps": (r"thread \(2, 0, 0\): it called __trap", "// trap", r"if \(T == 2\) __trap"),
    "not_in_mask": (r"thread \(16, 0, 0\): its own lane is not in the mask 0xffff", "// mask"),
    "half_a_product": ("needs all 32 lanes",),
    "past_dynamic": ("writes 4 bytes at byte 252 of the dynamic shared memory, which has 252 bytes", "// dynamic"),
    "past_tensor": (r"\(63, 0, 0\): out of bounds: it writes 4 bytes at byte 256 of the int32 tensor", "// past"),
    "before_tensor": ("reads 4 bytes from 4 bytes before the int32 tensor", "// before"),
    "past_shared": ("at byte 256 of tile, which has 256 bytes", "// put", "// tile"),
    "null": ("through a null pointer",),
    "wild": ("out of bounds",),
    "misaligned": ("must be a multiple of 16, and is 4 past one", "// vector"),
    "just_past_local": ("outside the thread's own arrays",),
    "past_local": ("outside the thread's own arrays",),
    "writes_constant": ("writes to fixed, which it may only read",),
    "recurses": ("overflow the stack",),
    "calls_nothing": ("which is no function",),
    "spins": ("an endless loop", "// spin"),
    "spins_at_barrier": ("an endless loop",),
    "cycles": ("an endless loop", "// cycle"),
}


@pytest.mark.parametrize("symbol", FAILURES)
def test_failure_is_named_and_survived(kernels, symbol):
    parts = [kernels.line_of(part) if part.startswith("//") else part for part in FAILURES[symbol]]
    with pytest.raises(LaunchError, match=f"(?s)bare: {symbol} failed in .*{'.*'.join(parts)}"):
        kernels.ints(symbol, 64, grid=2, block=64, shared=252)
    assert kernels.ints("neighbours", 64, 2, block=64) == ROTATED


def test_a_division_does_not_trap(kernels):
    assert kernels.ints("divides", 2, block=2) == [-(2**31), -1]


def test_a_loop_that_never_repeats_itself_meets_a_limit(kernels, monkeypatch):
    with emulator().time_limit(0.02), pytest.raises(LaunchError, match=r"(?s)counts .*time limit of 0.02 s.*op\.cu"):
        kernels.ints("counts", 1)
    monkeypatch.setattr(device, "STALL_S", 0.02)
    with pytest.raises(LaunchError, match=r"no block has ended for 0\.02 s"):
        kernels.ints("counts", 1)


def test_a_signal_interrupts_a_launch(kernels):
    launch, out = kernels.launcher("counts"), torch.zeros(1, dtype=torch.int32)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            launch(address(out))
    finally:
        signal.signal(signal.SIGALRM, previous)


@pytest.mark.parametrize(("barrier", "agree"), [(0, False), (1, False), (2, True)])
def test_a_missing_barrier_makes_the_orders_disagree(kernels, barrier, agree):
    forward = kernels.ints("neighbours", 64, barrier, block=64)
    with emulator().thread_order("reversed"):
        assert (kernels.ints("neighbours", 64, barrier, block=64) == forward) == agree


def test_order_applies_to_blocks_and_to_existing_launchers(kernels):
    out = torch.zeros(1, dtype=torch.int32)
    launch = kernels.launcher("last_block_wins", grid=(3, 2, 1))
    with emulator().thread_order("reversed"):
        launch(address(out))
    assert out.item() == 0
    launch(address(out))
    assert out.item() == 12


def test_launch_bounds(kernels):
    assert kernels.ints("bounded", 96, block=96) == [1] * 96
    with pytest.raises(LaunchError, match=r"bounded.* 96 threads of its __launch_bounds__"):
        kernels.launcher("bounded", block=97)


def test_wrong_settings_are_refused():
    with pytest.raises(UsageError, match="'backward'"), emulator().thread_order("backward"):
        pass
    with pytest.raises(UsageError, match="positive"), emulator().time_limit(0):
        pass


def test_a_checked_process_reports_a_race(tmp_path, request):
    script = f"""
from pathlib import Path
from tests.emulator.kernels import Kernels
Kernels(Path({str(tmp_path)!r}), "KERNEL k(int* out) {{ *out += 1; }}").ints("k", 1)
"""
    command = [sys.executable, "-c", script]
    done = subprocess.run(
        command, env=checked_environment(), cwd=request.config.rootpath, capture_output=True, text=True
    )
    headline, place, *_ = sanitizer_summary(done.stderr).splitlines()
    assert "a race" in headline and place.startswith(f"  at {tmp_path}/op.cu:1")
    assert sanitizer_summary("ValueError: something else") is None
