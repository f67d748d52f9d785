// The cell of each atom. Cells are a little wider than the cutoff.
#pragma once

#include <opkit/neighbors/cells.cuh>

namespace opkit::neighbors {

// An axis with more cells than this, or with no box, wraps around here. No atom's cell lies that far from the origin.
constexpr int64 most_cells = int64(1) << 62;
// From this many cutoffs on, a coordinate is over a cutoff from every other number.
constexpr double isolated = 0x1p54;

// cells.py has the same cells.
struct Grid {
  int64 counts[3];
  double to_cells[3][3];
  double isolated_from, strays_from;  // a stray lies so far out that the formula's rounding exceeds the doubt
  float edges[3][3];                  // of a cell, in cutoffs
  float surely_in, maybe_in;          // squared distances between which the exact formula decides
  unsigned visited;                   // a bit for each of the 27 cells around, with x as the fastest axis
  Space space;
  bool valid;
  bool blind;  // fp32 offsets cannot judge a pair, so all are 0 and the formula judges every candidate

  OPKIT_INLINE void measure(const Space& given, Real cutoff) {
    constexpr bool single = sizeof(Real) == 4;
    // The formula's squares underflow and overflow beyond these lengths.
    constexpr double shortest = single ? 0x1p-62 : 0x1p-510, longest = single ? 0x1p62 : 0x1p510;
    constexpr double rounding = single ? 0x1p-22 : 0x1p-49;
    const bool periodic = given.periodic;
    const double unit = fmax(double(cutoff), shortest), per_unit = 1 / unit;
    space = given, valid = given.is_valid(cutoff);
    double m[3][3], doubt = 1e-3;
#pragma unroll
    for (int i = 0; i < 9; ++i) {
      m[i / 3][i % 3] = periodic ? given.box[i / 3][i % 3] : i % 4 == 0;
      if (periodic) doubt += rounding * fabs(m[i / 3][i % 3]) * per_unit;  // an image's rounding grows with the box
    }
    doubt = fmin(doubt, 0.125);  // or a huge box would have huge cells
    isolated_from = isolated * unit, strays_from = periodic ? doubt / rounding * unit : isolated_from;
    // The box's inverse, with each column scaled to a diagonal of 1 so that no side's length overflows it.
    const double b_x = m[1][0] / m[1][1], width = unit * (1 + 2 * doubt);
    const double normals[3][3] = {{1, 0, 0}, {-b_x, 1, 0}, {(b_x * m[2][1] - m[2][0]) / m[2][2], -m[2][1] / m[2][2], 1}};
    bool usable = shortest <= cutoff && cutoff <= longest;
    double steps[3];  // a cell's length along each axis
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      const double least =
          width * sqrt(normals[0][k] * normals[0][k] + normals[1][k] * normals[1][k] + normals[2][k] * normals[2][k]);
      const double count = periodic ? fmin(fmax(floor(m[k][k] / least), 1.0), double(most_cells)) : most_cells;
      counts[k] = int64(count), steps[k] = count < most_cells ? m[k][k] / count : least;
      const double to_edge = steps[k] / m[k][k] * per_unit;
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        edges[k][j] = m[k][j] * to_edge;
        usable &= fabs(edges[k][j]) < 512;  // a steep tilt makes cells too long for fp32
      }
    }
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      const double per_step = 1 / steps[k];
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        to_cells[j][k] = usable || counts[k] > 1 ? normals[j][k] * per_step : 0;
        if (!usable) edges[k][j] = 0;
      }
    }
    // With under 3 cells on an axis, two steps lead to the same cell, and only offsets can tell the images apart.
    constexpr unsigned backwards[3] = {0111111111, 0007007007, 0000000777};
    visited = 0777777777;
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      if (!usable && counts[k] < 3) visited &= ~backwards[k];
      if (!usable && counts[k] < 2) visited &= ~(backwards[k] << (k == 0 ? 2 : k == 1 ? 6 : 18));
    }
    blind = !usable, surely_in = usable ? (1 - doubt) * (1 - doubt) : -1, maybe_in = (1 + doubt) * (1 + doubt);
  }

  // False for an atom that is in no pair.
  OPKIT_INLINE bool locate(const Point& point, AnyView<1> batch, int atom, Cell& cell, Placed& placed) const {
    double position[3] = {point[0], point[1], point[2]};
    if (!valid) return false;
    cell.batch = batch ? batch.load<int64>(atom) : 0, placed = {{}, atom};
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      if (fabs(position[k]) < isolated_from) continue;
      if (!(fabs(position[k]) < infinity<double>())) return false;
      const unsigned long long bits = cell.batch ^ __double_as_longlong(position[k]);
      cell.batch = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15ull + k, position[k] = 0;
    }
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      // Each product's whole part is set aside, so the fraction is as precise wherever the atom lies.
      int64 whole = 0;
      double fraction = 0.381966;  // keeps round coordinates off the faces, where the least change reorders the list
#pragma unroll
      for (int j = k; j < 3; ++j) {
        const int64 part = int64(position[j] * to_cells[j][k]);
        whole += part, fraction += fma(position[j], to_cells[j][k], -double(part));
      }
      const double carry = floor(fraction);
#pragma unroll
      for (int j = 0; j < 3; ++j) placed.offset[j] += float(fraction - carry) * edges[k][j];
      whole = wrapped(whole + int64(carry), k);
      cell.at[k] = whole < 0 || whole >= counts[k] ? wrapped(whole % counts[k], k) : whole;
    }
    return true;
  }

  OPKIT_INLINE bool is_stray(const Point& point) const {
    return fabs(point[0]) + fabs(point[1]) + fabs(point[2]) >= strays_from;
  }

  OPKIT_INLINE int64 wrapped(int64 whole, int k) const {
    return whole < 0 ? whole + counts[k] : whole >= counts[k] ? whole - counts[k] : whole;
  }
};

}  // namespace opkit::neighbors
