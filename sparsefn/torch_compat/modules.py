"""Where a module keeps its tensors and its children.

Each function raises a KeyError or an AttributeError if torch renames what it reads.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

TENSOR_TABLES = ("_parameters", "_buffers")
"""The keys in `vars(module)` of the dicts that hold its own parameters and buffers."""
Convolution = nn.modules.conv._ConvNd
RunningNorm = nn.modules.batchnorm._NormBase
"""The base of BatchNorm and InstanceNorm."""


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The dict that holds the module's own buffers, not a copy of it."""
    return module._buffers


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own parameters, not a copy of it."""
    return module._parameters


def child_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's children, each under every name that it has."""
    return module._modules


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook of its own runs before or after the module's `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def affects_forward(key: str) -> bool:
    """False for the entries of `vars(module)` that serve only saving or the backward pass."""
    idle = ("_backward", "_state_dict", "_load_state_dict", "_non_persistent", "_forward_hooks_")
    return not key.startswith(idle)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside the wrapper that `torch.compile` returns, or else `model`."""
    return model.get_submodule("_orig_mod") if type(model).__name__ == "OptimizedModule" else model


def replace_modules(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Replaces submodules of `model` in place, under every name that each has."""
    for parent in list(model.modules()):
        children = parent._modules
        children.update(
            {k: replacements[c] for k, c in children.items() if c is not None and c in replacements}
        )


def cached_weights(module: nn.Module) -> dict[str, Any]:
    """The plain attributes in which a call leaves tensors that it took from the parameters.

    An RNN keeps a list of its weights. The hooks of `weight_norm`, `spectral_norm` and
    `torch.nn.utils.prune` assign the weight that they compute.
    """
    if isinstance(module, nn.RNNBase):
        cached = {key: vars(module)[key] for key in ("_flat_weights", "_flat_weight_refs")}
    else:
        cached = {}
    for hook in module._forward_pre_hooks.values():
        name = getattr(hook, "_tensor_name", None) or getattr(hook, "name", None)
        if isinstance(name, str) and isinstance(vars(module).get(name), Tensor):
            cached[name] = vars(module)[name]
    return cached


def turn_off_fused_layers(model: nn.Module) -> None:
    """Makes torch's encoders call their attention and norms, and not one kernel on those weights."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu *= 0  # which only the choice of that kernel reads
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor &= False
