"""`channels`: finding the groups of coupled channels in a model."""

from __future__ import annotations

import collections
import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparsefn.base import random, trees
from sparsefn.base.masks import apply_mask, intersect_masks
from sparsefn.base.selectors import Selector, select
from sparsefn.base.trees import Leaves
from sparsefn.models import huggingface
from sparsefn.models.batches import call_of
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.outputs import output_tensors
from sparsefn.models.runner import copy_call
from sparsefn.models.weights import all_weights
from sparsefn.pruning.channels import Channels, Coupled, Cut
from sparsefn.shrinking.channel_tracer import ChannelTracer
from sparsefn.shrinking.rules import rule_for
from sparsefn.shrinking.shrink import cut_channels, describe_difference
from sparsefn.shrinking.slices import PINNED, Labels, Slices, varying

_NO_DIGITS = str.maketrans("", "", "0123456789")


def channels(
    model: nn.Module,
    example: Any,
    *,
    include: Selector | None = None,
    exclude: Selector | None = None,
) -> Channels:
    """Finds the channels that can only be removed together, for `sf.prune` and then `sf.shrink`.

    Removing a channel removes a row of one layer, its bias and norm, and a column of each layer that
    reads it. Residual connections couple further layers (Fang et al., 2023, arXiv:2301.12900). The
    model runs once in eval mode, and is left as it was.

    Args:
        model: the module to trace.
        example: one batch, which may end with labels. One sample is enough.
        include: take only the groups that are written by a layer which this selector matches.
        exclude: leave out the groups that are written by a layer which this selector matches.

    Returns:
        A selector to pass to `sf.prune`. Its `groups` are named after their first layer, and its
        `skipped` says why each other layer's outputs must stay. Print it to see both.

    Raises:
        ValueError: if no channels can be removed.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
    >>> sf.channels(model, torch.randn(1, 4))
    Channels
              units  leaves  left alone
    0.weight  8      3
    2.weight                 they are the model's output
    """
    params: Leaves = dict(model.named_parameters())
    example = trees.map_tensors(_nonzero_copy, example)
    slices = _trace_channels(model, example)
    wanted = params if include is None else select(include, params)
    unwanted = () if exclude is None else select(exclude, params)
    shapes = {name: tuple(leaf.shape) for name, leaf in (*params.items(), *model.named_buffers())}
    groups, skipped, doubtful = {}, {}, []
    for name, group, cause, reshaped in _groups(slices, shapes):
        writers = [cut.leaf for cut in group.cuts if cut.role == "writes"]
        if not any(w in wanted for w in writers) or any(w in unwanted for w in writers):
            continue
        if not any(cut.role == "reads" for cut in group.cuts):
            cause = cause or "no layer reads them"
        if group.normed and huggingface.is_pretrained_model(model):
            cause = cause or "a LayerNorm spans them, and no config could describe the narrower one"
        if cause:
            skipped[name] = cause
        else:
            groups[name] = group
            doubtful += [name] * reshaped
    for name, cause in _unremovable(
        model, example, {name: groups[name] for name in doubtful}
    ).items():
        skipped[name] = cause
        del groups[name]
    layouts = all_weights(model)
    found = Channels(groups, layouts, skipped, example)
    if not groups:
        raise ValueError(f"no channels of {type(model).__name__} can be removed:\n{found}")
    return found


def _nonzero_copy(given: Tensor) -> Tensor:
    """Copies an input, with noise in place of all zeros, on which a wrong model would look right."""
    blank = given.is_floating_point() and given.ndim > 1 and not given.any()
    return random.normal(given, 0).to(given.dtype) if blank else given.clone()


def _trace_channels(model: nn.Module, example: Any) -> Slices:
    tracer = ChannelTracer(dict(model.named_parameters()), dict(model.named_buffers()), rule_for)
    slices = tracer.slices

    def run() -> None:
        args, kwargs = copy_call(call_of(model, example))
        # Inference mode leaves operations whole, and any function mode turns off fused attention.
        with torch.inference_mode(), torch.overrides.BaseTorchFunctionMode(), tracer:
            out = model(*args, **kwargs)
        if not (results := output_tensors(out)):
            raise ValueError(
                f"no tensor can be found in the model's output, a {type(out).__name__}. Return "
                "tensors, in a tuple, a dict or a dataclass."
            )
        for result in results.values():
            tracer.pin(result, "they are the model's output")

    run_in_eval_mode(model, run)
    met = {name for name, _ in slices.axes} | set(slices.pinned_leaves)
    if any(leaf.ndim > 1 and name not in met for name, leaf in model.named_parameters()):
        # A head that only training runs, which may want more inputs than the example has.
        with contextlib.suppress(Exception):
            run_in_eval_mode(model, run, training=True)
    slices.causes.reverse()
    for labels in tracer.multi_axis:  # what is left of a reshaped tensor must still be a box
        labels = slices.compact(labels)
        slices.couple_along(labels, varying(labels)[1:])
    return slices


