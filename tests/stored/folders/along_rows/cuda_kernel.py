PTX = "along_rows"
FORWARD = "along_rows_forward"
BACKWARD = "along_rows_backward"
REDUCTIONS = 1, 1  # over the row, in forward and in backward
