"""The Python half of <opkit/multiplication.cuh>."""
