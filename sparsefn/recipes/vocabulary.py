"""The functions that a recipe can name, by the kind of value that they return."""

from __future__ import annotations

import functools
import inspect
import typing
from collections import ChainMap, abc
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType, SimpleNamespace, UnionType
from typing import Any

from torch import nn

from sparsefn import formats
from sparsefn.base import schedules, selectors
from sparsefn.base.selectors import Weights
from sparsefn.core.transform import Transform
from sparsefn.export.huggingface import schemes
from sparsefn.formats.format import Format
from sparsefn.models.weights import weights
from sparsefn.optim import averaging, clipping, edits, gates, routing, rules
from sparsefn.optim.powerpropagation import powerpropagation
from sparsefn.pruning import budgets, depth, fixed, lasso, methods, patterns, ramps, scores
from sparsefn.pruning.activations.penalty import activation_penalty
from sparsefn.pruning.activations.prune import prune_activations
from sparsefn.pruning.activations.threshold import threshold_activations
from sparsefn.pruning.outliers import prune_by_outliers
from sparsefn.pruning.prune import prune
from sparsefn.pruning.thinning import thin_layers
from sparsefn.pruning.top_kast import top_kast
from sparsefn.quantization import scales
from sparsefn.quantization.folding import fold_batch_norm
from sparsefn.quantization.lora import lora
from sparsefn.quantization.quantize import quantize, quantize_activations
from sparsefn.recipes.layer_selector import layers
from sparsefn.shrinking.channels import channels
from sparsefn.solving import solvers
from sparsefn.training.distilling import distill

Functions = dict[str, Callable[..., Any]]
Vocabulary = dict[str, Functions]


def _named(*functions: Callable[..., Any]) -> Functions:
    return {function.__name__: function for function in functions}


def _public(module: ModuleType) -> Functions:
    return _named(*filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)))


def scheme(
    model: nn.Module,
    name: str = "W4A16",
    ignore: str | Sequence[str] = (),
    embeddings: bool = False,
    group: int | None = None,
) -> Transform:
    """The quantizers of `sf.export.scheme`, which takes the same arguments."""
    return schemes.scheme(model, name, ignore=ignore, embeddings=embeddings, group=group).tx


def language_weights(model: nn.Module, ignore: str | Sequence[str] = ()) -> Weights:
    """The linear layers and experts of a language model, without its towers, routers and head."""
    return schemes.language_weights(model, ignore)[0]


PRUNERS = _named(
    prune, methods.rigl, methods.sparse_evolution, methods.acdc, methods.straight_through, top_kast
)
BUILT_IN: Vocabulary = {
    "link": PRUNERS
    | _named(
        *(fixed.keep_zeros, lasso.group_lasso, depth.skip_layers, distill, averaging.average),
        *(prune_by_outliers, thin_layers, powerpropagation),
        *(quantize, quantize_activations, fold_batch_norm, lora, scheme),
        *(activation_penalty, prune_activations, threshold_activations),
        *(edits.freeze, edits.assign, edits.rewind, routing.during),
        *(clipping.clip_by_global_norm, clipping.clip_by_unit_norm, clipping.normalize_gradients),
        *(gates.accumulate, gates.skip_nonfinite, gates.scale_loss),
    ),
    "selector": _named(weights, layers, language_weights, channels),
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
"""By kind and name, the functions that every recipe can call."""

RESULTS: dict[str, Any] = {
    "link": Transform,
    "selector": Weights,
    "schedule": schedules.Schedule,
    "score": scores.Score,
    "pattern": patterns.Pattern,
    "budget": budgets.Budget,
    "ramp": ramps.Ramp,
    "format": Format,
    "scales": scales.Scales,
    "solver": solvers.Solver | solvers.Reparametrization,
}
"""The type that the functions of each kind return. A setting of that type is written as a call."""


class AnySelector:
    """Stands for `Selector` in annotations, as that alias is recursive."""


# An alias that is a string is resolved in the module that uses it, which may lack these names.
_ALIASED_NAMES = {
    name: value
    for module in (typing, abc, schedules, selectors, patterns, scores, formats)
    for name, value in vars(module).items()
} | {"Format": Format}


class _Scope(ChainMap[str, Any]):
    """Names for annotations, in which an alias that is a string can be part of a union."""

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return typing.ForwardRef(value) if isinstance(value, str) else value


def vocabulary_with(functions: Mapping[str, Any]) -> Vocabulary:
    """Adds a user's functions, each to the kind that it is annotated to return, or else to all."""
    vocabulary = {kind: dict(named) for kind, named in BUILT_IN.items()}
    for name, function in functions.items():
        if kind := kind_of(type(function)):  # a ready value, which has no settings
            function = functools.partial(_identity, function)
        elif callable(function):
            returned = resolve_annotation(function, inspect.signature(function).return_annotation)
            kind = kind_of(function if isinstance(function, type) else returned)
        else:
            raise ValueError(
                f"functions[{name!r}] is a {type(function).__name__}. Give a function that takes the "
                "recipe's settings, or a ready link, format, score, pattern or solver."
            )
        for each in [kind] if kind else RESULTS:
            if vocabulary[each].setdefault(name, function) is not function:
                raise ValueError(
                    f"{name!r} is already a {each} of sparsefn. Give yours another name."
                )
    return vocabulary


def _identity(value: Any) -> Any:
    return value


def kind_of(annotation: Any) -> str | None:
    """Returns the kind of the functions that make values of this type, if there is one."""
    for kind, result in RESULTS.items():
        classes = result.__args__ if isinstance(result, UnionType) else [result]
        if annotation == result or any(c in getattr(annotation, "__mro__", ()) for c in classes):
            return kind
    return None


def resolve_annotation(function: Callable[..., Any], annotation: Any) -> Any:
    """Returns the type that an annotation of `function` names, or `Any` if that is unknown."""
    if annotation is inspect.Parameter.empty:
        return Any
    source = inspect.unwrap(getattr(function, "func", function))
    names = getattr(source, "__globals__", getattr(inspect.getmodule(source), "__dict__", {}))
    scope = _Scope({"Selector": AnySelector}, names, _ALIASED_NAMES)
    holder = SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, {}, scope)["value"]
    except NameError:  # imported only for type checkers
        return Any
