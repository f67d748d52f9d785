"""The launches of the kernels in a copy of opkit 0.1's triangle_multiplicative_update, which take other parameters."""
