#include <opkit/rowwise.cuh>

// Storing q rounds it to its dtype.
struct Quantize {
  using Real = opkit::config::Real;

  template <class Row, class Values> __device__ static void forward(Row& row, Values& v) {
    const Real most = variant::format_int8 ? 127 : 448;
    const float scale = row.max([](auto e) { return fabs(e.x); }) / most;
    const bool finite = isfinite(scale);
    v.scale = !finite ? opkit::not_a_number<Real>() : scale == 0 ? 1 : scale;
    row.each([&](auto& e) { e.q = finite ? fmin(fmax(e.x / v.scale, -most), most) : 0; });
  }
};

OPKIT_ROWWISE(Quantize, quantize_forward)
