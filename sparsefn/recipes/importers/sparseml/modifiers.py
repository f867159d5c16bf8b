"""The links for SparseML's tagged modifiers, such as `!GMPruningModifier`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from sparsefn.recipes.documents import call
from sparsefn.recipes.errors import at_line
from sparsefn.recipes.importers import schemes
from sparsefn.recipes.importers.settings import (
    Fraction,
    Integer,
    Modifier,
    Names,
    Number,
    Positive,
    after,
    layers,
)

_COMMON = "start_epoch end_epoch update_frequency log_types constant_logging"
_GRADUAL = "init_sparsity final_sparsity params leave_enabled inter_func mask_type global_sparsity"
_SETTINGS = {
    "GMPruning": f"{_GRADUAL} phased score_type",
    **dict.fromkeys(
        ["MagnitudePruning", "GlobalMagnitudePruning", "MovementPruning"], f"{_GRADUAL} phased"
    ),
    "StructuredPruning": f"{_GRADUAL} param_groups",
    "OBSPruning": f"{_GRADUAL} num_grads damp fisher_block_size grad_sampler_kwargs num_recomputations",
    "MFACPruning": f"{_GRADUAL} use_gradient_buffering num_grads damp grads_device fisher_block_size "
    "num_pages available_devices available_gpus grad_sampler_kwargs phased",
    "ACDCPruning": "compression_sparsity params global_sparsity leave_enabled "
    "momentum_buffer_reset mask_type",
    "RigLPruning": "final_sparsity params num_grads leave_enabled global_sparsity momentum_buffer_reset "
    "mask_type sparsity_strategy init_update_fraction grad_sampler_kwargs",
    "TopKASTPruning": "forward_sparsity backward_sparsity params global_sparsity leave_enabled "
    "mask_type active_weight_decay",
    "Powerpropagation": "params alpha strict",
    "LayerThinning": "param_group_dependency_map structure_type update_epochs strict",
    "ConstantPruning": "params",
    "LayerPruning": "layers",
    "Quantization": schemes.SPARSEML_SETTINGS,
    "Distillation": "distill_output_keys teacher_input_keys hardness temperature",
    "PerLayerDistillation": "gain normalize student_layer_names teacher_layer_names project_features epsilon",
    "ASReg": "layers alpha layer_normalized reg_func reg_tens",
    "TrainableParams": "params trainable params_strict",
    "SetParam": "params val params_strict",
    "GradualParam": "params init_val final_val inter_func params_strict",
    "SetLearningRate": "learning_rate param_groups",
    "LearningRateFunction": "lr_func init_lr final_lr cycle_epochs param_groups",
    "LearningRate": "lr_class lr_kwargs init_lr",
    "SetWeightDecay": "weight_decay param_groups",
    "EpochRange": "",
    "SparsificationLogging": "",
}
KNOWN = {f"{name}Modifier": f"{settings} {_COMMON}" for name, settings in _SETTINGS.items()}
OLDER = {
    "GradualKSModifier": "GMPruningModifier",
    "LegacyGMPruningModifier": "GMPruningModifier",
    "LegacyGMModifier": "GMPruningModifier",
    "ConstantKSModifier": "ConstantPruningModifier",
}
PRUNABLE = ["Linear", "Conv", "Embedding"]
_VALUE: Any = Number | list[Any]
_SCORES = {"magnitude": None, "movement": "movement"}
_RAMPS = ("linear", "cubic", "inverse_cubic")


def links(modifiers: list[Modifier]) -> Iterator[Any]:
    skipped = [
        name
        for m in modifiers
        if m.name == "LayerPruningModifier"
        and (m.time("start_epoch", 0), m.time("end_epoch")) == (0, None)
        for name in m.names("layers")
    ]
    for modifier in modifiers:
        with at_line(modifier.line, modifier.name):
            kind = modifier.name.removesuffix("Modifier")
            if kind == "Quantization":
                yield from schemes.sparseml(modifier, modifier.time("start_epoch", 0), skipped)
            elif kind in _TRANSLATIONS or "init_sparsity" in modifier.known:
                yield _TRANSLATIONS.get(kind, _gradual)(modifier)
    pruned = max((m.time("end_epoch", 0) for m in modifiers if "Pruning" in m.name), default=0)
    for modifier in (m for m in modifiers if m.name == "LayerThinningModifier"):
        with at_line(modifier.line, modifier.name):
            yield from _thinning(modifier, pruned)
    yield from _frozen([m for m in modifiers if m.name == "TrainableParamsModifier"])


def parameters(names: list[str], **options: Any) -> Any:
    if "__ALL_PRUNABLE__" in names:
        return layers(kinds=PRUNABLE, **options)
    return layers(None if "__ALL__" in names else names, vectors=True, **options)


def pattern_of(modifier: Modifier, key: str, default: str = "unstructured") -> Any:
    """Translates a `mask_type`. In SparseML, N:M keeps N."""
    given = modifier.get(key, str | tuple[Integer, Integer], default)
    if isinstance(given, str) and (found := re.fullmatch(r"(\d{1,4}):(\d{1,4})", given)):
        return call("n_of_m", n=int(found[1]), m=int(found[2]))
    if isinstance(given, tuple):
        whole = {(1, -1): "filters", (-1, 1): "channels"}.get(given)
        return (
            call(whole, rank="mean") if whole else call("block", outputs=given[0], inputs=given[1])
        )
    fours = call("block", outputs=1, inputs=4, pad=True)
    named = {
        "unstructured": None,
        "filter": "filters",
        "channel": "channels",
        "block": fours,
        "block4": fours,
    }
    return modifier.among(key, {**named, "tensorrt": call("n_of_m", n=2, m=4)}, default)


def _span(modifier: Modifier) -> dict[str, Any]:
    return {"start": modifier.time("start_epoch", 0), "end": modifier.time("end_epoch")}


def _masking(modifier: Modifier, everywhere: bool) -> dict[str, Any]:
    end = modifier.time("end_epoch")
    return {
        **_span(modifier),
        "every": modifier.time("update_frequency", 0),
        "release": None if modifier.get("leave_enabled", bool, True) or end is None else after(end),
        "pattern": pattern_of(
            modifier, "mask_type", "filter" if "Structured" in modifier.name else "unstructured"
        ),
        "budget": "global_threshold" if modifier.get("global_sparsity", bool, everywhere) else None,
    }


def _gradual(modifier: Modifier) -> Any:
    kind = modifier.name.removesuffix("PruningModifier")
    target = modifier.get("final_sparsity", Fraction | dict[Fraction, Names])
    if isinstance(target, dict):
        by_name: dict[str, float] = {}
        for sparsity, names in target.items():
            for name in names:
                by_name.setdefault(name, sparsity)
        if not by_name:
            raise modifier.error("final_sparsity", "names no parameters.")
        if left := [name for name in modifier.names("params", []) if name not in by_name]:
            raise modifier.error(
                "params", f"has {left[0]!r}, but final_sparsity does not. Name it there instead."
            )
        target, where = by_name, parameters(list(by_name))
    else:
        where = parameters(modifier.names("params", ["__ALL_PRUNABLE__"]))
    score: Any = (
        "movement" if kind == "Movement" else modifier.among("score_type", _SCORES, "magnitude")
    )
    gradients = modifier.get(
        "num_grads", Positive | dict[Number, Positive], 1024 if kind == "OBS" else 64
    )
    gradients = max(gradients.values()) if isinstance(gradients, dict) else gradients  # by sparsity
    if kind == "OBS":
        block = modifier.get("fisher_block_size", Positive, 1)
        score = call("obs", block=block, decay=1 - 1 / max(2, gradients))
    elif kind == "MFAC":
        score = call("mfac", gradients=gradients)
    groups = [
        group for group in modifier.get("param_groups", list[list[str]], []) if len(group) > 1
    ]
    return modifier.link(
        "prune",
        where=where,
        sparsity=target,
        initial=min(
            modifier.get("init_sparsity", Fraction),
            max(target.values()) if isinstance(target, dict) else target,
        ),
        ramp=modifier.one_of("inter_func", _RAMPS, "cubic"),
        **_masking(modifier, kind in ("GlobalMagnitude", "OBS")),
        phased=modifier.get("phased", bool, None) or None,
        score=score,
        together=groups or None,
    )


def _acdc(modifier: Modifier) -> Any:
    masking = _masking(modifier, True)
    # SparseML spends the whole of the last period sparse.
    masking["end"] = max(
        masking["start"], modifier.number("end_epoch") - modifier.number("update_frequency")
    )
    where = parameters(modifier.names("params"))
    sparsity = modifier.get("compression_sparsity", Fraction)
    return modifier.link("acdc", where=where, sparsity=sparsity, **masking)


def _rigl(modifier: Modifier) -> Any:
    masking = _masking(modifier, False)
    budgets = {"uniform": masking["budget"], "erdos_renyi": "erk", "erdos_renyi_kernel": "erk"}
    return modifier.link(
        "rigl",
        where=parameters(modifier.names("params")),
        sparsity=modifier.get("final_sparsity", Fraction),
        turnover=modifier.number("init_update_fraction", 0.3),
        **{**masking, "budget": modifier.among("sparsity_strategy", budgets, "erdos_renyi_kernel")},
    )


def _top_kast(modifier: Modifier) -> Any:
    return modifier.link(
        "top_kast",
        where=parameters(modifier.names("params")),
        sparsity=modifier.get("forward_sparsity", Fraction),
        backward=modifier.get("backward_sparsity", Fraction),
        strength=modifier.number("active_weight_decay", 1e-4),
        **_masking(modifier, True),
    )


def _powerpropagation(modifier: Modifier) -> Any:
    names, optional = modifier.names("params"), not modifier.get("strict", bool, True)
    everything = any(name.startswith("__ALL") for name in names)
    where = layers(None if everything else names, kinds=["Linear", "Conv"], optional=optional)
    power = modifier.number("alpha", 1.0)
    return modifier.link("powerpropagation", where=where, power=power, **_span(modifier))


def _thinning(modifier: Modifier, pruned: Any) -> Iterator[Any]:
    """With no `update_epochs` SparseML thins when it finalizes, which is once pruning has ended."""
    dependents = modifier.get("param_group_dependency_map", dict[str, list[str]])
    if not dependents:
        raise modifier.error("param_group_dependency_map", "is empty, so it thins nothing.")
    inputs = modifier.among("structure_type", {"filter": None, "channel": True}, "filter")
    first = modifier.time("start_epoch")
    later = modifier.get("update_epochs", list[Number], []) or [max(pruned, first or 0)]
    for start in sorted({*later, *([] if first is None else [first])}):
        yield modifier.link("thin_layers", dependents=dependents, inputs=inputs, start=start)


def _distillation(modifier: Modifier) -> Any:
    return modifier.link(
        "distill",
        hardness=modifier.number("hardness", 0.5),
        temperature=modifier.number("temperature", 2.0),
        outputs=modifier.names("distill_output_keys", []) or None,
        **_span(modifier),
    )


def _layer_distillation(modifier: Modifier) -> Any:
    names = modifier.names("student_layer_names")
    if modifier.names("teacher_layer_names", names) != names:
        raise modifier.error("teacher_layer_names", "must be the student's own.")
    gain = modifier.number("gain", 1.5) * len(names)  # SparseML sums over the layers
    return modifier.link("distill", hardness=0.0, gain=gain, layers=names, **_span(modifier))


def _activation_penalty(modifier: Modifier) -> Any:
    names, alpha = modifier.names("layers"), modifier.get("alpha", Number | list[Number])
    start, end = _span(modifier).values()
    if isinstance(alpha, list) and len(alpha) != len(names):
        raise modifier.error("alpha", "must be one number, or one for each of layers.")

    def timed(strength: float) -> Any:
        if end is None:
            return call("join", schedules=[0.0, strength], boundaries=[start])
        return call("join", schedules=[0.0, strength, 0.0], boundaries=[start, end])

    each = isinstance(alpha, list)
    return modifier.link(
        "activation_penalty",
        where=layers(None if "__ALL__" in names else names, kinds=["Linear", "Conv"]),
        strength={f"{n}.*": timed(a) for n, a in zip(names, alpha, strict=True)}
        if each
        else timed(alpha),
        kind=modifier.among(
            "reg_func", {"l1": "l1", "l2": "l2", "relu": "relu", "hs": "hoyer"}, "l1"
        ),
        at=modifier.among("reg_tens", {"inp": "inputs", "out": "outputs"}, "inp"),
        normalize=modifier.get("layer_normalized", bool, False),
    )


def _assigned(modifier: Modifier) -> Any:
    where = parameters(
        modifier.names("params"), optional=not modifier.get("params_strict", bool, True)
    )
    start = modifier.time("start_epoch", 0)
    if "val" in modifier.known:
        value = modifier.get("val", _VALUE)
        return modifier.link("assign", where=where, value=value, start=start, end=after(start))
    end, ramp = modifier.number("end_epoch"), modifier.one_of("inter_func", _RAMPS, "linear")
    first, last = modifier.get("init_val", _VALUE), modifier.get("final_val", _VALUE)
    line = call("linear", start=first, end=last, steps=end - start, ramp=ramp)
    return modifier.link("assign", where=where, value=line, start=start, end=end)


def _frozen(modifiers: list[Modifier]) -> Iterator[Any]:
    """Each modifier freezes its leaves, except while a later one makes them trainable."""
    modifiers = sorted(modifiers, key=lambda m: m.time("start_epoch", 0))
    spans = [(m.time("start_epoch", 0), m.time("end_epoch", math.inf)) for m in modifiers]
    for at, modifier in enumerate(modifiers):
        if modifier.get("trainable", bool):
            continue
        later = [
            (m, span)
            for m, span in zip(modifiers[at:], spans[at:], strict=True)
            if m.get("trainable", bool)
        ]
        first, last = spans[at]
        moments = sorted({first, last, *(t for _, span in later for t in span if first < t < last)})
        for start, end in itertools.pairwise(moments):
            spared = [name for m, (a, b) in later if a <= start < b for name in m.names("params")]
            if "__ALL__" not in spared:
                optional = bool(spared) or not modifier.get("params_strict", bool, True)
                where = parameters(modifier.names("params"), exclude=spared, optional=optional)
                yield modifier.link(
                    "freeze", where=where, start=start, end=None if end == math.inf else end
                )


_TRANSLATIONS: dict[str, Callable[[Modifier], Any]] = {
    "ACDCPruning": _acdc,
    "RigLPruning": _rigl,
    "TopKASTPruning": _top_kast,
    "Powerpropagation": _powerpropagation,
    "ConstantPruning": lambda m: m.link(
        "keep_zeros", where=parameters(m.names("params")), **_span(m)
    ),
    "LayerPruning": lambda m: m.link("skip_layers", layers=m.names("layers"), **_span(m)),
    "Distillation": _distillation,
    "PerLayerDistillation": _layer_distillation,
    "ASReg": _activation_penalty,
    "SetParam": _assigned,
    "GradualParam": _assigned,
}
