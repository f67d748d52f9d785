// Warp-wide tensor-core instructions (compute_80), each beside the host twin that the emulator runs.
// All 32 lanes must call them together. In the layouts, g = lane / 4 and t = lane % 4.
#pragma once

#include <opkit/numerics.cuh>

namespace opkit {

OPKIT_INLINE unsigned lane_index() {
#ifdef OPKIT_EMULATOR
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
#else
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
#endif
}

// For a block of one dimension. The shuffle tells the compiler that a warp agrees on it, so what follows from it can
// live in uniform registers.
OPKIT_INLINE unsigned warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

#ifdef OPKIT_EMULATOR
namespace detail {

// A lane's N values along the depth: of rows g and g + 8 of a, and of column g of b.
template <int N> struct MmaOperands {
  double upper[N], lower[N], column[N];
};

// Most of an emulated kernel's time is spent here. It reads only the twin's own copies, so no sanitizer need watch.
template <int N>
__attribute__((no_sanitize("address", "undefined"))) void add_products(double (&sums)[4], const void* const* lanes) {
  const unsigned lane = lane_index();
  const auto rows = reinterpret_cast<const MmaOperands<N>* const*>(lanes) + lane / 4 * 4;
  const auto columns = reinterpret_cast<const MmaOperands<N>* const*>(lanes) + lane % 4 * 8;
  double upper_left = sums[0], upper_right = sums[1], lower_left = sums[2], lower_right = sums[3];
  for (int k = 0; k < 4; ++k) {
    const MmaOperands<N> &row = *rows[k], &left = *columns[k], &right = *columns[4 + k];
    for (long i = 0; i < N; ++i) {
      upper_left += row.upper[i] * left.column[i], upper_right += row.upper[i] * right.column[i];
      lower_left += row.lower[i] * left.column[i], lower_right += row.lower[i] * right.column[i];
    }
  }
  sums[0] = upper_left, sums[1] = upper_right, sums[2] = lower_left, sums[3] = lower_right;
}

// c += a b for one lane. `at(registers, part)` is a value of a lane's fragment, with `Parts` in a register.
template <int Parts, class C, class R, class At> void emulate_mma(C (&c)[4], const R (&a)[4], const R (&b)[2], At at) {
  MmaOperands<2 * Parts> mine;
  for (unsigned i = 0; i < 2 * Parts; ++i) {
    const unsigned half = i / Parts, part = i % Parts;
    mine.upper[i] = at(a[2 * half], part);
    mine.lower[i] = at(a[2 * half + 1], part);
    mine.column[i] = at(b[half], part);
  }
  double sums[4] = {c[0], c[1], c[2], c[3]};
  add_products<2 * Parts>(sums, emulator::gather(&mine));
  c[0] = C(sums[0]), c[1] = C(sums[1]), c[2] = C(sums[2]), c[3] = C(sums[3]);
  emulator::sync();
}

}  // namespace detail
#endif

// c (16 x 8) += a (16 x 16) b (16 x 8), for T = half or bfloat16. A register holds two neighbours along the depth.
//   a: (g, 2t) (g + 8, 2t) (g, 2t + 8) (g + 8, 2t + 8)     b: (2t, g) (2t + 8, g)
//   c: (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1)
template <class T> OPKIT_INLINE void mma_16(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#ifdef OPKIT_EMULATOR
  detail::emulate_mma<2>(c, a, b, [](unsigned pair, int part) { return widen_pair<T>(pair, part); });
#else
#define OPKIT_MMA(shape_and_types)                                                                        \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (same_type<T, half>) OPKIT_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  else OPKIT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
#endif
}

// c (16 x 8) += a (16 x 8) b (8 x 8), from the bits of floats, of which the low 13 are ignored.
//   a: (g, t) (g + 8, t) (g, t + 4) (g + 8, t + 4)     b: (t, g) (t + 4, g)     c: as above
OPKIT_INLINE void mma_tf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#ifdef OPKIT_EMULATOR
  detail::emulate_mma<1>(c, a, b, [](unsigned bits, int) { return __uint_as_float(bits & 0xffffe000u); });
#else
  OPKIT_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef OPKIT_MMA
#endif
}

// The same shape and layouts in fp64.
OPKIT_INLINE void mma_f64(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#ifdef OPKIT_EMULATOR
  detail::emulate_mma<1>(c, a, b, [](double value, int) { return value; });
#else
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(b[i / 2]));
#endif
}

// Four matrices of 8 rows of 16 bytes, from shared memory. Lane l gives the address of row l % 8 of matrix l / 8,
// a multiple of 16. out[i] gets bytes 4t to 4t + 3 of row g of matrix i; if Transposed, the 16-bit values in
// column g of rows 2t and 2t + 1.
template <bool Transposed = false> OPKIT_INLINE void load_matrices(unsigned (&out)[4], const void* row) {
#ifdef OPKIT_EMULATOR
  if (reinterpret_cast<unsigned long long>(row) % 16) emulator::fail("load_matrices got a misaligned row");
  const auto rows = reinterpret_cast<const unsigned short* const*>(emulator::gather(row));
  const int g = lane_index() / 4, t = lane_index() % 4;
  for (int i = 0; i < 4; ++i) {
    if (Transposed) out[i] = rows[8 * i + 2 * t][g] | unsigned(rows[8 * i + 2 * t + 1][g]) << 16;
    else out[i] = rows[8 * i + g][2 * t] | unsigned(rows[8 * i + g][2 * t + 1]) << 16;
  }
  emulator::sync();
#else
  const unsigned address = unsigned(__cvta_generic_to_shared(row));
#define OPKIT_LOAD(form)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])          \
               : "r"(address))
  if constexpr (Transposed) OPKIT_LOAD(".trans");
  else OPKIT_LOAD("");
#undef OPKIT_LOAD
#endif
}

}  // namespace opkit
