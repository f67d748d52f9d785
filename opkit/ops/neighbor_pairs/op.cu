#include "cells.cuh"

using namespace neighbors;

constexpr int threads = 256;
constexpr unsigned no_slot = ~0u;
static_assert(sizeof(Grid) <= 256, "GRID_BYTES in cuda_kernel.py");

OPKIT_INLINE int64 thread_index() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// Finds each atom's slot, and gives it some rank among that slot's atoms.
OPKIT_KERNEL(neighbor_pairs_insert)
(View<const Storage, 2> positions, AnyView<2> box, AnyView<1> batch, Real cutoff, int atoms, int* owners, int* sizes,
 int64 slots, Grid* stored_grid, Cell* cells, Placed* placed, uint2* homes) {
  __shared__ Grid grid;
  if (threadIdx.x == 0) {
    grid.measure(System(positions, box), cutoff);
    if (blockIdx.x == 0) *stored_grid = grid;
  }
  __syncthreads();
  const int64 atom = thread_index();
  if (atom >= atoms) return;
  Cell cell;
  Placed own;
  if (!grid.locate(positions, batch, atom, cell, own)) {
    homes[atom] = {no_slot, 0};
    return;
  }
  cells[atom] = cell, placed[atom] = own;
  const unsigned slot = Table{owners, sizes, unsigned(slots)}.probe(cell, [&](unsigned slot) {
    const int owner = atomicCAS(owners + slot, 0, int(atom) + 1);
    Cell owned;  // worked out again, as the owner may not have stored it yet
    return !owner || (grid.locate(positions, batch, owner - 1, owned, own), owned == cell);
  });
  homes[atom] = {slot, unsigned(atomicAdd(sizes + slot, 1))};
}

OPKIT_KERNEL(neighbor_pairs_group)(const uint2* homes, const int* ends, int atoms, int* grouped) {
  const int64 atom = thread_index();
  if (atom < atoms && homes[atom].x != no_slot) grouped[ends[homes[atom].x] - 1 - homes[atom].y] = atom;
}

// Puts each cell's atoms in the order of their indices.
OPKIT_KERNEL(neighbor_pairs_sort)
(const uint2* homes, int* ends, const int* grouped, const Placed* placed, int atoms, int parts, Placed* sorted,
 int64* found) {
  const int64 atom = thread_index();
  if (atom >= atoms) return;
  const unsigned slot = homes[atom].x;
  if (slot == no_slot) {
    for (int part = 0; part < parts; ++part) found[atom * parts + part] = 0;
    return;
  }
  const int start = Table{nullptr, ends}.start(slot), end = ends[slot];
  int place = start;
  for (int other = start; other < end; ++other) place += grouped[other] < atom;
  sorted[place] = placed[atom];
}

// The grid's y splits the 27 cells into parts. Without `seconds` this counts each atom's and part's pairs into `found`.
// With it, `found` holds their running sums, and this lists the second atoms.
OPKIT_KERNEL(neighbor_pairs_search, 128)
(View<const Storage, 2> positions, Real cutoff, const Grid* __restrict__ grid, int* owners, int* ends, int64 slots,
 const Cell* cells, const Placed* sorted, int64* found, int* seconds, int64 room) {
  if (thread_index() >= ends[slots - 1]) return;
  const Search search{*grid, {owners, ends, unsigned(slots)}, cells, sorted, positions, cutoff};
  const Placed own = sorted[thread_index()];
  const int64 part = int64(own.atom) * gridDim.y + blockIdx.y;
  int64 start = 0;
  int free = 0, count = 0;
  if (seconds) {
    start = part ? found[part - 1] : 0;
    if (min(found[part], room) <= start) return;
    free = min(found[part], room) - start;
  }
  const int cells_each = 27 / gridDim.y;
  search.each_neighbor(own, blockIdx.y * cells_each, cells_each, [&](int second) {
    if (count < free) seconds[start + count] = second;
    ++count;
  });
  if (!seconds) found[part] = count;
}

