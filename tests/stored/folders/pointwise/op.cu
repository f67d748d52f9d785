#include <opkit/elementwise.cuh>

// T is float, or double for fp64 tensors. With several tensors, df is `auto` and returns opkit::partials(dx, dy).
struct Op {
  template <class T> __device__ static T f(T x, T limit) { return limit * tanh(x / limit); }

  template <class T> __device__ static T df(T x, T limit) {
    const T t = tanh(x / limit);
    return 1 - t * t;
  }
};

OPKIT_ELEMENTWISE(Op, pointwise_forward, pointwise_backward)
