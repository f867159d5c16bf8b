"""The one protocol: a `Transform` is a chain of links, run over any pytree."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.core import learning, trees
from sparsefn.core.dataflow import survey
from sparsefn.core.guards import is_traced, no_checkpointing
from sparsefn.core.link import Link, Links
from sparsefn.core.masks import masked
from sparsefn.core.order import require_order, require_separate_claims
from sparsefn.core.running import (
    Seen,
    add_updates,
    advance,
    check_state,
    forward,
    init_links,
    loss_of,
    masks_of,
    objective,
    record,
    trainable_leaves,
    view_of,
)
from sparsefn.core.selectors import Selector
from sparsefn.core.trees import Leaves, State, Tree, mismatch

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Transform:
    """An optimizer, a pruner, a quantizer or a chain of them: pure functions and no state.

    `Transform(init, update, **fields)` makes a new link. `sparsefn.core.link.Link` lists the fields.

    >>> sign = sf.Transform(
    ...     init=lambda params: {},
    ...     update=lambda updates, state, params: ({n: u.sign() for n, u in updates.items()}, state),
    ... )
    >>> tx = sf.chain(sign, sf.sgd(0.5))
    >>> params = {"w": torch.zeros(2)}
    >>> tx.update({"w": torch.tensor([3.0, -0.1])}, tx.init(params), params)[0]
    {'w': tensor([-0.5000,  0.5000])}
    """

    _links: dict[str, Link]

    def __init__(
        self, init: Callable[..., State], update: Callable[..., tuple[Leaves, State]], **fields: Any
    ) -> None:
        link = Link(init, update, **fields)
        object.__setattr__(self, "_links", {link.name: link})

    def __repr__(self) -> str:
        return f"Transform({', '.join(self._links)})"

    @property
    def links(self) -> Links:
        """The links in order, by their keys in the state."""
        return MappingProxyType(self._links)

    def init(
        self,
        params: Tree,
        seed: int | Tensor = 0,
        step: int | Tensor = 0,
        *,
        trainable: Selector | None = None,
        model: nn.Module | None = None,
        example: Any = None,
    ) -> State:
        """The first state, as if `step` updates were done. Only `trainable` leaves get moments.

        Links that need the shapes of activations, or operations with no weight, run `model` once on
        the batch `example`.
        """
        if (model is None) != (example is None):
            raise ValueError("model= and example= go together: pass the model and one batch")
        leaves = {name: leaf.detach() for name, leaf in trees.tensors(params).items()}
        if not leaves:
            raise ValueError("the parameters hold no tensors. For a module, pass sf.params(model).")
        run = None if model is None else functools.cache(lambda: survey(model, example))
        state = init_links(self.links, leaves, seed, step, trainable_leaves(leaves, trainable), run)
        require_separate_claims(self.links, state)
        return dict(trees.unshared(state, leaves))

    def update(
        self, updates: Tree, state: State, params: Tree, seen: Seen | None = None
    ) -> tuple[Tree, State]:
        """Turn gradients into updates for `sf.apply_updates`. A gradient of None freezes its leaf."""
        leaves = trees.tensors(params)
        check_state(self.links, leaves, state)
        stepped, after = advance(
            self.links, _by_leaf(updates, leaves, "gradients"), state, leaves, seen
        )
        stepped, after = trees.unshared((stepped, after), state, leaves)
        return trees.map_named(lambda name, _: stepped.get(name), params), after

    def view(self, params: Tree, state: State) -> Tree:
        """The weights that the forward pass uses, with straight-through gradients."""
        check_state(self.links, trees.tensors(params), state)
        return trees.replace(params, trees.unshared(_viewed(self, params, state), params))

    def wrap(
        self, fn: Callable[..., Any], state: State, has_aux: bool = False
    ) -> Callable[..., tuple[Tensor, tuple[Any, Seen]]]:
        """`fn(params, *args)` run on the view, returning `(objective, (out, seen))`."""

        def wrapped(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[Tensor, tuple[Any, Seen]]:
            def run(state: State) -> tuple[Tensor, tuple[Any, Seen]]:
                view = _viewed(self, params, state)
                with contextlib.nullcontext() if is_traced() else no_checkpointing():
                    out, seen = forward(self.links, fn, params, view, state, args, kwargs)
                return objective(self.links, loss_of(out, has_aux), view, state, seen), (out, seen)

            check_state(self.links, trees.tensors(params), state)
            return learning.differentiated(self.links, run, state)

        return wrapped

    def apply(self, fn: Callable[..., T], state: State) -> Callable[..., T]:
        """`fn(params, *args)` run on the view, for evaluation."""

        def applied(params: Tree, /, *args: Any, **kwargs: Any) -> T:
            # Kernels are chosen by strides, and shipped weights are contiguous.
            check_state(self.links, trees.tensors(params), state)
            view = {n: leaf.contiguous() for n, leaf in _viewed(self, params, state).items()}
            acting = {key: link for key, link in self._links.items() if link.stage != "penalty"}
            return forward(acting, fn, params, view, state, args, kwargs)[0]

        return applied

    def merge(self, first: Seen, second: Seen) -> Seen:
        """Join what two micro-batches or ranks observed."""
        merged = {key: dict(observed) for key, observed in first.items()}
        for key, observed in second.items():
            merge = torch.add if key == learning.GRADIENTS else self._links[key].merge
            for name, observation in observed.items():
                record(merged.setdefault(key, {}), name, observation, merge)
        return dict(trees.unshared(merged, first, second))


def chain(*transforms: Transform) -> Transform:
    """Run transforms one after another: gradient transforms, an optimizer, pruners, quantizers."""
    links: dict[str, Link] = {}
    kinds: dict[str, int] = {}
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise TypeError(f"chain takes transforms such as sf.adamw(1e-3), not {transform!r}")
        for link in transform._links.values():
            require_order(links, link)
            key = link.name
            while key in links:
                kinds[link.name] = kinds.get(link.name, 0) + 1
                key = f"{link.name}_{kinds[link.name]}"
            links[key] = link
    return of_links(links)


def of_links(links: Links) -> Transform:
    """A chain of these links under these keys, whose order is known to be right."""
    chained = object.__new__(Transform)
    object.__setattr__(chained, "_links", dict(links))
    return chained


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, leaf by leaf, in the parameters' own dtypes."""
    leaves = trees.tensors(params)
    moved = add_updates(leaves, _by_leaf(updates, leaves, "updates"))
    return trees.replace(
        params, {name: moved[name] if name in moved else p.clone() for name, p in leaves.items()}
    )


def _viewed(tx: Transform, params: Tree, state: State) -> Leaves:
    leaves = trees.tensors(params)
    pruned = {name: masked(leaves[name], mask) for name, mask in masks_of(tx.links, state).items()}
    return view_of(tx.links, {**leaves, **pruned}, state)


def _by_leaf(tree: Tree, params: Leaves, what: str) -> Leaves:
    """The tensors of a tree that must match `params`, where None stands for a frozen leaf."""
    given = {
        n: leaf for n, leaf in trees.named(tree).items() if isinstance(leaf, Tensor) or n in params
    }
    expected = {n: leaf for n, leaf in params.items() if n in given or trees.is_trainable(leaf)}
    if problem := mismatch(given, expected):
        raise ValueError(
            f"the tree of {what} does not fit the parameters: it {problem}. "
            "Give it their structure, with None for a frozen leaf."
        )
    return {
        n: given[n] for n, p in expected.items() if given[n] is not None and trees.is_trainable(p)
    }
