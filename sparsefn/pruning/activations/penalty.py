"""Penalties that drive activations toward zero."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal

import torch
from torch import Tensor

from sparsefn.base import schedules
from sparsefn.base.dtypes import upcast
from sparsefn.base.schedules import Number, Schedule
from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names, require_within
from sparsefn.core.link import Probe, count_step, counter
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.models.site_selection import At, Survey, select_sites

_MEASURES: dict[str, Callable[[Tensor], Tensor]] = {
    "l1": lambda values: values.abs().sum(),
    "l2": lambda values: values.square().sum(),
    "relu": lambda values: values.relu().sum(),
    "hoyer": lambda values: values.abs().sum().square() / values.square().sum().clamp(min=1e-30),
}


def activation_penalty(
    where: Selector,
    strength: Number | Schedule | Mapping[Selector, Number | Schedule | None],
    kind: Literal["l1", "l2", "relu", "hoyer"] = "l1",
    *,
    at: At = "inputs",
    normalize: bool = False,
) -> Transform:
    """Adds a penalty on activations to the objective, which drives them toward zero.

    Each selected activation `x` adds `strength * measure(x) / len(x)`, where its first axis is taken
    to be the batch. The model's outputs do not change, and nothing is shipped.

    Args:
        where: the layers whose activations are penalized, usually `sf.weights(model)`.
        strength: a number, a schedule, or a mapping from selector to either or to None, which leaves
            a layer alone.
        kind: the measure. "l1" is `sum(|x|)`, "l2" is `sum(x^2)`, "relu" is `sum(max(x, 0))`, and
            "hoyer" is `sum(|x|)^2 / sum(x^2)` (Kurtz et al., 2020).
        at: which activations, as in `sf.quantize_activations`. Here "outputs" are taken before any
            BatchNorm or ReLU.
        normalize: whether to divide the total by the number of selected activations.

    Returns:
        A `Transform` whose `wrap` adds the penalty to the loss.

    >>> tx, params = sf.activation_penalty("w", 0.5), {"w": torch.zeros(1, 2)}
    >>> loss_fn = lambda params, x: torch.nn.functional.linear(x, params["w"]).sum()
    >>> tx.wrap(loss_fn, tx.init(params))(params, torch.tensor([[1.0, -3.0]]))[0]
    tensor(2.)
    """
    if kind not in _MEASURES:
        raise ValueError(f"kind must be one of {format_names(_MEASURES)}, not {kind!r}")
    for given in setting_values(strength):
        require_within("strength", 0 if given is None else given, 0)
    chosen = select_sites(where, at, strength)

    def init(params: Leaves, step: int, survey: Survey) -> State:
        return {"step": counter(step), "sites": {site: {} for site in chosen.find(params, survey)}}

    def measure(values: Tensor) -> tuple[Tensor, Tensor]:
        # A copy, because the model may go on to change it in place.
        return values, _MEASURES[kind](upcast(values).clone()) / max(1, values.shape[0])

    def probes(params: Leaves, state: State) -> dict[str, Probe]:
        return dict.fromkeys(state["sites"], measure)

    def penalty(params: Leaves, state: State, seen: Leaves) -> Tensor:
        strengths = chosen.settings(params, state["sites"])
        terms = [schedules.value_at(strengths[site], state["step"]) * seen[site] for site in seen]
        total: Tensor = sum(terms, torch.zeros(()))
        return (total / len(strengths) if normalize else total).float()

    return Transform(
        init,
        count_step,
        name="activation_penalty",
        stage="penalty",
        traits=Traits(passes_updates=True),
        check=chosen.check("sites", "step"),
        probes=probes,
        penalty=penalty,
        finalize=lambda leaves, state, partial: {},
    )
