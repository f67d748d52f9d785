// The separation of a pair, as in kernels/neighbors/formulas.py. No product is fused with a sum, so every backend keeps
// the same pairs at the cutoff.
#pragma once

#include <opkit/custom.cuh>

namespace opkit::neighbors {

using config::Real;
using config::Storage;

constexpr int threads = 256;

OPKIT_INLINE int64 thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }
OPKIT_INLINE int64 thread_count() { return int64(gridDim.x) * blockDim.x; }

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

// A reduced box, in which a pair is that of the nearest image.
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

// From the first atom to an image of the second, in fp64. `vector(axis, k)` reads the cell, which most pairs are spared.
struct Shifted {
  double delta[3], distance;

  template <class Vector>
  OPKIT_INLINE Shifted(const Real* first, const Real* second, const int (&shift)[3], Vector vector) {
#pragma unroll
    for (int k = 0; k < 3; ++k) delta[k] = double(second[k]) - double(first[k]);
    if (shift[0] | shift[1] | shift[2]) {
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        const auto term = [&](int axis) { return product(double(shift[axis]), double(vector(axis, k))); };
        delta[k] += term(0) + term(1) + term(2);
      }
    }
    distance = sqrt(product(delta[0], delta[0]) + product(delta[1], delta[1]) + product(delta[2], delta[2]));
  }
};

}  // namespace opkit::neighbors
