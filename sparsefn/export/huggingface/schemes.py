"""llm-compressor's named schemes, fitted to each layer of a model so that its folder can be served."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from sparsefn import formats
from sparsefn.base.fused import fused_groups
from sparsefn.base.selectors import Weights
from sparsefn.base.validation import format_names
from sparsefn.core.transform import Transform, chain
from sparsefn.export.huggingface import loaders
from sparsefn.export.huggingface.plan import require_exportable, unheld_reason
from sparsefn.export.huggingface.tensors import MXFP4, NVFP4, is_fp8
from sparsefn.export.layer_table import layer_of
from sparsefn.formats.format import Format
from sparsefn.models import language_model
from sparsefn.models.layer_patterns import LayerIndex, compiled_pattern, listed
from sparsefn.models.pretrained import PublishedNames, takes_own_mxfp4
from sparsefn.models.weights import all_weights, product_names
from sparsefn.quantization.quantize import quantize, quantize_activations

_NARROW = 16  # a layer with this many times more inputs than outputs is a gate


class Preset(NamedTuple):
    """The format of a layer's weight, and the rounding of its inputs."""

    weights: Format
    inputs: Format | None = None
    dynamic: Literal["token"] | None = None


_INT8, _FP8 = formats.integer(8), formats.fp8()
_FP8_DYNAMIC = Preset(_FP8, _FP8, "token")
SCHEMES = {
    **{f"W{bits}A16": Preset(formats.integer(bits, group=128)) for bits in range(2, 9)},
    **{
        f"W{bits}A{inputs}": Preset(
            formats.integer(bits, group=128), formats.integer(inputs), "token"
        )
        for inputs in (4, 8)
        for bits in range(2, inputs + 1)
    },
    **dict.fromkeys(["W8A8", "INT8"], Preset(_INT8, _INT8, "token")),
    "W4A16_ASYM": Preset(formats.integer(4, group=128, symmetric=False)),
    "W4AFP8": Preset(formats.integer(4, group=128), _FP8, "token"),
    "FP8": Preset(formats.fp8(block="tensor"), _FP8),
    "FP8_DYNAMIC": _FP8_DYNAMIC,
    "FP8_BLOCK": Preset(formats.fp8(block=(128, 128)), formats.fp8(group=128)),
    "NVFP4A16": Preset(NVFP4),
    "NVFP4": Preset(NVFP4, NVFP4),
    "MXFP4A16": Preset(MXFP4),
    "MXFP4": Preset(MXFP4, MXFP4),
}
"""The schemes of compressed-tensors, by name."""


class Scheme(NamedTuple):
    """A named scheme, fitted to one model by `sf.export.scheme`.

    Attributes:
        tx: the quantizers. Chain any pruner before them.
        where: the weights that they quantize.
        notes: by weight, why it stays in float, or why it takes another format than the scheme's.
    """

    tx: Transform
    where: Weights
    notes: dict[str, str]


