PTX = "pointwise"
FORWARD = "pointwise_forward"
BACKWARD = "pointwise_backward"
