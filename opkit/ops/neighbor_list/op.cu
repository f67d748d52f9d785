#include "search.cuh"

using namespace opkit;
using namespace opkit::neighbors;

static_assert(sizeof(Lattice) == 256 && sizeof(Atom) == 16 + 4 * sizeof(Real), "the sizes in cuda_kernel.py");

constexpr int64 bad_input = 0x7fffffffffffffff;

// A thread for each structure.
OPKIT_KERNEL(neighbor_list_lattices)
(AnyView<3> cell, AnyView<2> pbc, int open_axes, double cutoff, int structures, Lattice* lattices, int* bad) {
  const int64 structure = thread_index();
  if (structure >= structures) return;
  Fetched entries[9];
#pragma unroll
  for (int i = 0; i < 9; ++i) entries[i] = cell ? cell.fetch(structure, i / 3, i % 3) : Fetched::of(0);
  int periodic = cell ? ~open_axes : 0;
#pragma unroll
  for (int k = 0; k < 3; ++k)
    if (pbc && !pbc.fetch(structure, k).bits) periodic &= ~(1 << k);
  Lattice lattice;
#pragma unroll
  for (int i = 0; i < 9; ++i) lattice.cell[i / 3][i % 3] = entries[i].value();
  lattice.measure(periodic, cutoff);
  lattices[structure] = lattice;
  if (!lattice.valid) atomicOr(bad, 1);
}

// Finds each atom's slot, and gives it some rank among that slot's atoms.
OPKIT_KERNEL(neighbor_list_insert)
(View<const Storage, 2> positions, AnyView<1> batch, int own_cells, double cutoff, int count, int structures,
 const Lattice* __restrict__ lattices, int* owners, int* sizes, int64 slots, Cell* bins, Atom* atoms, Placed* placed,
 uint2* homes, int* bad) {
  enum Outcome { located, in_no_pair, refused };
  const auto locate = [&](int index, Atom& atom, Cell& bin, Placed& own) {
    bin.batch = batch ? batch.load<int64>(index) : 0, own = {{}, index};
    const int64 structure = own_cells ? bin.batch : 0;
    if (structure < 0 || structure >= structures || !lattices[structure].valid) return refused;
    atom = {{positions.load(index, 0), positions.load(index, 1), positions.load(index, 2)}, {}, int(structure)};
    if (!(isfinite(atom.position[0]) && isfinite(atom.position[1]) && isfinite(atom.position[2]))) return in_no_pair;
    return lattices[structure].locate(atom, cutoff, bin, own) ? located : refused;
  };
  if (thread_index() >= count) return;
  const int index = thread_index();
  Atom atom;
  Cell bin;
  Placed own;
  if (const Outcome outcome = locate(index, atom, bin, own); outcome != located) {
    if (outcome == refused) atomicOr(bad, 1);
    homes[index] = {no_slot, 0};
    return;
  }
  atoms[index] = atom, bins[index] = bin, placed[index] = own;
  const unsigned slot = Table{owners, sizes, unsigned(slots)}.probe(bin, [&](unsigned slot) {
    const int owner = atomicCAS(owners + slot, 0, index + 1) - 1;
    Cell owned;  // worked out again, as the owner may not have stored it yet
    return owner < 0 || (locate(owner, atom, owned, own), owned == bin);
  });
  homes[index] = {slot, unsigned(atomicAdd(sizes + slot, 1))};
}

// `found` has one more place than there are atoms. Bad input is not searched, so its running sum ends in the count.
OPKIT_KERNEL(neighbor_list_group)
(const uint2* homes, const int* ends, int count, int* grouped, int64* found, const int* bad) {
  const int64 atom = thread_index();
  if (atom <= count) found[atom] = atom == count && *bad ? bad_input : 0;
  if (atom < count && homes[atom].x != no_slot) grouped[ends[homes[atom].x] - 1 - homes[atom].y] = atom;
}

OPKIT_KERNEL(neighbor_list_sort)
(const uint2* homes, int* ends, int64 slots, const int* grouped, const Placed* placed, Placed* sorted, int team_size,
 Team* teams, int* team_count, const int* bad) {
  if (!*bad) sort_cells(homes, ends, slots, grouped, placed, sorted, team_size, teams, team_count);
}

// Without `seconds`, this counts each atom's neighbours into `found`, and notes the first `noted` of them. With it,
// `found` holds the running sums, and the atoms that have more neighbours get their notes straight into the list.
OPKIT_KERNEL(neighbor_list_search, search_threads)
(double cutoff, int full, const Lattice* __restrict__ lattices, int* owners, int* ends, int64 slots, const Cell* bins,
 const Atom* atoms, const Placed* sorted, const Team* teams, const int* team_count, int64* found, Note* notes, int noted,
 Note* seconds, int64 room) {
  const Search search{lattices, {owners, ends, unsigned(slots)}, bins, sorted, atoms, cutoff, bool(full)};
  const int lane = threadIdx.x % warp_size;
  for (int64 index = thread_index() / warp_size; index < *team_count; index += thread_count() / warp_size) {
    const Team team = teams[index];
    const Placed member = sorted[team.place + min(lane, team.size - 1)];
    Listing<Note> listing{notes + int64(member.atom) * noted, unsigned(noted)};
    if (seconds) {
      const Slots own(found, member.atom);
      const int64 listed = min(own.end, room) - own.start;
      const bool lacks = listed > noted;
      listing = {seconds + own.start, lacks ? unsigned(listed) : 0};
      if (!__any_sync(~0u, lacks)) continue;
    }
    const int count = search.run(team.size, member, listing);
    if (!seconds && lane < team.size) found[member.atom] = count;
  }
}

