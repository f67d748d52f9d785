// Tiled attention with additive biases and a key mask, forward and backward. opkit/kernels/attention/tiling.py
// launches these kernels, and gives each variant its tile shapes.
#pragma once

#include <opkit/attention/backward.cuh>
#include <opkit/attention/forward.cuh>

// The fields of `Arguments`, in order.
#define OPKIT_ATTENTION_PARAMETERS                                                                                   \
  opkit::attention::Input q, opkit::attention::Input k, opkit::attention::Input v, opkit::attention::Input out,      \
      opkit::attention::Input grad_out, opkit::attention::PerToken top, opkit::attention::PerToken log_total,        \
      opkit::attention::PerToken delta, opkit::attention::PerToken streamed_values, opkit::attention::PerToken bias_1, \
      opkit::attention::PerToken bias_2, opkit::attention::Mask mask, opkit::attention::Output result,               \
      opkit::attention::Output result_2, opkit::attention::Sums sums, int kind_1, int kind_2, int rows, int heads,   \
      int queries, int keys, int width, int v_width, int splits, opkit::config::Real scale
#define OPKIT_ATTENTION_ARGUMENTS                                                                                    \
  {{q, k, v, out, grad_out, top, log_total, delta, streamed_values, bias_1, bias_2, mask, result, result_2, sums,    \
    kind_1, kind_2, rows, heads, queries, keys, width, v_width, splits, scale}}

// A variant has the portable kernels or Hopper's.
#if OPKIT_VARIANT_hopper
#include <opkit/attention/hopper.cuh>
#define OPKIT_ATTENTION_MAP(tensor) const __grid_constant__ opkit::TensorMap tensor##_boxes
#define OPKIT_ATTENTION_KERNEL(name, Problem, pass, ...)                                                          \
  OPKIT_KERNEL(name##_hopper_##pass, opkit::attention::hopper::threads, 1)(                                       \
      __VA_ARGS__, OPKIT_ATTENTION_MAP(k), OPKIT_ATTENTION_MAP(v), OPKIT_ATTENTION_MAP(bias), int jobs,           \
      int heads_first, OPKIT_ATTENTION_PARAMETERS) {                                                              \
    opkit::attention::hopper::pass(Problem OPKIT_ATTENTION_ARGUMENTS,                                             \
                                   {OPKIT_ATTENTION_##pass, &bias_boxes, jobs, heads_first});                     \
  }
// The tensors that each pass holds, and those that it streams.
#define OPKIT_ATTENTION_forward {&q_boxes}, {&k_boxes, &v_boxes}
#define OPKIT_ATTENTION_query_gradient {&q_boxes, &grad_out_boxes}, {&k_boxes, &v_boxes}
#define OPKIT_ATTENTION_key_gradients {&k_boxes, &v_boxes}, {&q_boxes, &grad_out_boxes}
#define OPKIT_ATTENTION_KERNELS(name, Problem)                                                                 \
  OPKIT_ATTENTION_KERNEL(name, Problem, forward, OPKIT_ATTENTION_MAP(q))                                       \
  OPKIT_ATTENTION_KERNEL(name, Problem, query_gradient, OPKIT_ATTENTION_MAP(grad_out), OPKIT_ATTENTION_MAP(q)) \
  OPKIT_ATTENTION_KERNEL(name, Problem, key_gradients, OPKIT_ATTENTION_MAP(grad_out), OPKIT_ATTENTION_MAP(q))
#else
#define OPKIT_ATTENTION_KERNEL(name, Problem, pass, ...)                                                           \
  OPKIT_KERNEL(name##_##pass, 32 * variant::pass##_warps * variant::pass##_rows,                                   \
               variant::pass##_blocks)(OPKIT_ATTENTION_PARAMETERS) {                                               \
    opkit::attention::pass<variant::pass##_groups, variant::pass##_warps, variant::pass##_rows __VA_ARGS__>(       \
        Problem OPKIT_ATTENTION_ARGUMENTS);                                                                        \
  }
#define OPKIT_ATTENTION_KERNELS(name, Problem)          \
  OPKIT_ATTENTION_KERNEL(name, Problem, forward)        \
  OPKIT_ATTENTION_KERNEL(name, Problem, query_gradient) \
  OPKIT_ATTENTION_KERNEL(name, Problem, key_gradients)  \
  OPKIT_ATTENTION_KERNEL(name, Problem, bias_gradient, , variant::bias_gradient_stages)
#endif

#define OPKIT_ATTENTION(name, Problem)                                                                                \
  OPKIT_KERNEL(name##_pack_bias)(opkit::AnyView<5> bias, opkit::config::Real* packed,  int rows, int heads, int held, \
                                 int streamed, opkit::int64 count) {                                                  \
    opkit::attention::pack_bias(bias, packed, rows, heads, held, streamed, count);                                    \
  }                                                                                                                   \
  OPKIT_ATTENTION_KERNELS(name, Problem)