// A warp completes one atom's pairs. Then all pad the rest.
OPKIT_KERNEL(neighbor_pairs_measure, threads)
(View<const Storage, 2> positions, const Grid* __restrict__ grid, const int64* found, int atoms, int parts,
 int* indices, Storage* deltas, Storage* distances, int64 room, int* count) {
  const Pairs pairs{indices, deltas, distances, room};
  const System system(positions, grid->periodic, grid->box);
  const int64 total = atoms ? found[int64(atoms) * parts - 1] : 0, warps = int64(gridDim.x) * (threads / warp_size);
  const int lane = threadIdx.x % warp_size;
  if (thread_index() == 0) *count = grid->valid ? min(total, int64(0x7fffffff)) : -1;
  for (int64 atom = thread_index() / warp_size; atom < atoms; atom += warps) {
    const int64 end = min(found[(atom + 1) * parts - 1], room);
    for (int64 start = atom ? found[atom * parts - 1] : 0; start < end; start += warp_size) {
      const int second = start + lane < end ? indices[room + start + lane] : atom;
      pairs.write(start, min(end - start, int64(warp_size)), atom, system.between(atom, second));
    }
  }
  for (int64 start = total + thread_index() - lane; start < room; start += warps * warp_size) {
    pairs.write(start, min(room - start, int64(warp_size)), -1, Pairs::padding());
    if (start + lane < room) indices[room + start + lane] = -1;
  }
}

// Pair (i, j) has the slot i (i - 1) / 2 + j. `count` starts at 0.
OPKIT_KERNEL(neighbor_pairs_every, threads)
(View<const Storage, 2> positions, AnyView<2> box, AnyView<1> batch, Real cutoff, int* indices, Storage* deltas,
 Storage* distances, int64 room, int* count) {
  const Pairs pairs{indices, deltas, distances, room};
  const System system(positions, box);
  const bool valid = system.is_valid(cutoff);
  const int lane = threadIdx.x % warp_size;
  int found = 0;
  for (int64 start = thread_index() - lane; start < room; start += int64(gridDim.x) * threads) {
    const int64 slot = min(start + lane, room - 1);
    int64 first = 0.5f + sqrtf(0.25f + 2.f * slot);  // within 1
    first += (first * (first + 1) / 2 <= slot) - (first * (first - 1) / 2 > slot);
    const int second = slot - first * (first - 1) / 2;
    const Separation s = system.between(first, second);
    const bool kept =
        valid && s.distance <= cutoff && (!batch || batch.load<int64>(first) == batch.load<int64>(second));
    pairs.write(start, min(room - start, int64(warp_size)), kept ? first : -1, kept ? s : Pairs::padding());
    if (start + lane < room) indices[room + slot] = kept ? second : -1, found += kept;
  }
  found = block_sum(found);
  if (threadIdx.x == 0) atomicAdd(count, valid ? found : -(blockIdx.x == 0));
}

// Each pair's force is added to `totals` [atoms, 3], or else stored in `forces` [room, 3]. Each block stores its part
// of the box's gradient.
OPKIT_KERNEL(neighbor_pairs_backward, threads)
(View<const Storage, 2> positions, AnyView<2> box, View<const int, 2> indices, View<const Storage, 2> grad_deltas,
 View<const Storage, 1> grad_distances, int64 room, Real* totals, Real* forces, Real* box_parts) {
  const System system(positions, box);
  const int lane = threadIdx.x % warp_size;
  Real of_box[3][3] = {};
  for (int64 slot = thread_index(); slot - lane < room; slot += int64(gridDim.x) * threads) {
    const int first = slot < room ? indices(0, slot) : -1;
    Real force[3] = {};
    if (first >= 0) {
      const int second = indices(1, slot);
      const Separation s = system.between(first, second);
      const Real slope = s.distance == 0 ? 0 : grad_distances.load(slot) / s.distance;
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        force[k] = grad_deltas.load(slot, k) + slope * s.delta[k];
        if (totals) atomicAdd(totals + 3 * int64(second) + k, -force[k]);
        if (forces) forces[3 * slot + k] = force[k];
#pragma unroll
        for (int axis = 0; axis < 3; ++axis) of_box[axis][k] -= s.images[axis] * force[k];
      }
    }
    if (!totals) continue;
    // Neighbouring lanes mostly share their first atom, so each such run is summed before it is added.
    const bool leads = first != __shfl_up_sync(~0u, first, 1) || lane == 0;
    const unsigned later_leaders = __ballot_sync(~0u, leads) >> lane >> 1;
    const int run = later_leaders ? __ffs(later_leaders) : warp_size - lane;
#pragma unroll
    for (int k = 0; k < 3; ++k) {
#pragma unroll
      for (int step = 1; step < warp_size; step *= 2) {
        const Real other = __shfl_down_sync(~0u, force[k], step);
        if (step < run) force[k] += other;
      }
      if (leads && first >= 0) atomicAdd(totals + 3 * int64(first) + k, force[k]);
    }
  }
  if (!box_parts) return;
#pragma unroll
  for (int i = 0; i < 9; ++i) {
    const Real total = block_sum(of_box[i / 3][i % 3]);
    if (threadIdx.x == 0) box_parts[9 * blockIdx.x + i] = total;
  }
}
