// The real one is for host code. Kernels rely on it for the standard headers that it brings in.
#pragma once

#include <cassert>
#include <climits>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
