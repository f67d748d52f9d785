"""With its checks on, the emulator finds races in either thread order, and passes what is synchronised."""

import pytest
import torch

from opkit.backends.emulator import emulator
from opkit.errors import LaunchError

pytestmark = pytest.mark.usefixtures("either_order")

EXACT_ARCH = "90a"

# Each kernel is right where `slip` is 0. It runs as 4 blocks of 128 threads.
SOURCE = """#include <opkit/async_copy.cuh>
#include <opkit/wgmma.cuh>
using namespace opkit;
#define T threadIdx.x
#define B blockIdx.x
#define MINE out[B * 128 + T]
#define RUN(...) asm volatile(__VA_ARGS__ : "memory")
__device__ unsigned shared(const void* address) { return __cvta_generic_to_shared(address); }

KERNEL barrier(int* out, int* flags, int slip) {
  __shared__ int tile[128];
  for (int round = 0; round < 2; ++round) {
    tile[T] = T + round;  // write
    if (slip != 1) __syncthreads();
    MINE += tile[127 - T];  // read
    if (slip != 2) __syncthreads();
  }
}
KERNEL lanes(int* out, int* flags, int slip) {
  __shared__ int tile[128];
  tile[T] = T;
  if (slip == 2) __syncwarp(0xfu << (T & 28));
  else if (slip == 3) MINE = __shfl_sync(~0u, T, 0);
  else if (slip != 1) __syncwarp(0xffu << (T & 24));
  MINE += tile[T ^ 7];
}
KERNEL named(int* out, int* flags, int slip) {
  __shared__ int tile[128];
  tile[T] = T;
  RUN("bar.sync %0, 64;" ::"r"(1 + T / 64));
  MINE = tile[T ^ (slip ? 64 : 32)];
}
KERNEL bytes(int* out, int* flags, int slip) {
  __shared__ char tile[128];
  tile[slip ? T / 2 : T] = T;
  __syncthreads();
  MINE = tile[T / 2];
}
KERNEL sums(int* out, int* flags, int slip) {
  if (slip == 1) { if (!T) *out += 1; }
  else if (slip == 2) { if (!B && T % 32 == 0) *out += 1; }
  else if (slip == 3) atomicAdd_block(out, 1);
  else atomicAdd(out, 1);
  if (slip == 4) flags[B * 128 + T] = *out;
}
KERNEL same_value(int* out, int* flags, int slip) {
  __shared__ int found;
  found = slip ? T : 1, *flags = 1;
  MINE = *(volatile int*)&found;
}
KERNEL swaps(int* out, int* flags, int slip) {
  for (int old = *out, seen; (seen = atomicCAS(out, old, old + 1)) != old;) old = seen;
  if (slip && !T) *out = -1;
}
KERNEL last_block(int* out, int* flags, int slip) {
  __shared__ bool last;
  MINE = T;
  if (slip == 2) __threadfence_block();
  else if (slip != 1) __threadfence();
  if (slip != 3) __syncthreads();
  if (!T) last = atomicAdd(flags, 1) == 3;
  __syncthreads();
  if (last) flags[1 + T] = out[T] + out[128 + T] + out[256 + T] + out[384 + T];
}
KERNEL chain(int* out, int* flags, int slip) {
  if (T) return;
  for (int ready = !B; !ready;) RUN("ld.acquire.gpu.s32 %0, [%1];" : "=r"(ready) : "l"(flags + B - 1));
  out[B] = B ? out[B - 1] + 1 : 1;
  if (slip) RUN("st.relaxed.gpu.s32 [%0], 1;" ::"l"(flags + B));
  else RUN("st.release.gpu.s32 [%0], 1;" ::"l"(flags + B));
}
KERNEL lock(int* out, int* flags, int slip) {
  if (T > 4) return;
  while (atomicCAS(flags, 0, 1)) {}
  __threadfence();
  *out += 1;
  if (!slip) __threadfence();
  atomicExch(flags, 0);
}
KERNEL copy(int* out, int* flags, int slip) {
  __shared__ int4 tile[2][128];
  copy_async(tile[0] + T, flags + 4 * T);  // copy
  if (slip != 2) commit_copies();
  copy_async(tile[1] + T, flags + 4 * T), commit_copies();
  if (slip != 1) wait_for_copies<1>();
  if (slip != 3) __syncthreads();
  MINE = tile[slip == 4][127 - T].x;  // use
  wait_for_copies();
}
KERNEL bulk(int* out, int* flags, int slip) {
  __shared__ __align__(128) int tile[128];
  __shared__ long long barrier;
  if (!T) RUN("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared(&barrier)));
  if (slip != 2) __syncthreads();
  if (!T) RUN("mbarrier.arrive.expect_tx.shared.b64 _, [%2], %3;"
              "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 512, [%2];"
              ::"r"(shared(tile)), "l"(flags), "r"(shared(&barrier)), "r"(slip == 5 ? 1024 : 512));
  if (slip != 1) RUN("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra again; }"
                     ::"r"(shared(&barrier)));
  tile[T] += 1;
  if (slip != 3) fence_shared();
  __syncthreads();
  if (!T) RUN("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 512; cp.async.bulk.commit_group;"
              ::"l"(&MINE), "r"(shared(tile)));
  if (!T && slip != 4) RUN("cp.async.bulk.wait_group.read 0;" ::);
  __syncthreads();
  *(volatile int*)(tile + T) = 7;
}
template <int Slip> __device__ void multiply(int* out) {
  __shared__ __align__(1024) half tile[64 * 32];
  for (int i = T; i < 64 * 32; i += 128) tile[i] = narrow<half>(1);
  if (Slip != 1) fence_shared();
  __syncthreads();
  float sums[4][4];
  if (Slip != 2) fence_registers();
  start_dots(sums, SharedTile<half>::at(tile), SharedTile<half>::at(tile));
  commit_products();
  if (Slip == 4) __syncthreads(), *(volatile short*)(tile + T) = 0;
  if (Slip != 3) wait_for_products();
  pin(sums);
  MINE = sums[1][2];
}
KERNEL product(int* out, int* flags, int slip) {
  slip == 0 ? multiply<0>(out) : slip == 1 ? multiply<1>(out) : slip == 2 ? multiply<2>(out)
    : slip == 3 ? multiply<3>(out) : multiply<4>(out);
}
KERNEL __cluster_dims__(2) cluster(int* out, int* flags, int slip) {
  __shared__ int tile[128];
  tile[T] = T;
  if (slip == 1) RUN("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::);
  else RUN("barrier.cluster.arrive; barrier.cluster.wait;" ::);
  RUN("{ .reg .b32 a; mapa.shared::cluster.u32 a, %1, %2; ld.shared::cluster.s32 %0, [a]; }"
      : "=r"(MINE) : "r"(shared(tile + T)), "r"(~B % 2));
  if (slip != 2) RUN("barrier.cluster.arrive; barrier.cluster.wait;" ::);
}
"""

