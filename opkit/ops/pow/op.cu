#include <opkit/elementwise.cuh>
#include <opkit/formula.cuh>

struct Pow {
  template <class T> __device__ static T f(T x, T exponent) { return opkit::power(x, exponent); }

  template <class T> __device__ static T df(T x, T exponent) {
    return exponent == 0 ? 0 : exponent * f(x, exponent - 1);
  }
};

OPKIT_ELEMENTWISE(Pow, pow_forward, pow_backward)
