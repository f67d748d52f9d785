// Hopper's tensor-core instructions (compute_90a). The four warps of a warpgroup call them together, and they run in
// the background.
//
// A tile in shared memory has rows of 32 16-bit values, laid out by `swizzled`, and starts at a multiple of 512 bytes.
// Of 64 x 32 sums, warp w of the group has rows 16w to 16w + 15, and c[n] is mma.cuh's `c` for columns 8n to 8n + 7.
#pragma once

#include <opkit/atomic.cuh>
#include <opkit/mma.cuh>

namespace opkit {

// Where a value lies in a tile. Each pair of rows has its 16-byte packs in another order, which spreads the banks.
OPKIT_INLINE constexpr unsigned swizzled(unsigned row, unsigned column) { return row * 32 + (column ^ (row & 6) << 2); }

// A tile as the tensor cores name it.
template <class T> struct SharedTile {
  unsigned start;  // in units of 16 bytes

  OPKIT_INLINE static SharedTile at(const T* data) {
    return {unsigned(__cvta_generic_to_shared(data)) % (1 << 18) / 16};
  }
  OPKIT_INLINE SharedTile down(int rows) const { return {start + 4 * rows}; }  // a multiple of 8 rows

  // The 64-byte swizzle, with groups of 8 rows 512 bytes apart.
  OPKIT_INLINE unsigned long long descriptor(int bytes) const {
    unsigned long long bits;
    asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(start + bytes / 16 + (32u << 16)), "n"(2u << 30 | 32));
    return bits;
  }
};

#define OPKIT_WGMMA(types, operands)                                                         \
  "{ .reg .pred p; setp.ne.b32 p, %16, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32." types \
  " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, " operands "; }"
#define OPKIT_FOUR(kind, c) kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])
#define OPKIT_SIXTEEN(kind, c) \
  OPKIT_FOUR(kind, c[0]), OPKIT_FOUR(kind, c[1]), OPKIT_FOUR(kind, c[2]), OPKIT_FOUR(kind, c[3])
#define OPKIT_WGMMA_FOR(T, operands, ...)                                                         \
  if constexpr (same_type<T, half>) asm volatile(OPKIT_WGMMA("f16.f16", operands) : __VA_ARGS__); \
  else asm volatile(OPKIT_WGMMA("bf16.bf16", operands) : __VA_ARGS__)

// Starts c = a (64 rows) x the transpose of b (32 rows).
template <class T> OPKIT_INLINE void start_dots(float (&c)[4][4], SharedTile<T> a, SharedTile<T> b) {
  OPKIT_WGMMA_FOR(T, "%17, %18, p, 1, 1, 0, 0", OPKIT_SIXTEEN("=f", c) : "n"(0), "l"(a.descriptor(0)), "l"(b.descriptor(0)));
  OPKIT_WGMMA_FOR(T, "%17, %18, p, 1, 1, 0, 0", OPKIT_SIXTEEN("+f", c) : "n"(1), "l"(a.descriptor(32)), "l"(b.descriptor(32)));
}

// Starts c += a (64 x 32) x b (32 rows). a[k] is mma.cuh's `a` for the depths 16k to 16k + 15.
template <class T> OPKIT_INLINE void start_weighted(float (&c)[4][4], const unsigned (&a)[2][4], SharedTile<T> b) {
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    OPKIT_WGMMA_FOR(T, "{%17, %18, %19, %20}, %21, p, 1, 1, 1",
                    OPKIT_SIXTEEN("+f", c) : "n"(1), OPKIT_FOUR("r", a[k]), "l"(b.descriptor(1024 * k)));
  }
}

// Where products do not run in the background, these have nothing to order.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define OPKIT_ON_HOPPER(...) asm volatile(__VA_ARGS__)
#else
#define OPKIT_ON_HOPPER(...)
#endif

// Keeps the compiler from moving a use of `c` across a neighbouring fence or wait.
OPKIT_INLINE void pin(float (&c)[4][4]) { OPKIT_ON_HOPPER("" : OPKIT_SIXTEEN("+f", c)); }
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
#undef OPKIT_WGMMA_FOR
#undef OPKIT_SIXTEEN
#undef OPKIT_FOUR
#undef OPKIT_WGMMA

}  // namespace opkit
