"""Sparsity in activations."""
