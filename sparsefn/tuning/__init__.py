"""Choosing each layer's sparsity and format under a budget."""