RACE, WAIT = "a race", "a missing wait"
SLIPS = {
    "barrier": [RACE, RACE],
    "lanes": [RACE, RACE, RACE],
    "named": [RACE],
    "bytes": [RACE],
    "sums": [r"(?s)a race.*which thread \(0, 0, 0\) of block", RACE, RACE, RACE],
    "same_value": [RACE],
    "swaps": [RACE],
    "last_block": [RACE, RACE, RACE],
    "chain": [RACE],
    "lock": [RACE],
    "copy": [WAIT, WAIT, f"{RACE}|{WAIT}", WAIT],
    "bulk": [f"{WAIT}|{RACE}", f"{RACE}|not been initialised", "a missing proxy fence", WAIT, "an endless loop"],
    "product": ["a missing proxy fence", "wgmma.fence must come", "uses a sum\n", WAIT],
    "cluster": [RACE, "which has ended"],
}


def run(kernels, symbol, slip):
    return kernels.ints(symbol, 512, torch.zeros(512, dtype=torch.int32), slip, grid=4, block=128, checked=True)


@pytest.mark.parametrize("symbol", SLIPS)
def test_what_is_synchronised_passes(kernels, symbol):
    expected = {"sums": [512], "swaps": [512], "chain": [1, 2, 3, 4], "lock": [20], "product": [32], "bulk": [1]}
    expected |= {
        "barrier": [255],
        "lanes": [7],
        "named": [32],
        "cluster": [0, 1],
        "bytes": [0, 0, 1],
        "same_value": [1],
    }
    start = expected.get(symbol, [0])
    assert run(kernels, symbol, 0)[: len(start)] == start


@pytest.mark.parametrize(
    ("symbol", "slip"), [(name, i + 1) for name, slips in SLIPS.items() for i in range(len(slips))]
)
def test_each_slip_is_found(kernels, symbol, slip):
    with pytest.raises(LaunchError, match=SLIPS[symbol][slip - 1]):
        run(kernels, symbol, slip)


@pytest.mark.parametrize(("symbol", "marks"), [("barrier", ("// write", "// read")), ("copy", ("// copy", "// use"))])
def test_both_lines_are_named(kernels, symbol, marks):
    with pytest.raises(LaunchError) as caught:
        run(kernels, symbol, 1)
    assert all(caught.match(kernels.line_of(mark)) for mark in marks) and caught.match(r"byte \d+ of tile")


def test_a_grid_must_be_whole_clusters(kernels):
    with pytest.raises(LaunchError, match=r"clusters of \(2, 1, 1\) must divide the grid"):
        kernels.launcher("cluster", grid=3)


@pytest.mark.parametrize(
    ("box", "swizzle", "message"), [((8,), 0, "1 to 5 axes"), ((8, 3), 0, "aligned to 16"), ((8, 8), 64, "the swizzle")]
)
def test_a_wrong_tensor_map_is_refused(box, swizzle, message):
    with pytest.raises(LaunchError, match=message):
        emulator(90).tensor_map(torch.zeros(8, 8), box, swizzle)
