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
    """Drives whole units toward zero, by adding their L2 norms to the loss (Wen et al., 2016).

    The term is `strength * sum(norm(unit) for unit in units)`. It prunes nothing by itself, so chain
    an `sf.prune` with the same pattern.

    Args:
        where: the leaves to penalise, usually `sf.weights(model)`.
        strength: the weight of the term, as a number or a schedule.
        pattern: the units, one of `sf.patterns`. By default, each output's weights.

    Returns:
        An `sf.Transform`.

    >>> tx, params = sf.group_lasso("w", 0.1), {"w": torch.tensor([[3.0, 4.0]])}
    >>> tx.wrap(lambda params: torch.tensor(0.0), tx.init(params))(params)[0]
    tensor(0.5000)
    """
    require_within("strength", strength, 0)
    if patterns.require_pattern(pattern).function:
        raise ValueError("a mask function has no units to penalise. Pass one of sf.patterns.")

    def tilings(params: Leaves, state: State | None) -> dict[str, patterns.Tiling]:
        layouts = select_weights(where, params, state and state["leaves"])
        return {n: pattern.on(n, params[n].shape, layout) for n, layout in layouts.items()}

    def init(params: Leaves, step: int) -> State:
        return {"step": counter(step), "leaves": {name: {} for name in tilings(params, None)}}

    def penalty(params: Leaves, state: State) -> Tensor:
        norms = []
        for name, tiling in tilings(params, state).items():
            # The added axis gives a unit of one weight something to take its norm over.
            tiles = tiling.tiles(upcast(gather_full(params[name])))[..., None]
            norms.append(torch.linalg.vector_norm(tiles, dim=(*tiling.within, -1)).sum())
        return value_at(strength, state["step"]) * torch.stack(norms).sum()

    return Transform(
        init,
        count_step,
        name="group_lasso",
        stage="penalty",
        traits=Traits(passes_updates=True),
        penalty=penalty,
    )
