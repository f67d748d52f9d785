// The op's dtype as CUDA's own type, for kernels that were written with cuda_fp16.h and cuda_bf16.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <opkit/numerics.cuh>

// Outside opkit, so that View::load finds these by their argument's namespace.
OPKIT_INLINE float widen(__half x) { return __half2float(x); }
OPKIT_INLINE float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

namespace opkit {

using ::widen;

// opkit's 16-bit types have the bits of CUDA's, so a pointer to one can be cast to the other.
template <class T>
using cuda_type = select_type<same_type<T, half>, __half, select_type<same_type<T, bfloat16>, __nv_bfloat16, T>>;

namespace config {
using CudaStorage = cuda_type<Storage>;
}

}  // namespace opkit
