"""The links and the solver for the untagged modifiers of later SparseML and of llm-compressor."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from sparsefn.recipes.documents import call, line_of, require_keys
from sparsefn.recipes.errors import RecipeError, at_line
from sparsefn.recipes.importers import schemes
from sparsefn.recipes.importers.settings import Fraction, Modifier, after, layers
from sparsefn.recipes.importers.sparseml.modifiers import PRUNABLE, pattern_of

_COMMON = "start end update index group targets ignore requires_calibration_data"
_LAYERWISE = (
    "sequential_update sequential_targets block_size dampening_frac percdamp offload_hessians"
)
_SPARSE = (
    f"sparsity sparsity_profile owl_m owl_lmbda mask_structure preserve_sparsity_mask {_LAYERWISE}"
)
_RAMPED = "init_sparsity final_sparsity update_frequency leave_enabled"
_QUANTIZED = """config_groups scheme kv_cache_scheme disable_quantization_observer_epoch num_calibration_steps
    observer weight_observer input_observer output_observer bypass_divisibility_checks"""
_SETTINGS = {
    "SparseGPT": f"{_SPARSE} quantize",
    "WandaPruning": f"{_SPARSE} {_RAMPED}",
    "MagnitudePruning": f"{_RAMPED} update_scheduler scheduler_args mask_structure apply_globally",
    "ConstantPruning": "",
    "Quantization": f"{_QUANTIZED} {schemes.SPARSEML_SETTINGS}",
    "LegacyQuantization": schemes.SPARSEML_SETTINGS,
    "GPTQ": f"{_QUANTIZED} {_LAYERWISE} quantize actorder batched_quantization",
    "AWQ": f"{_QUANTIZED} mappings offload_device duo_scaling n_grid sequential_targets",
    "SmoothQuant": "smoothing_strength mappings num_calibration_steps calibration_function algorithm",
    "OutputDistillation": """projection projection_args transforms transforms_args comparison
        comparison_args orig_scale distill_scale offload_layer_output""",
}
KNOWN = {f"{name}Modifier": f"{settings} {_COMMON}" for name, settings in _SETTINGS.items()}


def links(modifiers: list[Modifier]) -> Iterator[Any]:
    modifiers = [*modifiers, *_nested(modifiers)]
    quantizes = any("Quantization" in m.name or schemes.is_compressed_tensors(m) for m in modifiers)
    has_gptq = any(m.name == "GPTQModifier" for m in modifiers)
    for modifier in modifiers:
        with at_line(modifier.line, modifier.name):
            kind, start = modifier.name.removesuffix("Modifier"), modifier.time("start", 0)
            span = {"start": start or None, "end": modifier.time("end")}
            if modifier.has("kv_cache_scheme"):
                raise modifier.error(
                    "kv_cache_scheme",
                    "is no part of a recipe here. Remove it, and quantize the KV cache at export with "
                    "kv_cache='fp8', or with --kv-cache fp8.",
                )
            has_scheme = schemes.is_compressed_tensors(modifier)
            if has_scheme or "Quantization" in kind or (kind == "GPTQ" and not quantizes):
                if modifier.get("quantize", bool | dict[str, Any], True) is False:
                    raise modifier.error(
                        "quantize", "is off, but GPTQ only quantizes. Remove it, or the modifier."
                    )
                translate = schemes.compressed_tensors if has_scheme else _sparseml_scheme
                yield from translate(modifier, start)
            elif kind in ("SparseGPT", "WandaPruning"):
                yield _one_shot_pruner(modifier)
                if not quantizes and modifier.get("quantize", bool, False):
                    raise modifier.error("quantize", "needs a QuantizationModifier in its stage.")
            elif kind in ("AWQ", "SmoothQuant") and not (quantizes or has_gptq):
                raise RecipeError(
                    f"{modifier.name} acts only together with a quantizer. Put one in its stage."
                )
            elif kind == "MagnitudePruning":
                yield _gradual(modifier, span)
            elif kind == "ConstantPruning":
                yield modifier.link("keep_zeros", where=_targets(modifier), **span)
            elif kind == "OutputDistillation":
                modifier.refuse("ignore", "list only the layers to distil in targets.")
                modifier.one_of("comparison", ["square_head"], "kl_divergence")
                weights = {
                    "hardness": 1 - modifier.number("orig_scale", 1.0),
                    "gain": modifier.number("distill_scale", 1.0),
                }
                yield modifier.link("distill", **weights, layers=modifier.names("targets"), **span)


def solver(modifiers: list[Modifier], links: list[Any]) -> Any:
    """Returns the stage's solver. SparseGPT also rounds as GPTQ does, but Wanda with GPTQ is `refit`."""
    named = {m.name.removesuffix("Modifier"): m for m in modifiers}
    found = None
    for kind in ("GPTQ", "SparseGPT"):
        if modifier := named.get(kind):
            damping = modifier.number("dampening_frac", modifier.number("percdamp", None))
            found = call(kind.lower(), damping=damping)
    if "WandaPruning" in named:
        found = "refit" if found else "wanda"
    if smoothing := named.get("SmoothQuant"):
        if "AWQ" in named or not any("quantize_activations" in link for link in links):
            raise RecipeError(
                "SmoothQuantModifier needs a scheme that quantizes activations, and no AWQModifier "
                "beside it. For weights alone, put AWQModifier in its place.",
                smoothing.line,
            )
        return call("smoothquant", strength=smoothing.number("smoothing_strength", 0.5), then=found)
    if "AWQ" in named:
        return call("awq", then=found)
    only_rounds = links and all(next(iter(link)).startswith("quantize") for link in links)
    return found or (
        "nearest" if only_rounds and not any(m.time("start") for m in modifiers) else None
    )


