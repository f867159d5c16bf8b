"""The stage before solving: other weights for the same function, which are easier to compress."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base.dtypes import compute_dtype, downcast, upcast
from sparsefn.base.layout import Layout
from sparsefn.base.progress import print_line, progress
from sparsefn.base.trees import Leaves
from sparsefn.core.link import Links
from sparsefn.models.huggingface import is_causal_language_model
from sparsefn.models.outputs import main_output
from sparsefn.models.parametrized import parametrized_weights
from sparsefn.models.runner import Load, Runner
from sparsefn.models.weights import all_weights
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.junctions import Junction, junctions
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.oneshot.rotation import rotated_stream, rotated_values
from sparsefn.oneshot.stream import NotRotatable
from sparsefn.oneshot.structure import feature_axis
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Reparametrization, Rescaling, equalize

_SPARSE = 0.05  # a weight with a greater share of zeros has been pruned


class NotReparametrizable(ValueError):
    """The stage does not suit this model."""


Edits = dict[str, list[Callable[[Tensor], Tensor]]]
"""By leaf, the changes to make to it in turn. They are small, so a checkpoint can take them as it is read."""


def reparametrized(
    stage: Reparametrization, params: Leaves, goals: Mapping[str, Goal], data: Calibration
) -> tuple[Leaves, Calibration]:
    """Runs one stage. Returns the new parameters, and `data` with those as its dense model."""
    if isinstance(stage, Rescaling):
        return with_edits(rescaling_edits(stage, params, goals, data), params, data)
    return rotate_channels(params, goals, data)


def with_edits(edits: Edits, params: Leaves, data: Calibration) -> tuple[Leaves, Calibration]:
    """The edited parameters, and `data` with those as its dense model."""
    result = params | {name: edited(edits, data.dense, name) for name in edits}
    return result, replace(data, dense=data.loader(result), original=None) if edits else data


def edited(edits: Edits, load: Load, name: str) -> Tensor:
    return functools.reduce(lambda leaf, edit: edit(leaf), edits.get(name, ()), load(name))


def may_equalize(links: Links, data: Calibration) -> bool:
    """Whether these are a language model and roundings of its activations that outliers harm.

    No other link may work on activations, as a threshold would mean something else afterwards.
    """
    probing = [link.traits for link in links.values() if link.probes]
    only_round = all(traits.activation_formats or traits.training_only for traits in probing)
    return is_causal_language_model(data.model) and only_round and _coarse_bits(links) is not None


def equalizing_edits(
    links: Links, params: Leaves, goals: Mapping[str, Goal], data: Calibration
) -> Edits:
    """The default's stage, for a chain that `may_equalize`. A model that it does not suit gets none."""
    bits = _coarse_bits(links) or 0
    goals = {name: goal for name, goal in goals.items() if goal.format}
    if any(goal.has_grid for goal in goals.values()):
        return {}
    # Weights that are coarser than their inputs have less room for those inputs' outliers.
    are_coarser = any(goal.format and goal.format.bits < bits for goal in goals.values())
    try:
        return rescaling_edits(equalize(0.5 if are_coarser else 1.0), params, goals, data)
    except NotReparametrizable:
        return {}


def _coarse_bits(links: Links) -> int | None:
    """The fewest bits of an activation. Those of FP8 do not count, as it rounds all sizes alike."""
    formats = [format for link in links.values() for format in link.traits.activation_formats]
    return min((f.bits for f in formats if f.bits < 8 or f.integer_bits == 8), default=None)