def scheme(
    model: nn.Module,
    name: str = "W4A16",
    *,
    ignore: str | Sequence[str] = (),
    embeddings: bool = False,
    group: int | None = None,
) -> Scheme:
    """Chooses a format for each layer of a transformers model, so that its folder can be served.

    Routers, narrow gates, towers and what the format cannot hold stay in float. A layer that the
    loaders cannot read in the scheme's format takes the nearest one that they can.

    Args:
        model: a transformers model. It needs no weights.
        name: one of llm-compressor's names, such as "W4A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK",
            "NVFP4" or "MXFP4".
        ignore: layers to leave in float, by name, glob, "re:" pattern or class. Those that a server
            fuses with them stay in float too.
        embeddings: also quantize the token embedding and the output head, tied or not.
        group: the inputs that share a scale, in a scheme of integers. By default each layer takes
            the largest of 128, 64 and 32 that divides its inputs. 0 is all of them.

    Returns:
        A record of `tx`, the quantizers; `where`, the weights that they quantize; and `notes`, which
        says for each other weight why it stays in float or takes another format.

    >>> import transformers
    >>> config = transformers.MixtralConfig(
    ...     vocab_size=32, hidden_size=64, intermediate_size=64, num_hidden_layers=1,
    ...     num_attention_heads=2, num_key_value_heads=2,
    ... )
    >>> chosen = sf.export.scheme(transformers.MixtralForCausalLM(config), "W4A16")
    >>> chosen.notes["model.layers.0.mlp.gate.weight"]
    'in float: it is a router'
    """
    require_exportable(model)
    preset = _preset(name, group)
    notes = _kept_in_float(model, ignore, embeddings)
    names, layouts = PublishedNames(model), all_weights(model)
    wanted = [n for n in layouts if n not in notes]
    own_mxfp4 = [n for n in wanted if takes_own_mxfp4(layer_of(model, n))]
    sizes = {n: layouts[n].features(model.get_parameter(n).shape) for n in wanted}
    if own_mxfp4 and preset.weights.bits <= 4 and not any(sizes[n][1] % 32 for n in own_mxfp4):
        chosen = dict.fromkeys(own_mxfp4, Preset(MXFP4))
        cause = "the loaders read these experts only as MXFP4, with all else in float"
        notes |= {n: cause if n in chosen else f"in float: {cause}" for n in wanted}
    else:
        causes = {n: unheld_reason(names, n, layouts[n]) for n in wanted}
        notes |= {n: f"in float: {cause}" for n, cause in causes.items() if cause}
        sizes = {n: size for n, size in sizes.items() if n not in notes}
        chosen, changes = _fitted(model, sizes, layouts, preset, group is not None)
        notes |= changes
    if not chosen:
        reasons = "; ".join(dict.fromkeys(notes.values()))
        raise ValueError(
            f"no layer of {type(model).__name__} is left for {name} ({reasons}). Ignore fewer, or "
            "choose another scheme."
        )
    where = Weights({n: layouts[n] for n in layouts if n in chosen})
    return Scheme(_quantizers(where, chosen), where, {n: notes[n] for n in layouts if n in notes})


def language_weights(
    model: nn.Module, ignore: str | Sequence[str] = ()
) -> tuple[Weights, dict[str, str]]:
    """The weights to compress in a language model, and for each other one why it stays as it is."""
    notes = _kept_in_float(model, ignore, embeddings=False)
    layouts = all_weights(model)
    return Weights({name: layouts[name] for name in layouts if name not in notes}), notes


def _preset(name: str, group: int | None) -> Preset:
    if not isinstance(name, str) or name.upper() not in SCHEMES or name.upper() == "W4AFP8":
        usual = "W4A16", "W8A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4"
        raise ValueError(f"there is no scheme {name!r}. Use one such as {format_names(usual, 9)}.")
    preset = SCHEMES[name.upper()]
    if group is None:
        return preset
    if not preset.weights.integer_bits:
        raise ValueError(f"{name} has its own blocks. Leave the group out, or use W4A16.")
    return preset._replace(weights=replace(preset.weights, group=group or None))


