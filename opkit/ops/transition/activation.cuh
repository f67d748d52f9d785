// The hidden activation and its gradients. ReLU ignores `gate`.
#pragma once

#include <opkit/projections/operand.cuh>

namespace transition {

using namespace opkit;
using namespace opkit::projections;

struct Activation {
  bool gated;
  Real up, gate, sigmoid_of_gate;

  OPKIT_INLINE Real value() const { return gated ? up_slope() * up : maximum(up, Real(0)); }
  OPKIT_INLINE Real up_slope() const { return gated ? gate * sigmoid_of_gate : Real(up > 0); }
  OPKIT_INLINE Real gate_slope() const { return sigmoid_of_gate * (1 + gate * (1 - sigmoid_of_gate)) * up; }
};

}  // namespace transition
