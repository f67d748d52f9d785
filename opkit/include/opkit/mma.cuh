// Warp-wide tensor-core instructions (compute_80).
// All 32 lanes must call them together. In the layouts, g = lane / 4 and t = lane % 4.
#pragma once

#include <opkit/numerics.cuh>

namespace opkit {

OPKIT_INLINE unsigned lane_index() {
  unsigned lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// For a block of one dimension. The shuffle tells the compiler that a warp agrees on it, so what follows from it can
// live in uniform registers.
OPKIT_INLINE unsigned warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// c (16 x 8) += a (16 x 16) b (16 x 8), for T = half or bfloat16. A register holds two neighbours along the depth.
//   a: (g, 2t) (g + 8, 2t) (g, 2t + 8) (g + 8, 2t + 8)     b: (2t, g) (2t + 8, g)
//   c: (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1)
template <class T> OPKIT_INLINE void mma_16(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
#define OPKIT_MMA(shape_and_types)                                                                        \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (same_type<T, half>) OPKIT_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  else OPKIT_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}

// c (16 x 8) += a (16 x 8) b (8 x 8), from the bits of floats, of which the low 13 are ignored.
//   a: (g, t) (g + 8, t) (g, t + 4) (g + 8, t + 4)     b: (t, g) (t + 4, g)     c: as above
OPKIT_INLINE void mma_tf32(float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
  OPKIT_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef OPKIT_MMA
}

// The same shape and layouts in fp64.
OPKIT_INLINE void mma_f64(double (&c)[4], const double (&a)[4], const double (&b)[2]) {
#pragma unroll
  for (int i = 0; i < 4; ++i)
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c[i % 2 * 2]), "+d"(c[i % 2 * 2 + 1])
        : "d"(a[i]), "d"(b[i / 2]));
}

// Four matrices of 8 rows of 16 bytes, from shared memory. Lane l gives the address of row l % 8 of matrix l / 8,
// a multiple of 16. out[i] gets bytes 4t to 4t + 3 of row g of matrix i; if Transposed, the 16-bit values in
// column g of rows 2t and 2t + 1.
template <bool Transposed = false> OPKIT_INLINE void load_matrices(unsigned (&out)[4], const void* row) {
  const unsigned address = unsigned(__cvta_generic_to_shared(row));
#define OPKIT_LOAD(form)                                                         \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])          \
               : "r"(address))
  if constexpr (Transposed) OPKIT_LOAD(".trans");
  else OPKIT_LOAD("");
#undef OPKIT_LOAD
}

}  // namespace opkit
