"""What sparsefn knows of the wrappers of PEFT. Nothing here imports that library."""

from __future__ import annotations

import re

from torch import Tensor, nn

_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.|$)")


def unwrapped_name(name: str) -> str:
    """The name of a layer or a leaf, without the parts that a wrapper around that layer adds."""
    return _WRAPPERS.sub("", name)


def dora_layers(model: nn.Module) -> set[nn.Module]:
    """The layers inside DoRA wrappers, which read their weights at every call to take a norm."""
    wrappers = [
        module for module in model.modules() if getattr(module, "lora_magnitude_vector", ())
    ]
    return {layer for wrapper in wrappers for layer in wrapper.modules()}


def adapter_parameters(model: nn.Module) -> set[Tensor]:
    """The parameters of adapters, and of those copies of a `modules_to_save` layer that do not run."""
    found: set[Tensor] = set()
    for module in model.modules():
        children = dict(module.named_children())
        if "modules_to_save" in children:
            copies = children["modules_to_save"].named_children()
            active = [copy for key, copy in copies if key in getattr(module, "active_adapters", ())]
            base = active[0] if active else children.get("original_module")
        elif hasattr(module, "adapter_layer_names"):
            base = children.get("base_layer", children.get("original_module"))
        elif hasattr(module, "peft_config") and "prompt_encoder" in children:
            base = children.get("base_model")
        else:
            continue
        found |= set(module.parameters()) - set(base.parameters()) if base is not None else set()
    return found
