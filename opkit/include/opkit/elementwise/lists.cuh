// The dense loop over many tensors in one launch, for an op that only mutates. Its prelude includes this.
#pragma once

#include <opkit/elementwise/dense.cuh>

namespace opkit::elementwise {

// Entry e of the lists has the blocks from first_block[e] on. Unused entries start past the last block.
template <int K> struct Lists {
  int64 count[config::listed];
  unsigned first_block[config::listed];
  Kind kind[K];
};

template <int K> struct ListedSlots {
  Slots<K> of[config::listed];
};

template <class Map, int K>
OPKIT_INLINE void lists(const ListedSlots<K>& slots, const config::Scalars& scalars, const Lists<K>& layout) {
  int entry = 0;
#pragma unroll
  for (int step = 128; step > 0; step /= 2)
    if (entry + step < config::listed && layout.first_block[entry + step] <= blockIdx.x) entry += step;
  Dense<K> one{layout.count[entry]};
#pragma unroll
  for (int k = 0; k < K; ++k) one.kind[k] = layout.kind[k];
  dense<Map>(slots.of[entry], scalars, one, blockIdx.x - layout.first_block[entry]);
}

}  // namespace opkit::elementwise

#define OPKIT_ELEMENTWISE_LISTS(symbol, Map)                                                                     \
  extern "C" __global__ void __launch_bounds__(opkit::config::dense_threads) OPKIT_SYMBOL(symbol)(               \
      const __grid_constant__ opkit::elementwise::ListedSlots<Map::slots> slots, const opkit::config::Scalars scalars, \
      const __grid_constant__ opkit::elementwise::Lists<Map::slots> layout) {                                    \
    opkit::elementwise::lists<Map>(slots, scalars, layout);                                                      \
  }
