PTX = "sigmoid_gate"
FORWARD = "sigmoid_gate_forward"
BACKWARD = "sigmoid_gate_backward"
