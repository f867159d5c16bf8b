"""The stage before solving: other weights for the same function, which are easier to compress."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.layout import Layout
from sparsefn.base.progress import print_line, progress
from sparsefn.base.trees import Leaves
from sparsefn.core.link import Links
from sparsefn.models.huggingface import is_causal_language_model
from sparsefn.models.outputs import main_output
from sparsefn.models.parametrized import parametrized_weights
from sparsefn.models.runner import Runner
from sparsefn.models.weights import all_weights
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.junctions import Junction, junctions
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.oneshot.rotation import rotated_stream, rotated_values
from sparsefn.oneshot.stream import NotRotatable
from sparsefn.oneshot.structure import feature_axis
from sparsefn.solving.problem import Goal, Statistics
from sparsefn.solving.solvers import Reparametrization, Rescaling, equalize, nearest

_SPARSE = 0.05  # a weight with a greater share of zeros has been pruned


class NotReparametrizable(ValueError):
    """The stage does not suit this model."""


def reparametrized(
    stage: Reparametrization, params: Leaves, goals: Mapping[str, Goal], data: Calibration
) -> tuple[Leaves, Calibration]:
    """Runs one stage. Returns the new parameters, and `data` with those as its dense model."""
    if isinstance(stage, Rescaling):
        return rescale_inputs(stage.factors, params, goals, data, sampled=stage.sampled)
    return rotate_channels(params, goals, data)


def may_equalize(links: Links, data: Calibration) -> bool:
    """Whether these are a language model and roundings of its activations that outliers harm."""
    return is_causal_language_model(data.model) and _coarse_bits(links) is not None


def equalized_where_it_pays(
    links: Links, params: Leaves, goals: Mapping[str, Goal], data: Calibration
) -> tuple[Leaves, Calibration]:
    """The default's stage. It leaves the model as it is unless that `may_equalize`, and can be."""
    bits = _coarse_bits(links)
    goals = {name: goal for name, goal in goals.items() if goal.format}
    if bits is None or not goals or any(goal.has_grid for goal in goals.values()):
        return params, data
    # Weights that are coarser than their inputs have less room for those inputs' outliers.
    are_coarser = any(goal.format and goal.format.bits < bits for goal in goals.values())
    try:
        stage = equalize(0.5 if are_coarser else 1.0, then=nearest())
        return reparametrized(stage, params, goals, data)
    except NotReparametrizable:
        return params, data


def _coarse_bits(links: Links) -> int | None:
    """The fewest bits of an activation. Those of FP8 do not count, as it rounds all sizes alike."""
    formats = [format for link in links.values() for format in link.traits.activation_formats]
    return min((f.bits for f in formats if f.bits < 8 or f.integer_bits == 8), default=None)


def rescale_inputs(
    factors_for: Callable[[list[Tensor], Statistics, list[Goal]], Tensor],
    params: Leaves,
    goals: Mapping[str, Goal],
    data: Calibration,
    sampled: bool = False,
) -> tuple[Leaves, Calibration]:
    """Divides the inputs of layers by factors, and multiplies their weights by the same."""
    layouts = _plain_layouts(data, goals)
    found = {
        next(name for name in junction.readers if params[name].ndim == 2): junction
        for junction in junctions(data, params, layouts)
        if _is_selected(junction, goals, layouts)
    }
    if not found:
        raise NotReparametrizable(
            "no selected layers have an input that can be rescaled: one that only they read, from a "
            "norm's weight, a gated product or attention. Leave smoothquant, awq or equalize out."
        )
    firsts = {n: goals.get(n) or Goal(n, tuple(params[n].shape), layouts[n]) for n in found}
    seen = replace(data, calls=data.sample(0)) if sampled and data.group is None else data
    layers = layer_statistics(seen, firsts, data.runner(), sizes=True)
    result = dict(params)
    for first, _, statistics in progress(layers, "Rescaling inputs", len(found)):
        junction = found[first.name]
        chosen = [
            replace(goals[n], pattern=None, held=None) for n in junction.readers if n in goals
        ]
        weights = [goal.matrices(upcast(result[goal.name]).to(data.device)) for goal in chosen]
        result |= _rescaled(junction, factors_for(weights, statistics, chosen), result, layouts)
    return _checked(result, data, "rescaling inputs against their weights")


