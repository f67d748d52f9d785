#include <opkit/neighbors/runs.cuh>

#include "pairs.cuh"
#include "search.cuh"

using namespace opkit;
using namespace opkit::neighbors;

static_assert(sizeof(Grid) <= 512, "GRID_BYTES in cuda_kernel.py");

// Finds each atom's slot, and gives it some rank among that slot's atoms.
OPKIT_KERNEL(neighbor_pairs_insert)
(View<const Storage, 2> positions, AnyView<2> box, AnyView<1> batch, Real cutoff, int atoms, int* owners, int* sizes,
 int64 slots, Grid* stored_grid, Cell* cells, Point* points, Placed* placed, uint2* homes, int* any_stray) {
  __shared__ Grid grid;
  if (threadIdx.x == 0) {
    grid.measure(Space::of(box), cutoff);
    if (blockIdx.x == 0) *stored_grid = grid;
  }
  __syncthreads();
  for (int64 atom = thread_index(); atom < atoms; atom += thread_count()) {
    const Point point = point_of(positions, atom);
    Cell cell;
    Placed own;
    point.store_global(points[atom].words);
    if (!grid.locate(point, batch, atom, cell, own)) {
      homes[atom] = {no_slot, 0};
      continue;
    }
    cells[atom] = cell, placed[atom] = own;
    if (grid.is_stray(point)) atomicOr(any_stray, 1);
    const unsigned slot = Table{owners, sizes, unsigned(slots)}.probe(cell, [&](unsigned slot) {
      const int owner = atomicCAS(owners + slot, 0, int(atom) + 1) - 1;
      Cell owned;  // worked out again, as the owner may not have stored it yet
      return owner < 0 || (grid.locate(point_of(positions, owner), batch, owner, owned, own), owned == cell);
    });
    homes[atom] = {slot, unsigned(atomicAdd(sizes + slot, 1))};
  }
}

OPKIT_KERNEL(neighbor_pairs_group)
(const uint2* homes, const int* ends, int atoms, int* grouped, int64* found, const int* any_stray, Grid* grid) {
  const int64 atom = thread_index();
  if (atom == 0 && *any_stray) grid->surely_in = -1;  // so that no listed distance exceeds the cutoff
  if (atom >= atoms) return;
  if (homes[atom].x == no_slot)
    found[atom] = 0;
  else
    grouped[ends[homes[atom].x] - 1 - homes[atom].y] = atom;
}

OPKIT_KERNEL(neighbor_pairs_sort)
(const uint2* homes, int* ends, int64 slots, const int* grouped, const Placed* placed, Placed* sorted, int team_size,
 Team* teams, int* team_count) {
  sort_cells(homes, ends, slots, grouped, placed, sorted, team_size, teams, team_count);
}

// Without `seconds`, this counts each atom's neighbours into `found`, and notes the first `noted` of them. With it,
// `found` holds the running sums, and the atoms that have more neighbours get theirs straight into the list.
OPKIT_KERNEL(neighbor_pairs_search, search_threads)
(Real cutoff, const Grid* __restrict__ grid, int* owners, int* ends, int64 slots, const Cell* cells,
 const Point* points, const Placed* sorted, const Team* teams, const int* team_count, int64* found, int* notes,
 int noted, int* seconds, int64 room) {
  const Search search{*grid, {owners, ends, unsigned(slots)}, cells, sorted, points, cutoff};
  const int lane = threadIdx.x % warp_size;
  for (int64 index = thread_index() / warp_size; index < *team_count; index += thread_count() / warp_size) {
    const Team team = teams[index];
    const Placed member = sorted[team.place + min(lane, team.size - 1)];
    Listing<int> listing{notes + int64(member.atom) * noted, unsigned(noted)};
    if (seconds) {
      const Slots own(found, member.atom);
      const bool lacks = own.end - own.start > noted && own.start < room;
      listing = lacks ? Listing<int>{seconds + own.start, unsigned(min(own.end, room) - own.start)} : Listing<int>{};
      if (!__any_sync(~0u, lacks)) continue;
    }
    const int count = search.run(team.size, member, listing);
    if (!seconds && lane < team.size) found[member.atom] = count;
  }
}