def _groups(
    slices: Slices, shapes: dict[str, tuple[int, ...]]
) -> list[tuple[str, Coupled, str | None, bool]]:
    """Each group with its name, why it must stay if so, and whether it went through a reshape."""
    units = {key: slices.roots(labels) for key, (labels, _) in slices.axes.items()}
    # The outputs of one layer are one group. From here on, sets of slices are groups.
    causes = [(slices.roots(labels), cause) for labels, cause in slices.causes]
    causes += [
        (roots, slices.pinned_leaves[n])
        for (n, _), roots in units.items()
        if n in slices.pinned_leaves
    ]
    writes = [key for key, (_, role) in slices.axes.items() if role == "writes"]
    for key in writes:
        slices.couple_along(units[key][units[key] != PINNED], (0,))

    def groups_in(labels: Labels) -> list[int]:
        return [group for group in np.unique(slices.roots(labels)).tolist() if group != PINNED]

    stays = {group: cause for labels, cause in reversed(causes) for group in groups_in(labels)}
    normed, reshaped = (
        {g for labels in kind for g in groups_in(labels)}
        for kind in (slices.normed, slices.reshaped)
    )
    places = collections.defaultdict(list)
    for key, roots in units.items():
        for group in groups_in(roots):
            places[group].append(key)
    found, named = [], set()
    for key in writes:
        (group,) = groups_in(units[key]) or [PINNED]
        if group in named and group != PINNED:
            continue
        named.add(group)
        keys = [key, *(other for other in places[group] if other != key)]
        mine = {k: slices.roots(units[k]) == group for k in keys}
        own = np.unique(np.concatenate([units[k][mine[k]] for k in keys]))
        cuts = tuple(
            Cut(
                k[0],
                shapes[k[0]],
                k[1],
                torch.from_numpy(np.where(mine[k], own.searchsorted(units[k]), -1)),
                slices.axes[k][1],
            )
            for k in keys
        )
        cause = stays.get(group) or slices.pinned_leaves.get(key[0])
        if any((units[k] == PINNED).any() for k in keys if k in writes):
            cause = cause or "they are tied to channels that must stay"
        cause = cause or ("they can only go all at once" if len(own) < 2 else None)
        found.append((key[0], Coupled(len(own), cuts, group in normed), cause, group in reshaped))
    return found


def _unremovable(model: nn.Module, example: Any, groups: dict[str, Coupled]) -> dict[str, str]:
    """Returns the groups whose size the model hard-codes, found by removing a unit and bisecting."""
    if not groups or (problem := _try_removing_one(model, example, groups)) is None:
        return {}
    if len(groups) == 1:
        return dict.fromkeys(groups, f"the model's code fixes their number ({problem})")
    # Layers of one kind tend to fail together, so they are kept together.
    items = sorted(groups.items(), key=lambda item: item[0].translate(_NO_DIGITS))
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return {
        name: cause
        for half in halves
        for name, cause in _unremovable(model, example, dict(half)).items()
    }


def _try_removing_one(model: nn.Module, example: Any, groups: dict[str, Coupled]) -> str | None:
    """Removes the first unit of each group. Returns what then goes wrong, or None."""
    kept = {group: torch.arange(group.number) > 0 for group in groups.values()}
    masks: Leaves = {}
    for group, flags in kept.items():
        masks = intersect_masks(masks, group.spread(flags))
    leaves = {n: x.detach() for n, x in (*model.named_parameters(), *model.named_buffers())}
    leaves |= {
        n: apply_mask(leaves[n], mask.to(leaves[n].device).expand(leaves[n].shape))
        for n, mask in masks.items()
    }
    return describe_difference(model, leaves, cut_channels(model, leaves, kept), example)
