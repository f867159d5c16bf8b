"""What each leaf becomes in a folder. It is decided from shapes and formats, before any value is read."""

from __future__ import annotations

import collections
import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from sparsefn.base.fused import fused_groups
from sparsefn.base.layout import Layout
from sparsefn.base.table import Table
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import describe_mismatch
from sparsefn.export.huggingface import loaders, tensors
from sparsefn.export.huggingface.config import (
    own_mxfp4_config,
    published_layer,
    quantization_config,
)
from sparsefn.export.huggingface.tensors import BYTES, DENSE, PACKED
from sparsefn.export.layer_table import layer_of, layer_row, require_support
from sparsefn.formats.compressed import Compressed
from sparsefn.models import huggingface, language_model
from sparsefn.models.pretrained import (
    PublishedNames,
    blank_model,
    is_split_when_loaded,
    takes_own_mxfp4,
)
from sparsefn.models.weights import all_weights, embedding_names

OWN_MXFP4 = "mxfp4"
BOTH, ONLY_TRANSFORMERS = "transformers and vLLM", "transformers only"
_SOMETIMES = "transformers, and vLLM for some architectures"
_FLOAT_INPUTS = "its inputs stay in float"

Leaf = Tensor | Compressed


@dataclass(frozen=True)
class Stored:
    """How one compressed leaf is written.

    Attributes:
        leaf: the leaf, without a rounding of its inputs that the folder cannot have.
        kind: the name of its storage format.
        paths: the layers that hold it. A tied weight has several.
        note: where it differs from what was asked for.
        objection: why vLLM does not serve it.
        is_misread: vLLM would load it all the same, and compute garbage.
        refused: why it cannot be written.
    """

    leaf: Compressed
    kind: str
    paths: tuple[str, ...]
    note: str | None = None
    objection: str | None = None
    is_misread: bool = False
    refused: str | None = None

    @property
    def scheme(self) -> dict[str, Any] | None:
        if self.kind in (DENSE, OWN_MXFP4) or self.refused:
            return None
        return tensors.quantization_scheme(self.leaf, self.kind)


@dataclass(frozen=True)
class FolderPlan:
    """A folder before it is written.

    Attributes:
        model: the model that its config builds, on the meta device.
        names: how the tensors are published.
        stored: how each compressed leaf is written.
        table: the same, for a person.
        quantization_config: that entry of the config, if anything is quantized.
        untied: the other names of each leaf that was tied, and is so no more.
    """

    model: Any
    names: PublishedNames
    stored: dict[str, Stored]
    table: Table
    quantization_config: dict[str, Any]
    untied: dict[str, list[str]]

    def layers_of(self, name: str) -> list[str]:
        """The layers of the files that hold the quantized leaf `name`."""
        stored = self.stored[name]
        if stored.leaf.layout.stack_axis:
            return [piece.layer for piece in self.names.pieces(name, stored.leaf.layout)]
        return [published_layer(self.names, path) for path in stored.paths]

    def tensors(self, name: str, leaf: Leaf) -> Leaves | None:
        """What the files hold for a leaf, or None if transformers converts it along with others."""
        stored = self.stored.get(name)
        if stored is None or stored.kind == DENSE or isinstance(leaf, Tensor):
            values = (leaf if isinstance(leaf, Tensor) else leaf.dense()).cpu()
            if (found := self._floats(name, values)) is not None:
                found |= {self.names.renamed(n) or n: values for n in self.untied.get(name, ())}
            return found
        kept = {place: leaf.activations[place] for place in stored.leaf.activations}
        leaf = replace(leaf, activations=kept).moved("cpu")
        if stored.kind == OWN_MXFP4:
            return {name + key: part for key, part in tensors.own_mxfp4_tensors(leaf).items()}
        if leaf.layout.stack_axis:
            pieces = self.names.pieces(name, leaf.layout)
            matrices = {piece.layer: tensors.expert_matrix(leaf, piece) for piece in pieces}
        else:
            matrices = dict.fromkeys(self.layers_of(name), leaf)
        found = {
            f"{layer}.{key}": part
            for layer, matrix in matrices.items()
            for key, part in tensors.stored_tensors(matrix, stored.kind).items()
        }
        if stored.paths[1:] and name not in self.untied and _stays_tied(stored):
            for layer in self.layers_of(name)[1:]:
                del found[f"{layer}.weight"]
        return found

    def _floats(self, name: str, leaf: Tensor) -> Leaves | None:
        if published := self.names.renamed(name):
            key = published
        elif leaf.ndim == 3 and _has_quantized_experts(self.stored):
            key = name  # beside quantized experts, transformers reads float ones only in a stack
        else:
            key = None
        layout = huggingface.experts_layout(layer_of(self.model, name), leaf)
        if layout and self.quantization_config and is_split_when_loaded(layer_of(self.model, name)):
            upright = leaf.mT if layout.transposed else leaf
            pieces = self.names.pieces(name, layout)
            return {f"{one.layer}.weight": upright[one.expert, one.rows] for one in pieces}
        if key is None and layout and self.names.pieces(name, layout):
            return self.names.converted({name: leaf})
        return None if key is None else {key: leaf}


