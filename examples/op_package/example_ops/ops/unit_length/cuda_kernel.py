PTX = "unit_length"
FORWARD = "unit_length_forward"
BACKWARD = "unit_length_backward"
REDUCTIONS = 1, 1  # over the row, in forward and in backward
