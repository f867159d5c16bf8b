"""Weights that a layer computes from other tensors: `parametrize`, and the hooks that came before it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_KINDS: dict[type, str] = {
    parametrizations._WeightNorm: "weight_norm",
    parametrizations._SpectralNorm: "spectral_norm",
}


class Parametrization(NamedTuple):
    """How `layer` computes its attribute `key`.

    Attributes:
        kind: "weight_norm", "spectral_norm", "prune", or the names of other classes.
        sources: the parameters that it is computed from, by their names in `layer`. The last one
            stands for the weight.
        compute: returns the weight. Call it in eval mode, or spectral norm updates its buffers.
    """

    layer: nn.Module
    key: str
    kind: str
    sources: list[str]
    compute: Callable[[], Tensor]


def parametrizations_of(layer: nn.Module) -> Iterator[Parametrization]:
    if parametrize.is_parametrized(layer):
        lists: Any = layer.parametrizations
        for key, steps in lists.items():
            kind = ", ".join(_KINDS.get(type(s), type(s).__name__.lstrip("_")) for s in steps)
            prefix = f"parametrizations.{key}"
            if sources := [name for name, _ in steps.named_parameters(prefix, recurse=False)]:
                yield Parametrization(layer, key, kind, sources, steps)
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            key, kind, suffixes = hook.name, "weight_norm", ["g", "v"]
            compute = functools.partial(hook.compute_weight, layer)
        elif isinstance(hook, SpectralNorm):
            key, kind, suffixes = hook.name, "spectral_norm", ["orig"]
            compute = functools.partial(hook.compute_weight, layer, False)
        elif isinstance(hook, prune.BasePruningMethod):
            key, kind, suffixes = hook._tensor_name, "prune", ["orig"]
            compute = functools.partial(hook.apply_mask, layer)
        else:
            continue
        sources = [f"{key}_{suffix}" for suffix in suffixes]
        if all(name in layer._parameters for name in sources):
            yield Parametrization(layer, key, kind, sources, compute)


def replace_with_parameter(found: Parametrization, weight: Tensor) -> None:
    """Removes a parametrization from a deep copy of a layer, and leaves `weight` in its place.

    torch's own removers write to the source tensors, and to a class that the copy shares.
    """
    layer: Any = found.layer
    if parametrize.is_parametrized(layer, found.key):
        rest = {key: value for key, value in vars(type(layer)).items() if key != found.key}
        base = type(layer).__bases__[0]
        del layer.parametrizations[found.key]
        layer.__class__ = (
            type(type(layer).__name__, (base,), rest) if layer.parametrizations else base
        )
        if not layer.parametrizations:
            del layer.parametrizations
    else:
        for name in [found.key, *(f"{found.key}_{s}" for s in ("g", "u", "v", "orig", "mask"))]:
            if hasattr(layer, name):
                delattr(layer, name)
        for at, hook in list(layer._forward_pre_hooks.items()):
            if found.key == getattr(hook, "_tensor_name", getattr(hook, "name", None)):
                del layer._forward_pre_hooks[at]
    for hooks in (layer._state_dict_hooks, layer._load_state_dict_pre_hooks):
        for at, hook in list(hooks.items()):  # they would ask for the tensors that are gone
            if getattr(hook, "hook", hook).__module__.startswith("torch.nn.utils"):
                del hooks[at]
    layer.register_parameter(found.key, nn.Parameter(weight, requires_grad=False))


def weight_norm_divisor(direction: Tensor, like: Tensor) -> Tensor:
    """The norms that weight norm divides `direction` by, to the last bit, shaped as `like`."""
    dim = next((axis for axis, size in enumerate(like.shape) if size > 1), 0) if like.ndim else -1
    norms = torch.norm_except_dim(direction, 2, dim if like.numel() > 1 else -1).reshape(like.shape)
    is_fused = like.shape[dim : dim + 1] == direction.shape[dim : dim + 1] and like.ndim > 0
    if is_fused and dim in (0, direction.ndim - 1) and direction.dtype == torch.float32:
        given = direction.detach().contiguous(), norms.detach().contiguous()
        return norms + (torch._weight_norm_interface(*given, dim)[1] - norms).detach()
    return norms
