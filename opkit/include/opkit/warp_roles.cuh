// For blocks of one dimension whose warpgroups do different work, as when one only loads for the others (compute_90).
#pragma once

#include <opkit/mma.cuh>

namespace opkit {

OPKIT_INLINE unsigned group_index() { return warp_index() / 4; }

// True in one lane. The whole warp calls it.
OPKIT_INLINE bool elected() {
  unsigned is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

// A barrier for `threads` threads, which are whole warps. `name` is from 1 to 15; sync_group uses group_index() + 1.
OPKIT_INLINE void sync_some(unsigned name, unsigned threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Counts this warp among the `threads` of that barrier, and does not wait.
OPKIT_INLINE void arrive_at(unsigned name, unsigned threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// A warpgroup gives registers back to the block, or waits until it can take some. `Count` is a thread's new number, a
// multiple of 8 from 24 to 256. They need compute_90a, and the launch bounds (threads, 1).
template <int Count> OPKIT_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count> OPKIT_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

}  // namespace opkit
