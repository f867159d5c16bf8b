"""Finding the tensors in whatever a model returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.trees import Leaves, named
from sparsefn.models import huggingface


def output_tensors(out: Any) -> Leaves:
    """The tensors in a model's output by name, apart from its KV cache."""
    if isinstance(out, Mapping):
        out = {key: part for key, part in out.items() if not huggingface.is_cache(part)}
    return {name: leaf for name, leaf in named(out).items() if isinstance(leaf, Tensor)}


def main_output(out: Any) -> Tensor | None:
    """A model's logits, or else its floating outputs. Several are flattened into one."""
    floats = {name: x for name, x in output_tensors(out).items() if x.is_floating_point()}
    logits = getattr(out, "logits", floats.get("logits"))
    if isinstance(logits, Tensor):
        return logits
    chosen = [x for name, x in floats.items() if name.endswith("_logits")] or list(floats.values())
    return torch.cat([x.flatten() for x in chosen]) if len(chosen) > 1 else next(iter(chosen), None)


def random_gradient(out: Tensor, is_language: bool, seed: int) -> Tensor:
    """Random signs. For a language model, with the covariance of the loss's own gradient."""
    draws = torch.empty(out.shape).bernoulli_(0.5, generator=torch.Generator().manual_seed(seed))
    signs = draws.to(out).mul_(2).sub_(1)
    if not is_language:
        return signs
    chances = out.softmax(-1)
    signs *= chances.sqrt()
    return signs - chances * signs.sum(-1, keepdim=True)


def sampled_gradient(logits: Tensor, seed: int) -> Tensor:
    """The gradient of the cross-entropy for tokens that are drawn from the logits themselves.

    It has the covariance of `random_gradient` and heavier tails, and is much quicker to draw.
    """
    chances, generator = logits.softmax(-1), torch.Generator().manual_seed(seed)
    draws = torch.rand(logits.shape[:-1], generator=generator, device="cpu").to(logits.device)
    tokens = drawn_tokens(chances.cumsum(-1, dtype=torch.float32), draws)[..., None]
    return chances.scatter_(-1, tokens, chances.gather(-1, tokens) - 1)


def drawn_tokens(cumulative: Tensor, draws: Tensor) -> Tensor:
    """The token of each row at which its `cumulative` probability passes its uniform draw."""
    chosen = torch.searchsorted(cumulative, draws[..., None] * cumulative[..., -1:], right=True)
    return chosen[..., 0].clamp(max=cumulative.shape[-1] - 1)
