#if OPKIT_VARIANT_fused
#include "fused_backward.cuh"
#else
#include "staged.cuh"
#endif
