"""The functions that a recipe can name. Their own signatures say which settings each takes."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from sparsefn import formats
from sparsefn.base import schedules
from sparsefn.models.weights import weights
from sparsefn.optim import averaging, clipping, edits, gates, routing, rules
from sparsefn.pruning import budgets, depth, fixed, lasso, methods, patterns, ramps, scores
from sparsefn.pruning.activations.penalty import activation_penalty
from sparsefn.pruning.activations.prune import prune_activations
from sparsefn.pruning.activations.threshold import threshold_activations
from sparsefn.pruning.prune import prune
from sparsefn.quantization import scales
from sparsefn.quantization.folding import fold_batch_norm
from sparsefn.quantization.lora import lora
from sparsefn.quantization.quantize import quantize, quantize_activations
from sparsefn.recipes.selecting import layers
from sparsefn.shrinking.finding import channels
from sparsefn.solving import solvers
from sparsefn.training.distilling import distill

Functions = dict[str, Callable[..., Any]]


def _named(*functions: Callable[..., Any]) -> Functions:
    return {function.__name__: function for function in functions}


def _public(module: ModuleType) -> Functions:
    return _named(*filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)))


PRUNERS = _named(
    prune, methods.rigl, methods.sparse_evolution, methods.acdc, methods.straight_through
)
KINDS: dict[str, Functions] = {
    "link": PRUNERS
    | _named(
        *(fixed.keep_zeros, lasso.group_lasso, depth.skip_layers, distill, averaging.average),
        *(quantize, quantize_activations, fold_batch_norm, lora),
        *(activation_penalty, prune_activations, threshold_activations),
        *(edits.freeze, edits.assign, edits.rewind, routing.during),
        *(clipping.clip_by_global_norm, clipping.clip_by_unit_norm, clipping.normalize_gradients),
        *(gates.accumulate, gates.skip_nonfinite, gates.scale_loss),
    ),
    "selector": _named(weights, layers, channels),
    "optimizer": _public(rules),
    "schedule": _public(schedules),
    "score": _public(scores),
    "pattern": _public(patterns),
    "budget": _public(budgets),
    "ramp": _public(ramps),
    "format": _public(formats),
    "scales": _public(scales),
    "solver": _public(solvers),
}
KIND_OF = {
    **{kind: kind for kind in ("score", "pattern", "budget", "ramp", "format", "scales", "solver")},
    **{
        "regrow": "score",
        "activations": "format",
        "then": "solver",
        "tx": "link",
        "otherwise": "link",
    },
    **dict.fromkeys(["where", "layouts"], "selector"),
    **dict.fromkeys(
        "schedule schedules strength value decay max_norm ratio momentum".split(), "schedule"
    ),
}
"""By the name of a setting, the kind of function that gives its value."""
SUPPLIED = ("model", "teacher", "example", "buffers")
"""Settings that `Recipe.build` gives."""
MOMENTS = ("start", "end", "release", "freeze", "to")
"""Settings of a link that count from the start of its stage."""
_DURATIONS = ("steps", "every", "period", "up", "down", "milestones", "boundaries")


def settings_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    own = dict(inspect.signature(function).parameters)
    if own.pop("options", None):  # a named method hands these to `prune`
        own = {**settings_of(prune), **own}
    return own


def is_time(kind: str, function: str, setting: str) -> bool:
    if kind == "schedule":
        return setting in _DURATIONS
    return kind == "link" and function != "scale_loss" and setting in (*MOMENTS, "every")
