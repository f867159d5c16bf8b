"""A one-shot pruner that measures OWL's outliers itself, for recipes, which hold no data."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import require_within
from sparsefn.core.transform import Transform, from_links
from sparsefn.models.module_names import block_of
from sparsefn.models.sites import site_name
from sparsefn.pruning import budgets
from sparsefn.pruning.measuring import pruned_share
from sparsefn.pruning.prune import prune


def outlier_shares(
    names: Iterable[str], scores_of: Callable[[str], Tensor], multiple: float
) -> dict[str, float]:
    """For each weight, the share of its block's scores that are above `multiple` times their mean."""
    blocks = collections.defaultdict(list)
    for name in names:
        blocks[block_of(name)].append(name)
    shares: dict[str, float] = {}
    for members in blocks.values():
        scores = torch.cat([scores_of(name).flatten() for name in members])
        share = int((scores > multiple * scores.mean()).count_nonzero()) / len(scores)
        shares |= dict.fromkeys(members, share)
    return shares


def prune_by_outliers(
    where: Selector, sparsity: float, *, multiple: float = 5.0, spread: float = 0.05
) -> Transform:
    """`sf.prune` under `sf.budgets.owl`, with the outliers of the data that `sf.oneshot` is given.

    Args:
        where: the leaves to prune.
        sparsity: the share to remove from them all.
        multiple: as in `sf.analysis.outliers`.
        spread: as in `sf.budgets.owl`.
    """
    require_within("multiple", multiple, 0)
    require_within("spread", spread, 0, 0.5)
    (plain,) = prune(where, sparsity).links.values()

    def oneshot(params: Leaves, state: State, **extras: Any) -> State:
        link, layouts = plain, select_weights(where, params, state["mask"])
        if not extras["solved"].keys() >= layouts.keys():
            shares = _measured(params, layouts, extras["observe"], multiple)
            (link,) = prune(where, sparsity, budget=budgets.owl(shares, spread)).links.values()
        after: State = link.call("oneshot", params, state, **extras)
        return after

    def problem(params: Leaves, state: State | None) -> dict[str, Any]:
        assert plain.problem is not None
        targets: dict[str, Any] = dict(plain.problem(params, state))
        return {
            n: replace(target, sparsity=pruned_share({n: state["mask"][n]}) if state else None)
            for n, target in targets.items()
        }

    return from_links({plain.name: replace(plain, oneshot=oneshot, problem=problem)})


def _measured(
    params: Leaves, layouts: dict[str, Layout], observe: Callable[..., Leaves], multiple: float
) -> dict[str, float]:
    def squares(axis: int, x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return x, upcast(x).movedim(axis, -1).reshape(-1, x.shape[axis]).square().sum(0)

    probes = {}
    for name, layout in layouts.items():
        kernel = params[name].ndim - 2 - layout.stack_axis
        if not layout.lookup:
            probes[site_name(name, "input")] = functools.partial(squares, -1 - kernel)
    seen = observe(probes, torch.add)

    def wanda(name: str) -> Tensor:
        layout, weight = layouts[name], upcast(params[name]).abs()
        if (sums := seen.get(site_name(name, "input"))) is None:  # an embedding has no inputs
            return weight
        matrices = weight.reshape(layout.axes(weight.shape))
        matrices = matrices.transpose(1, 2) if layout.transposed else matrices
        norms = sums.sqrt().to(weight.device).view(-1, 1, matrices.shape[2], 1)  # by group
        return matrices.reshape(len(norms), -1, *matrices.shape[2:]) * norms

    return outlier_shares(layouts, wanda, multiple)
