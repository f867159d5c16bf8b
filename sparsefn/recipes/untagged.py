"""The links and the solver for the untagged modifiers of later SparseML and of llm-compressor."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from sparsefn.recipes import schemes
from sparsefn.recipes.documents import line_of, located, require_keys
from sparsefn.recipes.modifiers import Modifier, after, call, layers
from sparsefn.recipes.tagged import PRUNABLE, pattern_of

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
    for modifier in modifiers:
        with located(modifier.line, modifier.name):
            kind, start = modifier.name.removesuffix("Modifier"), modifier.time("start", 0)
            span = {"start": start or None, "end": modifier.time("end")}
            if schemes.is_compressed_tensors(modifier):
                yield from schemes.compressed_tensors(modifier, start)
            elif "Quantization" in kind or (kind == "GPTQ" and not quantizes):
                yield from schemes.sparseml(modifier, start, [])
            elif kind in ("SparseGPT", "WandaPruning"):
                yield _at_once(modifier)
            elif kind == "MagnitudePruning":
                yield _gradual(modifier, span)
            elif kind == "ConstantPruning":
                yield modifier.link("keep_zeros", where=_targets(modifier), **span)
            elif kind == "OutputDistillation":
                modifier.among("comparison", {"square_head": None}, "kl_divergence")
                weights = {
                    "hardness": 1 - modifier.number("orig_scale", 1.0),
                    "gain": modifier.number("distill_scale", 1.0),
                }
                yield modifier.link("distill", **weights, layers=modifier.names("targets"), **span)


def solver(modifiers: list[Modifier], links: list[Any]) -> Any:
    """SparseGPT also rounds as GPTQ does. Wanda cannot, so with GPTQ it gives way to ours."""
    named = {m.name.removesuffix("Modifier"): m for m in modifiers}
    found = None
    for kind in ("GPTQ", "SparseGPT"):
        if modifier := named.get(kind):
            found = call(
                kind.lower(),
                damping=modifier.number("dampening_frac", modifier.number("percdamp", None)),
            )
    if "WandaPruning" in named:
        found = "refit" if found else "wanda"
    if "SmoothQuant" in named and any("quantize_activations" in link for link in links):
        return call(
            "smoothquant",
            strength=named["SmoothQuant"].number("smoothing_strength", 0.5),
            then=found,
        )
    if "AWQ" in named or ("SmoothQuant" in named and any("quantize" in link for link in links)):
        return call("awq", then=found)
    only_rounds = links and all(next(iter(link)).startswith("quantize") for link in links)
    return found or (
        "nearest" if only_rounds and not any(m.time("start") for m in modifiers) else None
    )


def _nested(modifiers: list[Modifier]) -> Iterator[Modifier]:
    """A solver may hold the modifier that says what to round to."""
    for modifier in modifiers:
        if isinstance(inner := modifier.get("quantize", None), dict):
            known = [name for name in KNOWN if "Quantization" in name]
            require_keys(inner, known, "quantize", modifier.line)
            for name, settings in inner.items():
                yield Modifier(name, settings, KNOWN[name], line_of(inner, name))


def _targets(modifier: Modifier) -> Any:
    targets, ignored = modifier.names("targets", None), modifier.names("ignore", [])
    if targets is None:  # the decoder's layers
        return layers(exclude=[*ignored, "re:(.*\\.)?lm_head$"], kinds=["Linear", "Conv"])
    return layers(
        None if any(t.startswith("__ALL") for t in targets) else targets, ignored, kinds=PRUNABLE
    )


def _at_once(modifier: Modifier) -> Any:
    if modifier.get("sparsity_profile", None):
        raise modifier.error("sparsity_profile", "needs data. In Python, use sf.budgets.owl.")
    found = re.fullmatch(r"(\d{1,4}):(\d{1,4})", str(modifier.get("mask_structure", "0:0")))
    if not found:
        raise modifier.error("mask_structure", "must be like '2:4', or '0:0' for no structure.")
    pruned, run = int(found[1]), int(found[2])
    sparsity = (
        pruned / run
        if pruned
        else modifier.number("sparsity", modifier.number("final_sparsity", 0.0))
    )
    pattern = call("n_of_m", n=run - pruned, m=run) if pruned else None
    return modifier.link("prune", where=_targets(modifier), sparsity=sparsity, pattern=pattern)


def _gradual(modifier: Modifier, span: dict[str, Any]) -> Any:
    ramps = {"linear": "linear", "cubic": "cubic"}
    stays = modifier.get("leave_enabled", True) or span["end"] is None
    return modifier.link(
        "prune",
        where=_targets(modifier),
        sparsity=modifier.number("final_sparsity"),
        initial=modifier.number("init_sparsity"),
        **span,
        every=modifier.time("update", modifier.time("update_frequency", 0)),
        ramp=modifier.among("update_scheduler", ramps, "cubic"),
        release=None if stays else after(span["end"]),
        pattern=pattern_of(modifier, "mask_structure"),
        budget="global_threshold" if modifier.get("apply_globally", False) else None,
    )