// The four lists, which are contiguous. Their stores are marked to leave L2 first, so that the atoms stay in it.
struct Lists {
  int64* pairs;
  int* shifts;
  Real *deltas, *distances;
  int64 room;

  // A warp's lanes have the 32 slots from `start` on, and write those in [begin, end).
  OPKIT_INLINE void write(int64 start, int64 begin, int64 end, int first, int second, const int (&shift)[3],
                          const Real (&delta)[3], Real distance) const {
    const int lane = threadIdx.x % warp_size, low = max(begin - start, int64(0)), high = min(end - start, int64(warp_size));
    if (low <= lane && lane < high) {
      __stcs(pairs + start + lane, int64(first)), __stcs(pairs + room + start + lane, int64(second));
      __stcs(distances + start + lane, distance);
    }
    write_rows(shifts + 3 * start, low, high, shift), write_rows(deltas + 3 * start, low, high, delta);
  }

  // The values change lanes, so that stores are whole lines.
  template <class T> OPKIT_INLINE static void write_rows(T* rows, int low, int high, const T (&row)[3]) {
    __shared__ T staged[threads / warp_size][3 * warp_size];
    T* const own = staged[threadIdx.x / warp_size];
    const int lane = threadIdx.x % warp_size;
#pragma unroll
    for (int k = 0; k < 3; ++k) own[3 * lane + k] = row[k];
    __syncwarp();
#pragma unroll
    for (int i = lane; i < lane + 3 * warp_size; i += warp_size)
      if (3 * low <= i && i < 3 * high) __stcs(rows + i, own[i]);
    __syncwarp();
  }
};

// A warp completes the pairs of `span` atoms, one slot a lane. Then all pad the rest.
OPKIT_KERNEL(neighbor_list_measure, threads)
(const Lattice* __restrict__ lattices, const Atom* __restrict__ atoms, const int64* found, const Note* notes, int noted,
 int count, int span, int64* pairs, int* shifts, Real* deltas, Real* distances, int64 room, int64* pair_count) {
  constexpr int batch = 2;  // whose loads overlap
  const Lists lists{pairs, shifts, deltas, distances, room};
  const int lane = threadIdx.x % warp_size;
  if (thread_index() == 0) *pair_count = found[count];
  for (int64 base = thread_index() / warp_size * span; base < count; base += thread_count() / warp_size * span) {
    const Slots own(found, min(base + min(lane, span - 1), int64(count - 1)));
    const unsigned were_noted = __ballot_sync(~0u, min(own.end, room) - own.start <= noted);
    const int64 begin = __shfl_sync(~0u, own.start, 0), end = min(__shfl_sync(~0u, own.end, warp_size - 1), room);
    if (begin >= end) continue;
    for (int64 start = begin / warp_size * warp_size; start < end; start += batch * warp_size) {
      int firsts[batch];
      int2 seconds[batch];
      Atom ends[batch][2];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int64 slot = start + i * warp_size + lane, inside = max(begin, min(slot, end - 1));
        const int owner = first_lane_over(own.end, inside), rank = unsigned(slot) - __shfl_sync(~0u, unsigned(own.start), owner);
        firsts[i] = base + owner, seconds[i] = {firsts[i], 0};
        const void* const note =
            were_noted >> owner & 1 ? static_cast<const void*>(notes + int64(firsts[i]) * noted + rank) : pairs + room + slot;
        if (slot == inside) seconds[i] = __ldcs(static_cast<const int2*>(note));
      }
#pragma unroll
      for (int i = 0; i < batch; ++i) ends[i][0] = atoms[firsts[i]], ends[i][1] = atoms[seconds[i].x];
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const int64 from = start + i * warp_size;
        if (from >= end) break;
        int shift[3];
        const Shifted s = lattices[ends[i][0].structure].between(ends[i][0], ends[i][1], seconds[i].y, shift);
        const Real delta[3] = {Real(s.delta[0]), Real(s.delta[1]), Real(s.delta[2])};
        lists.write(from, begin, end, firsts[i], seconds[i].x, shift, delta, s.distance);
      }
    }
  }
  const int64 total = count ? found[count - 1] : 0;
  const Real none = not_a_number<Real>();
  for (int64 start = total / warp_size * warp_size + thread_index() - lane; start < room; start += thread_count())
    lists.write(start, min(total, room), room, -1, -1, {0, 0, 0}, {none, none, none}, none);
}
