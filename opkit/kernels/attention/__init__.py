"""The Python half of <opkit/attention.cuh>."""
