"""Quantization schemes, of SparseML and of compressed-tensors, as links."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, Literal

from sparsefn.export.huggingface.schemes import SCHEMES
from sparsefn.formats.format import Format
from sparsefn.recipes.documents import call, line_of, with_items
from sparsefn.recipes.importers.settings import Integer, Modifier, Positive, after, layers

SPARSEML_SETTINGS = """scheme scheme_overrides ignore strict disable_quantization_observer_epoch
    freeze_bn_stats_epoch model_fuse_fn_name model_fuse_fn_kwargs num_calibration_steps submodules
    quantize_embeddings reduce_range quantize_linear_activations quantize_conv_activations
    quantize_embedding_activations activation_bits weight_bits exclude_batchnorm exclude_module_types
    custom_quantizable_module_types activation_qconfig_kwargs weight_qconfig_kwargs tensorrt
    post_oneshot_calibration"""
_SPARSEML_ONLY = """scheme_overrides submodules exclude_module_types weight_bits activation_bits
    weight_qconfig_kwargs activation_qconfig_kwargs reduce_range tensorrt"""
_OBSERVER = "observer averaging_constant"  # which only tune how ranges are estimated
_TENSORS = ("weights", "input_activations", "output_activations")
_PARTS = "weights input_activations output_activations target_hardware targets format"
_ARGUMENTS = """num_bits type symmetric strategy group_size block_structure dynamic actorder observer
    observer_kwargs kwargs scale_dtype zp_dtype"""


def is_compressed_tensors(modifier: Modifier) -> bool:
    """Tells the schemes of compressed-tensors from SparseML's, which have other defaults."""
    for key in ("scheme", "config_groups"):
        expected = str | dict[Any, Any] if key == "scheme" else dict[Any, Any]
        if modifier.get(key, expected, None) in ("", {}):
            raise modifier.error(key, "is empty. Say what to quantize to, such as scheme: W4A16.")
    scheme = modifier.get("scheme", Any, ())
    names = [scheme] if isinstance(scheme, str) else list(scheme)
    has_targets = modifier.has("targets") or "targets" in names
    if names and (has_targets or modifier.name in ("GPTQModifier", "AWQModifier")):
        return True
    return modifier.has("config_groups") or any(str(name)[:1].isupper() for name in names)


def compressed_tensors(modifier: Modifier, start: Any) -> list[Any]:
    """Translates `config_groups`, or a `scheme`. A name beats a pattern, and that beats a class."""
    modifier.refuse(_SPARSEML_ONLY, "it belongs to SparseML's schemes. Say it in config_groups.")
    key = "config_groups" if modifier.has("config_groups") else "scheme"
    if key == "config_groups":
        modifier.refuse("scheme", "config_groups is given too. Keep one of them.")
    groups, targets = modifier.get(key, Any), modifier.names("targets", ["Linear"])
    if isinstance(groups, str):
        groups = {groups: targets}
    elif key == "scheme" and set(groups) <= set(_PARTS.split()):
        groups = {"scheme": groups}
    schemes = {}
    owners: dict[str, Any] = {}
    for name, group in groups.items():
        line = line_of(groups, name) or modifier.line_of(key)
        if isinstance(group, list):
            preset = Modifier(modifier.name, {"scheme": str(name).upper()}, "scheme", line)
            weights, inputs, dynamic = preset.among("scheme", SCHEMES)
            by_token = {"strategy": "token", "dynamic": True} if dynamic else {}
            group = {
                "weights": _written(weights, "channel"),
                "input_activations": inputs and _written(inputs, "tensor") | by_token,
                "targets": group,
            }
        parts = Modifier(f"the group {name}", group, _PARTS, line)
        schemes[name] = {tensor: _arguments(parts, tensor) for tensor in _TENSORS}
        for target in parts.names("targets", targets):
            if owners.setdefault(target, name) != name:
                raise parts.error(
                    "targets",
                    f"has {target!r}, as {owners[target]} does. A layer takes one group: merge them.",
                )
    links: list[Any] = []
    taken = modifier.names("ignore", [])
    for name, run in itertools.groupby(sorted(owners, key=_precedence), owners.get):
        where = layers(own := list(run), taken, optional=len(groups) > 1)
        links += _links(modifier, where, schemes[name], start, symmetric=True)
        taken = [*taken, *own]
    if not links:
        raise modifier.error(key, "quantizes nothing. Give it weights or input_activations.")
    return links


def _written(format: Format, strategy: str) -> dict[str, Any]:
    """A format as compressed-tensors' arguments. `strategy` is for one with no groups or blocks."""
    kind = "int" if format.integer_bits else "float"
    found = {"num_bits": format.bits, "type": kind, "symmetric": format.symmetric}
    if format.outputs not in (1, None):
        return {**found, "strategy": "block", "block_structure": [format.outputs, format.group]}
    if format.group:
        return {**found, "strategy": "group", "group_size": format.group}
    return {**found, "strategy": strategy if format.outputs else "tensor"}


def _arguments(scheme: Modifier, tensor: str) -> Modifier | None:
    """Returns a scheme's arguments for one of `_TENSORS`, or None if that is not quantized."""
    return scheme.part(tensor, _ARGUMENTS) if scheme.has(tensor) else None


def _precedence(target: str) -> tuple[bool, bool, str]:
    return target.isidentifier() and target[0].isupper(), target.startswith("re:"), target


