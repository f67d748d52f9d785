// Dropout of the update, with one choice for all places along a token axis. So there are few choices, and the kernel
// that folds the weights draws them: a bit for each channel, in rows of whole words.
#pragma once

#include "problem.cuh"

namespace triangle {

OPKIT_INLINE int kept_pitch(int width) { return (width + 31) / 32; }

// The grid's warps share the words out. `channel(bit)` says whose a row's bit is.
template <class Channel>
OPKIT_INLINE void draw_kept(const int64* key, Real chance, unsigned* kept, int64 rows, int width, Channel channel) {
  if (!kept) return;
  const unsigned pitch = kept_pitch(width), warps = blockDim.x / warp_size;
  for (int64 word = blockIdx.x * warps + threadIdx.x / warp_size; word < rows * pitch; word += gridDim.x * warps) {
    const int64 index = word / pitch * width + channel(word % pitch * 32 + threadIdx.x % warp_size);
    const unsigned bits = __ballot_sync(~0u, uniform<Real>(*key, index) >= chance);
    if (threadIdx.x % warp_size == 0) kept[word] = bits;
  }
}

struct Dropout {
  const unsigned* kept;  // null if all are
  Real scale;
  int by_row;  // whether the choices go with a token's i, or with its j

  // Word `index` of a token's bits.
  template <class Word = unsigned> OPKIT_INLINE unsigned bits(Token token, int tokens, int width, int index) const {
    if (!kept || !token.exists) return ~0u;
    const int64 row = int64(token.example) * tokens + (by_row ? token.i : token.j);
    return reinterpret_cast<const Word*>(kept + row * kept_pitch(width))[index];
  }

  OPKIT_INLINE Real operator()(Real value, unsigned bits, int bit, Real plus = 0) const {
    return bits & 1u << bit ? fma(value, scale, plus) : plus;
  }
};

}  // namespace triangle

#define TRIANGLE_DRAW const opkit::int64 *key, Real chance, unsigned *kept, opkit::int64 kept_rows
#define TRIANGLE_DROPOUT const unsigned *kept, Real scale, int by_row