def _kept_in_float(model: Any, ignore: str | Sequence[str], embeddings: bool) -> dict[str, str]:
    """The weights that no scheme takes, each with the reason."""
    layouts, products = all_weights(model), product_names(model)
    towers, routers = language_model.tower_names(model), language_model.router_names(model)
    ends = {language_model.head_layer(model), language_model.embedding_layer(model)}
    index = LayerIndex(model)
    matched = (index.matched(one) or _stacks_holding(model, one) for one in listed(ignore))
    ignored = set[Tensor]().union(*matched)
    wanted = {name for name in layouts if model.get_parameter(name) not in ignored}
    groups = {name: group for group in fused_groups(layouts) for name in group}

    def cause(name: str) -> str | None:
        layer, leaf, fused = (
            layer_of(model, name),
            model.get_parameter(name),
            groups.get(name, [name]),
        )
        if name in towers:
            return "it is in a tower"
        if name in routers:
            return "it is a router"
        if layer in ends and not embeddings:
            return "it is the embedding or the head, which are quantized only on request"
        if name not in wanted:
            return "it is ignored"
        if any(other not in wanted for other in fused):
            return "a server fuses it with a layer that is ignored"
        if layer in ends or (name in products and layouts[name].stack_axis):
            return None
        if name not in products or leaf.ndim != 2:
            return "it is not the weight of a linear layer"
        sizes = [layouts[other].features(model.get_parameter(other).shape) for other in fused]
        outputs, inputs = sum(size[0] for size in sizes), sizes[0][1]
        return "it is a narrow gate" if _NARROW * outputs <= inputs or inputs < _NARROW else None

    notes = {name: f"in float: {found}" for name in layouts if (found := cause(name))}
    taken = {model.get_parameter(name) for name in layouts if name not in notes}
    if problem := index.misspelling(listed(ignore), taken, "compressed"):
        raise ValueError(f"in ignore, {problem}")
    return notes


def _stacks_holding(model: Any, entry: str) -> set[Tensor]:
    """The stacks of experts that are published with a layer of this name, such as `experts.3.w1`."""
    names, match = PublishedNames(model), compiled_pattern(entry).match
    return {
        model.get_parameter(name)
        for name, layout in all_weights(model).items()
        for piece in (names.pieces(name, layout) if layout.stack_axis else ())
        if match(piece.layer) or match(piece.layer.rpartition(".")[0])
    }


def _fitted(
    model: Any, sizes: dict[str, tuple[int, int]], layouts: Weights, preset: Preset, is_given: bool
) -> tuple[dict[str, Preset], dict[str, str]]:
    """What each weight takes, and a note wherever that is not `preset`."""
    experts = [name for name in sizes if layouts[name].stack_axis]
    others = [name for name in sizes if name not in experts]
    conv1d = [name for name in others if layouts[name].transposed]
    tables = [name for name in others if isinstance(layer_of(model, name), nn.Embedding)]
    paths = {name.rpartition(".")[0] for name in others}
    is_packed = preset.weights.bits < 8 or (preset.weights.integer_bits and not preset.inputs)
    if not (preset.weights.integer_bits and preset.inputs is None):
        paths -= {name.rpartition(".")[0] for name in tables}
    # Each unit has one format. Where transformers decodes layers as it reads them, all are one unit.
    is_whole = conv1d or (is_packed and not loaders.loads_without_weights(model, paths))
    fused = fused_groups(others)
    units: list[Sequence[str]] = [*fused, *([n] for n in others if not any(n in g for g in fused))]
    chosen, notes = {}, {}

    def assign(unit: Sequence[str], own: Preset | None, cause: str | None) -> None:
        chosen.update(dict.fromkeys(unit, own) if own else {})
        if cause:
            notes.update(dict.fromkeys(unit, f"{own.weights.name if own else 'in float'}: {cause}"))

    if experts:
        own, cause = _for_experts(preset)
        sized, change = _for_sizes(own, [sizes[name] for name in experts], is_given)
        assign(experts, sized, change or cause)
    if not is_whole:
        for unit in units:
            own, cause = _for_table(preset) if unit[0] in tables else (preset, None)
            sized, change = _for_sizes(own, [sizes[name] for name in unit], is_given)
            assign(unit, sized, change or cause)
        return chosen, notes

    own, cause = _for_conv1d(preset) if conv1d else (preset, None)
    alone = "transformers reads this model in one format, which {}"
    if conv1d or _for_table(own)[1]:
        unfit = [name for name in others if (name not in conv1d if conv1d else name in tables)]
        assign(unfit, None, alone.format("this kind of layer cannot have"))
    left = [name for name in others if name not in notes]
    fits = {name: _for_sizes(own, [sizes[name]], is_given) for name in left}
    even = [name for name in left if fits[name][1] is None] or [n for n in left if fits[n][0]]
    assign(
        [name for name in left if name not in even], None, alone.format("does not fit its width")
    )
    if even:
        sized, change = _for_sizes(own, [sizes[name] for name in even], is_given, fused=False)
        assign(even, sized, change or cause)
    return chosen, notes