def sparseml(modifier: Modifier, start: Any, skipped: list[str]) -> Iterator[Any]:
    """Translates SparseML's schemes: by default symmetric int8 weights and asymmetric 8-bit inputs."""

    def arguments(key: str, **defaults: Any) -> Modifier:
        given = modifier.part(key, f"symmetric strategy {_OBSERVER}")
        settings = with_items(given.settings, defaults | given.settings)
        return Modifier(key, settings, f"{_ARGUMENTS} {_OBSERVER}", given.line)

    weight_bits = modifier.get("weight_bits", Positive, 8)
    bits = modifier.get("activation_bits", Positive, 8) - modifier.get("reduce_range", bool, False)
    tensorrt = modifier.get("tensorrt", bool, False)
    default = {
        "weights": arguments("weight_qconfig_kwargs", num_bits=weight_bits, symmetric=True),
        "input_activations": arguments(
            "activation_qconfig_kwargs", num_bits=bits, symmetric=tensorrt
        ),
        "output_activations": None,
    }

    def scheme_of(given: Any, base: dict[str, Any], line: int | None) -> dict[str, Any]:
        if isinstance(given, dict):
            parts = Modifier("a scheme", given, " ".join([*_TENSORS, "target_hardware"]), line)
            return default | {
                tensor: _arguments(parts, tensor) for tensor in _TENSORS if tensor in given
            }
        named = Modifier(modifier.name, {"scheme": given}, "scheme", line)
        if named.one_of("scheme", ("default", "deepsparse", "tensorrt"), "default") == "tensorrt":
            inputs = arguments("activation_qconfig_kwargs", num_bits=bits, symmetric=True)
            return base | {"input_activations": inputs}
        return base

    base = scheme_of(modifier.get("scheme", Any, None), default, modifier.line_of("scheme"))
    kinds = ["Linear", "Conv", *modifier.names("custom_quantizable_module_types", [])]
    kinds += ["Embedding"] if modifier.get("quantize_embeddings", bool, True) else []
    within = modifier.names("submodules", None) or modifier.names("targets", None)
    taken = [*modifier.names("ignore", []), *modifier.names("exclude_module_types", []), *skipped]
    # The most specific name wins.
    modifier.get("scheme_overrides", dict[Any, Any], None)
    given = modifier.get("scheme_overrides", Any, {})  # unconverted, as it holds the lines
    overrides = sorted(given.items(), key=lambda item: -str(item[0]).count("."))
    for name, scheme in overrides:
        where = layers([str(name)], taken, within=within, kinds=kinds, optional=True)
        scheme = scheme_of(scheme, base, line_of(given, name))
        yield from _links(modifier, where, scheme, start, symmetric=False)
        taken = [*taken, str(name)]
    where = layers(within, taken, kinds=kinds, optional=bool(overrides))
    yield from _links(modifier, where, base, start, symmetric=False)


def _links(
    modifier: Modifier, where: Any, scheme: dict[str, Any], start: Any, symmetric: bool
) -> Iterator[Any]:
    freeze = modifier.time("disable_quantization_observer_epoch")
    if freeze is not None and not isinstance(start, str) and freeze <= start:
        freeze = after(start)
    timing = {"start": start or None, "freeze": freeze}
    if scheme["weights"] is not None:
        format, _ = _format(scheme["weights"], symmetric, True)
        yield modifier.link("quantize", where=where, format=format, **timing)
    products = call("layers", **where["layers"] | {"kinds": ["Linear", "Conv"], "optional": True})
    for key, at in (("input_activations", None), ("output_activations", "outputs")):
        if scheme[key] is not None:
            format, dynamic = _format(scheme[key], symmetric, False)
            settings = {"where": products, "format": format, "at": at, "dynamic": dynamic}
            yield modifier.link("quantize_activations", **settings, **timing)


def _format(given: Modifier, symmetric: bool, is_weight: bool) -> tuple[Any, str | None]:
    """Returns the format for one tensor's arguments, and the `dynamic` of its activations."""
    given.part("kwargs", _OBSERVER)
    bits, group = given.get("num_bits", Positive, 8), given.get("group_size", Integer, None)
    symmetric = given.get("symmetric", bool, symmetric)
    is_dynamic = given.get("dynamic", Literal["local"] | bool, False)
    inferred = "tensor" if group is None else "group" if group > 0 else "channel"
    strategies = "tensor group tensor_group token".split()
    strategies += ["channel", "block"] if is_weight else []
    strategy = given.one_of("strategy", strategies, inferred)
    if inferred == "group" and "group" not in strategy:
        raise given.error("group_size", f"needs strategy: group, not {strategy}.")
    if given.has("block_structure") and strategy != "block":
        raise given.error("block_structure", f"needs strategy: block, not {strategy}.")
    if strategy == "token" and not (is_dynamic or is_weight):
        raise given.error("strategy", "is token, which needs dynamic: true.")
    shared: dict[str, Any] = {}
    if "group" in strategy:
        shared = {"group": given.get("group_size", Positive)}
    elif strategy == "block":
        shared = {"block": list(given.get("block_structure", tuple[Positive, Positive]))}
    elif strategy == "tensor" and is_weight:
        shared = {"block": "tensor"}
    dynamic = strategy if is_dynamic and not shared else None
    if given.one_of("type", ("int", "float"), "int") == "int":
        return call("integer", bits=bits, symmetric=symmetric, **shared), dynamic
    if given.has("symmetric") and not symmetric:
        raise given.error("symmetric", "must be true for floats.")
    if bits == 4:
        return given.among("group_size", {16: "nvfp4", 32: "mxfp4"}), None
    if bits != 8:
        raise given.error("num_bits", "must be 4 or 8 for floats.")
    if group == 32 and given.has("scale_dtype") and "uint8" in given.get("scale_dtype", str):
        raise given.error("scale_dtype", "asks for MXFP8, which sparsefn does not have.")
    return call("fp8", **shared), dynamic