def plan_folder(model: Any, leaves: Mapping[str, Leaf], kv_cache: str | None = None) -> FolderPlan:
    """Plans a folder for all of a model's `leaves`, which may be on the meta device, or raises."""
    if kv_cache not in (None, "fp8"):
        raise ValueError(f"kv_cache must be 'fp8' or None, not {kv_cache!r}")
    names, stored, dequantize = _decide(model, leaves)
    require_support("compressed-tensors", table := _table(model, stored))
    _require_config_fits(model)
    config = _config(model, leaves, stored)
    experts = {one.paths[0]: one for one in stored.values() if one.leaf.layout.stack_axis}
    schemes = {path: one.scheme for one in stored.values() for path in one.paths if one.scheme}
    quantization = {}
    if own := [path for path, one in experts.items() if one.kind == OWN_MXFP4]:
        if kv_cache:
            raise ValueError(
                f"the format of {type(model).__name__}'s MXFP4 experts has no KV cache. Leave "
                "kv_cache out, and serve with --kv-cache-dtype fp8."
            )
        quantization = own_mxfp4_config(model, own)
    elif schemes or kv_cache:
        quantization = quantization_config(
            names,
            {path: scheme for path, scheme in schemes.items() if path not in experts},
            {path: scheme for path, scheme in schemes.items() if path in experts},
            kv_cache=bool(kv_cache),
            dequantize=dequantize,
            stops_vllm=any(one.is_misread for one in stored.values()),
        )
    blank = blank_model(config, type(model))
    return FolderPlan(blank, names, stored, table, quantization, _untied_names(model, blank))


def folder_support(model: nn.Module, leaves: dict[str, Any]) -> Table:
    """The storage format of each compressed layer, or why it is refused."""
    return _table(model, _decide(model, leaves)[1])


def require_exportable(model: nn.Module, target: str = "a compressed-tensors folder") -> None:
    if huggingface.has_adapters(model):
        raise ValueError(
            f"this {type(model).__name__} has PEFT adapters, which {target} cannot hold. "
            "Merge them with merge_and_unload() before you compress."
        )
    if any(hasattr(layer, "quantization_scheme") for layer in model.modules()):
        raise ValueError(
            f"this {type(model).__name__} has the layers of compressed-tensors in it. Load its folder "
            "with sf.load_model, which gives an ordinary model, and keep the compression with "
            "sf.keep_compression(sf.load(folder))."
        )
    if not huggingface.is_pretrained_model(model):
        raise TypeError(f"{type(model).__name__} is no model of transformers. Use sf.save.")


def unheld_reason(names: PublishedNames, name: str, layout: Layout) -> str | None:
    """Why the loaders read this weight only in float, whatever its format."""
    layer = layer_of(names.model, name)
    if layout.stack_axis:
        if names.pieces(name, layout):
            return None
        only = "only as MXFP4 with all else in float" if takes_own_mxfp4(layer) else "only in float"
        return f"transformers reads these experts {only}"
    is_matrix = isinstance(layer, nn.Linear | nn.Embedding) or huggingface.is_conv1d(layer)
    if not (is_matrix and name.endswith(".weight")):
        return f"the format cannot hold a {type(layer).__name__}"
    return None if names.renamed(name) else "transformers rearranges it while loading"


