"""A `torch.export` program with quantize and dequantize operators, for ExecuTorch."""
