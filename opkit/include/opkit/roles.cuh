// What mod.py has fixed about an operand of a family's kernel. It is known at compile time, so it costs no branch.
#pragma once

#include <opkit/discrete.cuh>
#include <opkit/dtypes.cuh>

#if OPKIT_HAS_BACKWARD
#define OPKIT_IF_BACKWARD(...) __VA_ARGS__
#else
#define OPKIT_IF_BACKWARD(...)
#endif

namespace opkit {

enum class Role {
  tensor,     // in the kernel's storage type
  any_float,  // in a float type of its own
  discrete,   // in one of the types of config::discrete
  // The rest have no value in memory for each place.
  number,
  uniform,
  normal,
};

}  // namespace opkit
