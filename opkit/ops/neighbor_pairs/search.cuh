// The search. A warp takes a team: some atoms of one cell. Its lanes share out the atoms of the 27 cells around, so
// the table is read once a team, and no lane idles because cells differ in size.
#pragma once

#include "cells.cuh"

namespace neighbors {

constexpr int search_threads = 128, lane_candidates = 4;

struct alignas(8) Team {
  int place, size;  // in the sorted atoms; at most a warp's
};

// Where an atom's neighbours go.
struct Listing {
  int* seconds;
  unsigned room;
};

// Bisects the lanes' rising `limit`s. It gives the last lane if none is over `value`.
template <class T> OPKIT_INLINE int first_lane_over(T limit, T value) {
  int lane = 0;
#pragma unroll
  for (int step = warp_size / 2; step > 0; step /= 2)
    lane += __shfl_sync(~0u, limit, lane + step - 1) <= value ? step : 0;
  return lane;
}

// The atoms of the 27 cells as one sequence. Lane k knows cell k.
struct Candidates {
  int end, to_place, total;
  float shift[3];

  OPKIT_INLINE Candidates(const Grid& grid, const Table& table, const Cell* cells, Cell cell) {
    const int lane = threadIdx.x % warp_size, steps[3] = {lane % 3 - 1, lane / 3 % 3 - 1, lane / 9 - 1};
#pragma unroll
    for (int k = 0; k < 3; ++k) {
      cell.at[k] = grid.wrapped(cell.at[k] + steps[k], k);
      shift[k] = steps[0] * grid.edges[0][k] + steps[1] * grid.edges[1][k] + steps[2] * grid.edges[2][k];
    }
    int start = 0, stop = 0;
    if (grid.visited >> lane & 1)
      table.probe(cell, [&](unsigned slot) {
        const int owner = table.owners[slot];
        start = table.start(slot), stop = table.sizes[slot];
        return !owner || cells[owner - 1] == cell;
      });
    end = stop - start;
#pragma unroll
    for (int step = 1; step < warp_size; step *= 2) {
      const int before = __shfl_up_sync(~0u, end, step);
      if (lane >= step) end += before;
    }
    to_place = stop - end, total = __shfl_sync(~0u, end, warp_size - 1);
  }

  // With its offset from the middle cell's corner. Past the total it has an index that no atom exceeds.
  OPKIT_INLINE Placed at(int index, const Placed* sorted) const {
    const int cell = first_lane_over(end, index);
    const int place = index + __shfl_sync(~0u, to_place, cell);
    Placed other = index < total ? sorted[place] : Placed{{}, 0x7fffffff};
#pragma unroll
    for (int k = 0; k < 3; ++k) other.offset[k] += __shfl_sync(~0u, shift[k], cell);
    return other;
  }
};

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

  // Lane m gives member m and its listing, and gets the count of its neighbours with smaller indices.
  OPKIT_INLINE int run(int size, const Placed& member, const Listing& listing) const {
    struct Member {
      Placed placed;
      Listing listing;
    };
    __shared__ Member of_warps[search_threads / warp_size][warp_size];
    Member* const members = of_warps[threadIdx.x / warp_size];
    const int lane = threadIdx.x % warp_size;
    members[lane] = {member, listing};
    __syncwarp();
    const Candidates candidates(grid, table, cells, cells[members[0].placed.atom]);
    const float surely_in = grid.surely_in, maybe_in = grid.maybe_in;
    int found = 0;
    for (int first = 0; first < candidates.total; first += lane_candidates * warp_size) {
      Placed others[lane_candidates];
#pragma unroll
      for (int i = 0; i < lane_candidates; ++i) others[i] = candidates.at(first + i * warp_size + lane, sorted);
      for (int m = 0; m < size; ++m) {
        const Placed own = members[m].placed;
        const Listing list = members[m].listing;
        const auto along = [&](int i, int k) { return own.offset[k] - others[i].offset[k]; };
        float squares[lane_candidates];
        bool doubtful = false;
#pragma unroll
        for (int i = 0; i < lane_candidates; ++i) {
          const float square = along(i, 0) * along(i, 0) + along(i, 1) * along(i, 1) + along(i, 2) * along(i, 2);
          squares[i] = others[i].atom < own.atom ? square : infinity<float>();
          doubtful |= (squares[i] > surely_in) & (squares[i] <= maybe_in);
        }
        if (doubtful) {
#pragma unroll
          for (int i = 0; i < lane_candidates; ++i)
            if (squares[i] > surely_in && squares[i] <= maybe_in &&
                !is_close(grid, points, cutoff, own.atom, others[i].atom, along(i, 0), along(i, 1), along(i, 2)))
              squares[i] = infinity<float>();
        }
        int count = __shfl_sync(~0u, found, m);
#pragma unroll
        for (int i = 0; i < lane_candidates; ++i) {
          const unsigned close = __ballot_sync(~0u, squares[i] <= maybe_in);
          const unsigned place = count + __popc(close & ((1u << lane) - 1));
          if ((squares[i] <= maybe_in) & (place < list.room)) list.seconds[place] = others[i].atom;
          count += __popc(close);
        }
        if (lane == m) found = count;
      }
    }
    __syncwarp();
    return found;
  }
};

}  // namespace neighbors
