"""Layers that compute their weight, as under weight norm, spectral norm or `torch.nn.utils.prune`.

Links work on the source: the parameter that the layer rescales or masks to get its weight.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.trees import Leaves, child_name
from sparsefn.formats.compressed import Compressed
from sparsefn.models.isolation import run_in_eval_mode, run_swapped
from sparsefn.torch_compat.parametrizations import Parametrization, parametrizations_of


def parametrized_weights(model: nn.Module) -> dict[str, Parametrization]:
    """Each parametrization in `model`, by the name of its source."""
    return {
        child_name(path, found.sources[-1]): found
        for path, layer in model.named_modules()
        for found in parametrizations_of(layer)
    }


def weight_name(source: str, found: Parametrization) -> str:
    """The name that the weight would have with no parametrization."""
    return source.removesuffix(found.sources[-1]) + found.key


def is_source(name: str | None, operand: Tensor, out: Any) -> bool:
    """Whether an operation that took the leaf `name` is on the way from a source to its weight."""
    return (
        name is not None
        and name.endswith(("_orig", "_v", ".original", ".original1"))
        and isinstance(out, Tensor)
        and out.ndim > 1
        and out.shape == operand.shape
    )


def real_weight(found: Parametrization, leaves: Leaves) -> Tensor:
    """The weight in eval mode, if the layer held `leaves` in place of its own tensors."""
    layer = found.layer
    return run_in_eval_mode(layer, lambda: run_swapped(layer, leaves, found.compute)[0])


def only_rescales(found: Parametrization) -> bool:
    """Whether zeros and levels survive: the weight is its source, masked, times a number for each row."""
    if found.kind in ("weight_norm", "spectral_norm", "prune"):
        return True
    source = found.layer.get_parameter(found.sources[-1])
    if source.is_meta or source.ndim < 2:
        return False
    generator = torch.Generator().manual_seed(0)
    draws = torch.rand(source.shape, generator=generator)
    probe = ((draws - 0.5) * ((draws - 0.5).abs() > 0.2)).to(source)
    # Its own parameters move too: an adapter starts as the identity, and mixes once it is trained.
    trained = {
        name: leaf.detach() + torch.rand(leaf.shape, generator=generator).to(leaf) / 2
        for name, leaf in found.layer.named_parameters()
        if name.startswith(f"parametrizations.{found.key}.") and not leaf.is_meta
    }
    weight = real_weight(found, {**trained, found.sources[-1]: probe})
    if weight.shape != probe.shape or weight[probe == 0].any():
        return False
    ratios = (weight / probe).where(weight != 0, torch.nan).flatten(1).float()
    spread = (ratios / ratios.nanmean(1, keepdim=True) - 1).nan_to_num().abs()
    return bool(spread.max() < max(1e-3, 4 * torch.finfo(source.dtype).eps))


def with_real_values(name: str, source: Compressed | Tensor, weight: Tensor) -> Compressed | Tensor:
    """The real `weight` of a layer, compressed as its `source` is."""
    if not isinstance(source, Compressed):
        return weight
    mask = None if source.mask is None else source.mask & (weight != 0)
    if source.format is None:
        return dataclasses.replace(source, values=weight, mask=mask)
    rounded, layout, block = source.dense(), source.layout, source.format.block
    if torch.equal(rounded, weight):
        return source
    real, before = (layout.tile(x.float(), block) for x in (weight, rounded * (weight != 0)))
    shape = layout.block_grid(weight.shape, block)
    ratio = ((real * before).sum_to_size(shape) / before.square().sum_to_size(shape)).nan_to_num(1)
    grid = {
        k: (x.float() * ratio).to(x.dtype) if k == "scale" else x for k, x in source.grid.items()
    }
    leaf = dataclasses.replace(source, values=weight, mask=mask).encoded(
        source.format, layout, grid
    )
    if not leaf.dense().allclose(weight, rtol=max(2e-3, 2 * torch.finfo(weight.dtype).eps), atol=0):
        raise ValueError(
            f"the layer rescales {name!r} off its {source.format.name} grid. Remove the "
            "parametrization before you compress, as with parametrize.remove_parametrizations, or "
            "leave the layer out with sf.weights(model, exclude=...)."
        )
    return leaf
