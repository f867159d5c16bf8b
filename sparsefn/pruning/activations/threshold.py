"""Small activations set to zero."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.schedules import Number, as_float64
from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names, require_count, require_within
from sparsefn.core.link import Probe, count_step, counter
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.models.site_selection import At, Survey, select_sites
from sparsefn.models.sites import split_site, with_activations


def threshold_activations(
    where: Selector,
    threshold: Number | Mapping[Selector, Number | None],
    *,
    at: At = "inputs",
    start: int = 0,
) -> Transform:
    """Sets small activations to zero: `x` becomes `0 if |x| <= threshold else x`.

    With `at="relus"` this is the thresholded ReLU, FATReLU, of Kurtz et al. (2020).
    `sf.analysis.find_thresholds` finds a threshold for each layer.

    Args:
        where: the layers whose activations are thresholded, usually `sf.weights(model)`.
        threshold: the largest magnitude that becomes zero, or a mapping from selector to that or to
            None, which leaves a layer alone.
        at: which activations, as in `sf.quantize_activations`.
        start: the number of updates before thresholding begins.

    Returns:
        A `Transform`, to chain before any quantizer.

    >>> tx, params = sf.threshold_activations("w", 0.5), {"w": torch.eye(3)}
    >>> layer = lambda params, x: torch.nn.functional.linear(x, params["w"])
    >>> tx.apply(layer, tx.init(params))(params, torch.tensor([0.4, -2.0, 1.0]))
    tensor([ 0., -2.,  1.])
    """
    for given in setting_values(threshold):
        require_within("threshold", 0 if given is None else given, 0)
    require_count("start", start)
    chosen = select_sites(where, at, threshold)

    def init(params: Leaves, step: int, survey: Survey) -> State:
        sites = {
            site: as_float64(value).to(params[split_site(site, params)[0]].device, torch.float32)
            for site, value in chosen.settings(params, chosen.find(params, survey)).items()
        }
        return {"step": counter(step), "start": counter(start), "sites": sites}

    def probe(limit: Tensor, values: Tensor) -> tuple[Tensor, None]:
        return Activation(threshold=limit)(values), None

    def probes(params: Leaves, state: State) -> dict[str, Probe]:
        started = state["step"] >= state["start"]
        return {
            site: functools.partial(probe, torch.where(started, limit, -1.0))
            for site, limit in state["sites"].items()
        }

    def finalize(leaves: dict[str, Compressed], state: State, partial: bool) -> dict[str, Any]:
        if state["step"] >= state["start"]:
            limits = {s: Activation(threshold=limit.clone()) for s, limit in state["sites"].items()}
            return with_activations(leaves, limits)
        if partial:
            return {}
        raise ValueError(
            f"thresholding {format_names(state['sites'])} has not started: {int(state['step'])} of "
            f"{start} updates are done. Train on, call sf.oneshot, or pass partial=True."
        )

    return Transform(
        init,
        count_step,
        name="threshold_activations",
        stage="sparsify",
        traits=Traits(passes_updates=True),
        check=chosen.check("sites", "step", "start"),
        claims=lambda state: dict.fromkeys(state["sites"], "thresholded"),
        probes=probes,
        oneshot=lambda params, state: {**state, "start": counter(0)},
        finalize=finalize,
    )
