"""Files: any pytree of tensors and compressed leaves as one safetensors file."""
