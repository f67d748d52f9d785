// What mod.py has fixed about an operand of a family's kernel. It is known at compile time, so it costs no branch.
#pragma once

#include <opkit/discrete.cuh>
#include <opkit/dtypes.cuh>

#if OPKIT_HAS_BACKWARD
#define OPKIT_IF_BACKWARD(...) __VA_ARGS__
#else
#define OPKIT_IF_BACKWARD(...)
#endif

// A prelude that names one kernel leaves the others empty.
#ifdef OPKIT_ONLY
#define OPKIT_IS_BUILT(symbol) opkit::starts_with(OPKIT_ONLY, #symbol "_")
#else
#define OPKIT_IS_BUILT(symbol) true
#endif

namespace opkit {

__device__ constexpr bool starts_with(const char* text, const char* start) {
  return !*start || (*text == *start && starts_with(text + 1, start + 1));
}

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
