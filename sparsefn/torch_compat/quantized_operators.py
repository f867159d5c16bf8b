"""The `quantized_decomposed` operators, which torch defines in a private module."""

from __future__ import annotations

import importlib
from typing import Any

import torch


def quantized_decomposed() -> Any:
    """Registers the operators and returns their namespace. Raises if torch has moved them."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")
    return torch.ops.quantized_decomposed
