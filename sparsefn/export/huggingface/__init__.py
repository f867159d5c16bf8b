"""Exports for transformers models: compressed-tensors folders, and the KV cache in ONNX."""
