// How a warpgroup of fused.cuh walks over its tiles, and finds their tokens in x, the mask and the planes.
#pragma once

#include "fragments.cuh"

namespace triangle::fused {

constexpr int width = variant::width, hidden = variant::hidden;

// A tile, and the first of a lane's two tokens in it.
struct Place {
  int tile;
  unsigned example, i, j;
};

// Four lanes share two tokens. For what is needed once a token, two of them take each.
OPKIT_INLINE int fetching_half() { return threadIdx.x / 2 % 2; }

// The tiles `first` to `end`. The grid's y shares them out, and its x the slices of the weights.
struct Tiles {
  int first, end, tokens, side;
  Place step;

  OPKIT_INLINE Tiles(int first, int end, int tokens, int side)
      : first(first), end(end), tokens(tokens), side(side), step(at(gridDim.y * (blockDim.x / group_size), 0)) {}

  OPKIT_INLINE Place at(int tile, int offset) const {
    const Token token = Tile(tile, side).token(offset, tokens, side);
    return {tile, token.example, token.i, token.j};
  }

  OPKIT_INLINE Place own() const { return at(first + blockIdx.y + gridDim.y * (warp_index() / 4), lane_token(0)); }
  OPKIT_INLINE bool has(Place place) const { return place.tile < end; }

  // By carries, since dividing for each tile would be a tenth of the input kernel's instructions.
  OPKIT_INLINE Place after(Place from) const {
    Place to{from.tile + step.tile, from.example + step.example, from.i + step.i, from.j + step.j};
    if (to.j >= side) to.j -= side, ++to.i;
    if (to.i >= side) to.i -= side, ++to.example;
    return to;
  }

  OPKIT_INLINE Token token(Place place, int half) const {
    place.j += 8 * half;
    if (place.j >= side) place.j -= side, ++place.i;
    return {place.example, place.i, place.j, has(place) && place.i < tokens && place.j < tokens};
  }

  template <class T> OPKIT_INLINE T* in_planes(T* planes, Place place) const {
    return planes + int64(place.example * hidden) * unsigned(side * side) + (place.i * side + place.j - lane_token(0));
  }

  // The scratch row of a lane's token.
  template <class T> OPKIT_INLINE static T* row(T* scratch, int pitch, int tile, int half) {
    return scratch + (int64(tile) * tile_tokens + lane_token(half)) * pitch;
  }

  template <class T> OPKIT_INLINE static void prefetch_row(const T* row) {
    constexpr int line = 64 / sizeof(T);  // DRAM is read in pairs of sectors
    unrolled<width / line / 2>([&](int i) { prefetch(row + (2 * i + threadIdx.x % 2) * line); });
  }

  OPKIT_INLINE void prefetch_rows(const View<const Storage, 4>& rows, Place place) const {
    const Token own = token(place, fetching_half());
    if (own.exists) prefetch_row(own.in(rows));
  }
};

// A lane's two tokens. Each kernel loads their x as soon as the tile before has registers to spare.
struct Tokens {
  Token of[2];

  OPKIT_INLINE Tokens(const Tiles& tiles, Place place) : of{tiles.token(place, 0), tiles.token(place, 1)} {}

  OPKIT_INLINE Packed<Storage, width> load(const View<const Storage, 4>& rows) const {
    Packed<Storage, width> values;
    unrolled<2>([&](int half) { values.load(half, of[half].in(rows), of[half].exists); });
    return values;
  }

  template <int Width>
  OPKIT_INLINE void store(const Packed<Storage, Width>& values, const View<Storage, 4>& rows, int from = 0) const {
    unrolled<2>([&](int half) {
      if (of[half].exists) values.store(half, of[half].in(rows) + from);
    });
  }
};

// The mask of a lane's two tokens, on its way from memory. Bits of 0 are the value 0 in every dtype.
struct Mask {
  unsigned long long bits;

  OPKIT_INLINE Mask(const Tiles& tiles, Place place, const AnyView<3>& mask) {
    const Token own = tiles.token(place, fetching_half());
    bits = own.exists && mask ? mask.fetch(own.example, own.i, own.j).bits : own.exists;
  }

  OPKIT_INLINE Pack<float, 2> times(float factor, const AnyView<3>& mask) const {
    const float own = factor * Fetched{bits, mask ? mask.dtype : DType::boolean}.value();
    return {__shfl_sync(~0u, own, 0, 4), __shfl_sync(~0u, own, 2, 4)};
  }
};

}  // namespace triangle::fused
