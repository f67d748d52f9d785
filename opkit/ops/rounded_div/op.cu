#include <opkit/elementwise.cuh>
#include <opkit/formula.cuh>

struct RoundedDiv {
  template <class T> __device__ static T f(T x, T y) {
    return variant::rounding_mode_floor ? opkit::floor_divide(x, y) : trunc(x / y);
  }

  template <class T> __device__ static auto df() { return opkit::partials(0, 0); }
};

OPKIT_ELEMENTWISE(RoundedDiv, rounded_div_forward, rounded_div_backward)
