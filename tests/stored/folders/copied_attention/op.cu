#include <opkit/attention.cuh>

using Problem = opkit::attention::Problem<opkit::attention::tiles, opkit::attention::none, /* may mask */ true>;

OPKIT_ATTENTION(copied_attention, Problem)
