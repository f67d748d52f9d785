// The search among all the bins within reach of a team, 32 at a time. A bin comes once for each of its images.
#pragma once

#include <opkit/neighbors/search.cuh>

#include "lattice.cuh"

namespace opkit::neighbors {

// A neighbour. It fits the slot of the list's second row, where it can wait to be measured.
struct alignas(8) Note {
  int atom, image;
};

// For a pair near the cutoff, which is rare, so one copy of this serves all.
__device__ __noinline__ static bool is_close(const Lattice& lattice, const Atom* atoms, double cutoff, int first,
                                             Note second) {
  int shift[3];
  return lattice.between(atoms[first], atoms[second.atom], second.image, shift).distance < cutoff;
}

struct Search {
  const Lattice* lattices;
  Table table;
  const Cell* bins;
  const Placed* sorted;
  const Atom* atoms;
  double cutoff;
  bool full;

  struct Candidate {
    float offset[3];
    int atom;
    int tag;  // twice the image, plus 1 if an atom pairs with itself there
  };

  struct Rule {
    const Search& search;
    const Lattice& lattice;
    Candidates candidates;
    int tag;  // of the lane's bin

    OPKIT_INLINE Rule(const Search& search, const Lattice& lattice, Cell bin, int step)
        : search(search), lattice(lattice) {
      int steps[3], image[3], shift[3] = {};
      lattice.steps_of(step, steps);
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        // An axis with several bins has the reach 1.
        const int64 count = lattice.counts[k], at = bin.at[k] + steps[k];
        image[k] = count == 0 ? 0 : count == 1 ? steps[k] : (at >= count) - (at < 0);
        bin.at[k] = at - image[k] * count;
        candidates.shift[k] =
            steps[0] * lattice.edges[0][k] + steps[1] * lattice.edges[1][k] + steps[2] * lattice.edges[2][k];
      }
      lattice.add_image(image, shift);
      const int leading = shift[0] ? shift[0] : shift[1] ? shift[1] : shift[2];
      tag = 2 * lattice.number_of(image) + (search.full ? leading != 0 : leading > 0);
      candidates.look_up(search.table, search.bins, bin, step <= lattice.last_step());
    }

    OPKIT_INLINE float surely_in() const { return (1 - doubt) * (1 - doubt); }
    OPKIT_INLINE float maybe_in() const { return (1 + doubt) * (1 + doubt); }
    OPKIT_INLINE Candidate candidate(int index) const {
      const int lane = candidates.lane_of(index);
      const Placed other = candidates.at(index, lane, search.sorted, {{infinity<float>()}});
      return {{other.offset[0], other.offset[1], other.offset[2]}, other.atom, __shfl_sync(~0u, tag, lane)};
    }
    OPKIT_INLINE bool may_pair(int atom, const Candidate& other) const {
      return other.atom == atom ? other.tag & 1 : search.full | (other.atom > atom);
    }
    OPKIT_INLINE bool is_close(int atom, const Candidate& other, float, float, float) const {
      return neighbors::is_close(lattice, search.atoms, search.cutoff, atom, note(other));
    }
    OPKIT_INLINE Note note(const Candidate& other) const { return {other.atom, other.tag >> 1}; }
  };

  // Lane m gives member m and its listing, and gets the count of its neighbours.
  OPKIT_INLINE int run(int size, const Placed& member, const Listing<Note>& listing) const {
    constexpr int most_found = 1 << 30;  // no list can hold such an atom's pairs, but its count must not wrap around
    const Member<Note>* const members = Member<Note>::shared(member, listing);
    const int leader = members[0].placed.atom;
    const Lattice& lattice = lattices[atoms[leader].structure];
    int found = 0;
    for (int step = -lattice.last_step(); step <= lattice.last_step(); step += warp_size) {
      const Rule rule(*this, lattice, bins[leader], step + threadIdx.x % warp_size);
      found = min(list_neighbors(members, size, rule.candidates.total, rule, found), most_found);
    }
    __syncwarp();
    return found;
  }
};

}  // namespace opkit::neighbors
