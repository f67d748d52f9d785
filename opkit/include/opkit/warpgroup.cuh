// Products of 64 rows in a warpgroup's registers with 64 x 64 tiles in shared memory, for fp16 and bf16. Built for
// compute_90a they are wgmma, and need the fences of wgmma.cuh. For compute_80 they are mma.cuh's.
#pragma once

#include <opkit/wgmma.cuh>

namespace opkit {

constexpr int group_size = 128, wide_tile_size = 64 * 64;

// A barrier for the four warps of one warpgroup, in a block of one dimension.
OPKIT_INLINE void sync_group() {
  asm volatile("bar.sync %0, 128;" ::"r"(threadIdx.x / group_size + 1) : "memory");
}

// Where a value lies among rows of 64. Each of 8 rows has its 16-byte packs in another order, which spreads the banks.
OPKIT_INLINE constexpr unsigned wide_swizzled(unsigned row, unsigned column) {
  return row * 64 + (column ^ row % 8 * 8);
}

// A tile as the tensor cores name it. It starts at a multiple of 1024 bytes.
template <class T> struct WideTile {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  unsigned start;  // the descriptor's low word: units of 16 bytes, under a stride of 1024 bytes

  OPKIT_INLINE static WideTile at(const T* data) {
    return {unsigned(__cvta_generic_to_shared(data)) % (1 << 18) / 16 + (64u << 16)};
  }
  OPKIT_INLINE WideTile operator+(int tiles) const { return {start + tiles * (wide_tile_size / 8)}; }
#else
  const T* data;

  OPKIT_INLINE static WideTile at(const T* data) { return {data}; }
  OPKIT_INLINE WideTile operator+(int tiles) const { return {data + tiles * wide_tile_size}; }
#endif
};

// Starts c = (adds ? c : 0) + a x b, where a is mma.cuh's `a` and b is the depths 16 step to 16 step + 15 of a tile.
// The tile's rows are the columns of c, or with RowsAreDepths the depths.
template <bool RowsAreDepths, class T>
OPKIT_INLINE void start_wide_product(float (&c)[8][4], const unsigned (&a)[4], WideTile<T> tile, int step, bool adds) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The 128-byte swizzle, with groups of 8 rows 1024 bytes apart.
  unsigned long long b;
  asm("mov.b64 %0, {%1, %2};" : "=l"(b) : "r"(tile.start + step * (RowsAreDepths ? 128 : 2)), "n"(1u << 30 | 64));
#define OPKIT_FOUR(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define OPKIT_WGMMA(types)                                                                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." types           \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "  \
               "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, p, 1, 1, %38; }" \
               : OPKIT_FOUR(0), OPKIT_FOUR(1), OPKIT_FOUR(2), OPKIT_FOUR(3), OPKIT_FOUR(4), OPKIT_FOUR(5),          \
                 OPKIT_FOUR(6), OPKIT_FOUR(7)                                                                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(adds)), "n"(int(RowsAreDepths)))
  if constexpr (same_type<T, half>)
    OPKIT_WGMMA("f16.f16");
  else
    OPKIT_WGMMA("bf16.bf16");
#undef OPKIT_WGMMA
#undef OPKIT_FOUR
#else
  const unsigned lane = lane_index();
#pragma unroll
  for (int n = 0; n < 8; n += 2) {
    unsigned b[4];
    load_matrices<RowsAreDepths>(
        b, tile.data + (RowsAreDepths ? wide_swizzled(16 * step + lane % 16, 8 * (n + lane / 16))
                                      : wide_swizzled(8 * (n + lane / 16) + lane % 8, 16 * step + lane / 8 % 2 * 8)));
#pragma unroll
    for (int i = 0; i < 8; ++i) c[n + i / 4][i % 4] = adds ? c[n + i / 4][i % 4] : 0;
    mma_16<T>(c[n], a, {b[0], b[1]});
    mma_16<T>(c[n + 1], a, {b[2], b[3]});
  }
#endif
}

OPKIT_INLINE void pin(float (&c)[8][4]) {
  pin(reinterpret_cast<float (&)[4][4]>(c[0])), pin(reinterpret_cast<float (&)[4][4]>(c[4]));
}

// The reverse of load_matrices<true>, with the same addresses.
OPKIT_INLINE void store_matrices_transposed(void* row, const unsigned (&in)[4]) {
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(unsigned(__cvta_generic_to_shared(row))), "r"(in[0]), "r"(in[1]), "r"(in[2]), "r"(in[3])
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    unsigned transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(in[i]));
    const unsigned address = __shfl_sync(~0u, unsigned(__cvta_generic_to_shared(row)), 8 * i + lane_index() / 4);
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address + lane_index() % 4 * 4), "r"(transposed) : "memory");
  }
#endif
}

}  // namespace opkit
