"""Running a model, float or compressed, over batches that are taken one at a time."""

from __future__ import annotations

import copy
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import nn

from sparsefn.base import trees
from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Tree
from sparsefn.formats.compressed import dense
from sparsefn.models.batches import Call, calls_of, require_several
from sparsefn.models.graph import batch_arguments, eval_mode
from sparsefn.models.lockstep import Source, copied, run
from sparsefn.models.sites import activation_hooks, site_name, split_site
from sparsefn.models.tap import Hook
from sparsefn.models.weights import weights
from sparsefn.oneshot.calibration import with_buffers
from sparsefn.training.gradients import guarded

Sides: TypeAlias = Literal["inputs", "outputs", "both"]


class Version:
    """A model on its own weights, or on those of a tree, with that tree's activations in force."""

    def __init__(self, model: nn.Module, tree: Tree = None) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self.load = with_buffers(model, {} if tree is None else trees.tensors(dense(tree)))
        self.hooks: Mapping[str, Hook] = {} if tree is None else activation_hooks(tree)

    def mixed(self, name: str, other: Version, marked: Callable[[Hook], Hook]) -> Version:
        """With one layer's weight and activations as `other` has them. Those hooks are `marked`."""
        mixed, leaves = copy.copy(self), {name}
        mixed.load = lambda key: (other if key == name else self).load(key)
        mixed.hooks = {
            site: marked(hook) if version is other else hook
            for version in (self, other)
            for site, hook in version.hooks.items()
            if (split_site(site, leaves)[0] == name) == (version is other)
        }
        return mixed

    def run(
        self, call: Call, watchers: Mapping[str, Hook] | None = None, ahead: Container[str] = ()
    ) -> Any:
        """`watchers` see each site after whatever the tree does to it, and those in `ahead` before."""
        hooks = dict(self.hooks)
        for site, watch in (watchers or {}).items():
            own = hooks.get(site, _unchanged)
            hooks[site] = _composed(watch, own) if site in ahead else _composed(own, watch)
        source = Source(self.model, lambda name: self.load(name).to(self.device))
        with eval_mode(self.model):
            return run(self.model, copied(call, self.device), source, hooks, None)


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


def relative(squares: Any) -> float:
    """From the summed squares of an error and of what it is an error in."""
    error, size = torch.as_tensor(squares, dtype=torch.float64)
    return float((error / size).sqrt()) if error else 0.0


def require_pure(loss_fn: Callable[..., Any], params: Tree, batch: Any) -> None:
    """Refuse, before it does so, a loss that would change the model's buffers."""
    args, kwargs = batch_arguments(batch)
    with torch.no_grad(), torch.random.fork_rng([]), guarded():
        args, kwargs = trees.map_tensors(torch.clone, (args, kwargs))
        loss_fn(params, *args, **kwargs)


def _composed(first: Hook, second: Hook) -> Hook:
    return lambda values: second(first(values))


def _unchanged(values: torch.Tensor) -> torch.Tensor:
    return values
