// Many tokens share a dropout mask, so it is drawn once, as a bit for each value.
#pragma once

#include <opkit/projections/operand.cuh>

namespace gated_linear {

using namespace opkit;
using namespace opkit::projections;

// `inner` tokens in a row have their own masks, and those repeat for `span` tokens. Without dropout there are no bits.
template <class Index> struct Dropout {
  const unsigned char* bits;
  Index inner, span;
  Real scale;

  // The bits of 8 channels, from a multiple of 8 on.
  OPKIT_INLINE const unsigned char* at(Index token, int channel, int width) const {
    return bits + int64(token / span * inner + token % inner) * ((width + 7) / 8) + channel / 8;
  }

  OPKIT_INLINE Real operator()(Real value, unsigned kept, int bit) const { return kept >> bit & 1 ? value * scale : 0; }
};

}  // namespace gated_linear
