// A structure's bins, and the bin of each atom. lattice.py has the same, and the same limits.
#pragma once

#include <opkit/neighbors/cells.cuh>

namespace opkit::neighbors {

constexpr double doubt = 1e-4;  // in cutoffs: more than the fp32 offsets within a bin can err
constexpr double least_volume = 0x1p-30, most_images = 0x1p20, farthest = 0x1p32, most_shift = 0x1p29;
constexpr double most_bins = 0x1p40;  // no atom lies near enough to the far side of a longer axis to see an image
constexpr int most_sweeps = 200;

struct Vector {
  double x[3];

  OPKIT_INLINE Vector operator*(double scale) const { return {x[0] * scale, x[1] * scale, x[2] * scale}; }
  OPKIT_INLINE Vector operator-(const Vector& v) const { return {x[0] - v.x[0], x[1] - v.x[1], x[2] - v.x[2]}; }
  OPKIT_INLINE double dot(const Vector& v) const { return x[0] * v.x[0] + x[1] * v.x[1] + x[2] * v.x[2]; }
  OPKIT_INLINE double square() const { return dot(*this); }
  OPKIT_INLINE Vector cross(const Vector& v) const {
    return {x[1] * v.x[2] - x[2] * v.x[1], x[2] * v.x[0] - x[0] * v.x[2], x[0] * v.x[1] - x[1] * v.x[0]};
  }
};

// One axis of a cell. If it is not periodic, both vectors start as 0.
struct Axis {
  Vector vector;  // in cutoffs
  Vector makeup;  // how many of each given vector it is

  OPKIT_INLINE double multiple_in(const Axis& other) const {
    const double along = vector.dot(other.vector), square = vector.square();
    return 2 * fabs(along) > square && square > 0 ? rint(along / square) : 0;
  }

  // By the best of: a multiple of one other axis, or one of each. Where none helps, the basis is Minkowski's.
  OPKIT_INLINE bool shorten(const Axis& a, const Axis& b) {
    const double trials[6][2] = {{a.multiple_in(*this), 0}, {0, b.multiple_in(*this)}, {1, 1}, {1, -1}, {-1, 1}, {-1, -1}};
    double least = vector.square() * (1 - 1e-9), of_a = 0, of_b = 0;
#pragma unroll
    for (int i = 0; i < 6; ++i) {
      const double square = (vector - a.vector * trials[i][0] - b.vector * trials[i][1]).square();
      if (square < least) least = square, of_a = trials[i][0], of_b = trials[i][1];
    }
    vector = vector - a.vector * of_a - b.vector * of_b, makeup = makeup - a.makeup * of_a - b.makeup * of_b;
    return of_a != 0 || of_b != 0;
  }
};

// The directions that no vector has taken yet, as a projection's rows.
struct FreeSpace {
  Vector rows[3];

  // Gives the squared length of what `v` adds.
  OPKIT_INLINE double take(const Vector& v) {
    const Vector part{rows[0].dot(v), rows[1].dot(v), rows[2].dot(v)};
    const double square = part.square(), per_square = 1 / square;
#pragma unroll
    for (int k = 0; k < 3; ++k) rows[k] = rows[k] - part * (part.x[k] * per_square);
    return square;
  }

  OPKIT_INLINE Vector take_any(double length) {
    const Vector better = rows[1].square() > rows[0].square() ? rows[1] : rows[0];
    const Vector best = rows[2].square() > better.square() ? rows[2] : better;
    return best * (length / sqrt(take(best)));
  }
};

// What the list's formula needs of an atom.
struct alignas(16) Atom {
  Real position[3];
  int wraps[3];  // the cell vectors by which it lies outside the reduced cell
  int structure;
};

// The bins divide a reduced cell, so skew costs nothing. Each is over a cutoff high, unless the cell itself is not.
struct Lattice {
  double cell[3][3];  // as given
  Vector to_bins[3];
  int64 counts[3];  // 0 for an axis that does not wrap around
  int makeup[3][3];
  float edges[3][3];  // of a bin, in cutoffs
  int reach[3];       // the bins on each side that may hold a neighbour
  bool valid;

