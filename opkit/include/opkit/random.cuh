// Random numbers by their index in a tensor, the same as cpu_kernel.py gets. They come from Philox4x32-10.
#pragma once

#include <opkit/numerics.cuh>

namespace opkit {

OPKIT_INLINE uint4 philox(int64 key, int64 counter) {
  unsigned low = unsigned(key), high = unsigned(key >> 32);
  uint4 words = {unsigned(counter), unsigned(counter >> 32), 0, 0};
#pragma unroll
  for (int round = 0; round < 10; ++round, low += 0x9E3779B9u, high += 0xBB67AE85u) {
    const unsigned long long first = 0xD2511F53ull * words.x, second = 0xCD9E8D57ull * words.z;
    words = {unsigned(second >> 32) ^ words.y ^ low, unsigned(second), unsigned(first >> 32) ^ words.w ^ high,
             unsigned(first)};
  }
  return words;
}

// The numbers at the indices 4 * group to 4 * group + 3, which cost as much as one of them.
template <class T> struct Four {
  T of[4];

  // Selects, since an index that is not a constant would move the registers to memory.
  OPKIT_INLINE T operator[](int i) const { return i & 2 ? (i & 1 ? of[3] : of[2]) : (i & 1 ? of[1] : of[0]); }
};

template <class T> OPKIT_INLINE Four<T> four_uniform(int64 key, int64 group) {
  const uint4 words = philox(key, group);
  const auto share = [](unsigned word) { return T(word >> 8) * T(0x1p-24); };
  return {{share(words.x), share(words.y), share(words.z), share(words.w)}};
}

template <class T> OPKIT_INLINE Four<T> four_normal(int64 key, int64 group) {
  Four<T> values = four_uniform<T>(key, group);
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    const T radius = sqrt(-2 * log(1 - values.of[i])), half_turns = 2 * values.of[i + 1];
    values.of[i] = radius * cospi(half_turns);
    values.of[i + 1] = radius * sinpi(half_turns);
  }
  return values;
}

template <class T> OPKIT_INLINE T uniform(int64 key, int64 index) { return four_uniform<T>(key, index >> 2)[index & 3]; }
template <class T> OPKIT_INLINE T normal(int64 key, int64 index) { return four_normal<T>(key, index >> 2)[index & 3]; }

}  // namespace opkit
