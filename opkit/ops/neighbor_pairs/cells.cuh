// The cell list. Cells are a little wider than the cutoff, and the occupied ones live in a hash table, so empty space
// costs nothing. Which slot a cell gets depends on a race, but the order of the pairs does not.
#pragma once

#include "geometry.cuh"

namespace neighbors {

// Whole numbers as doubles, which no position overflows.
struct alignas(16) Cell {
  double at[3];
  int64 batch;

  OPKIT_INLINE bool operator==(const Cell& other) const {
    return (at[0] == other.at[0]) & (at[1] == other.at[1]) & (at[2] == other.at[2]) & (batch == other.batch);
  }

  OPKIT_INLINE unsigned hash() const {
    unsigned bits = unsigned(batch) ^ unsigned(batch >> 32);
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      bits = (bits + __double2hiint(at[k]) + __double2loint(at[k]) * 0x2c1b3c6du) * 0x9e3779b1u;
      bits ^= bits >> 15;
    }
    return bits * 0x85ebca6bu;
  }
};

// An atom's offset from its cell's corner, in cutoffs. That is as precise in fp32 wherever the cell lies.
struct alignas(16) Placed {
  float offset[3];
  int atom;
};

struct Grid {
  double counts[3], to_cells[3][3];
  float edges[3][3];          // of a cell, in cutoffs
  float surely_in, maybe_in;  // squared distances between which the exact formula decides
  Space space;
  bool valid;

  OPKIT_INLINE void measure(const Space& given, Real cutoff) {
    const bool periodic = given.periodic;
    space = given, valid = given.is_valid(cutoff);
    double m[3][3], doubt = 1e-3;
#pragma unroll
    for (int i = 0; i < 9; ++i) {
      m[i / 3][i % 3] = periodic ? given.box[i / 3][i % 3] : i % 4 == 0;
      if (periodic) doubt += 0x1p-22 * fabs(m[i / 3][i % 3]) / cutoff;  // an image's rounding grows with the box
    }
    const double x = 1 / m[0][0], y = 1 / m[1][1], z = 1 / m[2][2], width = cutoff * (1 + 2 * doubt);
    const double inverse[3][3] = {
        {x, 0, 0}, {-m[1][0] * x * y, y, 0}, {(m[1][0] * m[2][1] * y - m[2][0]) * x * z, -m[2][1] * y * z, z}};
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      const double height =
          rsqrt(inverse[0][k] * inverse[0][k] + inverse[1][k] * inverse[1][k] + inverse[2][k] * inverse[2][k]);
      counts[k] = periodic ? fmax(floor(height / width), 1.0) : 1 / width;
      const double to_edge = 1 / (counts[k] * cutoff);
#pragma unroll
      for (int j = 0; j < 3; ++j) to_cells[j][k] = inverse[j][k] * counts[k], edges[k][j] = m[k][j] * to_edge;
    }
    surely_in = doubt < 1 ? (1 - doubt) * (1 - doubt) : -1, maybe_in = (1 + doubt) * (1 + doubt);
  }

  // False for an atom that is in no pair.
  OPKIT_INLINE bool locate(const Point& point, AnyView<1> batch, int atom, Cell& cell, Placed& placed) const {
    const double position[3] = {point[0], point[1], point[2]};
    bool finite = valid;
    cell.batch = batch ? batch.load<int64>(atom) : 0, placed = {{}, atom};
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      // Round coordinates are kept off the cells' faces, where the least change would reorder the list.
      const double along =
          0.381966 + position[0] * to_cells[0][k] + position[1] * to_cells[1][k] + position[2] * to_cells[2][k];
      double whole = floor(along);
      finite &= fabs(along) < infinity<double>();
#pragma unroll
      for (int j = 0; j < 3; ++j) placed.offset[j] += float(along - whole) * edges[k][j];
      if (space.periodic && (whole < 0 || whole >= counts[k])) whole = wrapped(fmod(whole, counts[k]), k);
      cell.at[k] = whole == 0 ? 0 : whole;  // -0 would have another hash
    }
    return finite;
  }

  OPKIT_INLINE double wrapped(double whole, int k) const {
    return !space.periodic ? whole : whole < 0 ? whole + counts[k] : whole >= counts[k] ? whole - counts[k] : whole;
  }
};

// Open addressing, at most half full. A slot is owned by the first atom of a cell to arrive.
struct Table {
  int* owners;  // 1 + the atom, or 0
  int* sizes;   // atoms in each slot; after their running sum, where its atoms end
  unsigned slots;

  // Until `stop(slot)`.
  template <class Stop> OPKIT_INLINE unsigned probe(const Cell& cell, Stop stop) const {
    unsigned slot = __umulhi(cell.hash(), slots);
    while (!stop(slot)) slot = slot + 1 == slots ? 0 : slot + 1;
    return slot;
  }

  OPKIT_INLINE int start(unsigned slot) const { return slot ? sizes[slot - 1] : 0; }
};

}  // namespace neighbors
