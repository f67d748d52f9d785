// geometry.py's formula. No product is fused with a sum, so every backend keeps the same pairs at the cutoff.
#pragma once

#include <opkit/custom.cuh>

namespace neighbors {

using namespace opkit;
using config::Real;
using config::Storage;

constexpr int threads = 256;

OPKIT_INLINE float product(float a, float b) { return __fmul_rn(a, b); }
OPKIT_INLINE double product(double a, double b) { return __dmul_rn(a, b); }

struct Separation {
  Real delta[3], images[3], distance;
};

// A position that one access loads.
using Point = Pack<Real, 4>;

OPKIT_INLINE Point point_of(View<const Storage, 2> positions, int atom) {
  return {{positions.load(atom, 0), positions.load(atom, 1), positions.load(atom, 2), 0}};
}

struct Space {
  bool periodic;
  Real box[3][3];

  OPKIT_INLINE static Space of(AnyView<2> vectors) {
    Space space{bool(vectors)};
    Fetched entries[9];
#pragma unroll
    for (int i = 0; i < 9; ++i) entries[i] = vectors ? vectors.fetch(i / 3, i % 3) : Fetched::of(0);
#pragma unroll
    for (int i = 0; i < 9; ++i) space.box[i / 3][i % 3] = entries[i].value();
    return space;
  }

  OPKIT_INLINE bool is_valid(Real cutoff) const {
    bool valid = box[0][1] == 0 && box[0][2] == 0 && box[1][2] == 0;
#pragma unroll
    for (int k = 0; k < 3; ++k) valid &= box[k][k] >= 2 * cutoff && box[k][k] < infinity<Real>();
    valid &= box[0][0] >= 2 * fabs(box[1][0]) && box[0][0] >= 2 * fabs(box[2][0]) && box[1][1] >= 2 * fabs(box[2][1]);
    return valid || !periodic;
  }

  OPKIT_INLINE Separation between(const Point& first, const Point& second) const {
    Separation s;
#pragma unroll
    for (int k = 0; k < 3; ++k) s.delta[k] = first[k] - second[k], s.images[k] = 0;
#pragma unroll
    for (int axis = 2; axis >= 0; --axis) {
      // Most pairs do not cross the boundary, and are spared the division.
      if (!periodic || 2 * fabs(s.delta[axis]) <= box[axis][axis]) continue;
      s.images[axis] = rint(s.delta[axis] / box[axis][axis]);
#pragma unroll
      for (int k = 0; k <= axis; ++k) s.delta[k] -= product(s.images[axis], box[axis][k]);
    }
    const auto square = [&](int k) { return product(s.delta[k], s.delta[k]); };
    s.distance = sqrt(square(0) + square(1) + square(2));
    return s;
  }
};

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

}  // namespace neighbors
