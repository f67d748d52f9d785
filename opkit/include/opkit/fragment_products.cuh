// Two more kinds of product for fragments.cuh's sums: in TF32, and from rows that wait in shared memory.
#pragma once

#include <opkit/fragments.cuh>

namespace opkit {

// 64 x 32 floats, which lie as a 16-bit tile's bytes do.
template <> struct WideTile<float> {
  WideTile<bfloat16> bytes;

  OPKIT_INLINE static WideTile at(const float* data) {
    return {WideTile<bfloat16>::at(reinterpret_cast<const bfloat16*>(data))};
  }
  OPKIT_INLINE WideTile operator+(int tiles) const { return {bytes + tiles}; }
};

}  // namespace opkit

namespace opkit::fragments {

// The tensor cores would cut a float's low bits off.
template <class T> OPKIT_INLINE float as_operand(float value) {
  if constexpr (same_type<T, float>) {
    unsigned bits;
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
  }
  return value;
}

// Where a weight lies among 64 rows. In TF32 a step of 8 depths takes two of each lane's eight channels.
template <class T> OPKIT_INLINE unsigned place_in_piece(unsigned row, unsigned column) {
  if constexpr (sizeof(T) == 2) return tiled_place(row, column, 64);
  const unsigned depth = column % 8 * 4 + column % 32 / 8;
  return (column / 32 * wide_tile_size + wide_swizzled(shuffled(row), 2 * depth)) / 2;
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// As in warpgroup.cuh. A step is 32 bytes of each row.
template <class T> OPKIT_INLINE unsigned long long descriptor(WideTile<T> tile, int step) {
  unsigned long long bits;
  asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(tile.start + 2 * step), "n"(1u << 30 | 64));
  return bits;
}

#define OPKIT_WIDE_FOUR(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define OPKIT_WIDE_WGMMA(kind, operands, ...)                                                                          \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %32, 0; wgmma.mma_async.sync.aligned.m64n64" kind                       \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, "     \
               "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, " operands "; }"                               \
               : OPKIT_WIDE_FOUR(0), OPKIT_WIDE_FOUR(1), OPKIT_WIDE_FOUR(2), OPKIT_WIDE_FOUR(3), OPKIT_WIDE_FOUR(4),   \
                 OPKIT_WIDE_FOUR(5), OPKIT_WIDE_FOUR(6), OPKIT_WIDE_FOUR(7)                                            \
               : "r"(int(adds)), __VA_ARGS__)

OPKIT_INLINE void start_tf32(float (&c)[8][4], const unsigned (&a)[4], WideTile<float> tile, int step, bool adds) {
  OPKIT_WIDE_WGMMA("k8.f32.tf32.tf32", "{%33, %34, %35, %36}, %37, p, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]),
                 "l"(descriptor(tile.bytes, step)));
}

template <class T> OPKIT_INLINE void start_shared(float (&c)[8][4], WideTile<T> a, WideTile<T> b, int step, bool adds) {
  const auto left = descriptor(a, step), right = descriptor(b, step);
  if constexpr (same_type<T, half>) OPKIT_WIDE_WGMMA("k16.f32.f16.f16", "%33, %34, p, 1, 1, 0, 0", "l"(left), "l"(right));
  else OPKIT_WIDE_WGMMA("k16.f32.bf16.bf16", "%33, %34, p, 1, 1, 0, 0", "l"(left), "l"(right));
}

#undef OPKIT_WIDE_WGMMA
#undef OPKIT_WIDE_FOUR

#else

OPKIT_INLINE void start_tf32(float (&c)[8][4], const unsigned (&a)[4], WideTile<float> tile, int step, bool adds) {
  const unsigned lane = lane_index();
  unrolled<4>([&](int pair) {
    const int n = 2 * pair;
    unsigned b[4];
    load_matrices(b, tile.bytes.data + wide_swizzled(8 * (n + lane / 16) + lane % 8, 16 * step + lane / 8 % 2 * 8));
    unrolled<8>([&](int i) { c[n + i / 4][i % 4] = adds ? c[n + i / 4][i % 4] : 0; });
    mma_tf32(c[n], a, {b[0], b[1]}), mma_tf32(c[n + 1], a, {b[2], b[3]});
  });
}

#endif

template <bool RowsAreDepths = false, int Width, class T, int Depth>
OPKIT_INLINE void start_product(Sums<Width>& sums, const Packed<T, Depth>& a, WideTile<T> weights, bool adds = false) {
  if constexpr (sizeof(T) == 2) {
    sums.template start<RowsAreDepths>(a, weights, adds);
  } else {
    static_assert(Width == 64 && !RowsAreDepths, "the tensor cores do not transpose TF32");
    unsigned steps[Depth / 16][2][4];
    unrolled<Depth / 2>([&](int i) { steps[i / 8][i / 4 % 2][i % 4] = __float_as_uint(a(i / 16, i % 2, i % 16 / 2)); });
    unrolled<Depth / 16>([&](int i) { pin(steps[i]); });
    sums.pin_all(), fence_registers();
    unrolled<Depth / 8>([&](int step) {
      start_tf32(sums.tiles[0], steps[step / 2][step % 2], weights + step / 4, step % 4, adds || step > 0);
    });
    commit_products();
  }
}

// A warpgroup's 16-bit rows as tiles in shared memory, where they take no registers. Only wgmma multiplies them there.
template <class T, int Width> struct Parked {
  T* tiles;

  OPKIT_INLINE T* matrix_row(int run, int half) const {
    const unsigned lane = lane_index(), token = lane_token(half) / 8 * 8 + lane % 8;
    return tiles + run / 2 * wide_tile_size + wide_swizzled(token, run % 2 * 32 + lane / 8 * 8);
  }

  // From the run `first` on. `fence_shared` and the warpgroup's barrier come between this and a product.
  template <int Part> OPKIT_INLINE void put(const Packed<T, Part>& rows, int first = 0) const {
    unrolled<Part / 16>([&](int i) {
      const unsigned(&words)[4] = rows.runs[i / 2][i % 2].words;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :
                   : "r"(unsigned(__cvta_generic_to_shared(matrix_row(first + i / 2, i % 2)))), "r"(words[0]),
                     "r"(words[1]), "r"(words[2]), "r"(words[3])
                   : "memory");
    });
  }

  OPKIT_INLINE void get(Pack<T, 8> (&halves)[2], int run) const {
    unrolled<2>([&](int half) { load_matrices(halves[half].words, matrix_row(run, half)); });
  }

  template <int Part> OPKIT_INLINE void get(Packed<T, Part>& rows, int first = 0) const {
    unrolled<Part / 32>([&](int run) { get(rows.runs[run], first + run); });
  }
};

template <bool RowsAreDepths = false, class T, int Depth>
OPKIT_INLINE void start_product(Sums<64>& sums, const Parked<T, Depth>& a, WideTile<T> weights, bool adds = false) {
  static_assert(!RowsAreDepths);
  const auto own = WideTile<T>::at(a.tiles);
  sums.pin_all(), fence_registers();
  unrolled<Depth / 16>(
      [&](int step) { start_shared(sums.tiles[0], own + step / 4, weights + step / 4, step % 4, adds || step > 0); });
  commit_products();
}

}  // namespace opkit::fragments
