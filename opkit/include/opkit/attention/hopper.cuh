// Forward and backward on Hopper's tensor cores.
#pragma once

#include <opkit/attention/hopper_backward.cuh>
#include <opkit/attention/hopper_forward.cuh>