def _sparseml_scheme(modifier: Modifier, start: Any) -> Iterator[Any]:
    """No scheme means int8 in SparseML, but is a mistake in llm-compressor, which has `targets`."""
    marks = f"{schemes.SPARSEML_SETTINGS} quantize percdamp sequential_update".split()
    is_sparseml = "Legacy" in modifier.name or any(map(modifier.has, set(marks) - {"ignore"}))
    if modifier.has("targets") and not is_sparseml:
        raise modifier.error("targets", "has no scheme. Add one, such as scheme: W8A8.")
    return schemes.sparseml(modifier, start, [])


def _nested(modifiers: list[Modifier]) -> Iterator[Modifier]:
    """A solver may hold the modifier that says what to round to."""
    for modifier in modifiers:
        if isinstance(modifier.get("quantize", bool | dict[str, Any], None), dict):
            inner = modifier.settings["quantize"]
            known = [name for name in KNOWN if "Quantization" in name]
            require_keys(inner, known, "quantize", modifier.line)
            if not inner:
                raise modifier.error("quantize", "is empty. Name a QuantizationModifier in it.")
            for name, settings in inner.items():
                yield Modifier(name, settings, KNOWN[name], line_of(inner, name))


def _targets(modifier: Modifier) -> Any:
    targets, ignored = modifier.names("targets", None), modifier.names("ignore", [])
    if targets is None:  # the decoder's layers
        return layers(exclude=[*ignored, "re:(.*\\.)?lm_head$"], kinds=["Linear", "Conv"])
    return layers(
        None if any(t.startswith("__ALL") for t in targets) else targets, ignored, kinds=PRUNABLE
    )


def _one_shot_pruner(modifier: Modifier) -> Any:
    if modifier.get("preserve_sparsity_mask", bool, False):
        raise modifier.error(
            "preserve_sparsity_mask", "cannot be followed: the solver chooses anew."
        )
    found = re.fullmatch(r"(\d{1,4}):(\d{1,4})", modifier.get("mask_structure", str, "0:0"))
    if not found or int(found[1]) > int(found[2]):
        raise modifier.error("mask_structure", "must be like '2:4', or '0:0' for no structure.")
    pruned, run = int(found[1]), int(found[2])
    is_ramped = modifier.has("final_sparsity") and not modifier.has("sparsity")
    key = "final_sparsity" if is_ramped else "sparsity"
    # A modifier that only quantizes needs no sparsity.
    is_optional = pruned or modifier.has("quantize")
    given = modifier.get(key, Fraction, 0.0) if is_optional else modifier.get(key, Fraction)
    sparsity = pruned / run if pruned else given
    if given and abs(given - sparsity) > 0.01:
        raise modifier.error(key, f"must be {sparsity:g}, which its mask_structure prunes.")
    profile = modifier.get("sparsity_profile", str, "")
    if profile.lower() not in ("", "owl"):
        raise modifier.error("sparsity_profile", f"is {profile!r}, but the one profile is 'owl'.")
    if profile and not pruned:  # a mask_structure leaves the layers no choice
        owl = {"multiple": modifier.number("owl_m"), "spread": modifier.number("owl_lmbda")}
        return modifier.link(
            "prune_by_outliers", where=_targets(modifier), sparsity=sparsity, **owl
        )
    pattern = call("n_of_m", n=run - pruned, m=run) if pruned else None
    return modifier.link("prune", where=_targets(modifier), sparsity=sparsity, pattern=pattern)


def _gradual(modifier: Modifier, span: dict[str, Any]) -> Any:
    modifier.refuse("scheduler_args", "the linear and cubic schedulers take none.")
    stays = modifier.get("leave_enabled", bool, True) or span["end"] is None
    return modifier.link(
        "prune",
        where=_targets(modifier),
        sparsity=modifier.get("final_sparsity", Fraction),
        initial=modifier.get("init_sparsity", Fraction),
        **span,
        every=modifier.time("update", modifier.time("update_frequency", 0)),
        ramp=modifier.one_of("update_scheduler", ("linear", "cubic"), "cubic"),
        release=None if stays else after(span["end"]),
        pattern=pattern_of(modifier, "mask_structure"),
        budget="global_threshold" if modifier.get("apply_globally", bool, False) else None,
    )
