// The weights do not fit in shared memory, so a block streams them through it, once for each of its tiles of tokens.
// A piece has the weights between all channels and 64 hidden ones. All warpgroups take and release each piece in turn.
#pragma once

#include <opkit/async_copy.cuh>
#include <opkit/bulk_copy.cuh>
#include <opkit/fragments.cuh>
#include <opkit/warp_roles.cuh>

namespace transition {

using namespace opkit;
using variant::groups;
using variant::stages;
using Operand = select_type<same_type<config::Storage, half>, half, bfloat16>;

constexpr int piece_size = 64 * variant::width, threads = group_size * (groups + variant::hopper);

struct Pieces {
  const Operand* weights;
  unsigned count, turns;

  OPKIT_INLINE const Operand* source(unsigned turn) const { return weights + turn % count * piece_size; }
  OPKIT_INLINE static Operand* buffer(unsigned turn) { return dynamic_shared<Operand>() + turn % stages * piece_size; }
};

#if OPKIT_VARIANT_hopper

// One more warpgroup loads. The others need not keep step, so one's activations can overlap another's products.
struct Stream {
  Ring<stages>& ring;
  unsigned turn;

  OPKIT_INLINE WideTile<Operand> take() const { return ring.wait(turn), WideTile<Operand>::at(Pieces::buffer(turn)); }

  OPKIT_INLINE void release() {
    __syncwarp();
    if (lane_index() == 0) ring.release(turn);
    ++turn;
  }

  template <class Work> OPKIT_INLINE static void run(Pieces pieces, Work work) {
    constexpr unsigned bytes = piece_size * sizeof(Operand);
    __shared__ Ring<stages> ring;
    if (threadIdx.x == 0) ring.init(4 * groups);
    __syncthreads();
    // Together the roles have exactly the registers with which the block starts.
    if (group_index() == groups) {
      shrink_registers<groups == 2 ? 24 : 32>();
      if (warp_index() % 4 == 0 && elected()) {
#pragma unroll 1
        for (unsigned turn = 0; turn < pieces.turns; ++turn)
          load_bulk(Pieces::buffer(turn), pieces.source(turn), bytes, ring.claim(turn, bytes));
      }
    } else {
      grow_registers<groups == 2 ? 240 : 160>();
      Stream stream{ring, 0};
      work(stream);
    }
  }
};

#else

// Every thread copies a part of each piece.
struct Stream {
  Pieces pieces;
  unsigned turn;

  OPKIT_INLINE void fetch(unsigned later) const {
    if (later < pieces.turns) {
      const Operand* const source = pieces.source(later) + 8 * threadIdx.x;
#pragma unroll
      for (int i = 0; i < piece_size; i += 8 * threads)
        copy_async(Pieces::buffer(later) + 8 * threadIdx.x + i, source + i);
    }
    commit_copies();
  }

  OPKIT_INLINE WideTile<Operand> take() const {
    wait_for_copies<stages - 2>();
    __syncthreads();  // this piece has landed, and all have finished with the one before
    fetch(turn + stages - 1);
    return WideTile<Operand>::at(Pieces::buffer(turn));
  }

  OPKIT_INLINE void release() { ++turn; }

  template <class Work> OPKIT_INLINE static void run(Pieces pieces, Work work) {
    Stream stream{pieces, 0};
    for (unsigned turn = 0; turn + 1 < stages; ++turn) stream.fetch(turn);
    work(stream);
  }
};

#endif

}  // namespace transition
