"""Finding the weights of a model's layers, and how each is laid out."""

from __future__ import annotations

from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.selectors import Selector, Weights, is_matrix, select
from sparsefn.base.validation import format_names
from sparsefn.models import huggingface

_PLAIN = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_NORMS = (nn.LayerNorm, nn.RMSNorm)


def weights(
    model: nn.Module, include: Selector | None = None, exclude: Selector | None = None
) -> Weights:
    """Selects the weights of a model's linear, convolution and attention layers.

    Args:
        model: the module whose layers are searched.
        include: take only the weights that match. Embeddings, weights tied to them, a language
            model's output head and matrices of unknown layers come only this way.
        exclude: leave out the weights that match. A tied weight answers to any of its names.

    Returns:
        A selector for `sf.prune`, `sf.quantize` and others. It maps each weight's name to its
        `sf.Layout`, which says which axes are the layer's outputs and inputs.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(8, 2))
    >>> list(sf.weights(model, exclude="1.*"))
    ['0.weight']
    """
    aliases: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    layouts, on_request = _known_layouts(model)

    def matched(where: Selector, matrices: bool) -> set[Tensor]:
        return {aliases[name] for name in select(where, aliases, matrices=matrices)}

    excluded = matched(exclude, matrices=False) if exclude else set()
    left = {n: p for n, p in model.named_parameters() if is_matrix(p) and p not in excluded}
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
    tables = embedding_names(model)
    return Weights(
        {name: layouts.get(leaf, Layout(lookup=name in tables)) for name, leaf in chosen.items()}
    )


def embedding_names(model: nn.Module) -> set[str]:
    """The weights whose rows are looked up, also where a head is tied to them."""
    tables = {module.weight for module in model.modules() if isinstance(module, _EMBEDDINGS)}
    return {name for name, leaf in model.named_parameters() if leaf in tables}


def product_names(model: nn.Module) -> set[str]:
    """The weights that a known kind of layer multiplies by."""
    layouts, _ = _known_layouts(model)
    return {name for name, leaf in model.named_parameters() if leaf in layouts and is_matrix(leaf)}


def _known_layouts(model: nn.Module) -> tuple[dict[Tensor, Layout], set[Tensor]]:
    """The layouts of known weights, and the parameters that are left alone by default."""
    layouts: dict[Tensor, Layout] = {}
    on_request: set[Tensor] = set()
    for path, module in model.named_modules():
        if isinstance(module, _EMBEDDINGS + _NORMS):
            on_request.update(module.parameters(recurse=False))
        on_request.update(huggingface.head_parameters(path, module))
        for name, leaf in module.named_parameters(recurse=False):
            if "bias" in name:
                on_request.add(leaf)
            elif layout := _layout(module, name, leaf):
                layouts[leaf] = layout
    return layouts, on_request


def _layout(module: nn.Module, name: str, leaf: Tensor) -> Layout | None:
    if isinstance(module, nn.MultiheadAttention):
        return Layout()
    if experts := huggingface.experts_layout(module, leaf):
        return experts
    if name != "weight":
        return None
    if isinstance(module, _PLAIN):
        return Layout()
    if isinstance(module, _TRANSPOSED):
        return Layout(transposed=True, stack=module.groups)
    return Layout(transposed=True) if huggingface.is_conv1d(module) else None
