PTX = "snake"
FORWARD = "snake_forward"
BACKWARD = "snake_backward"
