PTX = "quantize"
FORWARD = "quantize_forward"
REDUCTIONS = 1, 0  # over the row, in forward and in backward