def _decide(
    model: Any, leaves: Mapping[str, Leaf]
) -> tuple[PublishedNames, dict[str, Stored], bool]:
    """Also returns whether transformers must decode the weights while it reads them."""
    require_exportable(model)
    names, layouts = PublishedNames(model), all_weights(model)
    paths = collections.defaultdict(list)
    for name, leaf in model.named_parameters(remove_duplicate=False):
        paths[leaf].append(name.rpartition(".")[0])
    compressed = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Compressed)}
    quantized = {name: leaf for name, leaf in compressed.items() if tensors.is_quantized(leaf)}
    is_own_mxfp4 = all(
        leaf.format == tensors.MXFP4 and takes_own_mxfp4(layer_of(model, name))
        for name, leaf in quantized.items()
    )
    stored, routers, tables = {}, language_model.router_names(model), embedding_names(model)
    for name, leaf in compressed.items():
        one = Stored(leaf, tensors.storage_format(leaf), tuple(paths[model.get_parameter(name)]))
        unheld = "vLLM reads a router only in float" if name in routers else None
        unheld = unheld or unheld_reason(names, name, layouts.layout_of(name))
        layout = replace(layouts.layout_of(name), lookup=name in tables)
        stored[name] = _alone(one, layout, unheld, is_own_mxfp4)
    if quantized and all(stored[name].kind == DENSE for name in quantized):
        fix = "Use sf.export.scheme, or export to ONNX"
        stored |= {n: replace(stored[n], refused=f"{stored[n].note}. {fix}") for n in quantized}
    stored, dequantize = _as_transformers_loads(model, stored)
    stored |= _refusals(model, stored)
    return names, stored | _objections(names, leaves, stored), dequantize


def _alone(one: Stored, layout: Layout, unheld: str | None, is_own_mxfp4: bool) -> Stored:
    """What can be decided of one leaf by itself."""
    leaf, refused = one.leaf, tensors.unsupported_reason(one.leaf)
    rounds_inputs = tensors.input_of(leaf).format is not None
    weight_only = replace(leaf, activations={})
    if one.kind == DENSE:
        return replace(one, refused=refused)
    if (leaf.layout.stack_axis, leaf.layout.transposed) != (layout.stack_axis, layout.transposed):
        return replace(one, refused="it has another layout than its layer. Use sf.weights(model)")
    if is_own_mxfp4:
        note = _FLOAT_INPUTS if rounds_inputs else None
        return replace(one, leaf=weight_only, kind=OWN_MXFP4, note=note, refused=refused)
    if unheld:
        if set(leaf.activations) - {"input"} or (leaf.activations and not rounds_inputs):
            return replace(one, refused=refused)
        note = f"{unheld}, so its values are stored in float"
        return replace(one, leaf=weight_only, kind=DENSE, note=note)
    if refused is None and layout.stack_axis:
        refused = loaders.unreadable_experts(leaf)
    elif refused is None and layout.transposed:
        refused = loaders.unreadable_conv1d(leaf)
    has_float_inputs = layout.transposed or layout.lookup
    if layout.stack_axis:  # integer experts must be packed, which vLLM takes to mean float inputs
        has_float_inputs = bool(leaf.format and leaf.format.integer_bits)
    if refused is None and rounds_inputs and has_float_inputs:
        note = f"{_FLOAT_INPUTS}, as transformers reads this layer only so"
        return replace(one, leaf=weight_only, kind=tensors.storage_format(weight_only), note=note)
    return replace(one, refused=refused)


