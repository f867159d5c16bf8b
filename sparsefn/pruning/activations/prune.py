"""Pruning activations by their running mean magnitude, with the pruner that weights use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from sparsefn.base.schedules import Number
from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import require_within
from sparsefn.core.link import Probe
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.formats.activation import Activation, within_sample
from sparsefn.formats.compressed import Compressed
from sparsefn.models.site_selection import At, Survey, require_seen, select_sites, shapes_of
from sparsefn.models.sites import split_site, with_activations
from sparsefn.pruning import budgets, patterns, ramps, scores
from sparsefn.pruning.choice import Choice
from sparsefn.pruning.pruner import Pruner
from sparsefn.pruning.timeline import timeline

_CUBIC, _UNIFORM = ramps.cubic(), budgets.uniform()
_SINGLE, _MAGNITUDE = patterns.unstructured(), scores.magnitude()


def prune_activations(
    where: Selector,
    sparsity: Number | Mapping[Selector, Number | None],
    *,
    at: At = "inputs",
    unit: Literal["feature", "position"] = "feature",
    start: int = 0,
    end: int | None = None,
    every: int | None = None,
    ramp: ramps.Ramp = _CUBIC,
    decay: float = 0.99,
) -> Transform:
    """Hold at zero the share `sparsity` of each activation that is smallest on average.

    It needs `tx.init(params, model=model, example=batch)`. The schedule is that of `sf.prune`.

    Args:
        unit: a "feature" is a channel of a convolution or an entry of the last axis. A "position"
            is any entry of one sample, so all samples must then have the example's shape.
        decay: of the running mean, at each update.
    """
    shares = tuple(share for share in setting_values(sparsity) if share is not None)
    for share in shares:
        require_within("sparsity", share, 0, 1)
    require_within("decay", decay, 0, 1 - 1e-9)
    if unit not in ("feature", "position"):
        raise ValueError(f"unit must be 'feature' or 'position', not {unit!r}")
    chosen, times = (
        select_sites(where, at, sparsity),
        timeline(start, end, every, ramp, 0.0, False, None),
    )

    def pruner(targets: Mapping[Any, Number]) -> Pruner:
        choice = Choice(targets, _SINGLE, _UNIFORM, ())
        return Pruner(_every_leaf, times, choice, {"score": _MAGNITUDE}, shares, 0.0, "zero", 0.0)

    def init(params: Leaves, step: int, survey: Survey) -> State:
        sites, shapes = chosen.find(params, survey), shapes_of(survey())
        require_seen(
            [s for s in sites if s not in shapes], params, "Pass an example that reaches them"
        )
        importance = {}
        for site, axes in chosen.token_axes(params, sites).items():
            axis = within_sample(axes, len(shapes[site]))[0]
            shape = (
                shapes[site][1:] if unit == "position" else (shapes[site][axis], *[1] * (-1 - axis))
            )
            importance[site] = params[split_site(site, params)[0]].new_zeros(
                shape, dtype=torch.float32
            )
        return {
            "importance": importance,
            "pending": {site: torch.stack([blank, blank]) for site, blank in importance.items()},
            "pruner": pruner(chosen.settings(params, sites)).init(importance, 0, step),
        }

    def probes(params: Leaves, state: State) -> dict[str, Probe]:
        return {
            s: functools.partial(_probe, s, mask) for s, mask in state["pruner"]["mask"].items()
        }

    def observe(state: State, seen: Leaves) -> State:
        pending = {s: sums + seen[s] if s in seen else sums for s, sums in state["pending"].items()}
        return {**state, "pending": pending}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        importance = {
            site: state["importance"][site].lerp(_mean(sums), 1 - decay)
            for site, sums in state["pending"].items()
        }
        inner = pruner(chosen.settings(params, importance))
        return updates, {
            "importance": importance,
            "pending": {site: torch.zeros_like(sums) for site, sums in state["pending"].items()},
            "pruner": inner.update({}, state["pruner"], importance, {}, {})[1],
        }

    def oneshot(params: Leaves, state: State, observe: Callable[..., Leaves]) -> State:
        seen = observe(probes(params, state), torch.add)
        require_seen(
            [s for s in state["pending"] if s not in seen],
            params,
            "Calibrate on batches that reach them",
        )
        importance = {site: _mean(seen[site]) for site in state["pending"]}
        inner = pruner(chosen.settings(params, importance))
        return {
            **state,
            "importance": importance,
            "pruner": inner.oneshot(importance, state["pruner"], {}),
        }

    def finalize(leaves: dict[str, Compressed], state: State, partial: bool) -> dict[str, Any]:
        pruner({}).finalize({}, state["pruner"], partial)
        unseen = [site for site, mean in state["importance"].items() if not mean.any()]
        require_seen(
            [] if partial else unseen, leaves, "Pass partial=True to ship them as they are"
        )
        masks = {site: Activation(mask.clone()) for site, mask in state["pruner"]["mask"].items()}
        return with_activations(leaves, masks)

    return Transform(
        init,
        update,
        name="prune_activations",
        stage="sparsify",
        traits=Traits(passes_updates=True),
        check=chosen.check("importance", "pending", "pruner"),
        claims=lambda state: dict.fromkeys(state["importance"], "given pruned activations"),
        probes=probes,
        observe=observe,
        oneshot=oneshot,
        finalize=finalize,
    )


def _every_leaf(name: str, leaf: Tensor) -> bool:
    return True


def _probe(site: str, mask: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The masked activation, and each unit's sum of magnitudes and their number."""
    sizes = values.shape[-mask.ndim :]
    if len(sizes) < mask.ndim or any(
        n not in (1, size) for n, size in zip(mask.shape, sizes, strict=True)
    ):
        raise ValueError(
            f"the activation at {site!r} has shape {tuple(values.shape)}, which its mask of "
            f"{tuple(mask.shape)} does not fit. Keep the example's shape, or prune by 'feature'."
        )
    total = values.detach().abs().nan_to_num(0.0, 0.0).float().sum_to_size(mask.shape)
    count = torch.ones_like(total) * (values.numel() // mask.numel())
    return Activation(mask)(values), torch.stack([total, count])


def _mean(sums: Tensor) -> Tensor:
    return sums[0] / sums[1].clamp(min=1)
