"""Masking what depends on pruned filters, so that a model computes what it would without them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from sparsefn.base.branching import compute_if
from sparsefn.base.masks import apply_mask, intersect_masks
from sparsefn.base.sharding import require_unsharded
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, format_names, require_count
from sparsefn.core.link import counter
from sparsefn.core.transform import Transform

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def thin_layers(
    dependents: Mapping[str, Sequence[str]], *, inputs: bool = False, start: int = 0
) -> Transform:
    """Masks, once and for good, the filters that are zero and the slices of other leaves that meet them.

    `sf.shrink` can then cut them out. The link goes after the pruners.

    Args:
        dependents: for each group of weights, whose names are joined by commas, the leaves that lose
            an input, or an entry of a vector, for each filter that is zero in the whole group.
        inputs: the groups lose inputs, and their dependents outputs.
        start: once this many updates are done, the zero filters are found.
    """
    require_count("start", start)
    axis = int(inputs)
    groups = [
        (names.split(","), [name for name in others if not name.endswith(_STATISTICS)])
        for names, others in dependents.items()
    ]

    def found(params: Leaves) -> Leaves:
        masks: Leaves = {}
        for members, others in groups:
            if unknown := [name for name in (*members, *others) if name not in params]:
                raise ValueError(
                    f"thin_layers names {format_names(unknown)}, which the model lacks."
                )
            require_unsharded({name: params[name] for name in members}, "thin_layers")
            kept = _in_use([params[name] for name in members], axis)
            for names, along in ((members, axis), (others, 1 - axis)):
                own = {name: _spread(kept, name, params[name], along) for name in names}
                masks = intersect_masks(masks, own)
        return masks

    def init(params: Leaves, step: int) -> State:
        due = counter(step) >= start
        return {"step": counter(step), "mask": {n: m | ~due for n, m in found(params).items()}}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        def after() -> Leaves:
            return found(
                params | {n: params[n] + updates[n] for n in state["mask"] if n in updates}
            )

        done = state["step"] + 1  # a pruner that starts at once has its masks after one update
        return updates, {
            "step": done,
            "mask": compute_if(done == max(start, 1), after, state["mask"]),
        }

    def oneshot(params: Leaves, state: State, masks: Leaves) -> State:
        pruned = {n: apply_mask(params[n], masks[n]) for n in state["mask"] if n in masks}
        return {**state, "mask": found(params | pruned)}

    return Transform(
        init,
        update,
        name="thin_layers",
        stage="prune",
        check=lambda params, state: describe_mismatch(state, dict.fromkeys(["step", "mask"])),
        masks=lambda state: dict(state["mask"]),
        oneshot=oneshot,
    )


def _in_use(weights: list[Tensor], axis: int) -> Tensor:
    """For each filter, whether any weight has it. A wider weight has several for each."""
    used = [(w.detach() != 0).movedim(axis % w.ndim, 0) for w in weights]
    used = [flags for flags in used if len(flags) > 1] or used  # not a depthwise weight's one input
    number = min(map(len, used))
    if any(len(flags) % number for flags in used):
        raise ValueError(f"a group of thin_layers has {[len(flags) for flags in used]} filters.")
    return functools.reduce(torch.logical_or, (flags.reshape(number, -1).any(1) for flags in used))


def _spread(kept: Tensor, name: str, leaf: Tensor, axis: int) -> Tensor:
    axis = axis % leaf.ndim
    if leaf.shape[axis] == 1:
        return torch.ones_like(leaf, dtype=torch.bool, memory_format=torch.contiguous_format)
    if leaf.shape[axis] % len(kept):
        raise ValueError(
            f"{name!r}, of shape {tuple(leaf.shape)}, cannot depend on {len(kept)} filters. "
            "Take it out of thin_layers."
        )
    flags = kept.repeat_interleave(leaf.shape[axis] // len(kept))
    return flags.view(-1, *[1] * (leaf.ndim - axis - 1)).expand(leaf.shape).contiguous()
