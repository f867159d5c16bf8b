"""Quantization schemes, of SparseML and of compressed-tensors, as links."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from sparsefn.recipes.modifiers import Modifier, after, call, layers

SPARSEML_SETTINGS = """scheme scheme_overrides ignore strict disable_quantization_observer_epoch
    freeze_bn_stats_epoch model_fuse_fn_name model_fuse_fn_kwargs num_calibration_steps submodules
    quantize_embeddings reduce_range quantize_linear_activations quantize_conv_activations
    quantize_embedding_activations activation_bits weight_bits exclude_batchnorm exclude_module_types
    custom_quantizable_module_types activation_qconfig_kwargs weight_qconfig_kwargs tensorrt
    post_oneshot_calibration"""
_PARTS = "weights input_activations output_activations target_hardware targets format"
_ARGUMENTS = """num_bits type symmetric strategy group_size block_structure dynamic actorder observer
    observer_kwargs kwargs scale_dtype zp_dtype"""
_INT8 = {"num_bits": 8, "strategy": "channel"}
_INT4 = {"num_bits": 4, "strategy": "group", "group_size": 128}
_FP8, _BY_TOKEN = {"num_bits": 8, "type": "float"}, {"strategy": "token", "dynamic": True}
_FP4 = {"num_bits": 4, "type": "float", "strategy": "group"}
_PRESETS = {
    **{
        f"W{bits}A{inputs}": (
            {**_INT4, "num_bits": bits},
            {"num_bits": inputs, **_BY_TOKEN} if inputs < 16 else None,
        )
        for inputs in (4, 8, 16)
        for bits in range(2, min(inputs, 8) + 1)
    },
    "W4AFP8": (_INT4, {**_FP8, **_BY_TOKEN}),
    "W4A16_ASYM": ({**_INT4, "symmetric": False}, None),
    **dict.fromkeys(["W8A8", "INT8"], (_INT8, {**_INT8, **_BY_TOKEN})),
    "FP8": (_FP8, _FP8),
    "FP8_DYNAMIC": ({**_FP8, "strategy": "channel"}, {**_FP8, **_BY_TOKEN}),
    "FP8_BLOCK": (
        {**_FP8, "strategy": "block", "block_structure": [128, 128]},
        {**_FP8, "strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "NVFP4A16": ({**_FP4, "group_size": 16}, None),
    "NVFP4": ({**_FP4, "group_size": 16}, {**_FP4, "group_size": 16}),
    "MXFP4A16": ({**_FP4, "group_size": 32}, None),
    "MXFP4": ({**_FP4, "group_size": 32}, {**_FP4, "group_size": 32}),
}


def is_compressed_tensors(modifier: Modifier) -> bool:
    scheme = modifier.get("scheme", None)
    names = [scheme] if isinstance(scheme, str) else list(scheme or ())
    if modifier.name == "GPTQModifier" and names:
        return True
    return bool(modifier.get("config_groups", None)) or any(str(n)[:1].isupper() for n in names)


def compressed_tensors(modifier: Modifier, start: Any) -> Iterator[Any]:
    """`config_groups`, or a named `scheme`. A name beats a pattern, and that beats a class."""
    if modifier.get("kv_cache_scheme", None):
        raise modifier.error(
            "kv_cache_scheme", "cannot be followed: sparsefn does not quantize a cache."
        )
    scheme, targets = modifier.get("scheme", None), modifier.names("targets", ["Linear"])
    groups = modifier.get("config_groups", None) or (
        {scheme: targets}
        if isinstance(scheme, str)
        else {"scheme": scheme}
        if set(scheme) <= set(_PARTS.split())
        else scheme
    )
    schemes = {}
    owners: dict[str, Any] = {}
    for name, group in groups.items():
        if isinstance(group, list):
            preset = Modifier(modifier.name, {"scheme": str(name).upper()}, "scheme", modifier.line)
            weights, inputs = preset.among("scheme", _PRESETS)
            group = {"weights": weights, "input_activations": inputs, "targets": group}
        parts = Modifier(f"the group {name}", group, _PARTS)
        schemes[name] = {key: parts.get(key, None) for key in _PARTS.split()[:3]}
        owners |= dict.fromkeys(parts.names("targets", targets), name)
    taken = modifier.names("ignore", [])
    for name, run in itertools.groupby(sorted(owners, key=_precedence), owners.get):
        where = layers(own := list(run), taken, optional=len(groups) > 1)
        yield from _links(modifier, where, schemes[name], start, symmetric=True)
        taken = [*taken, *own]


def _precedence(target: str) -> tuple[bool, bool, str]:
    return target.isidentifier() and target[0].isupper(), target.startswith("re:"), target


def sparseml(modifier: Modifier, start: Any, skipped: list[str]) -> Iterator[Any]:
    """By default, symmetric int8 weights with one scale, and asymmetric 8-bit inputs."""
    get = modifier.get
    fixed = get("tensorrt", False) or get("scheme", None) == "tensorrt"
    weights = {"num_bits": modifier.number("weight_bits", 8), "symmetric": True}
    inputs = {
        "num_bits": modifier.number("activation_bits", 8) - bool(get("reduce_range", False)),
        "symmetric": fixed,
    }
    for arguments, key in (
        (weights, "weight_qconfig_kwargs"),
        (inputs, "activation_qconfig_kwargs"),
    ):
        arguments |= {k: v for k, v in get(key, {}).items() if k in ("symmetric", "strategy")}
    default = {"weights": weights, "input_activations": inputs, "output_activations": None}

    def scheme_of(given: Any, base: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(given, dict):
            Modifier(modifier.name, {"scheme": given}, "scheme", modifier.line).among(
                "scheme", dict.fromkeys(["default", "deepsparse", "tensorrt"]), "default"
            )
            return (
                {**base, "input_activations": {**inputs, "symmetric": True}}
                if given == "tensorrt"
                else base
            )
        parts = Modifier("a scheme", given, _PARTS)
        return {key: parts.get(key, None) if key in given else default[key] for key in default}

    base = scheme_of(get("scheme", None), default)
    kinds = ["Linear", "Conv", *(["Embedding"] if get("quantize_embeddings", True) else [])]
    within = modifier.names("submodules", None)
    taken = [*modifier.names("ignore", []), *modifier.names("exclude_module_types", []), *skipped]
    # The most specific name wins.
    overrides = sorted(
        get("scheme_overrides", {}).items(), key=lambda item: -str(item[0]).count(".")
    )
    for name, scheme in overrides:
        where = layers([str(name)], taken, within=within, kinds=kinds, optional=True)
        yield from _links(modifier, where, scheme_of(scheme, base), start, symmetric=False)
        taken = [*taken, str(name)]
    yield from _links(
        modifier,
        layers(within, taken, kinds=kinds, optional=bool(overrides)),
        base,
        start,
        symmetric=False,
    )


def _links(
    modifier: Modifier, where: Any, scheme: dict[str, Any], start: Any, symmetric: bool
) -> Iterator[Any]:
    freeze = modifier.time("disable_quantization_observer_epoch")
    if freeze is not None and not isinstance(start, str) and freeze <= start:
        freeze = after(start)
    timing = {"start": start or None, "freeze": freeze}
    if scheme["weights"] is not None:
        format, _ = _format(Modifier("weights", scheme["weights"], _ARGUMENTS), symmetric, True)
        yield modifier.link("quantize", where=where, format=format, **timing)
    for key, at in (("input_activations", None), ("output_activations", "outputs")):
        if scheme[key] is not None:
            format, dynamic = _format(Modifier(key, scheme[key], _ARGUMENTS), symmetric, False)
            products = {
                "layers": {**where["layers"], "kinds": ["Linear", "Conv"], "optional": True}
            }
            yield modifier.link(
                "quantize_activations",
                where=products,
                format=format,
                at=at,
                dynamic=dynamic,
                **timing,
            )


def _format(given: Modifier, symmetric: bool, is_weight: bool) -> tuple[Any, str | None]:
    bits, group = given.number("num_bits", 8), given.number("group_size", None)
    inferred = "tensor" if group is None else "group" if group > 0 else "channel"
    scopes = "tensor channel group tensor_group block token".split()
    scope = given.among("strategy", dict(zip(scopes, scopes, strict=True)), inferred)
    shared: dict[str, Any] = {}
    if "group" in scope:
        shared = {"group": given.number("group_size")}
    elif is_weight and scope in ("tensor", "block"):
        shared = {"block": "tensor" if scope == "tensor" else given.get("block_structure")}
    dynamic = (
        ("token" if scope == "token" else "tensor")
        if given.get("dynamic", False) and not shared
        else None
    )
    if not given.among("type", {"int": False, "float": True}, "int"):
        return call(
            "integer", bits=bits, symmetric=bool(given.get("symmetric", symmetric)), **shared
        ), dynamic
    if bits == 4:
        return given.among("group_size", {16: "nvfp4", 32: "mxfp4"}), None
    if bits != 8:
        raise given.error("num_bits", "must be 4 or 8 for floats.")
    return call("fp8", **shared), dynamic
