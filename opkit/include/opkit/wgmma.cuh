// Hopper's tensor-core instructions (compute_90a). The four warps of a warpgroup call them together, and they run in
// the background.
//
// A tile in shared memory has rows of 16, 32 or 64 16-bit values, laid out by `swizzled`, and starts at a multiple of
// 8 rows' bytes.
// Of 64 rows of sums, warp w of the group has rows 16w to 16w + 15, and c[n] is mma.cuh's `c` for columns 8n to 8n + 7.
#pragma once

#include <opkit/atomic.cuh>
#include <opkit/mma.cuh>

namespace opkit {

// Where a value lies in a tile. Each 128 bytes have their 16-byte packs in another order, which spreads the banks.
template <int Width = 32> OPKIT_INLINE constexpr unsigned swizzled(unsigned row, unsigned column) {
  return row * Width + (column ^ row % 8 * Width / 64 * 8);
}

// A tile as the tensor cores name it.
template <class T, int Width = 32> struct SharedTile {
  static_assert(Width == 16 || Width == 32 || Width == 64, "a row must be as long as a swizzle");
  unsigned start;  // in units of 16 bytes

  OPKIT_INLINE static SharedTile at(const T* data) {
    return {unsigned(__cvta_generic_to_shared(data)) % (1 << 18) / 16};
  }
  OPKIT_INLINE SharedTile down(int rows) const { return {start + Width / 8 * rows}; }  // a multiple of 8 rows

  // It has the swizzle of whole rows. The next 8 rows lie `Below` units further on, and further columns `beside` units.
  template <unsigned Below = Width>
  OPKIT_INLINE unsigned long long descriptor(int bytes, unsigned beside = 32) const {
    constexpr unsigned swizzle = Width == 64 ? 1 : Width == 32 ? 2 : 3;
    unsigned long long bits;
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(start + bytes / 16 + (beside << 16)), "n"(swizzle << 30 | Below));
    return bits;
  }
};

// OPKIT_SUMS_N lists the first 4 N operands, and OPKIT_BLOCKS_N binds them.
#define OPKIT_SUMS_2 "%0, %1, %2, %3, %4, %5, %6, %7"
#define OPKIT_SUMS_3 OPKIT_SUMS_2 ", %8, %9, %10, %11"
#define OPKIT_SUMS_4 OPKIT_SUMS_3 ", %12, %13, %14, %15"
#define OPKIT_SUMS_5 OPKIT_SUMS_4 ", %16, %17, %18, %19"
#define OPKIT_SUMS_8 OPKIT_SUMS_5 ", %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPKIT_SUMS_9 OPKIT_SUMS_8 ", %32, %33, %34, %35"
#define OPKIT_FOUR(kind, c) kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])
#define OPKIT_BLOCKS_2(kind) OPKIT_FOUR(kind, c[0]), OPKIT_FOUR(kind, c[1])
#define OPKIT_BLOCKS_3(kind) OPKIT_BLOCKS_2(kind), OPKIT_FOUR(kind, c[2])
#define OPKIT_BLOCKS_4(kind) OPKIT_BLOCKS_3(kind), OPKIT_FOUR(kind, c[3])
#define OPKIT_BLOCKS_5(kind) OPKIT_BLOCKS_4(kind), OPKIT_FOUR(kind, c[4])
#define OPKIT_BLOCKS_8(kind) OPKIT_BLOCKS_5(kind), OPKIT_FOUR(kind, c[5]), OPKIT_FOUR(kind, c[6]), OPKIT_FOUR(kind, c[7])
#define OPKIT_BLOCKS_9(kind) OPKIT_BLOCKS_8(kind), OPKIT_FOUR(kind, c[8])
#define OPKIT_WGMMA(types, blocks, columns, kind, adds, factors, transposes, ...)                              \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " #adds ", 0; wgmma.mma_async.sync.aligned.m64n" #columns       \
               "k16.f32." types " {" OPKIT_SUMS_##blocks "}, " factors ", p, 1, 1, " transposes "; }"          \
               : OPKIT_BLOCKS_##blocks(kind)                                                                   \
               : __VA_ARGS__)
#define OPKIT_PRODUCT(...)                                                 \
  do {                                                                     \
    if constexpr (same_type<T, half>) OPKIT_WGMMA("f16.f16", __VA_ARGS__); \
    else OPKIT_WGMMA("bf16.bf16", __VA_ARGS__);                            \
  } while (false)

