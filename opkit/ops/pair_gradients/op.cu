#include <opkit/neighbors/runs.cuh>

using namespace opkit;
using namespace opkit::neighbors;

// Its delta is `sign` times the second atom's position less the first's, plus `shift` times the cell.
struct Pair {
  int first = -1, second, structure;
  Real sign, shift[3], delta[3], distance;
};

// With `shifts` the list is neighbor_list's, and else it is neighbor_pairs's, in `space`.
struct List {
  AnyView<2> pairs;
  View<const int, 2> shifts;
  View<const Real, 2> positions;
  View<const Real, 3> cell;
  AnyView<1> batch;
  int64 room;
  int atoms, cells;
  Space space;

  // `first` is -1 for padding.
  OPKIT_INLINE Pair at(int64 slot) const {
    if (slot >= room) return {};
    const int64 first = pairs.load<int64>(0, slot), second = pairs.load<int64>(1, slot);
    if (first < 0 || first >= atoms || second < 0 || second >= atoms) return {};
    const int64 structure = batch ? batch.load<int64>(first) : 0;
    if (batch && (structure < 0 || structure >= cells)) return {};
    const Point from = point_of(positions, first), to = point_of(positions, second);
    Pair pair{int(first), int(second), int(structure), Real(shifts ? 1 : -1)};
    if (shifts) {
      const int shift[3] = {cells ? shifts(slot, 0) : 0, cells ? shifts(slot, 1) : 0, cells ? shifts(slot, 2) : 0};
      const Shifted s(from.words, to.words, shift, [&](int axis, int k) { return cell(structure, axis, k); });
#pragma unroll
      for (int k = 0; k < 3; ++k) pair.shift[k] = shift[k], pair.delta[k] = s.delta[k];
      pair.distance = s.distance;
    } else {
      const Separation s = space.between(from, to);
#pragma unroll
      for (int k = 0; k < 3; ++k) pair.shift[k] = -s.images[k], pair.delta[k] = s.delta[k];
      pair.distance = s.distance;
    }
    return pair;
  }
};

// Where the gradients of the deltas go. Each may be null.
struct Sums {
  Real* of_atoms;    // [atoms, 3], added to
  Real* of_cells;    // [cells, 3, 3], added to
  Real* cell_parts;  // [blocks, 3, 3], for a single cell, at which atomics would take their turns
  Real* forces;      // [room, 3]: each pair's own, to be summed in a fixed order

  // `work(slot, pair, force)` is called for padding too, and then leaves the force 0.
  template <class Work> OPKIT_INLINE void add_all(const List& list, Work work) const {
    Real of_cell[3][3] = {};
    for (int64 slot = thread_index(); slot - threadIdx.x % warp_size < list.room; slot += thread_count()) {
      const Pair pair = list.at(slot);
      Real force[3] = {}, moment[9];
      if (slot < list.room) work(slot, pair, force);
#pragma unroll
      for (int i = 0; i < 9; ++i) moment[i] = pair.shift[i / 3] * force[i % 3], of_cell[i / 3][i % 3] += moment[i];
      if (of_cells && __any_sync(~0u, pair.shift[0] != 0 || pair.shift[1] != 0 || pair.shift[2] != 0))
        add_by_runs(of_cells, pair.first < 0 ? -1 : pair.structure, moment);
      const bool moves = pair.first >= 0 && pair.first != pair.second;  // an atom's own image moves with it
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        if (forces && slot < list.room) forces[3 * slot + k] = force[k];
        if (of_atoms && moves) atomicAdd(of_atoms + 3 * int64(pair.second) + k, pair.sign * force[k]);
        force[k] = moves ? -pair.sign * force[k] : 0;
      }
      if (of_atoms) add_by_runs(of_atoms, pair.first, force);
    }
    if (cell_parts) store_block_sums(cell_parts, of_cell);
  }
};

OPKIT_KERNEL(pair_gradients_forward, threads)
(AnyView<2> pairs, View<const int, 2> shifts, View<const Real, 2> positions, View<const Real, 3> cell, AnyView<1> batch,
 AnyView<2> box, int64 room, int atoms, int cells, Real* of_atoms, Real* of_cells, Real* cell_parts, Real* forces,
 View<const Real, 1> by_distances, View<const Real, 2> by_deltas) {
  const List list{pairs, shifts, positions, cell, batch, room, atoms, cells, Space::of(box)};
  Sums{of_atoms, of_cells, cell_parts, forces}.add_all(list, [&](int64 slot, const Pair& pair, Real(&force)[3]) {
    if (pair.first < 0) return;
    const Real slope = pair.distance == 0 ? 0 : by_distances(slot) / pair.distance;
#pragma unroll
    for (int k = 0; k < 3; ++k) force[k] = by_deltas(slot, k) + slope * pair.delta[k];
  });
}

// The incoming gradients are a motion of the atoms and a strain of the cells. `change` is what they do to a delta.
OPKIT_KERNEL(pair_gradients_backward, threads)
(AnyView<2> pairs, View<const int, 2> shifts, View<const Real, 2> positions, View<const Real, 3> cell, AnyView<1> batch,
 AnyView<2> box, int64 room, int atoms, int cells, Real* of_atoms, Real* of_cells, Real* cell_parts, Real* forces,
 View<const Real, 1> by_distances, View<const Real, 2> motion, View<const Real, 3> strain,
 View<Real, 2> grad_by_deltas, View<Real, 1> grad_by_distances) {
  const List list{pairs, shifts, positions, cell, batch, room, atoms, cells, Space::of(box)};
  Sums{of_atoms, of_cells, cell_parts, forces}.add_all(list, [&](int64 slot, const Pair& pair, Real(&force)[3]) {
    Real change[3] = {}, stretch = 0;
    if (pair.first >= 0) {
      const Real per_length = pair.distance == 0 ? 0 : 1 / pair.distance;
      const Real slope = pair.distance == 0 ? 0 : by_distances(slot) * per_length;
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        change[k] = pair.sign * (motion(pair.second, k) - motion(pair.first, k));
#pragma unroll
        for (int axis = 0; axis < 3; ++axis)
          if (pair.shift[axis] != 0) change[k] += pair.shift[axis] * strain(pair.structure, axis, k);
        stretch += change[k] * (pair.delta[k] * per_length);
      }
#pragma unroll
      for (int k = 0; k < 3; ++k) force[k] = slope * (change[k] - stretch * (pair.delta[k] * per_length));
    }
    if (grad_by_distances) grad_by_distances(slot) = stretch;
#pragma unroll
    for (int k = 0; k < 3; ++k)
      if (grad_by_deltas) grad_by_deltas(slot, k) = change[k];
  });
}
