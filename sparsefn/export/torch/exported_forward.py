"""An exported model's `forward`, under the modes that its kernels and activations need."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.trees import map_tensors
from sparsefn.export.substitution import SubstituteProducts
from sparsefn.export.torch.activation_quantizer import ActivationQuantizer
from sparsefn.export.torch.channels_last import ViewChannelsLast
from sparsefn.export.torch.kernel_layer import KernelLayer
from sparsefn.export.torch.recording import active_recorder
from sparsefn.formats.activation import Activation
from sparsefn.models.tap import Tap


class ExportedForward:
    """Taps the activations in `hooks`. With `channels_last`, outputs are made contiguous again."""

    def __init__(
        self, model: nn.Module, hooks: Mapping[str, Activation], channels_last: bool
    ) -> None:
        self.model, self.channels_last = model, channels_last
        self.instance_forward = vars(model).get("forward")
        self.hooks = {site: ActivationQuantizer(activation) for site, activation in hooks.items()}

    @property
    def __signature__(self) -> inspect.Signature:  # transformers reads it
        return inspect.signature(type(self.model).forward.__get__(self.model))

    @property
    def __code__(self) -> Any:  # torch.export reads it
        return type(self.model).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.channels_last:
            return self._with_hooks(*args, **kwargs)
        # A recorder does the same for views, and must see them as they were called.
        is_recorded = not torch.compiler.is_compiling() and active_recorder.get() is not None
        with contextlib.nullcontext() if is_recorded else ViewChannelsLast():
            out = self._with_hooks(*args, **kwargs)
        return map_tensors(Tensor.contiguous, out)

    def _with_hooks(self, *args: Any, **kwargs: Any) -> Any:
        if not self.hooks:
            return self._forward(*args, **kwargs)
        layers = [m for m in self.model.modules() if isinstance(m, KernelLayer) and m.tapped]
        markers = {layer.name: layer.marker for layer in layers}
        tap = Tap({**markers, **dict(self.model.named_parameters())}, self.hooks)
        tap.names.update({layer.marker: layer.name for layer in layers})  # tied ones share a name
        with SubstituteProducts({layer.marker: layer.substitute for layer in layers}):
            return tap.run(self._forward, *args, **kwargs)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.instance_forward is not None:
            return self.instance_forward(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)
