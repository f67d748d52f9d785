// Copies between global and shared memory that one thread starts, and the copy engine does (compute_90).
#pragma once

#include <opkit/mbarrier.cuh>

namespace opkit {

// `tensor_map` in cuda_kernel.py. A kernel takes it as `const __grid_constant__ TensorMap`, and never copies it.
struct alignas(64) TensorMap {
  unsigned long long bits[16];
};

// `bytes` and both addresses are multiples of 16.
OPKIT_INLINE void load_bulk(void* shared, const void* global, unsigned bytes, MBarrier& barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

OPKIT_INLINE void store_bulk(void* global, const void* shared, unsigned bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;"
               :
               : "l"(global), "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

// PTX names the last axis first, and the rank is a part of the opcode.
#define OPKIT_BOX_OF(rank, places, before, after, ...)                                                       \
  if constexpr (sizeof...(Index) == rank)                                                                    \
  asm volatile(before "." #rank "d." after("[%0, {" places "}]")                                             \
               :                                                                                             \
               : "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), __VA_ARGS__          \
               : "memory")
#define OPKIT_BOX(...)                                                                 \
  static_assert(sizeof...(Index) >= 1 && sizeof...(Index) <= 5, "give 1 to 5 indices"); \
  const int at[5] = {int(corner)...};                                                  \
  OPKIT_BOX_OF(1, "%1", __VA_ARGS__);                                                  \
  OPKIT_BOX_OF(2, "%2, %1", __VA_ARGS__);                                              \
  OPKIT_BOX_OF(3, "%3, %2, %1", __VA_ARGS__);                                          \
  OPKIT_BOX_OF(4, "%4, %3, %2, %1", __VA_ARGS__);                                      \
  OPKIT_BOX_OF(5, "%5, %4, %3, %2, %1", __VA_ARGS__)
#define OPKIT_LOADED(box) "shared::cluster.global.mbarrier::complete_tx::bytes [%6], " box ", [%7];"
#define OPKIT_STORED(box) "global.shared::cta.bulk_group " box ", [%6];"
#define OPKIT_ADDED(box) "global.shared::cta.add.bulk_group " box ", [%6];"

// A box starts at `corner`, an index for each axis in torch's order, and at a multiple of 128 bytes in shared memory.
// What lies outside the tensor is read as zeros, which the barrier counts too, and is not written.
template <class... Index>
OPKIT_INLINE void load_box(void* shared, const TensorMap& map, MBarrier& barrier, Index... corner) {
  OPKIT_BOX("cp.async.bulk.tensor", OPKIT_LOADED, "r"(shared_address(shared)), "r"(shared_address(&barrier)));
}

template <class... Index> OPKIT_INLINE void store_box(const TensorMap& map, const void* shared, Index... corner) {
  OPKIT_BOX("cp.async.bulk.tensor", OPKIT_STORED, "r"(shared_address(shared)));
}

// Each value is added atomically.
template <class... Index> OPKIT_INLINE void add_box(const TensorMap& map, const void* shared, Index... corner) {
  OPKIT_BOX("cp.reduce.async.bulk.tensor", OPKIT_ADDED, "r"(shared_address(shared)));
}

#undef OPKIT_ADDED
#undef OPKIT_STORED
#undef OPKIT_LOADED
#undef OPKIT_BOX
#undef OPKIT_BOX_OF

// Each thread that wrote shared memory calls this, before the barrier after which one of them starts to store it.
OPKIT_INLINE void fence_for_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Makes one group of the stores that this thread has started since the last call.
OPKIT_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the `Newest` groups have read their shared memory. A thread must do so before it ends.
template <int Newest = 0> OPKIT_INLINE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Newest) : "memory");
}

}  // namespace opkit
