"""`channels`: finding the groups of coupled channels in a model."""

from __future__ import annotations

import collections
import contextlib
import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import BaseTorchFunctionMode

from sparsefn.base import random, trees
from sparsefn.base.selectors import Selector, select
from sparsefn.base.trees import Leaves
from sparsefn.models import huggingface
from sparsefn.models.batches import call_of
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.runner import copy_call
from sparsefn.models.weights import all_weights, product_names
from sparsefn.pruning.channels import Channels, Coupled, Cut, Kept, Narrowing
from sparsefn.shrinking.channel_tracer import ChannelTracer
from sparsefn.shrinking.cutting import cut_channels
from sparsefn.shrinking.module_rules import module_rules
from sparsefn.shrinking.rules import rule_for
from sparsefn.shrinking.slices import PINNED, Labels, Slices, varying
from sparsefn.shrinking.stock import is_described
from sparsefn.shrinking.trials import results_of, unremovable

_OUTPUT = "they are the model's output"
_ON_REQUEST = "they are an embedding's or a residual stream. Pass residual=True to cut them"
_UNDER_NORM = "a norm spans them, as it does a residual stream. Pass residual=True to cut them"


class _Candidate(NamedTuple):
    """A group, with why it must stay if so.

    Attributes:
        doubtful: it met a size that may be hard-coded.
        on_request: why it is offered only with `residual=True`, if so.
    """

    name: str
    group: Coupled
    cause: str | None
    doubtful: bool
    on_request: str | None


def channels(
    model: nn.Module,
    example: Any,
    *,
    include: Selector | None = None,
    exclude: Selector | None = None,
    residual: bool = False,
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
        residual: also offer the residual stream of a transformer, and the width of embeddings.
            Every layer reads those channels, so they cost much more accuracy than others.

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
    not_run = _not_run(model, slices)
    wanted = params if include is None else select(include, params)
    unwanted = () if exclude is None else select(exclude, params)
    shapes = {name: tuple(leaf.shape) for name, leaf in (*params.items(), *model.named_buffers())}
    is_pretrained = huggingface.is_pretrained_model(model)
    skipped: dict[str, str] = {}
    groups, doubtful = {}, []
    for name, group, cause, reshaped, on_request in _groups(slices, shapes, is_pretrained):
        writers = [cut.leaf for cut in group.cuts if cut.role == "writes"]
        if not any(w in wanted for w in writers) or any(w in unwanted for w in writers):
            continue
        if not any(cut.role == "reads" for cut in group.cuts):
            cause = cause or "no layer reads them"
        if not residual:
            cause = cause or on_request
        if group.residual and (idle := [n for n in not_run if group.number in params[n].shape]):
            cause = cause or f"{idle[0]} may hold them too, and the example does not run it"
        if cause:
            skipped.setdefault(name, cause)
        else:
            groups[name] = group
            doubtful += [name] * reshaped
    for name, cause in unremovable(model, example, groups, doubtful).items():
        skipped[name] = cause
        del groups[name]
    for name in groups:  # a head that is tied to the embedding has its name too
        skipped.pop(name, None)
    layouts = all_weights(model)
    unfollowed = product_names(model) - {
        n for (n, _), (_, role) in slices.axes.items() if role == "writes"
    }
    for name in slices.pinned_leaves:
        if name in unfollowed and name in wanted and name not in unwanted:
            skipped[name] = "its weight is not used as it is stored"
    found = Channels(groups, layouts, skipped, example, _narrowing(model))
    if not groups:
        raise ValueError(f"no channels of {type(model).__name__} can be removed:\n{found}")
    return found


def _narrowing(model: nn.Module) -> Narrowing:
    def cut(kept: Kept) -> nn.Module:
        leaves = {n: x.detach() for n, x in (*model.named_parameters(), *model.named_buffers())}
        return cut_channels(model, leaves, kept)

    return Narrowing(model, cut, functools.partial(is_described, model))


def _nonzero_copy(given: Tensor) -> Tensor:
    """Copies an input, with noise in place of all zeros, on which a wrong model would look right."""
    blank = given.is_floating_point() and given.ndim > 1 and not given.any()
    return random.normal(given, 0).to(given.dtype) if blank else given.clone()


def _trace_channels(model: nn.Module, example: Any) -> Slices:
    tracer = ChannelTracer(dict(model.named_parameters()), dict(model.named_buffers()), rule_for)
    slices, whole = tracer.slices, module_rules(model)

    def run() -> None:
        args, kwargs = copy_call(call_of(model, example))
        # Inference mode leaves operations whole, and any function mode turns off fused attention.
        with torch.inference_mode(), BaseTorchFunctionMode(), tracer.following(whole), tracer:
            out = model(*args, **kwargs)
        if not (results := results_of(out)):
            raise ValueError(
                f"no tensor can be found in the model's output, a {type(out).__name__}. Return "
                "tensors, in a tuple, a dict or a dataclass."
            )
        for result in results.values():
            tracer.pin(result, _OUTPUT)

    run_in_eval_mode(model, run)
    if any(model.get_parameter(name).ndim > 1 for name in _not_run(model, slices)):
        # A head that only training runs, which may want more inputs than the example has.
        with contextlib.suppress(Exception):
            run_in_eval_mode(model, run, training=True)
    for name in huggingface.unsaved_names(model):
        slices.pinned_leaves.setdefault(name, f"{name} is not saved, but computed from its size")
    slices.causes.sort(key=lambda pinned: pinned[1] != _OUTPUT)  # the first cause is reported
    for labels in tracer.multi_axis:  # what is left of a reshaped tensor must still be a box
        labels = slices.compact(labels)
        slices.couple_along(labels, varying(labels)[1:])
    return slices


def _not_run(model: nn.Module, slices: Slices) -> list[str]:
    met = {name for name, _ in slices.axes} | set(slices.pinned_leaves)
    return [name for name, _ in model.named_parameters() if name not in met]


def _groups(
    slices: Slices, shapes: dict[str, tuple[int, ...]], is_pretrained: bool
) -> list[_Candidate]:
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
    normed, averaged, reshaped, streams, heads = (
        {g for labels in kind for g in groups_in(labels)}
        for kind in (slices.normed, slices.averaged, slices.reshaped, slices.streams, slices.heads)
    )
    for labels, why in slices.sliced:
        stays |= {g: why for g in groups_in(labels) if g not in heads and stays.get(g) != _OUTPUT}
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
                "gain" if k[0] in slices.gains else slices.axes[k][1],
            )
            for k in keys
        )
        cause = stays.get(group) or slices.pinned_leaves.get(key[0])
        if any((units[k] == PINNED).any() for k in keys if k in writes):
            cause = cause or "they are tied to channels that must stay"
        if any(len(cut.units.unique()) < 2 for cut in cuts if cut.role == "writes"):
            cause = cause or "they can only go all at once"
        if group in streams & heads:
            cause = cause or "they are heads that an embedding has a column for"
        on_request = _ON_REQUEST if group in streams else None
        if is_pretrained and group in normed:
            on_request = on_request or _UNDER_NORM
        summed = sum(cut.role == "writes" for cut in cuts) > 1 and group not in heads
        residual = group in streams or bool(on_request and summed)
        coupled = Coupled(len(own), cuts, group in normed | averaged, residual)
        doubtful = group in reshaped | averaged | streams
        found.append(_Candidate(key[0], coupled, cause, doubtful, on_request))
    return found
