"""Letting a model `view` an image whose channels a kernel has put last."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

VIEWS = (Tensor.view, Tensor.view_as)


class ViewChannelsLast(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return view(func, *args, **kwargs or {}) if func in VIEWS else func(*args, **kwargs or {})


def view(func: Any, values: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one of `VIEWS`, on contiguous values if it needs them."""
    if values.is_contiguous():
        return func(values, *args, **kwargs)
    if torch.compiler.is_compiling():
        return func(values.contiguous(), *args, **kwargs)
    try:
        return func(values, *args, **kwargs)
    except RuntimeError:
        values.set_(values.contiguous())  # type: ignore[call-overload] # so writes to the view reach it
    return func(values, *args, **kwargs)
