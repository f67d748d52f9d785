#include <opkit/elementwise.cuh>

struct DropoutAdd {
  template <class T> __device__ static T f(T x, T residual, T noise, T p, T scale) {
    return residual + (noise >= p ? x * scale : 0);
  }

  template <class T> __device__ static auto df(T x, T residual, T noise, T p, T scale) {
    return opkit::partials(noise >= p ? scale : 0, 1);
  }
};

OPKIT_ELEMENTWISE(DropoutAdd, dropout_add_forward, dropout_add_backward)
