"""Masks that are known at `init` and never change."""

from __future__ import annotations

from collections.abc import Callable, Collection

from torch import Tensor

from sparsefn.core import trees
from sparsefn.core.schedules import Number, require_within
from sparsefn.core.selectors import Selector, select, select_weights
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Leaves, State, Tree, mismatch
from sparsefn.pruning.measuring import pruned_share


def keep_zeros(where: Selector, threshold: Number = 0.0) -> Transform:
    """Hold at zero the weights that are zero at `init`, or no larger than `threshold`."""
    require_within("threshold", threshold, 0)
    return _fixed(
        "keep_zeros",
        lambda params, earlier: select_weights(where, params, earlier),
        lambda name, weight: ~(weight.abs() <= threshold),  # NaN is kept, and stays in sight
    )


def keep_mask(masks: Tree) -> Transform:
    """Hold weights at zero where the given masks are False. A mask may broadcast over its leaf."""
    given = {name: mask != 0 for name, mask in trees.tensors(masks).items()}

    def mask_of(name: str, weight: Tensor) -> Tensor:
        try:
            return given[name].to(weight.device).expand(weight.shape).clone()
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
        return mismatch(state, {"mask": None}) or mismatch(
            state["mask"], {n: params[n] for n in chosen(params, state["mask"])}
        )

    return Transform(
        init,
        lambda updates, state, params: (updates, state),
        name=name,
        stage="prune",
        check=check,
        masks=lambda state: state["mask"],
        oneshot=lambda params, state: init(params),
        metrics=lambda state: {"sparsity": pruned_share(state["mask"])},
    )
