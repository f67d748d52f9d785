PTX = "softclip"
FORWARD = "softclip_forward"
BACKWARD = "softclip_backward"
