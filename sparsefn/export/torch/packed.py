"""The module that stands in for a layer, and runs its kernel."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function

from sparsefn.export.torch.rounding import Rounding
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed

_DESCRIPTIONS = """in_features out_features nf nx in_channels out_channels kernel_size stride padding
    dilation groups num_embeddings embedding_dim padding_idx""".split()


class Packed(nn.Module):
    """A linear, convolution or embedding layer whose weight only its kernel can read.

    Attributes:
        marker: an empty tensor that a tap takes for the weight, if one must see this layer.
    """

    marker: Tensor
    bias: Tensor | None

    def __init__(self, layer: nn.Module, name: str, leaf: Compressed, kernel: nn.Module) -> None:
        super().__init__()
        vars(self).update({key: vars(layer)[key] for key in _DESCRIPTIONS if key in vars(layer)})
        self.name, self.weight_shape, self.kernel, self.tapped = name, leaf.shape, kernel, False
        self.is_linear = isinstance(layer, nn.Linear)
        inputs: Activation | None = leaf.activations.get("input")
        rounds = inputs is not None and not hasattr(kernel, "rounding")
        self.rounding = Rounding(inputs) if inputs is not None and rounds else None
        self.register_parameter("bias", getattr(layer, "bias", None))
        self.register_buffer("marker", leaf.values.new_empty(0, dtype=leaf.dtype), persistent=False)

    @property
    def weight(self) -> Unreadable:
        return Unreadable(self)

    def forward(self, input: Tensor) -> Tensor:
        if self.tapped and (torch.compiler.is_compiling() or has_torch_function((input,))):
            return F.linear(input, self.marker)  # which `Swapping` turns into `product`
        return self.product(input, self._parameters["bias"])  # a tenth of the time of `self.bias`

    def swapped(self, func: Any, values: Tensor, bias: None) -> Tensor:
        return self.product(values, self.bias)

    def product(self, values: Tensor, bias: Tensor | None) -> Tensor:
        values = values.detach() if values.requires_grad else values
        kernel: Any = self._modules["kernel"]
        out: Tensor = kernel.forward(
            values if self.rounding is None else self.rounding(values), bias
        )
        return out


class Unreadable:
    """What a packed layer has for a weight. Models ask for its dtype, or pass it to `F.linear`."""

    requires_grad = False

    def __init__(self, layer: Packed) -> None:
        self.layer, self.shape = layer, layer.weight_shape
        self.dtype, self.device = layer.marker.dtype, layer.marker.device

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = dict(zip(("input", "weight", "bias"), args, strict=False), **(kwargs or {}))
        weight = given.get("weight")
        if func is F.linear and isinstance(weight, cls) and weight.layer.is_linear:
            return weight.layer.product(given["input"], given.get("bias"))
        flat = [
            x
            for arg in (*args, *given.values())
            for x in (arg if type(arg) in (list, tuple) else [arg])
        ]
        return next(x for x in flat if isinstance(x, cls))._refuse(TypeError)

    def __rmatmul__(self, other: Tensor) -> NoReturn:
        self._refuse(TypeError)

    def __getattr__(self, name: str) -> NoReturn:
        self._refuse(AttributeError)

    def _refuse(self, kind: type[Exception]) -> NoReturn:
        raise kind(
            f"the model reads {self.layer.name!r} itself, which is packed. Keep it as it is: "
            f"sf.export.module(model, small, kernels={{{self.layer.name!r}: 'dense'}})."
        )
