#if OPKIT_VARIANT_fused
#include "fused.cuh"
#else
#include <opkit/projections/gradients.cuh>

#include "staged.cuh"
#endif
