PTX = "adamw_step"
FORWARD = "adamw_step_forward"
