// The search among the 27 cells around a team, for the atoms with smaller indices.
#pragma once

#include <opkit/neighbors/search.cuh>

#include "cells.cuh"

namespace opkit::neighbors {

// For a pair near the cutoff, which is rare, so one copy of this serves all. Another image of the same atom is at least
// two cutoffs from the offset (x, y, z), and is judged where it is met.
__device__ __noinline__ static bool is_close(const Grid& grid, const Point* points, Real cutoff, int first, int second,
                                             float x, float y, float z) {
  const Separation s = grid.space.between(points[first], points[second]);
  x -= s.delta[0] / cutoff, y -= s.delta[1] / cutoff, z -= s.delta[2] / cutoff;
  return s.distance <= cutoff && (grid.blind || x * x + y * y + z * z < 1);
}

struct Search {
  const Grid& grid;
  Table table;
  const Cell* cells;
  const Placed* sorted;
  const Point* points;
  Real cutoff;

  struct Rule {
    const Search& search;
    const Candidates& candidates;

    OPKIT_INLINE float surely_in() const { return search.grid.surely_in; }
    OPKIT_INLINE float maybe_in() const { return search.grid.maybe_in; }
    OPKIT_INLINE Placed candidate(int index) const {
      return candidates.at(index, candidates.lane_of(index), search.sorted, {{}, 0x7fffffff});
    }
    OPKIT_INLINE bool may_pair(int atom, const Placed& other) const { return other.atom < atom; }
    OPKIT_INLINE bool is_close(int atom, const Placed& other, float x, float y, float z) const {
      return neighbors::is_close(search.grid, search.points, search.cutoff, atom, other.atom, x, y, z);
    }
    OPKIT_INLINE int note(const Placed& other) const { return other.atom; }
  };

  OPKIT_INLINE Candidates around(Cell cell) const {
    const int lane = threadIdx.x % warp_size, steps[3] = {lane % 3 - 1, lane / 3 % 3 - 1, lane / 9 - 1};
    Candidates candidates;
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      cell.at[k] = grid.wrapped(cell.at[k] + steps[k], k);
      candidates.shift[k] = steps[0] * grid.edges[0][k] + steps[1] * grid.edges[1][k] + steps[2] * grid.edges[2][k];
    }
    candidates.look_up(table, cells, cell, grid.visited >> lane & 1);
    return candidates;
  }

  // Lane m gives member m and its listing, and gets the count of its neighbours.
  OPKIT_INLINE int run(int size, const Placed& member, const Listing<int>& listing) const {
    const Member<int>* const members = Member<int>::shared(member, listing);
    const Candidates candidates = around(cells[members[0].placed.atom]);
    const int found = list_neighbors(members, size, candidates.total, Rule{*this, candidates}, 0);
    __syncwarp();
    return found;
  }
};

}  // namespace opkit::neighbors
