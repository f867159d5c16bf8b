"""Folders in the compressed-tensors format, for transformers and vLLM."""
