#include <opkit/multiplication.cuh>