// A warp completes the pairs of `span` atoms, one slot a lane. Then all pad the rest.
OPKIT_KERNEL(neighbor_pairs_measure, threads)
(const Grid* __restrict__ grid, const Point* points, const int64* found, const int* notes, int noted, int atoms,
 int span, int* indices, Storage* deltas, Storage* distances, int64 room, int* count) {
  constexpr int batch = 4;  // whose loads overlap
  const Pairs pairs{indices, deltas, distances, room};
  const Space space = grid->space;
  const int64 total = atoms ? found[atoms - 1] : 0;
  const int lane = threadIdx.x % warp_size;
  if (thread_index() == 0) *count = grid->valid ? min(total, int64(0x7fffffff)) : -1;
  for (int64 base = thread_index() / warp_size * span; base < atoms; base += thread_count() / warp_size * span) {
    const Slots own(found, min(base + min(lane, span - 1), int64(atoms - 1)));
    const unsigned own_start = min(own.start, room), own_end = min(own.end, room);
    const unsigned were_noted = __ballot_sync(~0u, own.end - own.start <= noted),
                   end = __shfl_sync(~0u, own_end, warp_size - 1);
    const unsigned begin = __shfl_sync(~0u, own_start, 0);
    for (unsigned start = begin / warp_size * warp_size; start < end; start += batch * warp_size) {
      int firsts[batch], seconds[batch];
      Point ends[batch][2];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const unsigned slot = start + i * warp_size + lane;
        const int owner = first_lane_over(own_end, min(slot, end - 1)),
                  rank = slot - __shfl_sync(~0u, own_start, owner);
        firsts[i] = seconds[i] = base + owner;
        if (begin <= slot && slot < end)
          seconds[i] =
              __ldcs(were_noted >> owner & 1 ? notes + int64(firsts[i]) * noted + rank : indices + room + slot);
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) ends[i][0] = points[firsts[i]], ends[i][1] = points[seconds[i]];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const unsigned from = start + i * warp_size;
        if (from < end) pairs.write(from, begin, end, firsts[i], seconds[i], space.between(ends[i][0], ends[i][1]));
      }
    }
  }
  for (int64 start = total / warp_size * warp_size + thread_index() - lane; start < room; start += thread_count())
    pairs.write(start, min(total, room), room, -1, -1, Pairs::padding());
}

// Pair (i, j) has the slot i (i - 1) / 2 + j. `count` starts at 0.
OPKIT_KERNEL(neighbor_pairs_every, threads)
(View<const Storage, 2> positions, AnyView<2> box, AnyView<1> batch, Real cutoff, int* indices, Storage* deltas,
 Storage* distances, int64 room, int* count) {
  const Pairs pairs{indices, deltas, distances, room};
  const Space space = Space::of(box);
  const bool valid = space.is_valid(cutoff);
  const int lane = threadIdx.x % warp_size;
  int found = 0;
  for (int64 start = thread_index() - lane; start < room; start += thread_count()) {
    const int64 slot = min(start + lane, room - 1);
    int64 first = 0.5f + sqrtf(0.25f + 2.f * slot);  // within 1
    first += (first * (first + 1) / 2 <= slot) - (first * (first - 1) / 2 > slot);
    const int second = slot - first * (first - 1) / 2;
    const Separation s = space.between(point_of(positions, first), point_of(positions, second));
    const bool kept =
        valid && s.distance <= cutoff && (!batch || batch.load<int64>(first) == batch.load<int64>(second));
    pairs.write(start, 0, room, kept ? first : -1, kept ? second : -1, kept ? s : Pairs::padding());
    found += kept && start + lane < room;
  }
  found = block_sum(found);
  if (threadIdx.x == 0) atomicAdd(count, valid ? found : -(blockIdx.x == 0));
}

// Each pair's force is added to `totals` [atoms, 3], or else stored in `forces` [room, 3]. Each block stores its part
// of the box's gradient.
OPKIT_KERNEL(neighbor_pairs_backward, threads)
(View<const Storage, 2> positions, AnyView<2> box, View<const int, 2> indices, View<const Storage, 2> grad_deltas,
 View<const Storage, 1> grad_distances, int64 room, Real* totals, Real* forces, Real* box_parts) {
  const Space space = Space::of(box);
  const int lane = threadIdx.x % warp_size;
  Real of_box[3][3] = {};
  for (int64 slot = thread_index(); slot - lane < room; slot += thread_count()) {
    const int first = slot < room ? indices(0, slot) : -1;
    Real force[3] = {};
    if (first >= 0) {
      const int second = indices(1, slot);
      const Separation s = space.between(point_of(positions, first), point_of(positions, second));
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
    if (totals) add_by_runs(totals, first, force);
  }
  if (box_parts) store_block_sums(box_parts, of_box);
}
