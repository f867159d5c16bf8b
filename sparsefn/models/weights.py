"""Finding the weights of a model's layers, and how each is laid out."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Selector, Weights, is_matrix, select
from sparsefn.base.trees import child_name
from sparsefn.base.validation import format_names
from sparsefn.models import huggingface, peft
from sparsefn.models.parametrized import only_rescales, parametrized_weights, weight_name
from sparsefn.models.recurrent import RECURRENT_WEIGHT
from sparsefn.torch_compat.modules import cached_weights
from sparsefn.torch_compat.parametrizations import parametrizations_of

_PLAIN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_NORMS = (nn.LayerNorm, nn.RMSNorm)


def weights(
    model: nn.Module, include: Selector | None = None, exclude: Selector | None = None
) -> Weights:
    """Selects the weights of a model's linear, convolution, attention and recurrent layers.

    Where a layer computes its weight, as under weight norm, spectral norm or `torch.nn.utils.prune`,
    the parameter that it rescales or masks is selected. It answers to the weight's name too.

    Args:
        model: the module whose layers are searched.
        include: take only the weights that match. Embeddings, weights tied to them, a language
            model's output head, PEFT's adapters and the matrices of other layers, such as
            `nn.Bilinear`, come only this way.
        exclude: leave out the weights that match. A tied weight answers to any of its names.

    Returns:
        A selector for `sf.prune`, `sf.quantize` and others. It maps each weight's name to its
        `sf.Layout`, which says which axes are the layer's outputs and inputs.

    Raises:
        ValueError: if a selected layer's parametrization cannot keep zeros or levels.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> list(sf.weights(model, exclude="1.*"))
    ['0.weight']
    """
    aliases = {name: slot.leaf for slot in weight_slots(model) for name in slot.names}
    aliases |= dict(model.named_parameters(remove_duplicate=False))
    layouts, on_request = _known_layouts(model)

    def matched(where: Selector, matrices: bool) -> set[Tensor]:
        return {aliases[name] for name in select(where, aliases, matrices=matrices)}

    excluded = matched(exclude, matrices=False) if exclude else set()
    everything = all_weights(model)
    left = {name: aliases[name] for name in everything if aliases[name] not in excluded}
    if include is None:
        left = {name: leaf for name, leaf in left.items() if leaf not in on_request}
        chosen = {name: leaf for name, leaf in left.items() if leaf in layouts}
        unknown = {name: leaf for name, leaf in left.items() if leaf not in layouts}
        if sum(map(Tensor.numel, unknown.values())) > sum(map(Tensor.numel, chosen.values())):
            kinds = {type(model.get_submodule(n.rpartition(".")[0])).__name__ for n in unknown}
            raise ValueError(
                f"most weights are in layers that sf.weights does not know "
                f"({format_names(sorted(kinds))}): {format_names(unknown)}. Name them in include= if they "
                "are laid out as [out, in, ...], or in exclude= to leave them as they are."
            )
    else:
        included = matched(include, matrices=True)
        chosen = {name: leaf for name, leaf in left.items() if leaf in included}
    if not chosen:
        raise ValueError(
            f"no weights of {type(model).__name__} are selected. Embeddings and output heads need "
            "include=; check too that exclude= does not cover everything."
        )
    require_compressible(model, chosen)
    # Earlier releases left recurrent layers out by default, and their states must resume.
    optional = recurrent_names(model) & chosen.keys() if include is None else set()
    return Weights({name: everything[name] for name in chosen}, sorted(optional))


class WeightSlot(NamedTuple):
    """The parameter that is, or stands for, the attribute `key` of `layer`, and the names it answers to."""

    layer: nn.Module
    key: str
    leaf: Tensor
    names: list[str]


def weight_slots(model: nn.Module) -> list[WeightSlot]:
    """Each parameter at each place that holds it. Of a parametrization's, only the source is listed."""
    slots = []
    inner: tuple[str, ...] = ()  # the modules that make up parametrizations
    for path, layer in model.named_modules(remove_duplicate=False):
        own = {key: key for key, _ in layer.named_parameters(recurse=False, remove_duplicate=False)}
        for found in parametrizations_of(layer):
            own = {key: name for key, name in own.items() if key not in found.sources}
            own[found.key] = found.sources[-1]
            inner += (child_name(path, f"parametrizations.{found.key}."),)
        for key, name in own.items() if not f"{path}.".startswith(inner) else ():
            leaf, plain = operator.attrgetter(name)(layer), child_name(path, key)
            if nn.parameter.is_lazy(leaf):
                raise ValueError(
                    f"{plain!r} is lazy, and has no shape yet. Run the model once first."
                )
            names = [child_name(path, name), plain, peft.unwrapped_name(plain)]
            slots.append(WeightSlot(layer, key, leaf, names))
    return slots


