"""Links that make activations sparse."""