def _for_experts(preset: Preset) -> tuple[Preset, str | None]:
    weights = preset.weights
    if is_fp8(weights) and weights.group:
        return _FP8_DYNAMIC, "transformers reads FP8 experts only by output"
    if weights.integer_bits and (preset.inputs or not weights.symmetric):
        grouped = replace(
            weights, symmetric=True, group=weights.group or (128 if preset.inputs else None)
        )
        return Preset(
            grouped
        ), "transformers reads experts only as symmetric integers, with float inputs"
    return preset, None


def _for_table(preset: Preset) -> tuple[Preset, str | None]:
    weights = preset.weights
    if weights.integer_bits and weights.symmetric and preset.inputs is None:
        return preset, None
    return Preset(_INT8), "an embedding takes only symmetric integers, and has no inputs to round"


def _for_conv1d(preset: Preset) -> tuple[Preset, str | None]:
    weights = preset.weights
    if weights in (NVFP4, MXFP4):
        weights = formats.integer(4, group=32)
    own = Preset(_FP8 if is_fp8(weights) else replace(weights, symmetric=True))
    cause = "transformers reads a Conv1D only as symmetric integers or FP8, with float inputs"
    return own, None if own == preset else cause


def _for_sizes(
    preset: Preset, sizes: Sequence[tuple[int, int]], is_given: bool, fused: bool = True
) -> tuple[Preset | None, str | None]:
    """`preset` for layers of these outputs and inputs, or what they take in its place and why."""
    weights = preset.weights

    def divides(size: int | None) -> bool:
        return not any(inputs % (size or 1) for _, inputs in sizes)

    if is_fp8(weights):
        is_ragged = fused and any(outputs % (weights.outputs or 1) for outputs, _ in sizes[:-1])
        if is_ragged or not divides(weights.group):
            return _FP8_DYNAMIC, "it does not fill whole blocks"
        return preset, None
    groups = [weights.group]
    if weights.integer_bits and weights.group:
        smaller = [size for size in loaders.FAST_GROUPS if size < weights.group]
        groups += smaller
    # The codes of an output must fill whole words, at the widths that have a fast kernel.
    fills_words = weights.bits not in (4, 8) or divides(32 // weights.bits)
    for size in groups:
        if divides(size) and (size or preset.inputs or fills_words):
            cause = f"groups of {weights.group} do not divide its inputs"
            own = preset._replace(weights=replace(weights, group=size))
            return own, cause if is_given and size != weights.group else None
    cause = "no group that a fast kernel takes divides its inputs"
    return (Preset(_INT8) if divides(4) else None), cause


def _quantizers(where: Weights, chosen: dict[str, Preset]) -> Transform:
    def by_format(names: Sequence[str], part: str) -> Any:
        found: dict[Format, list[str]] = collections.defaultdict(list)
        for name in names:
            found[getattr(chosen[name], part)].append(name)
        mapping = {Weights({n: where[n] for n in own}): format for format, own in found.items()}
        return mapping if len(found) > 1 else next(iter(found))

    links = [quantize(where, by_format(list(where), "weights"))]
    if rounded := [name for name in where if chosen[name].inputs]:
        dynamic = next((chosen[name].dynamic for name in rounded if chosen[name].dynamic), None)
        inputs = Weights({name: where[name] for name in rounded})
        links.append(quantize_activations(inputs, by_format(rounded, "inputs"), dynamic=dynamic))
    return chain(*links)
