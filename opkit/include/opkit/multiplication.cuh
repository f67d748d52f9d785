// The triangle multiplication's kernels. opkit/kernels/multiplication has their variants and launches.
#pragma once

#if !OPKIT_VARIANT_fused
#include "multiplication/staged.cuh"
#elif OPKIT_VARIANT_forward
#include "multiplication/forward.cuh"
#else
#include "multiplication/input_backward.cuh"
#include "multiplication/output_backward.cuh"
#endif
#if OPKIT_VARIANT_sums
#include "multiplication/input_sums.cuh"
#endif

using namespace triangle;

OPKIT_KERNEL(triangle_unfold, 1024)(TRIANGLE_ARGUMENTS(), TRIANGLE_ARGUMENTS(grad_), View<const Real, 2> in_sums,
                                    View<const Real, 2> g_sums, View<const Real, 2> p_sums, int width, int hidden) {
  unfold(TRIANGLE_PARAMETERS(), TRIANGLE_PARAMETERS(grad_), in_sums, g_sums, p_sums, width, hidden);
}

#if OPKIT_VARIANT_fused

OPKIT_KERNEL(triangle_fold_tiles)(TRIANGLE_ARGUMENTS(), TRIANGLE_DRAW, Operand* weights, float* biases) {
  fused::fold(TRIANGLE_PARAMETERS(), weights, biases);
  draw_kept(key, chance, kept, kept_rows, fused::width, [](int bit) { return fused::Kept::channel(bit); });
}

#define TRIANGLE_TILES const Operand *weights, const float *biases, int first, int end, int tokens, int side, float eps
#define TRIANGLE_RUN(Pass, ...) fused::run<fused::Pass>({__VA_ARGS__, eps}, weights, biases, first, end, tokens, side)

#if OPKIT_VARIANT_forward

OPKIT_KERNEL(triangle_project_in, fused::threads<fused::ProjectIn>, 1)
(View<const Storage, 4> x, AnyView<3> mask, Plane* a, Plane* b, TRIANGLE_TILES) {
  TRIANGLE_RUN(ProjectIn, x, mask, a, b);
}

OPKIT_KERNEL(triangle_project_out, fused::threads<fused::ProjectOut>, 1)
(View<const Storage, 4> x, const Plane* t, View<Storage, 4> out, int residual, TRIANGLE_DROPOUT, TRIANGLE_TILES) {
  TRIANGLE_RUN(ProjectOut, x, t, out, bool(residual), {kept, scale, by_row});
}

#else

OPKIT_KERNEL(triangle_project_out_backward, fused::threads<fused::ProjectOutBackward>, 1)
(View<const Storage, 4> x, const Plane* t, View<const Storage, 4> grad_out, Plane* grad_t, Operand* grad_g,
 Operand* grad_p, Operand* normed, float* sums, TRIANGLE_DROPOUT, TRIANGLE_TILES) {
  TRIANGLE_RUN(ProjectOutBackward, x, t, grad_out, grad_t, grad_g, grad_p, normed, sums, {kept, scale, by_row});
}

OPKIT_KERNEL(triangle_project_in_backward, fused::threads<fused::ProjectInBackward>, 1)
(View<const Storage, 4> x, AnyView<3> mask, const Plane* grad_a, const Plane* grad_b, const Operand* grad_g_out,
 View<const Storage, 4> passed, View<Storage, 4> grad_x, float* grad_mask, Operand* grad_projected, Operand* normed,
 float* dense_mask, TRIANGLE_TILES) {
  TRIANGLE_RUN(ProjectInBackward, x, mask, grad_a, grad_b, grad_g_out, passed, grad_x, grad_mask, grad_projected,
               normed, dense_mask);
}

#endif
#if OPKIT_VARIANT_sums

OPKIT_KERNEL(triangle_input_sums, fused::InputSums::threads, 1)
(const Plane* grad_a, const Plane* grad_b, const Operand* normed, const float* dense_mask, float* sums,
 const Operand* weights, const float* biases, int tiles, int side) {
  fused::InputSums{grad_a, grad_b, normed, dense_mask, tiles, side}(weights, biases, sums);
}

#endif

#else

// Both matrices come as zeros.
OPKIT_KERNEL(triangle_fold_rows)
(TRIANGLE_ARGUMENTS(), TRIANGLE_DRAW, Operand* of_y, int y_pitch, Operand* of_z, int z_pitch, int width, int hidden) {
  draw_kept(key, chance, kept, kept_rows, width, [](int bit) { return bit; });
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
(View<const Storage, 4> x, const Operand* grad_normed, int pitch, View<const Storage, 4> passed,
 View<Storage, 4> grad_x, Real eps, int tokens, int side, int width) {
  staged::normalize_rows_backward(x, {grad_normed, {pitch, 1}}, passed, grad_x, {tokens, side, width}, eps);
}

OPKIT_KERNEL(triangle_gate_rows)
(const Operand* p, const Operand* g, View<const Storage, 4> residual, TRIANGLE_DROPOUT, View<Storage, 4> out,
 int tokens, int side, int width) {
  staged::gate_rows(p, g, residual, {kept, scale, by_row}, out, {tokens, side, width});
}

OPKIT_KERNEL(triangle_gate_rows_backward)
(Operand* p, Operand* g, View<const Storage, 4> grad_out, TRIANGLE_DROPOUT, int tokens, int side, int width) {
  staged::gate_rows_backward(p, g, grad_out, {kept, scale, by_row}, {tokens, side, width});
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
