// Writes the results.
#pragma once

#include <opkit/neighbors/geometry.cuh>

namespace opkit::neighbors {

// The three lists, which are contiguous.
struct Pairs {
  int* neighbors;
  Storage *deltas, *distances;
  int64 room;

  // Marked to leave L2 first, so that the atoms stay in it.
  template <class T> OPKIT_INLINE static void stream(T* address, T value) {
    if constexpr (sizeof(T) == 2)
      __stcs(&address->bits, value.bits);
    else
      __stcs(address, value);
  }

  // A warp's lanes have the 32 slots from `start` on, and write those in [begin, end). Deltas change lanes, so that
  // stores are whole lines.
  OPKIT_INLINE void write(unsigned start, unsigned begin, unsigned end, int first, int second,
                          const Separation& s) const {
    __shared__ Real staged[threads / warp_size][3 * warp_size];
    Real* const own = staged[threadIdx.x / warp_size];
    const int lane = threadIdx.x % warp_size, low = max(start, begin) - start,
              high = min(end - start, unsigned(warp_size));
    if (low <= lane && lane < high) {
      stream(neighbors + start + lane, first), stream(neighbors + room + start + lane, second);
      stream(distances + start + lane, narrow<Storage>(s.distance));
    }
#pragma unroll
    for (int k = 0; k < 3; ++k) own[3 * lane + k] = s.delta[k];
    __syncwarp();
    Storage* const row = deltas + 3 * int64(start) + lane;
#pragma unroll
    for (int i = 0; i < 3 * warp_size; i += warp_size)
      if (3 * low <= i + lane && i + lane < 3 * high) stream(row + i, narrow<Storage>(own[i + lane]));
    __syncwarp();
  }

  OPKIT_INLINE static Separation padding() {
    const Real none = not_a_number<Real>();
    return {{none, none, none}, {}, none};
  }
};

}  // namespace opkit::neighbors
