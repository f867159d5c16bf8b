"""Masks that are given, or read off the weights, and never ranked."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.branching import compute_if
from sparsefn.base.schedules import Number, in_range
from sparsefn.base.selectors import Selector, select, select_weights
from sparsefn.base.sharding import shard_like
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import describe_mismatch, require_range, require_within
from sparsefn.core.link import Link, counter
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform, from_links
from sparsefn.pruning.measuring import pruned_share


def keep_zeros(
    where: Selector, threshold: Number = 0.0, *, start: int = 0, end: int | None = None
) -> Transform:
    """Hold at zero the weights that are zero, or no larger than `threshold`.

    Args:
        start: they are found at `init`, or once this many updates are done.
        end: after this many updates they may move again.
    """
    require_within("threshold", threshold, 0)
    require_range(start, end)

    def mask_of(name: str, weight: Tensor) -> Tensor:
        return ~(weight.abs() <= threshold)  # NaN is kept, and stays in sight

    fixed = _fixed(
        "keep_zeros", lambda params, earlier: select_weights(where, params, earlier), mask_of
    )
    return (
        fixed
        if (start, end) == (0, None)
        else _timed(fixed.links["keep_zeros"], mask_of, start, end)
    )


def _timed(
    fixed: Link, mask_of: Callable[[str, Tensor], Tensor], start: int, end: int | None
) -> Transform:
    def masks_at(step: Tensor, params: Leaves, names: Collection[str]) -> Leaves:
        return {name: mask_of(name, params[name]) | ~in_range(step, start, end) for name in names}

    def init(params: Leaves, step: int) -> State:
        return {
            "step": counter(step),
            "mask": masks_at(counter(step), params, fixed.init(params)["mask"]),
        }

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        step, masks = state["step"], state["mask"]
        due = (step == start) | (step == (-1 if end is None else end))
        return updates, {
            "step": step + 1,
            "mask": compute_if(due, lambda: masks_at(step, params, masks), masks),
        }

    def check(params: Leaves, state: State) -> str | None:
        assert fixed.check is not None
        return describe_mismatch(state, dict.fromkeys(["step", "mask"])) or fixed.check(
            params, {"mask": state["mask"]}
        )

    def oneshot(params: Leaves, state: State) -> State:
        return {**state, "mask": masks_at(counter(start), params, state["mask"])}

    return from_links(
        {fixed.name: replace(fixed, init=init, update=update, check=check, oneshot=oneshot)}
    )


def keep_mask(masks: Tree) -> Transform:
    """Hold weights at zero where the given masks are False. A mask may broadcast over its leaf."""
    given = {name: mask != 0 for name, mask in trees.tensors(masks).items()}

    def mask_of(name: str, weight: Tensor) -> Tensor:
        try:
            return shard_like(given[name].to(weight.device).expand(weight.shape).clone(), weight)
        except RuntimeError:
            raise ValueError(
                f"the mask of {name!r} has shape {tuple(given[name].shape)}, which does not "
                f"broadcast to the leaf's {tuple(weight.shape)}. Use a mask from this model."
            ) from None

    return _fixed("keep_mask", lambda params, earlier: select(list(given), params), mask_of)


def _fixed(
    name: str,
    chosen: Callable[[Leaves, Collection[str] | None], Collection[str]],
    mask_of: Callable[[str, Tensor], Tensor],
) -> Transform:
    def init(params: Leaves) -> State:
        return {"mask": {n: mask_of(n, params[n]).contiguous() for n in chosen(params, None)}}

    def check(params: Leaves, state: State) -> str | None:
        return describe_mismatch(state, {"mask": None}) or describe_mismatch(
            state["mask"], {n: params[n] for n in chosen(params, state["mask"])}
        )

    return Transform(
        init,
        lambda updates, state, params: (updates, state),
        name=name,
        stage="prune",
        traits=Traits(passes_updates=True),
        check=check,
        masks=lambda state: state["mask"],
        oneshot=lambda params, state: init(params),
        metrics=lambda state: {"sparsity": pruned_share(state["mask"])},
    )