def all_weights(model: nn.Module) -> Weights:
    """The layout of every matrix in `model`, whether or not it can be compressed."""
    layouts, tables = _known_layouts(model)[0], embedding_names(model)
    matrices = {slot.leaf for slot in weight_slots(model) if is_matrix(slot.leaf)}
    return Weights(
        {
            name: layouts.get(leaf, Layout(lookup=name in tables))
            for name, leaf in model.named_parameters()
            if leaf in matrices
        }
    )


def require_compressible(model: nn.Module, names: Iterable[str]) -> None:
    """Raises if a layer would turn the zeros and levels of one of these leaves into other values."""
    parametrized = parametrized_weights(model)
    # A direction has a slot of its own only if something computes it, or its `g`, in turn.
    stacked = {
        slot.names[0]: slot.names[1]
        for slot in weight_slots(model)
        if slot.key == "weight_v" and "weight" in cached_weights(slot.layer)
    }
    for name in names:
        if name in stacked:
            raise ValueError(
                f"{stacked[name]!r} is under both weight norm and torch.nn.utils.prune. Call "
                "torch.nn.utils.prune.remove on that layer first, which keeps its zeros, or leave it "
                f"out with exclude={stacked[name]!r}."
            )
        if name in parametrized and not only_rescales(found := parametrized[name]):
            weight = weight_name(name, found)
            raise ValueError(
                f"{weight!r} is computed by {found.kind}, which keeps neither zeros nor levels. Call "
                f"torch.nn.utils.parametrize.remove_parametrizations(layer, {found.key!r}) first, or "
                f"leave it out with exclude={weight!r}."
            )


def embedding_names(model: nn.Module) -> set[str]:
    """The weights whose rows are looked up, also where a head is tied to them."""
    tables = {
        s.leaf
        for s in weight_slots(model)
        if isinstance(s.layer, _EMBEDDINGS) and s.key == "weight"
    }
    return {name for name, leaf in model.named_parameters() if leaf in tables}


def recurrent_names(model: nn.Module) -> set[str]:
    """The parameters of recurrent layers."""
    own = {slot.leaf for slot in weight_slots(model) if isinstance(slot.layer, _RECURRENT)}
    return {name for name, leaf in model.named_parameters() if leaf in own}


def product_names(model: nn.Module) -> set[str]:
    """The weights that a known kind of layer multiplies by."""
    layouts, _ = _known_layouts(model)
    return {name for name, leaf in model.named_parameters() if leaf in layouts and is_matrix(leaf)}


def _known_layouts(model: nn.Module) -> tuple[dict[Tensor, Layout], set[Tensor]]:
    """The layouts of known weights, and the parameters that are left alone by default."""
    layouts: dict[Tensor, Layout] = {}
    on_request = peft.adapter_parameters(model)
    for path, module in model.named_modules():
        on_request.update(huggingface.head_parameters(path, module))
    for layer, key, leaf, names in weight_slots(model):
        is_head = names[-1].split(".")[-2:-1] == ["lm_head"]
        if is_head or "bias" in key or isinstance(layer, _EMBEDDINGS + _NORMS):
            on_request.add(leaf)
        if "bias" not in key and (layout := _layout(layer, key, leaf)):
            layouts[leaf] = layout
    return layouts, on_request


def _layout(module: nn.Module, name: str, leaf: Tensor) -> Layout | None:
    if isinstance(module, nn.MultiheadAttention):
        return Layout()
    if isinstance(module, _RECURRENT) and RECURRENT_WEIGHT.fullmatch(name):
        return Layout()
    if experts := huggingface.experts_layout(module, leaf):
        return experts
    if name not in ("weight", "weight_v"):
        return None
    if isinstance(module, _PLAIN):
        return Layout()
    if isinstance(module, _TRANSPOSED):
        return Layout(transposed=True, stack=module.groups)
    return Layout(transposed=True) if huggingface.is_conv1d(module) else None
