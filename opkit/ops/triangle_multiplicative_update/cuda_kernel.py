from opkit.kernels.multiplication import launches

PTX = "triangle_multiplicative_update"
FORWARD, BACKWARD, KERNELS = launches.FORWARD, launches.BACKWARD, launches.KERNELS
variants, forward, backward = launches.variants, launches.forward, launches.backward
