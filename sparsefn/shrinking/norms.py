"""Recognizing norms over channels by what they compute, and making them narrower.

Most model families write their own class, so no class is trusted but torch's two.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.base import random
from sparsefn.base.dtypes import upcast
from sparsefn.models.state import copy_with

_EPSILONS = ("eps", "variance_epsilon", "epsilon")


class Norm(NamedTuple):
    """What a module computes: `normalized(x) * (weight + offset) + bias`, along `axis`.

    Attributes:
        centred: it subtracts the mean, as LayerNorm does and RMSNorm does not.
        offset: 1 for a gain that is stored as its difference from one, as Gemma's is.
    """

    axis: int = -1
    centred: bool = False
    offset: float = 0.0


class PaddedNorm(nn.Module):
    """A LayerNorm that still counts the removed channels, which were zero, in its statistics."""

    def __init__(self, module: Any, norm: Norm, removed: int) -> None:
        super().__init__()
        self.norm, self.removed, self.eps = norm, removed, _epsilon(module)
        self.weight, self.bias = module.weight, getattr(module, "bias", None)

    def forward(self, input: Tensor) -> Tensor:
        axis, centred, offset = self.norm
        whole = F.pad(input.movedim(axis, -1), (0, self.removed))
        normalize: Any = F.layer_norm if centred else F.rms_norm
        out: Tensor = normalize(whole, whole.shape[-1:], eps=self.eps)[..., : len(self.weight)]
        out = out * (self.weight + offset if offset else self.weight)
        return torch.movedim(out if self.bias is None else out + self.bias, -1, axis)


def norm_of(module: nn.Module) -> Norm | None:
    """What `module` computes, if it is a norm with a gain for each channel."""
    if isinstance(module, PaddedNorm):
        return module.norm
    params = dict(module.named_parameters())
    if (
        params.keys() not in ({"weight"}, {"weight", "bias"})
        or params["weight"].ndim != 1
        or not epsilon_name(module)
        or any(True for _ in module.buffers())
    ):
        return None
    if type(module) in (nn.LayerNorm, nn.RMSNorm):
        return Norm(centred=type(module) is nn.LayerNorm)
    noise = {
        name: random.normal(leaf, at).float() for at, (name, leaf) in enumerate(params.items())
    }
    probed, width = copy_with(module, noise), len(noise["weight"])
    for axis, shape in ((-1, (1, 2, 3, width)), (1, (1, width, 2, 3)), (1, (1, width, 2))):
        x = random.normal(noise["weight"].new_empty(shape), 2) + 1
        # Its own code may refuse a shape, or one argument, in any way.
        with contextlib.suppress(Exception), torch.no_grad():
            found = probed.forward(x)
            for norm in itertools.starmap(Norm, itertools.product([axis], (False, True), (0, 1))):
                if found.allclose(PaddedNorm(probed, norm, 0)(x), 1e-4, 1e-4):
                    return norm
    return None


def narrower(module: Any, norm: Norm, removed: int) -> nn.Module:
    """The norm that computes what `module` did while the `removed` channels were zero.

    `module` already holds the shorter parameters. An RMSNorm is changed in place.
    """
    if norm.centred:
        return PaddedNorm(module, norm, removed + getattr(module, "removed", 0)).train(
            module.training
        )
    kept = len(module.weight)
    if hasattr(module, "normalized_shape"):
        module.normalized_shape = (kept,)
    # The mean square over the kept channels is larger by this factor.
    growth = (kept + removed) / kept
    scale_gain(module, norm, math.sqrt(growth))
    if (epsilon := _epsilon(module)) is None:  # nn.RMSNorm's default
        epsilon = torch.finfo(upcast(module.weight).dtype).eps
    setattr(module, epsilon_name(module), epsilon * growth)
    return module  # type: ignore[no-any-return]


def unpadded(padded: PaddedNorm, stock: Any, x: Tensor | None) -> nn.Module:
    """Puts the parameters of `padded` in `stock`, a LayerNorm of their length.

    That takes its mean over the kept channels alone, for which no gain can make up. So its gain and
    bias are fitted, by one factor and one shift, on `x`: the input of the norm, if it ran.
    """
    width = len(padded.weight)
    factor, shift = math.sqrt(1 + padded.removed / width), 0.0
    if x is not None and x.numel():
        x = upcast(x.movedim(padded.norm.axis, -1))
        wanted = F.layer_norm(
            F.pad(x, (0, padded.removed)), [width + padded.removed], eps=padded.eps
        )
        found = F.layer_norm(x, [width], eps=_epsilon(stock))
        if (size := float(found.square().sum())) > 0:
            factor = float((wanted[..., :width] * found).sum()) / size
            shift = float(wanted[..., :width].mean())
    stock.weight = padded.weight
    if padded.bias is not None:
        stock.bias = padded.bias
        stock.bias.detach().add_(stock.weight.detach() + padded.norm.offset, alpha=shift)
    scale_gain(stock, padded.norm, factor)
    return stock.train(padded.training)  # type: ignore[no-any-return]


def scale_gain(module: Any, norm: Norm, factor: float) -> None:
    with torch.no_grad():
        module.weight.copy_((upcast(module.weight) + norm.offset) * factor - norm.offset)


def epsilon_name(module: nn.Module) -> str:
    """The attribute that holds a norm's epsilon, or the empty string."""
    return next((name for name in _EPSILONS if name in vars(module)), "")


def _epsilon(module: nn.Module) -> Any:
    return getattr(module, epsilon_name(module))
