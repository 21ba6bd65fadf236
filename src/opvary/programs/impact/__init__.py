"""A whole model on the kernels: what their errors do to its output, and the cheapest settings for a goal."""
