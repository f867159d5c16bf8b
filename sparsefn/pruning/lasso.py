"""A penalty that drives whole units toward zero, ahead of pruning them."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.schedules import Number, Schedule, value_at
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.sharding import gather_full
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import require_within
from sparsefn.core.link import count_step, counter
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.pruning import patterns

_FILTERS = patterns.filters()


def group_lasso(
    where: Selector, strength: Number | Schedule, pattern: patterns.Pattern = _FILTERS
) -> Transform:
    """Add `strength` times the sum of the units' L2 norms to the objective (Wen et al., 2016)."""
    require_within("strength", strength, 0)

    def tilings(params: Leaves, state: State | None) -> dict[str, patterns.Tiling]:
        layouts = select_weights(where, params, state and state["leaves"])
        return {
            name: pattern.on(name, params[name].shape, layout) for name, layout in layouts.items()
        }

    def init(params: Leaves, step: int) -> State:
        return {"step": counter(step), "leaves": {name: {} for name in tilings(params, None)}}

    def penalty(params: Leaves, state: State) -> Tensor:
        norms = [
            torch.linalg.vector_norm(
                tiling.tiles(upcast(gather_full(params[name])))[..., None], dim=(*tiling.within, -1)
            ).sum()
            for name, tiling in tilings(params, state).items()
        ]
        return value_at(strength, state["step"]) * torch.stack(norms).sum()

    return Transform(
        init,
        count_step,
        name="group_lasso",
        stage="penalty",
        traits=Traits(passes_updates=True),
        penalty=penalty,
    )
