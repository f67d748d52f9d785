// The search. A warp takes a team. Its lanes share out the atoms of the cells around, so the table is read once a team,
// and no lane idles because cells differ in size.
#pragma once

#include <opkit/neighbors/cells.cuh>

namespace opkit::neighbors {

constexpr int search_threads = 128, lane_candidates = 4;

// Where an atom's neighbours go.
template <class Note> struct Listing {
  Note* notes;
  unsigned room;
};

template <class Note> struct Member {
  Placed placed;
  Listing<Note> listing;

  // Lane m gives member m, and all get the whole team. A __syncwarp must end its use.
  OPKIT_INLINE static const Member* shared(const Placed& placed, const Listing<Note>& listing) {
    __shared__ Member of_warps[search_threads / warp_size][warp_size];
    Member* const members = of_warps[threadIdx.x / warp_size];
    members[threadIdx.x % warp_size] = {placed, listing};
    __syncwarp();
    return members;
  }
};

// Bisects the lanes' rising `limit`s. It gives the last lane if none is over `value`.
template <class T> OPKIT_INLINE int first_lane_over(T limit, T value) {
  int lane = 0;
#pragma unroll
  for (int step = warp_size / 2; step > 0; step /= 2)
    lane += __shfl_sync(~0u, limit, lane + step - 1) <= value ? step : 0;
  return lane;
}

// The atoms of up to 32 cells as one sequence. Each lane knows one cell.
struct Candidates {
  int end, to_place, total;
  float shift[3];  // from the team's cell to the lane's, in cutoffs

  OPKIT_INLINE void look_up(const Table& table, const Cell* cells, const Cell& cell, bool visited) {
    int start = 0, stop = 0;
    if (visited)
      table.probe(cell, [&](unsigned slot) {
        const int owner = table.owners[slot];
        start = table.start(slot), stop = table.sizes[slot];
        return !owner || cells[owner - 1] == cell;
      });
    end = stop - start;
    const int lane = threadIdx.x % warp_size;
#pragma unroll
    for (int step = 1; step < warp_size; step *= 2) {
      const int before = __shfl_up_sync(~0u, end, step);
      if (lane >= step) end += before;
    }
    to_place = stop - end, total = __shfl_sync(~0u, end, warp_size - 1);
  }

  OPKIT_INLINE int lane_of(int index) const { return first_lane_over(end, index); }

  // With its offset from the corner of the team's cell. Past the total it is `nobody`.
  OPKIT_INLINE Placed at(int index, int lane, const Placed* sorted, const Placed& nobody) const {
    const int place = index + __shfl_sync(~0u, to_place, lane);
    Placed other = index < total ? sorted[place] : nobody;
#pragma unroll
    for (int k = 0; k < 3; ++k) other.offset[k] += __shfl_sync(~0u, shift[k], lane);
    return other;
  }
};

// Lists each member's neighbours among `total` candidates. Lane m gives member m's count so far, and gets its new one.
// The rule has `candidate(index)`, and for such a one `may_pair(atom, other)` and `note(other)`. Where the offsets'
// squared distance lies between its `surely_in` and `maybe_in`, its `is_close(atom, other, x, y, z)` decides.
template <class Note, class Rule>
OPKIT_INLINE int list_neighbors(const Member<Note>* members, int size, int total, const Rule& rule, int found) {
  const int lane = threadIdx.x % warp_size;
  const float surely_in = rule.surely_in(), maybe_in = rule.maybe_in();
  for (int first = 0; first < total; first += lane_candidates * warp_size) {
    decltype(rule.candidate(0)) others[lane_candidates];
#pragma unroll
    for (int i = 0; i < lane_candidates; ++i) others[i] = rule.candidate(first + i * warp_size + lane);
    for (int m = 0; m < size; ++m) {
      const Placed own = members[m].placed;
      const Listing<Note> list = members[m].listing;
      const auto along = [&](int i, int k) { return own.offset[k] - others[i].offset[k]; };
      float squares[lane_candidates];
      bool doubtful = false;
#pragma unroll
      for (int i = 0; i < lane_candidates; ++i) {
        const float square = along(i, 0) * along(i, 0) + along(i, 1) * along(i, 1) + along(i, 2) * along(i, 2);
        squares[i] = rule.may_pair(own.atom, others[i]) ? square : infinity<float>();
        doubtful |= (squares[i] > surely_in) & (squares[i] <= maybe_in);
      }
      if (doubtful) {
#pragma unroll
        for (int i = 0; i < lane_candidates; ++i)
          if (squares[i] > surely_in && squares[i] <= maybe_in &&
              !rule.is_close(own.atom, others[i], along(i, 0), along(i, 1), along(i, 2)))
            squares[i] = infinity<float>();
      }
      int count = __shfl_sync(~0u, found, m);
#pragma unroll
      for (int i = 0; i < lane_candidates; ++i) {
        const unsigned close = __ballot_sync(~0u, squares[i] <= maybe_in);
        const unsigned place = count + __popc(close & ((1u << lane) - 1));
        if ((squares[i] <= maybe_in) & (place < list.room)) list.notes[place] = rule.note(others[i]);
        count += __popc(close);
      }
      if (lane == m) found = count;
    }
  }
  return found;
}

}  // namespace opkit::neighbors
