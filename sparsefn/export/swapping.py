"""Running something else in place of the call that multiplies by a weight."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_SWAPPED = ("linear", "conv1d", "conv2d", "conv3d", "addmm")


class Swapping(TorchFunctionMode):
    """Calls `products[weight](func, values, bias, *geometry)`. A tap inside it sees the usual call."""

    def __init__(self, products: Mapping[Tensor, Callable[..., Tensor]]) -> None:
        super().__init__()
        self.products = products

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if operation in _SWAPPED and len(args) > 1:
            values, weight, *rest = (args[1], args[2], args[0]) if operation == "addmm" else args
            if weight in self.products:
                bias = rest[0] if rest else kwargs.get("bias")
                geometry = {key: value for key, value in kwargs.items() if key != "bias"}
                return self.products[weight](func, values, bias, *rest[1:], **geometry)
        return func(*args, **kwargs)
