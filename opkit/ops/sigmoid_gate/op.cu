#include <opkit/elementwise.cuh>

struct SigmoidGate {
  template <class T> __device__ static T f(T gate, T x) { return opkit::sigmoid(gate) * x; }

  template <class T> __device__ static auto df(T gate, T x) {
    const T share = opkit::sigmoid(gate);
    return opkit::partials(share * (1 - share) * x, share);
  }
};

OPKIT_ELEMENTWISE(SigmoidGate, sigmoid_gate_forward, sigmoid_gate_backward)
