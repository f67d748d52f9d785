// The norm of a tile's channels in a warpgroup's registers.
#pragma once

#include <opkit/fragment_products.cuh>

#include "problem.cuh"

namespace triangle::fused {

using namespace opkit::fragments;

template <int Width> struct Normed : Packed<Operand, Width> {
  float scales[2];

  // The values are yet to come.
  OPKIT_INLINE explicit Normed(const float (&known)[2]) : scales{known[0], known[1]} {}

  template <class T> OPKIT_INLINE Normed(const Packed<T, Width>& raw, const Token (&tokens)[2], float eps) {
    if constexpr (Width > 128 && sizeof(T) == 2) {
      // A real loop, in which the tokens change places. ptxas would else widen both at once, and spill them.
      Packed<T, Width> own = raw;
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        scales[0] = half ? scales[1] : 0;
        normalize(own, 0, 1, half ? tokens[1].exists : tokens[0].exists, eps);
        unrolled<Width / 8>([&](int i) {
          auto& [first, second] = own.runs[i / 4];
          first.words[i % 4] = second.words[i % 4], second.words[i % 4] = this->runs[i / 4][1].words[i % 4];
        });
      }
      unrolled<Width / 8>([&](int i) { this->runs[i / 4][0].words[i % 4] = own.runs[i / 4][0].words[i % 4]; });
    } else {
      unrolled<2>([&](int half) { normalize(raw, half, half, tokens[half].exists, eps); });
    }
  }

  template <class T> OPKIT_INLINE void normalize(const Packed<T, Width>& raw, int from, int to, bool exists, float eps) {
    const float mean = mean_of<Width>([&](int run, int k) { return raw(run, from, k); });
    const auto centered = [&](int run, int k) { return raw(run, from, k) - mean; };
    const float variance = mean_of<Width>([&](int run, int k) { return centered(run, k) * centered(run, k); });
    scales[to] = exists ? rsqrtf(variance + eps) : 0;
    unrolled<Width / 32>([&](int run) {
      this->fill(run, to, [&](int k) { return as_operand<Operand>(centered(run, k) * scales[to]); });
    });
  }

  // A value, by another instruction than `operator()`. The compiler would else keep all of them widened in between.
  OPKIT_INLINE float once(int run, int half, int k) const {
    const unsigned pair = this->runs[run][half].words[k / 2];
    if constexpr (same_type<Operand, opkit::half>) return widen_pair<Operand>(__byte_perm(pair, 0, 0x1032), 1 - k % 2);
    return __uint_as_float(__byte_perm(pair, 0, k % 2 ? 0x3244 : 0x1044));
  }

  // The raw values' gradient as a function of (run, half, k), from that of the normalised ones.
  OPKIT_INLINE auto gradient(const Sums<Width>& of_normed) const {
    NormSlope slopes[2];
    unrolled<2>([&](int half) {
      slopes[half] = {scales[half], mean_of<Width>([&](int run, int k) { return of_normed(run, half, k); }),
                      mean_of<Width>([&](int run, int k) { return of_normed(run, half, k) * once(run, half, k); })};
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
