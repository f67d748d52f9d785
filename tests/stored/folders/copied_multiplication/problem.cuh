// The types of a variant, and how tokens are counted.
//
// A token is a pair (i, j). Each channel of a, b and t is a plane of `side` x `side` tokens, where those past N are
// zeros. Tokens are numbered through these padded planes, one example after another, so each tile of 64 lies in one.
#pragma once

#include <opkit/custom.cuh>

namespace triangle {

using namespace opkit;
using config::Real;
using config::Storage;

// As in precision.py.
using Operand = select_type<variant::narrow, select_type<same_type<Storage, half>, half, bfloat16>, Real>;
using Plane = select_type<variant::narrow, bfloat16, Real>;

constexpr int tile_tokens = 64;

struct Token {
  unsigned example, i, j;
  bool exists;

  template <class T> OPKIT_INLINE T* in(const View<T, 4>& rows) const { return &rows(example, i, j, 0); }
};

struct Tile {
  unsigned example, first;  // token, within the example

  OPKIT_INLINE Tile(int index, int side) {
    const unsigned tiles = side * side / tile_tokens;
    example = index / tiles, first = index % tiles * tile_tokens;
  }

  OPKIT_INLINE Token token(int offset, int tokens, int side) const {
    const unsigned i = (first + offset) / side, j = first + offset - i * side;
    return {example, i, j, i < tokens && j < tokens};
  }

  // Where it starts in the first channel of planes [examples, channels, side, side].
  OPKIT_INLINE int64 in_planes(int channels, int side) const {
    return int64(example) * channels * (side * side) + first;
  }
};

// What turns a value into its normalised form.
struct Moments {
  Real mean, scale;

  OPKIT_INLINE Real operator()(Real value) const { return (value - mean) * scale; }
};

// From the means of the normalised values' gradients, and of their products with those values.
struct NormSlope {
  Real scale, mean, along;

  OPKIT_INLINE Real operator()(Real gradient, Real normed) const { return scale * (gradient - mean - normed * along); }
};

// Of p * gate, where gate is the sigmoid of g.
struct GatedSlopes {
  Real p, g;

  OPKIT_INLINE static GatedSlopes of(Real gradient, Real p, Real gate) {
    return {gradient * gate, gradient * gate * p * (1 - gate)};
  }
};

}  // namespace triangle
