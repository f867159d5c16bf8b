"""int8 kernels inside attention and recurrent layers, which torch runs as one call on all their weights."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sparsefn.export.torch.kernel_layer import KernelLayer
from sparsefn.models import attention
from sparsefn.models.layer_call import decode_call
from sparsefn.models.recurrent import decode_recurrence
from sparsefn.torch_compat.memory import view_of

HOSTS = (nn.MultiheadAttention, nn.RNNBase, nn.RNNCellBase)


class HostForward:
    """A layer's `forward`, taken apart so that its products run on kernels. It keeps its float weights.

    Attributes:
        kernels: by the name that the layer has for each weight.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.kernels = layer, dict[str, KernelLayer]()

    @staticmethod
    def add(layer: nn.Module, weight: Tensor, kernel: KernelLayer) -> None:
        key = next(name for name, own in layer.named_parameters() if own is weight)
        forward = vars(layer).setdefault("forward", HostForward(layer))
        forward.kernels[key] = kernel
        layer.add_module(f"{key.replace('.', '_')}_kernel", kernel)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.layer).forward.__get__(self.layer))

    @property
    def __code__(self) -> Any:  # torch.export reads it
        return type(self.layer).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # a trace of a recurrence would fix its length
            return type(self.layer).forward(self.layer, *args, **kwargs)
        kernels = {self.layer.get_parameter(key): kernel for key, kernel in self.kernels.items()}
        with _Opening(kernels):
            return type(self.layer).forward(self.layer, *args, **kwargs)


class _Opening(TorchFunctionMode):
    def __init__(self, kernels: dict[Any, KernelLayer]) -> None:
        super().__init__()
        self.kernels = kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return attention.multi_head_attention_forward(*args, **kwargs)
        if func is F.linear and (call := decode_call(func, args, kwargs)):
            return self._linear(call.input, call.weight, call.bias)
        if recurrence := decode_recurrence(func, args, kwargs):
            return recurrence.run(self._linear)
        return func(*args, **kwargs)

    def _linear(self, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight in self.kernels:
            return self.kernels[weight].product(values, bias)
        whole, offset = view_of(weight)
        if whole in self.kernels and 3 * len(weight) == len(whole):  # as cross-attention takes it
            return self.kernels[whole].product(values, bias, offset // weight.numel())
        return F.linear(values, weight, bias)
