// Atomic additions of neighbouring values.
#pragma once

#include <opkit/numerics.cuh>

namespace opkit {

// Adds each value atomically, at an address in global memory that is a multiple of their total size. From compute_90
// on, two or four floats take one instruction.
template <class Real, int N> OPKIT_INLINE void atomic_add(Real* address, const Real (&values)[N]) {
#if   __CUDA_ARCH__ >= 900
  if constexpr (same_type<Real, float> && N == 4) {
    asm volatile("red.global.add.v4.f32 [%4], {%0, %1, %2, %3};" ::"f"(values[0]), "f"(values[1]), "f"(values[2]),
                 "f"(values[3]), "l"(address));
    return;
  } else if constexpr (same_type<Real, float> && N == 2) {
    asm volatile("red.global.add.v2.f32 [%2], {%0, %1};" ::"f"(values[0]), "f"(values[1]), "l"(address));
    return;
  }
#endif
#pragma unroll
  for (int i = 0; i < N; ++i) atomicAdd(address + i, values[i]);
}

}  // namespace opkit