def _as_transformers_loads(model: Any, stored: dict[str, Stored]) -> tuple[dict[str, Stored], bool]:
    """Finds a way to load each layer, and returns whether that is to decode all while reading.

    A packed layer has no `weight`, which some models cannot start without, and a `Conv1D` is never
    unpacked later. Decoding while reading serves both, but knows only one scheme.
    """
    layers = {n: one for n, one in stored.items() if one.scheme and not one.leaf.layout.stack_axis}
    packed = [name for name, one in layers.items() if "pack" in one.kind]
    conv1d = [name for name, one in layers.items() if one.leaf.layout.transposed]

    def loads(names: list[str]) -> bool:
        paths = {path for name in names for path in layers[name].paths}
        return not names or loaders.loads_without_weights(model, paths)

    if not conv1d and loads(packed):
        return stored, False
    ways = {json.dumps([(one.scheme or {})["weights"], one.kind]) for one in layers.values()}
    if len(ways) == 1 and len(conv1d) in (0, len(layers)):
        return stored, True
    linear = [name for name in packed if not isinstance(layer_of(model, name), nn.Embedding)]
    stays_packed = set(linear if not conv1d and loads(linear) else ())
    changed = {}
    for name in conv1d or packed:
        if name in conv1d or (name not in stays_packed and layers[name].kind != PACKED):
            cause = f"{type(model).__name__} loads it only if all quantized layers have one format"
            changed[name] = replace(layers[name], refused=f"{cause}. Use sf.export.scheme")
        elif name not in stays_packed:
            changed[name] = replace(layers[name], kind=BYTES)
    return stored | changed, False


