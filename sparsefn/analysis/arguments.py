"""Reading the arguments that analyses share: a tree, batches, sites and a loss function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from sparsefn.base import trees
from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Tree
from sparsefn.models.batches import Call, batch_arguments, calls_of, require_several
from sparsefn.models.runner import Runner
from sparsefn.models.sites import site_name
from sparsefn.models.weights import weights
from sparsefn.training.gradients import guarded

Sides: TypeAlias = Literal["inputs", "outputs", "both"]


def runner_for(model: nn.Module, tree: Tree = None) -> Runner:
    """`Runner.of`, on the device of the model's parameters."""
    return Runner.of(model, tree, next(model.parameters()).device)


def calls_in(model: nn.Module, batches: Iterable[Any], title: str) -> Iterator[Call]:
    """As `calls_of`, without holding them all."""
    for batch in each_of(batches, title):
        yield from calls_of(model, [batch])


def each_of(batches: Iterable[Any], title: str) -> Iterator[Any]:
    count = 0
    for count, batch in enumerate(progress(require_several(batches), title), 1):  # noqa: B007
        yield batch
    if not count:
        raise ValueError("batches is empty. Pass at least one.")


def sites_of(model: nn.Module, where: Selector | None, at: Sides) -> dict[str, str]:
    """For each row's name, such as "fc.weight:input", the tap's name for it."""
    if at not in ("inputs", "outputs", "both"):
        raise ValueError(f"at must be 'inputs', 'outputs' or 'both', not {at!r}")
    layouts = select_weights(
        weights(model) if where is None else where, dict(model.named_parameters())
    )
    places = ("input", "output") if at == "both" else (at[:-1],)
    return {
        f"{n}:{p}": site_name(n, p)
        for n, layout in layouts.items()
        if not layout.lookup
        for p in places
    }


def require_pure(loss_fn: Callable[..., Any], params: Tree, batch: Any) -> None:
    """Refuse, before it does so, a loss that would change the model's buffers."""
    args, kwargs = batch_arguments(batch)
    with torch.no_grad(), torch.random.fork_rng([]), guarded():
        args, kwargs = trees.map_tensors(torch.clone, (args, kwargs))
        loss_fn(params, *args, **kwargs)
