#if OPKIT_VARIANT_fused
#include "fused.cuh"
#else
#include "staged.cuh"
#endif
