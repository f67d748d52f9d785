#if OPKIT_VARIANT_fused
#include "fused.cuh"
#else
#include "staged.cuh"
#endif

using namespace triangle;

OPKIT_KERNEL(triangle_unfold, 1024)(TRIANGLE_ARGUMENTS(), TRIANGLE_ARGUMENTS(grad_), View<const Real, 2> y_sums,
                                    View<const Real, 2> z_sums, int width, int hidden) {
  unfold(TRIANGLE_PARAMETERS(), TRIANGLE_PARAMETERS(grad_), y_sums, z_sums, width, hidden);
}

#if OPKIT_VARIANT_fused

OPKIT_KERNEL(triangle_fold_tiles)(TRIANGLE_ARGUMENTS(), Operand* weights, float* biases) {
  fused::fold(TRIANGLE_PARAMETERS(), weights, biases);
}

OPKIT_KERNEL(triangle_project_in, group_size* variant::project_in, 1)
(View<const Storage, 4> x, AnyView<3> mask, const Operand* weights, const float* biases, Plane* a, Plane* b, int first,
 int end, int tokens, int side, float eps) {
  fused::project_in(x, mask, weights, biases, a, b, {first, end, tokens, side}, eps);
}

OPKIT_KERNEL(triangle_project_out, group_size* variant::project_out, 1)
(View<const Storage, 4> x, const Plane* t, const Operand* weights, const float* biases, View<Storage, 4> out, int first,
 int end, int tokens, int side, float eps) {
  fused::project_out(x, t, weights, biases, out, {first, end, tokens, side}, eps);
}

OPKIT_KERNEL(triangle_project_out_backward, group_size* variant::project_out_backward, 1)
(View<const Storage, 4> x, const Plane* t, View<const Storage, 4> grad_out, const Operand* weights, const float* biases,
 Plane* grad_t, Operand* grad_g, Operand* grad_p, Operand* normed, int first, int end, int tokens, int side,
 float eps) {
  fused::project_out_backward(x, t, grad_out, weights, biases, grad_t, grad_g, grad_p, normed,
                              {first, end, tokens, side}, eps);
}

OPKIT_KERNEL(triangle_project_in_backward, group_size* variant::project_in_backward, 1)
(View<const Storage, 4> x, AnyView<3> mask, const Plane* grad_a, const Plane* grad_b, const Operand* grad_g_out,
 const Operand* weights, const float* biases, View<Storage, 4> grad_x, float* grad_mask, Operand* grad_projected,
 Operand* normed, int first, int end, int tokens, int side, float eps) {
  fused::project_in_backward(x, mask, grad_a, grad_b, grad_g_out, weights, biases, grad_x, grad_mask, grad_projected,
                             normed, {first, end, tokens, side}, eps);
}

#else

// Both matrices come as zeros.
OPKIT_KERNEL(triangle_fold_rows)
(TRIANGLE_ARGUMENTS(), Operand* of_y, int y_pitch, Operand* of_z, int z_pitch, int width, int hidden) {
  fold(TRIANGLE_PARAMETERS(), width, hidden, [&](int64 row, int column, Real value) {
    const int outs = 4 * hidden + width;
    (row < outs ? of_y + row * y_pitch : of_z + (row - outs) * z_pitch)[column] = narrow<Operand>(value);
  });
}

OPKIT_KERNEL(triangle_normalize_rows)
(View<const Storage, 4> x, Operand* normed, int pitch, Real eps, int tokens, int side, int width) {
  staged::normalize_rows(x, {normed, {pitch, 1}}, {tokens, side, width}, eps);
}

OPKIT_KERNEL(triangle_normalize_rows_backward)
(View<const Storage, 4> x, const Operand* grad_normed, int pitch, View<Storage, 4> grad_x, Real eps, int tokens,
 int side, int width) {
  staged::normalize_rows_backward(x, {grad_normed, {pitch, 1}}, grad_x, {tokens, side, width}, eps);
}

OPKIT_KERNEL(triangle_gate_rows)
(const Operand* p, const Operand* g, View<Storage, 4> out, int tokens, int side, int width) {
  staged::gate_rows(p, g, out, {tokens, side, width});
}

OPKIT_KERNEL(triangle_gate_rows_backward)
(Operand* p, Operand* g, View<const Storage, 4> grad_out, int tokens, int side, int width) {
  staged::gate_rows_backward(p, g, grad_out, {tokens, side, width});
}

OPKIT_KERNEL(triangle_gate_columns)
(const Operand* projected, AnyView<3> mask, Plane* planes, int tokens, int side, int hidden) {
  staged::gate_columns(projected, mask, planes, {tokens, side, hidden});
}

OPKIT_KERNEL(triangle_gate_columns_backward, staged::threads)
(Operand* projected, AnyView<3> mask, const Plane* grad_planes, Real* grad_mask, int tokens, int side, int hidden) {
  staged::gate_columns_backward(projected, mask, grad_planes, grad_mask, {tokens, side, hidden});
}

OPKIT_KERNEL(triangle_normalize_columns)
(const Plane* t, Operand* normed, int pitch, Real eps, int tokens, int side, int hidden) {
  staged::normalize_columns(t, normed, pitch, {tokens, side, hidden}, eps);
}

OPKIT_KERNEL(triangle_normalize_columns_backward)
(const Plane* t, const Operand* grad_normed, Plane* grad_t, Real eps, int tokens, int side, int hidden) {
  staged::normalize_columns_backward(t, grad_normed, grad_t, {tokens, side, hidden}, eps);
}

#endif