def _is_selected(
    junction: Junction, goals: Mapping[str, Goal], layouts: Mapping[str, Layout]
) -> bool:
    """Whether all its layers are. A mixture's router, which stays in float, follows its experts."""
    readers = junction.readers
    experts = [name for name in readers if layouts[name].stack_axis]
    writers = [source.name for source in junction.sources if source.name in layouts]
    return all(name in goals for name in [*(experts or readers), *writers])


def _rescaled(
    junction: Junction, factors: Tensor, params: Leaves, layouts: Mapping[str, Layout]
) -> Leaves:
    """The leaves of `junction`. Features that come from one row take the geometric mean of theirs."""
    readers, sources, rows = junction
    first, changed = params[sources[0].name], {}
    rows, factors = rows.to(first.device), factors.to(upcast(first[:0]))
    count = first.shape[feature_axis(layouts.get(sources[0].name), "outputs")]
    shares = factors.new_zeros(count).index_add_(0, rows, factors.log())
    by_row = (shares / rows.bincount(minlength=count).clamp(min=1)).exp()

    def along(vector: Tensor, name: str, side: str) -> Tensor:
        vector = vector.to(params[name].device)
        return vector if feature_axis(layouts.get(name), side) == -1 else vector[:, None]

    for name, offset in sources:
        before = upcast(params[name]) + offset
        changed[name] = downcast(
            before / along(by_row, name, "outputs") - offset, params[name].dtype
        )
        if offset:  # a gain near -1 has few digits left, so the readers undo what it really became
            became = before / (upcast(changed[name]) + offset)
            by_row = became.where(became.isfinite(), by_row)
    for name in readers:
        changed[name] = downcast(
            params[name] * along(by_row[rows], name, "inputs"), params[name].dtype
        )
    return changed


def rotate_channels(
    params: Leaves, goals: Mapping[str, Goal], data: Calibration
) -> tuple[Leaves, Calibration]:
    """Rotates attention's values, and the residual stream if it can. The matrices are always the same."""
    for name, goal in goals.items():
        if goal.held is not None or goal.has_grid or (params[name] == 0).float().mean() > _SPARSE:
            raise NotReparametrizable(
                f"{name!r} has zeros, a mask or scales already, which a rotation would undo. "
                "Start from the dense model with a solver that chooses masks, or leave rotate out."
            )
    layouts = _plain_layouts(data, goals)
    result = params | (values := rotated_values(data, params, layouts))
    try:
        result |= rotated_stream(data, result, layouts)
    except NotRotatable as cause:
        if not values:
            raise NotReparametrizable(
                f"there is nothing to rotate: no attention between two linear layers, and as for a "
                f"residual stream, {cause}. Leave rotate out."
            ) from None
        print_line(f"Rotating attention's values, but not the residual stream: {cause}")
    return _checked(result, data, "rotating")


def _plain_layouts(data: Calibration, goals: Mapping[str, Goal]) -> dict[str, Layout]:
    """The layout of each weight that its layer uses as it is, and so would not undo a change."""
    layouts = {**all_weights(data.model), **{name: goal.layout for name, goal in goals.items()}}
    computed = parametrized_weights(data.model)
    return {name: layout for name, layout in layouts.items() if name not in computed}


def _checked(params: Leaves, data: Calibration, action: str) -> tuple[Leaves, Calibration]:
    changed = replace(data, dense=data.loader(params))
    if changes_output(data, params, changed.runner()):
        raise NotReparametrizable(
            f"{action} changes this model's output, so some leaf has a use that could not be "
            "followed. Leave that stage out of solver=."
        )
    return params, changed


def changes_output(data: Calibration, params: Leaves, changed: Runner) -> bool:
    """Whether `changed` differs from the dense model by more than the dtypes of `params` explain."""
    before, after = (main_output(runner.run(data.calls[0])) for runner in (data.runner(), changed))
    if before is None or after is None:
        return False
    eps = max(torch.finfo(leaf.dtype).eps for leaf in params.values() if leaf.is_floating_point())
    is_broken = (before.isfinite() & ~after.isfinite()).any()
    moved = upcast(after - before).norm() > max(0.01, eps**0.5) * upcast(before).norm()
    return bool(is_broken or moved)
