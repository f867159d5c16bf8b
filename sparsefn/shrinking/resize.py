"""Updating sizes such as `in_features`, in modules and configs, to match smaller tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from sparsefn.models import huggingface
from sparsefn.pruning.channels import Coupled
from sparsefn.shrinking import norms
from sparsefn.shrinking.configs import guess_config, is_by_head
from sparsefn.shrinking.narrow_attention import resize_attention
from sparsefn.torch_compat.modules import Convolution, RunningNorm, replace_modules

_WIDTHS = frozenset(
    """all_head_size split_size inner_dim embed_dim attn_dim dim hidden_features
    intermediate_size""".split()
)
_EXPERT_WIDTHS = frozenset({"intermediate_size", "intermediate_dim", "expert_dim"})
_STREAM_WIDTHS = frozenset(
    "hidden_size hidden_dim d_model embed_dim input_size num_features dim".split()
)


def resize(model: nn.Module, narrow: nn.Module, kept: Mapping[Coupled, Tensor]) -> None:
    """Updates the sizes in `narrow`, a copy of `model` that already holds the smaller tensors."""
    for group, flags in kept.items():
        for path, key in _stream_sizes(model, group) if group.residual else _sizes(model, group):
            size = getattr(model.get_submodule(path), key)
            setattr(narrow.get_submodule(path), key, size * int(flags.sum()) // group.number)
    resize_attention(model, narrow)
    narrower: dict[nn.Module, nn.Module] = {}
    for old, new in zip(model.modules(), narrow.modules(), strict=True):
        if (removed := _removed_gains(old, new)) and (norm := norms.norm_of(old)):
            narrower[new] = norms.narrower(new, norm, removed)
        else:
            _resize_layer(old, new)
    replace_modules(narrow, narrower)
    if huggingface.is_pretrained_model(narrow):
        guess_config(model, narrow, kept)


def _removed_gains(old: nn.Module, new: nn.Module) -> int:
    gains = [dict(module.named_parameters(recurse=False)).get("weight") for module in (old, new)]
    lengths = [len(gain) for gain in gains if gain is not None and gain.ndim == 1]
    return lengths[0] - lengths[1] if lengths else 0


def _sizes(model: nn.Module, group: Coupled) -> Iterator[tuple[str, str]]:
    """The modules and attributes that count a group's channels or heads."""
    layers = [cut for cut in group.cuts if cut.role in ("writes", "reads")]
    sizes, by_head = {int((cut.units >= 0).sum()) for cut in layers}, is_by_head(group)
    for path in _parent_modules([cut.leaf for cut in layers]):
        for key, value in _counts(model.get_submodule(path)).items():
            is_heads = huggingface.HEAD_COUNT.fullmatch(key) and value % group.number == 0
            if (by_head and is_heads) or (key in _WIDTHS and value in sizes):
                yield path, key


def _stream_sizes(model: nn.Module, group: Coupled) -> Iterator[tuple[str, str]]:
    """The same for a residual stream. In an attention, an equal number may be that of its heads."""
    names = [cut.leaf.split(".") for cut in group.cuts]
    for path in {".".join(name[:at]) for name in names for at in range(len(name))}:
        counts = _counts(model.get_submodule(path))
        attends = any(map(huggingface.HEAD_COUNT.fullmatch, counts))
        for key in counts.keys() & (_STREAM_WIDTHS - _WIDTHS if attends else _STREAM_WIDTHS):
            if counts[key] == group.number:
                yield path, key


def _counts(module: nn.Module) -> dict[str, int]:
    return {key: value for key, value in vars(module).items() if type(value) is int}


def _parent_modules(leaves: list[str]) -> set[str]:
    """The modules that hold these layers, and the innermost one that holds them all."""
    paths = [leaf.split(".")[:-2] for leaf in leaves]
    shared = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False))
    return {".".join(path) for path in (*paths, [keys[0] for keys in shared])}


def _resize_layer(old: Any, new: Any) -> None:
    if isinstance(new, nn.Linear):
        new.out_features, new.in_features = new.weight.shape
    elif huggingface.is_conv1d(new):
        new.nx, new.nf = new.weight.shape
    elif isinstance(new, Convolution):
        if 1 < old.groups == old.in_channels and new.weight.shape[1] == 1 == old.weight.shape[1]:
            new.groups = old.groups * len(new.weight) // len(old.weight)
        sizes = len(new.weight), new.weight.shape[1] * new.groups
        new.out_channels, new.in_channels = sizes[::-1] if new.transposed else sizes
    elif isinstance(new, RunningNorm):
        vectors = [x for x in (new.weight, new.running_mean) if x is not None]
        new.num_features = len(vectors[0]) if vectors else new.num_features
    elif isinstance(new, nn.GroupNorm) and new.weight is not None:
        new.num_groups = old.num_groups * len(new.weight) // len(old.weight)
        new.num_channels = len(new.weight)
    elif isinstance(new, nn.RNNBase | nn.RNNCellBase):
        _resize_recurrent(old, new)
    elif isinstance(new, nn.PReLU):
        new.num_parameters = len(new.weight)
    elif isinstance(new, nn.Embedding):
        new.embedding_dim = new.weight.shape[1]
    elif isinstance(stack := getattr(new, "down_proj", None), Tensor) and (
        layout := huggingface.experts_layout(new, stack)
    ):
        for key in _EXPERT_WIDTHS.intersection(vars(new)):
            setattr(new, key, layout.features(stack.shape)[1])


def _resize_recurrent(old: Any, new: Any) -> None:
    first = "weight_ih_l0" if isinstance(new, nn.RNNBase) else "weight_ih"
    rows, new.input_size = getattr(new, first).shape
    new.hidden_size = old.hidden_size * rows // len(getattr(old, first))
    if getattr(old, "proj_size", 0):
        new.proj_size = len(new.weight_hr_l0)
