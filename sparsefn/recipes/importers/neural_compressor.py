"""Neural Compressor's pruning configurations, by epoch or by step, as our recipes."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from sparsefn.recipes.documents import Map, call, line_of, require_keys
from sparsefn.recipes.errors import RecipeError, at_line, unknown_name
from sparsefn.recipes.importers.settings import Count, Fraction, Modifier, Positive, layers
from sparsefn.recipes.recipe import VERSION

# The names of version 2, with those of version 1 that mean the same.
_RENAMED = {
    "pruning_type": "prune_type",
    "op_names": "names",
    "excluded_op_names": "excluded_names",
    "pruning_scope": "prune_domain",
    "pruning_frequency": "update_frequency_on_step",
    "max_sparsity_ratio_per_op": "max_sparsity_ratio_per_layer",
    "pruning_op_types": "prune_layer_type",
}
_KNOWN = (
    " ".join([*_RENAMED, *_RENAMED.values()])
    + """ initial_sparsity target_sparsity start_epoch end_epoch
    start_step end_step update_frequency extra_excluded_names sparsity_decay_type pattern method parameters
    min_sparsity_ratio_per_op reg_type reg_coeff criterion_reduce_type resume_from_pruned_checkpoint
    low_memory_usage backend criterion_type progressive_steps progressive_type"""
)
_BY_STEP_ONLY = """start_step end_step excluded_names extra_excluded_names prune_layer_type reg_type
    reg_coeff criterion_type update_frequency_on_step"""
_PARAMETERS = "alpha pattern target normalize stride transpose importance_inputs importance_metric"
_SECTIONS = ("weight_compression", "weight_compression_pytorch", "weight_compression_v2")
_LISTS = ("pruners", "pruning_configs")
_TYPES_BY_EPOCH = "basic_magnitude magnitude group_lasso pattern_lock gradient_sensitivity"
_TYPES_BY_STEP = "magnitude snip snip_momentum gradient pattern_lock"
_SCORES = {name + end: name for end in ("", "_progressive") for name in _TYPES_BY_STEP.split()}
_BY_GATE = {"block_mask": call("gradient_sensitivity", decay=0.9), "retrain_free": "unit_fisher"}
"""The types that rank by the gradient in a mask of blocks, which only linear layers get."""
_RAMPS = {
    "exp": "exponential",
    "cos": "cosine",
    "cube": call("power", exponent=3),
    "linear": "linear",
}


def recognises(document: Map) -> bool:
    flat = "pruning_configs" in document or set(document) <= set(_KNOWN.split())
    flat = flat or {"target_sparsity", "pruning_type"} <= set(document)
    return flat or (
        isinstance(document.get("pruning"), dict)
        and not any("modifiers" in str(k) for k in document["pruning"])
    )


def translate(document: Map, overrides: Map) -> dict[str, Any]:
    """Returns the data of our recipe that does the same."""
    sections = {"weight_compression_v2": document}  # the arguments of a WeightPruningConfig
    if "pruning" in document:
        require_keys(
            document,
            "version model device pruning evaluation tuning".split(),
            "a pruning configuration",
        )
        require_keys(document["pruning"], ("train", "approach"), "pruning")
        sections = document["pruning"].get("approach")
        require_keys(sections, _SECTIONS, "approach", line_of(document, "pruning"))
    for key in overrides:
        if key not in _KNOWN.split():
            raise unknown_name("setting of a pruner", key, _KNOWN.split(), None)
    stages: list[dict[str, Any]] = []
    for name, section in sections.items():
        pruners = list(_pruners(name, section, overrides))
        by_epoch = name == "weight_compression"
        solved = [
            p for p in pruners if p.settings.get("prune_type") == "sparse_gpt" and not by_epoch
        ]
        trained = [pruner for pruner in pruners if pruner not in solved]
        if solved:
            stages.append({"solver": "sparsegpt", "chain": list(map(_sparse_gpt, solved))})
        if trained:
            links = list(_by_epoch(trained) if by_epoch else _by_step(trained))
            stages.append({"unit": "epochs" if by_epoch else "steps", "chain": links})
    stages[1:] = [{"alongside": True, **stage} for stage in stages[1:]]
    return {"sparsefn": VERSION, **(stages[0] if len(stages) == 1 else {"stages": stages})}


def _pruners(name: str, section: Any, overrides: Map) -> Iterator[Modifier]:
    """Each with the shared settings under its own, and the overrides over both."""
    require_keys(section, [*_KNOWN.split(), *_LISTS], name)
    lists = [key for key in _LISTS if section.get(key) not in (None, [])]
    if len(lists) > 1 or not all(isinstance(section[key], list) for key in lists):
        raise RecipeError(
            f"{lists[-1]} must be the one list of pruners", line_of(section, lists[-1])
        )
    for own in section[lists[0]] if lists else [Map((), section.line)]:
        if getattr(own, "tag", None) not in (None, "Pruner", "PrunerV2"):
            raise unknown_name("tag", own.tag, ("Pruner",), own.line)
        require_keys(own, _KNOWN.split(), "a pruner", section.line)
        merged = Map((), own.line)
        for part in (section, own, overrides):
            for key, value in part.items():
                if value and part.get(_RENAMED.get(key)) not in (None, [], value):
                    problem = f"{key} and {_RENAMED[key]} are one setting. Keep one."
                    raise RecipeError(problem, line_of(part, key))
                if value is not None and key not in _LISTS:
                    merged[_RENAMED.get(key, key)] = value
                    merged.lines[_RENAMED.get(key, key)] = line_of(part, key) or own.line
        yield Modifier("a pruner", merged, _KNOWN)


def _pattern(pruner: Modifier, given: Any) -> tuple[Any, list[int] | None, float | None]:
    """Returns the pattern, the sizes that it must divide, and the sparsity that it fixes."""
    rank = pruner.among("criterion_reduce_type", {"mean": None, "sum": None, "max": "max"}, "mean")
    text = str(given).rpartition("_")[2]
    if found := re.fullmatch(r"([1-9]\d{0,3})([x:])([1-9]\d{0,3})", text):
        first, second = int(found[1]), int(found[3])
        if found[2] == ":":  # which prunes the first number
            n_of_m = call("n_of_m", n=second - first, m=second, by_run=True)
            return n_of_m, [1, second], first / second
        block = call("block", outputs=first, inputs=second, rank=rank)
        return (None, None, None) if first == second == 1 else (block, [first, second], None)
    whole = {"channelx1": "channels", "1xchannel": "filters"}
    if text not in whole:
        known = ["4x1", "2:4", *whole]
        raise unknown_name("pattern that sparsefn has", given, known, pruner.line_of("pattern"))
    return call(whole[text], rank=rank or "mean"), None, None


def _layers(pruner: Modifier, sizes: list[int] | None, kinds: list[str] | None = None) -> Any:
    excluded = [*pruner.names("excluded_names", []), *pruner.names("extra_excluded_names", [])]
    return layers(
        exclude=[f"re:.*(?:{name})" for name in excluded],
        within=[f"re:.*(?:{name})" for name in pruner.names("names", [])],
        kinds=kinds or pruner.names("prune_layer_type", ["Conv", "Linear"]),
        divisible=sizes,
    )


def _target(pruner: Modifier, fixed: float | None) -> tuple[float, float]:
    """Returns the sparsity, and the most that any layer may lose."""
    cap = pruner.get("max_sparsity_ratio_per_layer", Fraction, 0.98)
    target = pruner.get("target_sparsity", Fraction, fixed or 0.9)
    if fixed and (cap < fixed or abs(target - fixed) > 0.01):
        raise pruner.error("target_sparsity", f"must be {fixed}, which its pattern prunes.")
    return fixed or min(cap, target), cap


def _sparse_gpt(pruner: Modifier) -> Any:
    """It prunes at once and every layer alike, whatever its steps and its scope."""
    with at_line(pruner.line, pruner.name):
        pattern, sizes, fixed = _pattern(pruner, pruner.get("pattern", str, "4x1"))
        if pattern and not fixed:
            raise pruner.error("pattern", "must be 1x1 or like 2:4 for the type sparse_gpt.")
        pruner.refuse("reg_type", "sparse_gpt does not train.")
        pattern = pattern and call("n_of_m", n=pattern["n_of_m"]["n"], m=pattern["n_of_m"]["m"])
        sparsity = _target(pruner, fixed)[0]
        return pruner.link(
            "prune", where=_layers(pruner, sizes), sparsity=sparsity, pattern=pattern
        )


def _by_step(pruners: list[Modifier]) -> Iterator[Any]:
    for pruner in pruners:
        with at_line(pruner.line, pruner.name):
            kind = pruner.one_of("prune_type", [*_SCORES, *_BY_GATE, "sparse_gpt"], "snip_momentum")
            score = _BY_GATE.get(kind) or pruner.among("criterion_type", _SCORES, _SCORES[kind])
            pattern, sizes, fixed = _pattern(pruner, text := pruner.get("pattern", str, "4x1"))
            if (kind in _BY_GATE and fixed) or (kind == "retrain_free" and "channel" not in text):
                fitting = "channelx1" if kind == "retrain_free" else "4x1 or channelx1"
                raise pruner.error(
                    "pattern", f"does not suit the type {kind}. Use one like {fitting}."
                )
            sizes = None if score == "pattern_lock" else sizes
            where = _layers(pruner, sizes, ["Linear"] if kind in _BY_GATE else None)
            if score == "pattern_lock":
                yield pruner.link("keep_zeros", where=where)
                continue
            start, last = pruner.get("start_step", Count, 0), pruner.get("end_step", Count, 0)
            if last < start:
                raise pruner.error("end_step", f"is {last}, before start_step. Set both.")
            if last == 0:
                pruner.refuse("start_epoch end_epoch", "this section counts steps. Set end_step.")
            pruner.refuse("initial_sparsity", "pruning by step starts from zero.")
            every = pruner.get("update_frequency_on_step", Positive, 1)
            if pruner.number("update_frequency", every) != every:
                raise pruner.error("update_frequency", "counts epochs. Set pruning_frequency.")
            pruner.one_of("method", ["per_tensor"], "per_tensor")
            end = start + (last - start) // every * every  # its last refresh
            sparsity, cap = _target(pruner, fixed)
            budgets = {"global": call("global_threshold", cap=cap), "local": None}
            if pruner.number("min_sparsity_ratio_per_op", 0):
                raise pruner.error(
                    "min_sparsity_ratio_per_op", "cannot be followed. Use a local scope."
                )
            penalty = pruner if pruner.has("reg_coeff") else pruner.part("parameters", "reg_coeff")
            if not pruner.one_of("reg_type", (None, "group_lasso"), None):
                penalty.refuse("reg_coeff", "it needs reg_type: group_lasso.")
            else:
                lasso = _group_lasso(where, penalty.number("reg_coeff"), pattern)
                yield pruner.link("during", tx=lasso, start=start, end=end + 1)
            if kind == "retrain_free":
                if end == 0:
                    raise pruner.error("end_step", "must be above 0, to collect gradients.")
                alone = all(other.settings.get("prune_type") == kind for other in pruners)
                yield pruner.link("freeze", where=layers(vectors=True) if alone else where)
            yield pruner.link(
                "prune",
                where=where,
                sparsity=sparsity,
                start=start,
                end=end,
                every=every,
                ramp=pruner.among("sparsity_decay_type", _RAMPS, "exp"),
                score=score,
                pattern=pattern,
                budget=pruner.among("prune_domain", budgets, "global"),
            )


def _by_epoch(pruners: list[Modifier]) -> Iterator[Any]:
    coupled: dict[str, list[Modifier]] = {}
    for pruner in pruners:
        with at_line(pruner.line, pruner.name):
            kind = pruner.one_of("prune_type", _TYPES_BY_EPOCH.split(), "basic_magnitude")
            pruner.one_of("method", ["per_tensor"], "per_tensor")
            pruner.refuse(_BY_STEP_ONLY, "this section prunes by epoch, the weights in names.")
            where = layers(pruner.names("names", []))
            given = pruner.part("parameters", _PARAMETERS)
            if kind == "gradient_sensitivity":
                coupled.setdefault(str(given.names("importance_inputs", [])), []).append(pruner)
            elif kind == "pattern_lock":
                yield pruner.link("keep_zeros", where=where)
            else:
                text = given.get("pattern", str, pruner.get("pattern", str, "1x1"))
                pattern = _pattern(pruner, text)[0]
                if kind == "group_lasso":
                    yield Map(_group_lasso(where, given.number("alpha"), pattern), pruner.line)
                yield _linear(pruner, where, pattern)
    yield from map(_by_sensitivity, coupled.values())


def _group_lasso(where: Any, strength: float, pattern: Any) -> Any:
    return call("group_lasso", where=where, strength=strength, pattern=pattern or "unstructured")


def _linear(pruner: Modifier, where: Any, pattern: Any) -> Any:
    """Each of its epochs begins one equal part sparser, so the last begins at the target."""
    start, end = pruner.number("start_epoch", 0), pruner.number("end_epoch", 4)
    if end < start:
        raise pruner.error("end_epoch", f"is {end}, before start_epoch. Set both.")
    first = pruner.get("initial_sparsity", Fraction, 0.0)
    target = pruner.get("target_sparsity", Fraction, 0.97)
    timing = {"start": start, "end": end, "every": max(1, pruner.number("update_frequency", 1))}
    initial = min(target, first + (target - first) / (end - start + 1))
    return pruner.link(
        "prune",
        where=where,
        sparsity=target,
        initial=initial,
        **timing,
        ramp="linear",
        pattern=pattern,
    )


def _by_sensitivity(pruners: list[Modifier]) -> Any:
    """Heads or neurons: the pruners that rank by the same gradients share a mask in each block."""
    patterns: dict[str, Any] = {}
    targets = set()
    for pruner in pruners:
        given = pruner.part("parameters", _PARAMETERS)
        unit = call(
            "heads",
            size=given.get("stride", Positive, 1),
            inputs=given.get("transpose", bool, False),
        )
        # As globs, "*.output.dense" would also take "*.attention.output.dense".
        patterns |= {
            "re:" + re.escape(name).replace(r"\*", "[^.]+") + "$": unit
            for name in pruner.names("names")
        }
        targets.add(given.get("target", Positive))
    if len(targets) > 1:
        raise RecipeError(
            "pruners with the same importance_inputs must have one target", pruners[0].line
        )
    return pruners[0].link(
        "prune",
        where=layers(list(patterns), vectors=True),
        sparsity={"keeping": targets.pop()},
        start=max(1, pruners[0].number("end_epoch", 1)),
        score="gradient_sensitivity",
        pattern=patterns,
        together="blocks",
    )
