// The hidden activation and its gradients. ReLU ignores `gate`.
#pragma once

#include <opkit/custom.cuh>

namespace transition {

using namespace opkit;
using config::Real;
using config::Storage;

OPKIT_INLINE Real activation(bool gated, Real up, Real gate) { return gated ? silu(gate) * up : maximum(up, Real(0)); }
OPKIT_INLINE Real up_slope(bool gated, Real up, Real gate) { return gated ? silu(gate) : Real(up > 0); }
OPKIT_INLINE Real gate_slope(Real up, Real gate) { return silu_slope(gate) * up; }

OPKIT_INLINE Real value_or(const AnyView<1>& vector, int index, Real absent) {
  return vector ? vector.load(index) : absent;
}

}  // namespace transition
