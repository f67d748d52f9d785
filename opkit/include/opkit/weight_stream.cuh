// Weights that do not fit in shared memory pass through it in pieces of one size, again for each tile of tokens. All of
// a block's warpgroups take and release each piece in turn. The buffers are at the start of the dynamic shared memory.
#pragma once

#include <opkit/async_copy.cuh>
#include <opkit/bulk_copy.cuh>
#include <opkit/custom.cuh>
#include <opkit/warp_roles.cuh>
#include <opkit/warpgroup.cuh>

namespace opkit {

// `count` pieces that lie side by side. The stream goes round them until it has given `turns` pieces.
template <class T, int PieceSize, int Stages> struct Pieces {
  const T* weights;
  unsigned count, turns;

  OPKIT_INLINE const T* source(unsigned turn) const { return weights + turn % count * PieceSize; }
  OPKIT_INLINE static T* buffer(unsigned turn) { return dynamic_shared<T>() + turn % Stages * PieceSize; }
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// One more warpgroup loads. The others need not keep step, so one's arithmetic can overlap another's products.
template <class T, int PieceSize, int Stages, int Groups> struct WeightStream {
  using Source = Pieces<T, PieceSize, Stages>;
  static constexpr int threads = group_size * (Groups + 1);
  Ring<Stages>& ring;
  unsigned turn;

  OPKIT_INLINE WideTile<T> take() const { return ring.wait(turn), WideTile<T>::at(Source::buffer(turn)); }

  OPKIT_INLINE void release() {
    __syncwarp();
    if (lane_index() == 0) ring.release(turn);
    ++turn;
  }

  template <class Work> OPKIT_INLINE static void run(Source pieces, Work work) {
    static_assert(Groups == 2 || Groups == 3);
    constexpr unsigned bytes = PieceSize * sizeof(T);
    __shared__ Ring<Stages> ring;
    if (threadIdx.x == 0) ring.init(4 * Groups);
    __syncthreads();
    // Together the roles have exactly the registers with which the block starts.
    if (group_index() == Groups) {
      shrink_registers<Groups == 2 ? 24 : 32>();
      if (warp_index() % 4 == 0 && elected()) {
#pragma unroll 1
        for (unsigned turn = 0; turn < pieces.turns; ++turn)
          load_bulk(Source::buffer(turn), pieces.source(turn), bytes, ring.claim(turn, bytes));
      }
    } else {
      grow_registers<Groups == 2 ? 240 : 160>();
      WeightStream stream{ring, 0};
      work(stream);
    }
  }
};

#else

// Every thread copies a part of each piece.
template <class T, int PieceSize, int Stages, int Groups> struct WeightStream {
  using Source = Pieces<T, PieceSize, Stages>;
  static constexpr int threads = group_size * Groups;
  Source pieces;
  unsigned turn;

  OPKIT_INLINE void fetch(unsigned later) const {
    if (later < pieces.turns) {
      const int own = pack_size<T> * threadIdx.x;
#pragma unroll
      for (int i = 0; i < PieceSize; i += pack_size<T> * threads)
        if (PieceSize % (pack_size<T> * threads) == 0 || own + i < PieceSize)
          copy_async(Source::buffer(later) + own + i, pieces.source(later) + own + i);
    }
    commit_copies();
  }

  // After the barrier this piece has landed, and all have finished with the one before. It is not __syncthreads, since
  // warpgroups may come to it from different places.
  OPKIT_INLINE WideTile<T> take() const {
    wait_for_copies<Stages - 2>(), sync_some(15, threads);
    fetch(turn + Stages - 1);
    return WideTile<T>::at(Source::buffer(turn));
  }

  OPKIT_INLINE void release() { ++turn; }

  template <class Work> OPKIT_INLINE static void run(Source pieces, Work work) {
    WeightStream stream{pieces, 0};
    for (unsigned turn = 0; turn + 1 < Stages; ++turn) stream.fetch(turn);
    __syncthreads();
    work(stream);
  }
};

#endif

}  // namespace opkit
