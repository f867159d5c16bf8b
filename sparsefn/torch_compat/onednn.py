"""oneDNN's float32 linear layer, which torch exposes only as a private operator."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

HAS_LINEAR = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` by oneDNN, or by `F.linear` itself if this torch lacks the operator."""
    if not HAS_LINEAR:
        return F.linear(x, weight, bias)
    out: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return out
