"""Reading the arguments that analyses share: a tree, batches, sites and a loss function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Tree
from sparsefn.models.batches import Call, batch_arguments, calls_of, require_several
from sparsefn.models.runner import Runner, copy_call
from sparsefn.models.sites import site_name
from sparsefn.models.weights import weights
from sparsefn.training.gradients import guarded

Sides: TypeAlias = Literal["inputs", "outputs", "both"]


def runner_for(model: nn.Module, tree: Tree = None) -> Runner:
    """`Runner.of`, on the device of the model's parameters."""
    return Runner.of(model, tree, next(model.parameters()).device)


def model_calls(model: nn.Module, batches: Iterable[Any], title: str) -> Iterator[Call]:
    """Yields the calls of the model, as `calls_of` makes them, one batch at a time."""
    for batch in each_batch(batches, title):
        yield from calls_of(model, [batch])


def each_batch(batches: Iterable[Any], title: str) -> Iterator[Any]:
    """Yields the batches with a progress bar, and refuses an empty iterable."""
    count = 0
    for count, batch in enumerate(progress(require_several(batches), title), 1):  # noqa: B007
        yield batch
    if not count:
        raise ValueError("batches is empty. Pass at least one.")


def sites_of(model: nn.Module, where: Selector | None, at: Sides) -> dict[str, str]:
    """Maps the name of each row, such as "fc.weight:input", to its site in a `Tap`."""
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


def loss_calls(
    loss_fn: Callable[..., Any], params: Tree, batches: Iterable[Any], title: str
) -> Iterator[Call]:
    """Yields each batch as arguments of `loss_fn`. First it refuses a loss that would change buffers."""
    for count, batch in enumerate(each_batch(batches, title)):
        if not count:
            args, kwargs = copy_call(batch_arguments(batch))
            with torch.no_grad(), torch.random.fork_rng([]), guarded():
                loss_fn(params, *args, **kwargs)
        yield batch_arguments(batch)