def _refusals(model: Any, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The leaves that do not go together."""
    held = {name: one for name, one in stored.items() if one.scheme}
    causes = {}
    experts = [name for name, one in held.items() if one.leaf.layout.stack_axis]
    for name in experts:
        if held[name].scheme != held[experts[0]].scheme:
            causes[name] = (
                f"transformers reads all experts in one format, and {experts[0]!r} has another. Use "
                "sf.export.scheme"
            )
    for group in fused_groups(stored.keys() | all_weights(model).keys()):
        if 0 < sum(name in experts for name in group) < len(group):
            cause = "a part of these experts is in float. Quantize all of them, or none"
            causes |= {name: cause for name in group if name in held}
    untied = [name for name, one in held.items() if one.paths[1:] and not _stays_tied(one)]
    if untied:
        blank = blank_model(_untied(model.config), type(model))
        own = {name for name, _ in blank.named_parameters()}
        for name in untied:
            if not all(f"{path}.weight" in own for path in held[name].paths):
                fix = f"Leave it in float: sf.weights(model, exclude={name!r})"
                causes[name] = f"it is tied, and the model's config cannot untie it. {fix}"
    return {name: replace(stored[name], refused=cause) for name, cause in causes.items()}


def _objections(
    names: PublishedNames, leaves: Mapping[str, Leaf], stored: Mapping[str, Stored]
) -> dict[str, Stored]:
    """The leaves that vLLM does not serve, each with the reason."""
    model, schemes = names.model, {name: one.scheme for name, one in stored.items() if one.scheme}
    causes = {
        name: loaders.vllm_objection(layer_of(model, name), stored[name].leaf, scheme)
        or loaders.bloom_objection(model, name, scheme)
        for name, scheme in schemes.items()
    }
    for group in fused_groups(leaves):
        if len({json.dumps(schemes.get(name)) for name in group}) > 1:
            cause = "vLLM fuses it with a layer of another format"
        elif schemes.get(group[0], {}).get("weights", {}).get("strategy") == "block" and any(
            leaves[name].shape[0] % loaders.FP8_BLOCK for name in group[:-1]
        ):
            cause = "vLLM fuses it with other layers, and its outputs do not fill whole blocks"
        else:
            continue
        causes |= {name: causes[name] or cause for name in group if name in schemes}
    if _has_quantized_experts(stored):
        for name, layout in all_weights(model).items():
            pieces = names.pieces(name, layout) if layout.stack_axis and name not in schemes else []
            if pieces and pieces[0].layer.endswith(".w1"):
                cause = "vLLM needs all of this model's experts quantized, or none"
                causes |= {n: cause for n in schemes if stored[n].leaf.layout.stack_axis}
    found = {n: replace(stored[n], objection=cause) for n, cause in causes.items() if cause}
    for group in fused_groups(schemes):
        scales = [stored[name].leaf.grid.get("tensor_scale") for name in group]
        if len({float(x) for x in scales if x is not None and not x.is_meta}) > 1:
            cause = (
                "vLLM fuses it with layers of another NVFP4 tensor scale and would compute garbage, "
                "so the config stops it. For vLLM, quantize them again in one sf.quantize"
            )
            found |= {n: replace(stored[n], objection=cause, is_misread=True) for n in group}
    return found


def _table(model: nn.Module, stored: Mapping[str, Stored]) -> Table:
    rows, reaches = {}, [BOTH, _SOMETIMES, ONLY_TRANSFORMERS]
    lacked = f"vLLM 0.36 has no {type(model).__name__}" if loaders.vllm_lacks(model) else None
    for name, one in stored.items():
        objection = lacked or one.objection
        layer, notes = layer_of(model, name), [objection, one.note, _remark(one)]
        loads_in = ONLY_TRANSFORMERS if objection else BOTH
        if one.scheme and isinstance(layer, nn.Embedding) and not objection:
            loads_in = _SOMETIMES
            notes.append(
                "vLLM reads a quantized embedding in Llama and Qwen, but not in every family"
            )
        columns = {"kernel": one.kind, "loads_in": loads_in}
        columns |= {"note": note} if (note := "; ".join(filter(None, notes))) else {}
        rows[name] = layer_row(
            layer, one.leaf, **{"refused": one.refused} if one.refused else columns
        )
    each = (row.get("loads_in", BOTH) for row in rows.values())
    least = ONLY_TRANSFORMERS if lacked else max(each, key=reaches.index, default=BOTH)
    return Table(rows, "Kernels", {"loads_in": least})


def _remark(one: Stored) -> str | None:
    if not one.scheme:
        return None
    if one.paths[1:] and not _stays_tied(one):
        return "it is stored for each layer that was tied to it"
    if one.leaf.format == tensors.MXFP4 and not one.leaf.activations:
        return "on its newest GPUs vLLM rounds the inputs to MXFP4 too"
    return None


def _stays_tied(one: Stored) -> bool:
    """Loaders tie layers by their `weight`, which a packed one lacks."""
    return "pack" not in one.kind


def _has_quantized_experts(stored: Mapping[str, Stored]) -> bool:
    return any(one.leaf.layout.stack_axis and one.scheme for one in stored.values())


def _untied(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def _untied_names(model: nn.Module, blank: nn.Module) -> dict[str, list[str]]:
    """A config has one switch for all ties, so to untie a packed weight unties the others too."""
    first = {leaf: name for name, leaf in model.named_parameters()}
    found = collections.defaultdict(list)
    for name, _ in blank.named_parameters():
        if (own := first[model.get_parameter(name)]) != name:
            found[own].append(name)
    return dict(found)


def _config(model: Any, leaves: Mapping[str, Leaf], stored: Mapping[str, Stored]) -> Any:
    """The folder's config, apart from its quantization."""
    held = [one for one in stored.values() if one.scheme]
    unties = any(one.paths[1:] and not _stays_tied(one) for one in held)
    config = _untied(model.config) if unties else copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)  # of a folder that the model was loaded from
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    # The only dtype that transformers decodes FP4 to is bfloat16.
    is_fp4 = any("fp4" in one.kind for one in stored.values())
    config.dtype = "bfloat16" if is_fp4 else str(model.dtype).removeprefix("torch.")
    for key in config.sub_configs:
        if (inner := getattr(config, key, None)) is not None:
            inner.dtype = config.dtype
    return config


def _require_config_fits(model: Any) -> None:
    blank = blank_model(model.config, type(model))
    if problem := describe_mismatch(model.state_dict(), blank.state_dict()):
        raise ValueError(
            f"its config does not describe this model: it {problem}. If sf.shrink made it, prune "
            "every layer alike, and only what the config has a size for, such as "
            "sf.channels(model, example, include='*mlp*'). If you added a parametrization, such as "
            "weight norm, remove it before you compress."
        )