// Starts c = a (64 rows) x the transpose of b (32 rows), plus c if `Adds`.
template <bool Adds = false, class T, int Width>
OPKIT_INLINE void start_dots(float (&c)[4][4], SharedTile<T, Width> a, SharedTile<T, Width> b) {
  if constexpr (!Adds) OPKIT_PRODUCT(4, 32, "=f", 0, "%16, %17", "0, 0", "l"(a.descriptor(0)), "l"(b.descriptor(0)));
#pragma unroll
  for (int k = !Adds; k < Width / 16; ++k)
    OPKIT_PRODUCT(4, 32, "+f", 1, "%16, %17", "0, 0", "l"(a.descriptor(32 * k)), "l"(b.descriptor(32 * k)));
}

// For a call that names the type.
template <class T, class Tile> OPKIT_INLINE void start_dots(float (&c)[4][4], Tile a, Tile b) {
  start_dots<false>(c, a, b);
}

// Starts c += a (64 x 32, in registers) x b (32 rows). If c has 8 more columns than b, they are the first of `more`:
// a tile of 16 rows, which lies after b, and serves both halves of the depth. With ones there, they gain a's row sums.
template <class T, int Width, int N>
OPKIT_INLINE void start_weighted(float (&c)[N][4], const unsigned (&a)[2][4], SharedTile<T, Width> b,
                                 SharedTile<T, Width> more = {}) {
  static_assert(N == Width / 8 || N == Width / 8 + 1, "c must have b's columns, or 8 more");
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    const auto descriptor = b.descriptor(32 * Width * k, N == Width / 8 ? 32 : more.start - b.start - 2 * Width * k);
#define OPKIT_WEIGHTED(blocks, columns, factors) \
  if constexpr (N == blocks) OPKIT_PRODUCT(blocks, columns, "+f", 1, factors, "1", OPKIT_FOUR("r", a[k]), "l"(descriptor))
    OPKIT_WEIGHTED(2, 16, "{%8, %9, %10, %11}, %12");
    OPKIT_WEIGHTED(3, 24, "{%12, %13, %14, %15}, %16");
    OPKIT_WEIGHTED(4, 32, "{%16, %17, %18, %19}, %20");
    OPKIT_WEIGHTED(5, 40, "{%20, %21, %22, %23}, %24");
    OPKIT_WEIGHTED(8, 64, "{%32, %33, %34, %35}, %36");
    OPKIT_WEIGHTED(9, 72, "{%36, %37, %38, %39}, %40");
  }
}

// Starts c += a (64 x 16, in registers) x b, whose 8 rows serve both halves of the depth.
template <class T> OPKIT_INLINE void start_thin(float (&c)[4][4], const unsigned (&a)[4], SharedTile<T> b) {
  OPKIT_PRODUCT(4, 32, "+f", 1, "{%16, %17, %18, %19}, %20", "1", OPKIT_FOUR("r", a), "l"(b.template descriptor<0>(0)));
}

// Where products do not run in the background, these have nothing to order.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define OPKIT_ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define OPKIT_ON_HOPPER(...)
#endif

// Keeps the compiler from moving a use of `c` across a neighbouring fence or wait.
template <int N> OPKIT_INLINE void pin(float (&c)[N][4]) {
#pragma unroll
  for (int n = 0; n < N; ++n) {
    OPKIT_ON_HOPPER("" : OPKIT_FOUR("+f", c[n]));
  }
}
OPKIT_INLINE void pin(unsigned (&a)[4]) { OPKIT_ON_HOPPER("" : OPKIT_FOUR("+r", a)); }
OPKIT_INLINE void pin(unsigned (&a)[2][4]) { OPKIT_ON_HOPPER("" : OPKIT_FOUR("+r", a[0]), OPKIT_FOUR("+r", a[1])); }

// Goes between writing registers and starting a product that uses them.
OPKIT_INLINE void fence_registers() { OPKIT_ON_HOPPER("wgmma.fence.sync.aligned;" :: : "memory"); }

// Goes between writing shared memory and the barrier before a product that reads it.
OPKIT_INLINE void fence_shared() { OPKIT_ON_HOPPER("fence.proxy.async.shared::cta;" :: : "memory"); }

// Makes one group of the products started since the last call.
OPKIT_INLINE void commit_products() { OPKIT_ON_HOPPER("wgmma.commit_group.sync.aligned;" :: : "memory"); }

// Waits for all but the `Newest` groups.
template <int Newest = 0> OPKIT_INLINE void wait_for_products() {
  OPKIT_ON_HOPPER("wgmma.wait_group.sync.aligned %0;" ::"n"(Newest) : "memory");
}

// Adds four floats at an address that is a multiple of 16, each atomically, in one instruction (compute_90).
OPKIT_INLINE void atomic_add_four(float* address, const float (&values)[4]) { atomic_add(address, values); }

#undef OPKIT_ON_HOPPER
#undef OPKIT_WEIGHTED
#undef OPKIT_PRODUCT
#undef OPKIT_WGMMA
#undef OPKIT_FOUR

}  // namespace opkit
