// Barriers in shared memory, which count threads and the bytes of bulk copies (compute_90).
#pragma once

#include <opkit/numerics.cuh>

namespace opkit {

OPKIT_INLINE unsigned shared_address(const void* pointer) { return unsigned(__cvta_generic_to_shared(pointer)); }

// A phase ends when all its arrivals and all its expected bytes have come. The next one then starts.
struct MBarrier {
  unsigned long long state;

  // One thread calls this, and a __syncthreads comes before any use.
  OPKIT_INLINE void init(unsigned arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");  // for the copy engine
  }

  OPKIT_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  OPKIT_INLINE void arrive_expecting(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Phases count from 0. Only the parity counts, so `phase` must be the current one or the one before it.
  OPKIT_INLINE void wait(unsigned phase) const {
    unsigned ended;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(ended)
                   : "r"(shared_address(this)), "r"(phase % 2)
                   : "memory");
    } while (!ended);
  }
};

// The barriers of buffers that one thread fills in turn, and others read. Turns count from 0.
template <int Stages> struct Ring {
  MBarrier full[Stages], empty[Stages];

  OPKIT_INLINE static unsigned stage(unsigned turn) { return turn % Stages; }

  // As MBarrier's. `readers` is how many calls of `release` free a buffer.
  OPKIT_INLINE void init(unsigned readers) {
    for (int i = 0; i < Stages; ++i) full[i].init(1), empty[i].init(readers);
  }

  // Waits until the turn's buffer is free. The copies of `bytes` into it then name the barrier that this returns.
  OPKIT_INLINE MBarrier& claim(unsigned turn, unsigned bytes) {
    if (turn >= Stages) empty[stage(turn)].wait(turn / Stages - 1);
    full[stage(turn)].arrive_expecting(bytes);
    return full[stage(turn)];
  }

  OPKIT_INLINE void wait(unsigned turn) const { full[stage(turn)].wait(turn / Stages); }
  OPKIT_INLINE void release(unsigned turn) { empty[stage(turn)].arrive(); }
};

}  // namespace opkit
