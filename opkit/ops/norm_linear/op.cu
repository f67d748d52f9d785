#if OPKIT_VARIANT_fused
#include "narrow.cuh"
#else
#include <opkit/projections/gradients.cuh>
#include <opkit/projections/norm.cuh>
#endif
