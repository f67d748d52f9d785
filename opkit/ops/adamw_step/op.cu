#include <opkit/elementwise.cuh>

struct AdamwStep {
  template <class T>
  __device__ static auto f(T param, T grad, T mean, T square, T step, T lr, T rate1, T rate2, T eps, T weight_decay) {
    mean = (1 - rate1) * mean + rate1 * grad;
    square = (1 - rate2) * square + rate2 * grad * grad;
    const T filled1 = -expm1(step * log1p(-rate1)), filled2 = -expm1(step * log1p(-rate2));  // 1 - beta ^ step
    const T change = mean / (sqrt(square) * rsqrt(filled2) + eps);
    return opkit::values(param * (1 - lr * weight_decay) - lr / filled1 * change, mean, square);
  }
};

OPKIT_ELEMENTWISE(AdamwStep, adamw_step_forward)
