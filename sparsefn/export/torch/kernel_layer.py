"""The module that stands in for a layer, and runs its kernel."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import has_torch_function

from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.export.torch.recording import active_recorder
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.models import attention
from sparsefn.models.layer_call import LayerCall
from sparsefn.torch_compat.modules import child_table, parameter_table

_SIZE_ATTRIBUTES = """in_features out_features nf nx in_channels out_channels kernel_size stride padding
    dilation groups num_embeddings embedding_dim padding_idx""".split()


class KernelLayer(nn.Module):
    """A linear, convolution or embedding layer whose weight only its kernel can read.

    Attributes:
        tapped: whether a tap must see this layer's call, to change the activations around it.
        marker: an empty tensor that the tap takes for the weight.
    """

    marker: Tensor
    bias: Tensor | None

    def __init__(self, layer: nn.Module, name: str, leaf: Compressed, kernel: nn.Module) -> None:
        super().__init__()
        vars(self).update({key: vars(layer)[key] for key in _SIZE_ATTRIBUTES if key in vars(layer)})
        self.name, self.weight_shape, self.kernel, self.tapped = name, leaf.shape, kernel, False
        self.is_linear = isinstance(layer, nn.Linear)
        inputs: Activation | None = leaf.activations.get("input")
        rounds = inputs is not None and not hasattr(kernel, "rounding")
        self.rounding = ActivationQuantizer(inputs) if inputs is not None and rounds else None
        self.register_parameter("bias", getattr(layer, "bias", None))
        self.register_buffer("marker", leaf.values.new_empty(0, dtype=leaf.dtype), persistent=False)

    @property
    def weight(self) -> WeightPlaceholder:
        return WeightPlaceholder(self)

    def forward(self, input: Tensor) -> Tensor:
        if self.tapped and (torch.compiler.is_compiling() or has_torch_function((input,))):
            return F.linear(input, self.marker)  # `SubstituteProducts` hands this to `substitute`
        # Reading the tables takes a tenth of the time of `self.bias` and `self.kernel`.
        return self.product(input, parameter_table(self)["bias"])

    def substitute(self, call: LayerCall) -> Tensor:
        return self.product(call.input, self.bias)

    def product(self, values: Tensor, bias: Tensor | None, third: int | None = None) -> Tensor:
        """With `third`, only that third of the outputs of an int8 linear layer."""
        recorder = None if torch.compiler.is_compiling() else active_recorder.get()
        if recorder is not None and not recorder.is_busy:
            return recorder.record(KernelLayer.product, self, values, bias, third)  # type: ignore[no-any-return]
        values = values.detach() if values.requires_grad else values
        kernel = child_table(self)["kernel"]
        kernel = kernel if third is None else kernel.thirds()[third]
        out: Tensor = kernel.forward(
            values if self.rounding is None else self.rounding(values), bias
        )
        return out


class WeightPlaceholder:
    """A `KernelLayer`'s `weight`. A model may ask for its dtype or shape, or pass it to `F.linear`."""

    requires_grad = False

    def __init__(self, layer: KernelLayer) -> None:
        self.layer, self.shape = layer, layer.weight_shape
        self.dtype, self.device = layer.marker.dtype, layer.marker.device

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:  # taken apart, it calls `F.linear`
            return attention.multi_head_attention_forward(*args, **kwargs or {})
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
        error: Any = kind(
            f"the model reads {self.layer.name!r} itself, but a kernel has packed it. Keep it as it is: "
            f"sf.export.module(model, small, kernels={{{self.layer.name!r}: 'dense'}})."
        )
        error.packed_weight = self.layer.name
        raise error
