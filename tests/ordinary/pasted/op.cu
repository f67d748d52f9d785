#ifdef OPKIT_VARIANT_plain
#include "plain.cuh"
#else
#include "groups.cuh"
#include "narrow.cuh"
#include "serving.cuh"
#endif
