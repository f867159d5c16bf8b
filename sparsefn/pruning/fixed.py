"""Masks that are given, or read off the weights, and never ranked."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.branching import compute_if
from sparsefn.base.schedules import Number, in_range
from sparsefn.base.selectors import Selector, select, select_weights
from sparsefn.base.sharding import shard_like, sum_over_shards
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import describe_mismatch, require_range, require_within
from sparsefn.core.link import Link, counter, pass_update
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform, from_links
from sparsefn.pruning.measuring import pruned_share


def keep_zeros(
    where: Selector, threshold: Number = 0.0, *, start: int = 0, end: int | None = None
) -> Transform:
    """Keeps the weights that are zero at zero, so that training does not refill a pruned checkpoint.

    A leaf that is wholly zero, such as a new adapter or head, was not pruned, and is left free to train.
    In `sf.oneshot` it gives a solver nothing to refit. Solvers respect its zeros for other links.

    Args:
        where: the leaves to watch, usually `sf.weights(model)`.
        threshold: weights no larger than this in magnitude count as zero.
        start: the zeros are found at `init`, or once this many updates are done.
        end: after this many updates they may move again.

    Returns:
        An `sf.Transform`.

    >>> tx, params = sf.chain(sf.sgd(1.0), sf.keep_zeros("w")), {"w": torch.tensor([[0.0, 3.0]])}
    >>> updates, _ = tx.update({"w": torch.ones(1, 2)}, tx.init(params), params)
    >>> sf.apply_updates(params, updates)
    {'w': tensor([[0., 2.]])}
    """
    require_within("threshold", threshold, 0)
    require_range(start, end)

    def mask_of(name: str, weight: Tensor) -> Tensor:
        kept = ~(weight.abs() <= threshold)  # NaN is kept, and stays in sight
        return kept | (sum_over_shards(torch.sum, [kept]) == 0)

    fixed = _fixed("keep_zeros", functools.partial(select_weights, where), mask_of)
    # Nothing is lost, so a solver has nothing to refit.
    link = replace(fixed, problem=lambda params, state: {})
    if (start, end) != (0, None):
        link = _timed(link, mask_of, start, end)
    return from_links({link.name: link})


def _timed(
    fixed: Link, mask_of: Callable[[str, Tensor], Tensor], start: int, end: int | None
) -> Link:
    """`fixed`, with its masks found at `start` and lifted at `end`."""

    def masks_at(step: Tensor, params: Leaves, names: Collection[str]) -> Leaves:
        return {name: mask_of(name, params[name]) | ~in_range(step, start, end) for name in names}

    def init(params: Leaves, step: int) -> State:
        names = fixed.init(params)["mask"]
        return {"step": counter(step), "mask": masks_at(counter(step), params, names)}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        step, masks = state["step"], state["mask"]
        due = (step == start) | (step == (-1 if end is None else end))
        fresh = compute_if(due, lambda: masks_at(step, params, masks), masks)
        return updates, {"step": step + 1, "mask": fresh}

    def check(params: Leaves, state: State) -> str | None:
        assert fixed.check is not None
        problem = describe_mismatch(state, dict.fromkeys(["step", "mask"]))
        return problem or fixed.check(params, {"mask": state["mask"]})

    def oneshot(params: Leaves, state: State) -> State:
        return {**state, "mask": masks_at(counter(start), params, state["mask"])}

    return replace(fixed, init=init, update=update, check=check, oneshot=oneshot)


def keep_mask(masks: Tree) -> Transform:
    """Prunes by masks that you supply, and never changes them.

    Args:
        masks: a tree with the names of the leaves to prune. Each mask is False or 0 where a weight
            is pruned, and may broadcast over its leaf.

    Returns:
        An `sf.Transform`.

    >>> sf.oneshot(sf.keep_mask({"w": torch.tensor([True, False])}), {"w": torch.ones(1, 2)})[0]
    {'w': tensor([[1., 0.]])}
    """
    given = {name: mask != 0 for name, mask in trees.tensors(masks).items()}

    def mask_of(name: str, weight: Tensor) -> Tensor:
        try:
            return shard_like(given[name].to(weight.device).expand(weight.shape).clone(), weight)
        except RuntimeError:
            raise ValueError(
                f"the mask of {name!r} has shape {tuple(given[name].shape)}, which does not "
                f"broadcast to the leaf's {tuple(weight.shape)}. Use a mask from this model."
            ) from None

    link = _fixed("keep_mask", lambda params, earlier: select(list(given), params), mask_of)
    return from_links({link.name: link})


def _fixed(
    name: str,
    chosen: Callable[[Leaves, Collection[str] | None], Collection[str]],
    mask_of: Callable[[str, Tensor], Tensor],
) -> Link:
    def init(params: Leaves) -> State:
        return {"mask": {n: mask_of(n, params[n]).contiguous() for n in chosen(params, None)}}

    def check(params: Leaves, state: State) -> str | None:
        return describe_mismatch(state, {"mask": None}) or describe_mismatch(
            state["mask"], {n: params[n] for n in chosen(params, state["mask"])}
        )

    return Link(
        init,
        pass_update,
        name=name,
        stage="prune",
        traits=Traits(passes_updates=True),
        check=check,
        masks=lambda state: state["mask"],
        oneshot=lambda params, state: init(params),
        metrics=lambda state: {"sparsity": pruned_share(state["mask"])},
    )
