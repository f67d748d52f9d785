// geometry.py's formula. No product is fused with a sum, so every backend keeps the same pairs at the cutoff.
#pragma once

#include <opkit/custom.cuh>

namespace neighbors {

using namespace opkit;
using config::Real;
using config::Storage;

OPKIT_INLINE float product(float a, float b) { return __fmul_rn(a, b); }
OPKIT_INLINE double product(double a, double b) { return __dmul_rn(a, b); }

struct Separation {
  Real delta[3], images[3], distance;
};

struct System {
  View<const Storage, 2> positions;
  bool periodic;
  Real box[3][3];

  OPKIT_INLINE System(View<const Storage, 2> positions, AnyView<2> vectors) : positions(positions), periodic(vectors) {
    Fetched entries[9];
#pragma unroll
    for (int i = 0; i < 9; ++i) entries[i] = periodic ? vectors.fetch(i / 3, i % 3) : Fetched::of(0);
#pragma unroll
    for (int i = 0; i < 9; ++i) box[i / 3][i % 3] = entries[i].value();
  }

  // From the box that an earlier kernel stored.
  OPKIT_INLINE System(View<const Storage, 2> positions, bool periodic, const Real (&vectors)[3][3])
      : positions(positions), periodic(periodic) {
#pragma unroll
    for (int i = 0; i < 9; ++i) box[i / 3][i % 3] = vectors[i / 3][i % 3];
  }

  OPKIT_INLINE bool is_valid(Real cutoff) const {
    bool valid = box[0][1] == 0 && box[0][2] == 0 && box[1][2] == 0;
#pragma unroll
    for (int k = 0; k < 3; ++k) valid &= box[k][k] >= 2 * cutoff && box[k][k] < infinity<Real>();
    valid &= box[0][0] >= 2 * fabs(box[1][0]) && box[0][0] >= 2 * fabs(box[2][0]) && box[1][1] >= 2 * fabs(box[2][1]);
    return valid || !periodic;
  }

  OPKIT_INLINE Separation between(int first, int second) const {
    Separation s;
#pragma unroll
    for (int k = 0; k < 3; ++k) s.delta[k] = positions.load(first, k) - positions.load(second, k), s.images[k] = 0;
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

  // A warp writes the `count` slots from `start` on, one a lane. Deltas change lanes, so that stores are whole lines.
  OPKIT_INLINE void write(int64 start, int count, int first, const Separation& s) const {
    __shared__ Real staged[8][3 * warp_size];
    Real* const own = staged[threadIdx.x / warp_size];
    const int lane = threadIdx.x % warp_size;
    if (lane < count) neighbors[start + lane] = first, distances[start + lane] = narrow<Storage>(s.distance);
#pragma unroll
    for (int k = 0; k < 3; ++k) own[3 * lane + k] = s.delta[k];
    __syncwarp();
#pragma unroll
    for (int i = lane; i < 3 * warp_size; i += warp_size)
      if (i < 3 * count) deltas[3 * start + i] = narrow<Storage>(own[i]);
    __syncwarp();
  }

  OPKIT_INLINE static Separation padding() {
    const Real none = not_a_number<Real>();
    return {{none, none, none}, {}, none};
  }
};

}  // namespace neighbors
