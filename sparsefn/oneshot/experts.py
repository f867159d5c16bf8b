"""Calibrating a mixture's experts, of which a router gives some hardly any tokens."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.solving.problem import Goal, Statistics

_ROWS_PER_INPUT = 4  # that each expert's Hessian should have at least


@contextlib.contextmanager
def with_rare_experts_fed(
    model: nn.Module, goals: Mapping[str, Goal], calls: int
) -> Iterator[None]:
    """Inside, an expert that gets few tokens also gets others of its block, at a routing weight of 0.

    So the model computes the same, and all of that expert's layers see inputs of the right kind.
    """
    widths: dict[str, tuple[int, int]] = {}
    for name, goal in goals.items():
        if goal.layout.stack_axis:
            path, own = (
                name.rpartition(".")[0],
                (goal.layout.features(goal.shape)[1], goal.layout.stack),
            )
            widths[path] = max(own, widths.get(path, own))
    with contextlib.ExitStack() as hooks:
        for path, (inputs, experts) in widths.items():
            feed = functools.partial(
                _fed, experts, math.ceil(_ROWS_PER_INPUT * inputs / max(1, calls))
            )
            layer = model.get_submodule(path)
            hooks.enter_context(layer.register_forward_pre_hook(feed, with_kwargs=True))
        yield


def per_row(statistics: Statistics) -> Statistics:
    """Brings all experts' Hessians to one size, so that none is pruned more for being chosen less."""
    rows = statistics.rows.clamp(min=1)
    factor = (rows.mean() / rows)[:, None, None]
    drift = None if statistics.drift is None else statistics.drift * factor
    return statistics._replace(gram=statistics.gram.mul_(factor), drift=drift)


def _fed(
    experts: int, quota: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Adds choices to a call `(tokens, chosen experts, their weights)`, as transformers makes it."""
    given = [*args, *kwargs.values()]
    if len(given) != 3 or not all(isinstance(x, Tensor) and x.ndim == 2 for x in given):
        return None
    tokens, chosen, weights = given
    if chosen.is_floating_point() or chosen.shape != weights.shape or not len(tokens):
        return None
    counts = torch.bincount(chosen.flatten(), minlength=experts)[:experts]
    extra = torch.repeat_interleave((min(quota, len(tokens)) - counts).clamp(min=0))
    if not len(extra):
        return None
    columns = -(-len(extra) // len(tokens))
    extra = extra[torch.arange(columns * len(tokens), device=extra.device) % len(extra)]
    # Shuffled, so that an expert's share is no single passage of the text.
    order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))
    extra = extra.view(columns, -1).T[order.to(extra.device)].to(chosen.dtype)
    given = [tokens, torch.cat([chosen, extra], 1), nn.functional.pad(weights, (0, columns))]
    return tuple(given[: len(args)]), dict(zip(kwargs, given[len(args) :], strict=True))
