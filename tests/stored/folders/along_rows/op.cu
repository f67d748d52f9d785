#include <opkit/rowwise.cuh>

// `e` is one column of the row, and `v` holds the scalars and per-row values, under the names in mod.py.
struct Op {
  template <class Row, class Values> __device__ static void forward(Row& row, Values& v) {
    v.scale = rsqrt(row.sum([](auto e) { return e.x * e.x; }) + v.eps);
    row.each([&](auto& e) { e.y = e.x * v.scale * e.gain; });
  }

  template <class Row, class Values> __device__ static void backward(Row& row, Values& v) {
    const auto along = row.sum([&](auto e) { return e.grad_y * e.gain * (e.x * v.scale); });
    row.each([&](auto& e) {
      e.grad_x = v.scale * (e.grad_y * e.gain - e.x * v.scale * along);
      e.grad_gain = e.grad_y * (e.x * v.scale);
    });
  }
};

OPKIT_ROWWISE(Op, along_rows_forward, along_rows_backward)
