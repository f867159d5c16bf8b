"""Quantization of weights and of the activations that meet them."""