  // From `cell`. Bit k of `periodic` is that of axis k.
  OPKIT_INLINE void measure(int periodic, double cutoff) {
    constexpr double width = 1 + 2 * doubt;
    const double per_cutoff = 1 / cutoff;
    Axis axes[3] = {};
    double squares[3], volume = 1;
    valid = true;
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      const Vector given = Vector{cell[k][0], cell[k][1], cell[k][2]} * per_cutoff;
      valid &= given.square() < 0x1p600;
      if (periodic >> k & 1) axes[k].vector = given, axes[k].makeup.x[k] = 1;
      squares[k] = axes[k].vector.square();
    }
    for (int sweep = 0; sweep < most_sweeps; ++sweep) {
      bool changed = false;
#pragma unroll
      for (int k = 0; k < 3; ++k) changed |= axes[k].shorten(axes[(k + 1) % 3], axes[(k + 2) % 3]);
      if (!changed) break;
    }
    FreeSpace free{{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}};
#pragma unroll
    for (int k = 0; k < 3; ++k)
      if (periodic >> k & 1) volume *= free.take(axes[k].vector) / squares[k];
#pragma unroll
    for (int k = 0; k < 3; ++k)
      if (!(periodic >> k & 1)) axes[k].vector = free.take_any(width);

    double images = 1, shift = 0;
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      const Vector normal = axes[(k + 1) % 3].vector.cross(axes[(k + 2) % 3].vector);
      const Vector dual = normal * (1 / normal.dot(axes[k].vector));
      const double per_height = sqrt(dual.square()), bins = fmax(floor(1 / (per_height * width)), 1.0);
      const double steps = ceil((1 + doubt) * bins * per_height), per_bin = 1 / bins;
      to_bins[k] = dual * (bins * per_cutoff), reach[k] = steps, images *= 2 * steps + 1;
      counts[k] = periodic >> k & 1 && bins < most_bins ? int64(bins) : 0;
#pragma unroll
      for (int j = 0; j < 3; ++j) {
        edges[k][j] = axes[k].vector.x[j] * per_bin, makeup[k][j] = axes[k].makeup.x[j];
        shift += steps * fabs(axes[k].makeup.x[j]);
      }
    }
    valid &= volume > least_volume * least_volume && images <= most_images && shift < most_shift;
  }

  // Gives a finite atom its bin, its offset and its wraps. False if it lies too far out.
  OPKIT_INLINE bool locate(Atom& atom, double cutoff, Cell& bin, Placed& placed) const {
    const Vector position{atom.position[0], atom.position[1], atom.position[2]};
    double wraps[3] = {};
    bool near = true;
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      // The constant keeps round coordinates off the faces, where the least change reorders the list.
      const double place = position.dot(to_bins[k]) + 0.381966, whole = floor(place), count = counts[k];
      const double turns = count == 0 || (0 <= whole && whole < count) ? 0 : floor(whole / count);
      bin.at[k] = int64(whole - turns * count), near &= fabs(position.x[k]) < farthest * cutoff;
#pragma unroll
      for (int j = 0; j < 3; ++j) placed.offset[j] += float(place - whole) * edges[k][j], wraps[j] += turns * makeup[k][j];
    }
#pragma unroll
    for (int k = 0; k < 3; ++k) atom.wraps[k] = wraps[k], near &= fabs(wraps[k]) < most_shift;
    return near;
  }

  // The steps to the bins within reach are numbered with the first axis fastest, and 0 is no step.
  OPKIT_INLINE int side(int k) const { return 2 * reach[k] + 1; }
  OPKIT_INLINE int last_step() const { return side(0) * side(1) * side(2) / 2; }
  OPKIT_INLINE int number_of(const int (&steps)[3]) const { return steps[0] + side(0) * (steps[1] + side(1) * steps[2]); }
  OPKIT_INLINE void steps_of(int number, int (&steps)[3]) const {
    const unsigned place = number + last_step(), row = place / side(0), layer = row / side(1);
    steps[0] = place - row * side(0) - reach[0], steps[1] = row - layer * side(1) - reach[1], steps[2] = layer - reach[2];
  }

  // Adds an image of the reduced cell to a shift in the given one.
  OPKIT_INLINE void add_image(const int (&image)[3], int (&shift)[3]) const {
#pragma unroll
    for (int k = 0; k < 3; ++k) shift[k] += image[0] * makeup[0][k] + image[1] * makeup[1][k] + image[2] * makeup[2][k];
  }

  // `image` is numbered as a step is.
  OPKIT_INLINE Shifted between(const Atom& first, const Atom& second, int image, int (&shift)[3]) const {
#pragma unroll
    for (int k = 0; k < 3; ++k) shift[k] = first.wraps[k] - second.wraps[k];
    if (image) {
      int steps[3];
      steps_of(image, steps);
      add_image(steps, shift);
    }
    return Shifted(first.position, second.position, shift, [&](int axis, int k) { return cell[axis][k]; });
  }
};

}  // namespace opkit::neighbors
