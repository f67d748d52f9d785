"""The Python half of <opkit/messages.cuh>."""
