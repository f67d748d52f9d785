#include <opkit/rowwise.cuh>

using Real = opkit::config::Real;

// 0 for a target among the classes, and NaN for one that is not.
template <class Values> __device__ Real spoilt(const Values& v) {
  return v.target >= 0 && v.target < v.width ? 0 : opkit::not_a_number<Real>();
}

struct CrossEntropy {
  template <class Row, class Values> __device__ static void forward(Row& row, Values& v) {
    const Real logit = row.at(v.target).input;
    const auto powers = row.exponentials([](auto e) { return e.input; });
    v.top = powers.shift(powers.top);
    v.log_total = log(powers.total);
    Real picked = logit - v.top;
    if constexpr (variant::smooths)
      picked = (1 - v.label_smoothing) * picked + v.label_smoothing * row.mean([&](auto e) { return e.input - v.top; });
    v.loss = v.target == v.ignore_index ? 0 : v.log_total - picked + spoilt(v);
  }

  template <class Row, class Values> __device__ static void backward(Row& row, Values& v) {
    const Real smoothing = variant::smooths ? v.label_smoothing : 0, grad = v.grad_loss + spoilt(v);
    const Real others = smoothing / v.width, own = 1 - smoothing + others;
    row.each([&](auto& e) {
      const Real share = opkit::stored_exp(e.input - v.top - v.log_total);
      e.grad_input = v.target == v.ignore_index ? 0 : grad * (share - (e.column == v.target ? own : others));
    });
  }
};

OPKIT_ROWWISE(CrossEntropy, cross_entropy_forward, cross_entropy_backward)
