"""A formula as a graph: tracing it, differentiating it, and writing it out as Python and as CUDA."""
