"""How an op appears to torch: operators, autograd, Inductor and DTensor."""
