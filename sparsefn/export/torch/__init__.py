"""A copy of a model that runs on torch's low-precision and sparse kernels."""
