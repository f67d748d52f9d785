PTX = "cross_entropy"
FORWARD = "cross_entropy_forward"
BACKWARD = "cross_entropy_backward"
