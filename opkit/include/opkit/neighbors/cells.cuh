// A cell list. The occupied cells live in a hash table, so empty space costs nothing. Which slot a cell gets depends on
// a race, but the order of the pairs does not.
#pragma once

#include <opkit/neighbors/geometry.cuh>

namespace opkit::neighbors {

constexpr unsigned no_slot = ~0u;

struct alignas(16) Cell {
  int64 at[3];
  int64 batch;  // what the atoms of a pair must share

  OPKIT_INLINE bool operator==(const Cell& other) const {
    return (at[0] == other.at[0]) & (at[1] == other.at[1]) & (at[2] == other.at[2]) & (batch == other.batch);
  }

  OPKIT_INLINE unsigned hash() const {
    unsigned bits = unsigned(batch) ^ unsigned(batch >> 32);
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      bits = (bits + unsigned(at[k]) + unsigned(at[k] >> 32) * 0x2c1b3c6du) * 0x9e3779b1u;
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

// Some atoms of one cell, which a warp searches for together.
struct alignas(8) Team {
  int place, size;  // in the sorted atoms; at most a warp's
};

// Puts each cell's atoms in the order of their indices, and lists the teams. An atom's home is its slot and some rank in
// that, and `grouped` has the atoms by slot. It takes a thread for each atom.
OPKIT_INLINE void sort_cells(const uint2* homes, int* ends, int64 slots, const int* grouped, const Placed* placed,
                             Placed* sorted, int team_size, Team* teams, int* team_count) {
  if (thread_index() >= ends[slots - 1]) return;
  const int atom = grouped[thread_index()], slot = homes[atom].x, start = Table{nullptr, ends}.start(slot),
            end = ends[slot];
  const Placed own = placed[atom];
  int rank = 0;
  for (int other = start; other < end; ++other) rank += grouped[other] < atom;
  sorted[start + rank] = own;
  if (rank % team_size == 0) teams[atomicAdd(team_count, 1)] = {start + rank, min(team_size, end - start - rank)};
}

// An atom's slots in the list, from the running sums of `found`.
struct Slots {
  int64 start, end;

  OPKIT_INLINE Slots(const int64* sums, int atom) : start(atom ? sums[atom - 1] : 0), end(sums[atom]) {}
};

}  // namespace opkit::neighbors
