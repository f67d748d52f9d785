PTX = "dropout_add"
FORWARD = "dropout_add_forward"
BACKWARD = "dropout_add_backward"
