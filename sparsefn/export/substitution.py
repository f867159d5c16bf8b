"""Running a kernel in place of the call that multiplies by a weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsefn.models.layer_call import LayerCall, decode_call

Product = Callable[[LayerCall], Tensor]
"""Computes what a layer's call would, bias included."""
OUTPUTS_FIRST = ("linear", "conv1d", "conv2d", "conv3d")
"""The calls whose weight is `[out, in, ...]`. That of `addmm` is `[in, out]`."""


class SubstituteProducts(TorchFunctionMode):
    """Hands each layer call to `products[weight]`. A tap inside this mode sees the usual call."""

    def __init__(self, products: Mapping[Tensor, Product]) -> None:
        super().__init__()
        self.products = products

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = decode_call(func, args, kwargs or {})
        if call is not None and call.weight in self.products:
            # The keywords of addmm, alpha and beta, scale its terms. No kernel does that.
            is_affine = call.operation == "addmm" and not call.kwargs
            if is_affine or call.operation in OUTPUTS_FIRST:
                return self.products[call.weight](call)
        return func(*args, **(kwargs or {}))
