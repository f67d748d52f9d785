// Copies from global to shared memory that pass no register and run in the background (compute_80).
#pragma once

#include <opkit/numerics.cuh>

namespace opkit {

// Starts to copy 16 bytes between aligned addresses. If not `exists`, it writes zeros and reads nothing.
OPKIT_INLINE void copy_async(void* shared, const void* global, bool exists = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(unsigned(__cvta_generic_to_shared(shared))),
               "l"(global), "r"(exists ? 16 : 0));
}

// Makes one group of the copies that this thread has started since the last call.
OPKIT_INLINE void commit_copies() {
  asm volatile("cp.async.commit_group;");
}

// Waits for all but the `Newest` groups of this thread. Other threads see the data after a barrier.
// A thread must wait for all its copies before it ends.
template <int Newest = 0> OPKIT_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Newest) : "memory");
}

}  // namespace opkit
