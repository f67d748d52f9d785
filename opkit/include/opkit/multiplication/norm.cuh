// The norm of a tile's channels in a warpgroup's registers.
#pragma once

#include "problem.cuh"
#include "products.cuh"

namespace triangle::fused {

template <int Width> struct Normed : Packed<Operand, Width> {
  float scales[2];

  template <class T> OPKIT_INLINE Normed(const Packed<T, Width>& raw, const Token (&tokens)[2], float eps) {
    unrolled<2>([&](int half) {
      const float mean = mean_of<Width>([&](int run, int k) { return raw(run, half, k); });
      const auto centered = [&](int run, int k) { return raw(run, half, k) - mean; };
      const float variance = mean_of<Width>([&](int run, int k) { return centered(run, k) * centered(run, k); });
      scales[half] = tokens[half].exists ? rsqrtf(variance + eps) : 0;
      unrolled<Width / 32>([&](int run) {
        this->fill(run, half, [&](int k) { return as_operand<Operand>(centered(run, k) * scales[half]); });
      });
    });
  }

  // The raw values' gradient as a function of (run, half, k), from that of the normalised ones.
  OPKIT_INLINE auto gradient(const Sums<Width>& of_normed) const {
    NormSlope slopes[2];
    unrolled<2>([&](int half) {
      slopes[half] = {scales[half], mean_of<Width>([&](int run, int k) { return of_normed(run, half, k); }),
                      mean_of<Width>([&](int run, int k) { return of_normed(run, half, k) * (*this)(run, half, k); })};
    });
    return [&, slopes](int run, int half, int k) {
      return slopes[half](of_normed(run, half, k), (*this)(run, half, k));
    };
  }

  // With 32 more channels, of which the first is 1: a product with them also sums the gradient of a bias.
  OPKIT_INLINE void store_with_one(int half, Operand* row) const {
    Packed<Operand, 32> one;
    one.fill(0, half, [](int k) { return lane_channel() + k == 0; });
    this->store(half, row), one.store(half, row + Width);
  }
};

}  // namespace triangle::fused