def rescaling_edits(
    stage: Rescaling, params: Leaves, goals: Mapping[str, Goal], data: Calibration
) -> Edits:
    """Divides the inputs of layers by factors, and multiplies their weights by the same.

    Only the shapes and dtypes of `params` are read.
    """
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
    seen = replace(data, calls=data.sample(0)) if stage.sampled and data.group is None else data
    layers = layer_statistics(seen, firsts, data.runner(), sizes=True)
    edits: Edits = {}
    load = functools.partial(edited, edits, data.dense)
    for first, _, statistics in progress(layers, "Rescaling inputs", len(found)):
        junction = found[first.name]
        chosen = [
            replace(goals[n], pattern=None, held=None) for n in junction.readers if n in goals
        ]
        weights = [goal.matrices(upcast(load(goal.name)).to(data.device)) for goal in chosen]
        factors = stage.factors(weights, statistics, chosen).cpu()
        for name, edit in _edits_at(junction, factors, load, layouts):
            edits.setdefault(name, []).append(edit)
    _require_same_output(data, params, load, "rescaling inputs against their weights")
    return edits


def _is_selected(
    junction: Junction, goals: Mapping[str, Goal], layouts: Mapping[str, Layout]
) -> bool:
    """Whether all its layers are. A mixture's router, which stays in float, follows its experts."""
    readers = junction.readers
    experts = [name for name in readers if layouts[name].stack_axis]
    writers = [source.name for source in junction.sources if source.name in layouts]
    return all(name in goals for name in [*(experts or readers), *writers])


def _edits_at(
    junction: Junction, factors: Tensor, load: Load, layouts: Mapping[str, Layout]
) -> Iterator[tuple[str, Callable[[Tensor], Tensor]]]:
    """Features that come from one row of the sources take the geometric mean of their factors."""
    readers, sources, rows = junction
    first, offset = load(sources[0].name), sources[0].offset
    count = first.shape[feature_axis(layouts.get(sources[0].name), "outputs")]
    logs = factors.new_zeros(count).index_add_(0, rows, factors.log())
    by_row = (logs / rows.bincount(minlength=count).clamp(min=1)).exp()
    if offset:  # a gain near -1 has few digits left, so the factors are those that it can hold
        held = upcast(_scaled(1 / by_row, -1, offset, first)) + offset
        ratios = ((upcast(first) + offset) / held).cpu()
        by_row = ratios.where(ratios.isfinite(), 1.0)
    for name, offset in sources:
        axis = feature_axis(layouts.get(name), "outputs")
        yield name, functools.partial(_scaled, 1 / by_row, axis, offset)
    for name in readers:
        yield (
            name,
            functools.partial(_scaled, by_row[rows], feature_axis(layouts[name], "inputs"), 0),
        )


def _scaled(factors: Tensor, axis: int, offset: int, leaf: Tensor) -> Tensor:
    along = (factors if axis == -1 else factors[:, None]).to(leaf.device, compute_dtype(leaf))
    return downcast(
        (upcast(leaf) + offset) * along - offset if offset else leaf * along, leaf.dtype
    )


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
    _require_same_output(data, params, load := data.loader(result), "rotating")
    return result, replace(data, dense=load, original=None)


def _plain_layouts(data: Calibration, goals: Mapping[str, Goal]) -> dict[str, Layout]:
    """The layout of each weight that its layer uses as it is, and so would not undo a change."""
    layouts = {**all_weights(data.model), **{name: goal.layout for name, goal in goals.items()}}
    computed = parametrized_weights(data.model)
    return {name: layout for name, layout in layouts.items() if name not in computed}


def _require_same_output(data: Calibration, params: Leaves, load: Load, action: str) -> None:
    if changes_output(data, params, data.runner(load)):
        raise NotReparametrizable(
            f"{action} changes this model's output, so some leaf has a use that could not be "
            "followed. Leave that stage out of solver=."
        )


def changes_output(data: Calibration, params: Leaves, changed: Runner) -> bool:
    """Whether `changed` differs from the dense model by more than the dtypes of `params` explain."""
    before, after = (main_output(runner.run(data.calls[0])) for runner in (data.runner(), changed))
    if before is None or after is None:
        return False
    eps = max(torch.finfo(leaf.dtype).eps for leaf in params.values() if leaf.is_floating_point())
    is_broken = (before.isfinite() & ~after.isfinite()).any()
    moved = upcast(after - before).norm() > max(0.01, eps**0.5) * upcast(before).norm()
    return bool(is_broken or moved)
