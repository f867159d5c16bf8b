"""Bringing the sizes that modules and configs have written down into line with smaller tensors."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.pruning.channels import Coupled

_HEADS = re.compile(r"(?!.*(dim|size|group|per))(.*heads?|nh|h)")
_WIDTHS = frozenset(
    """all_head_size split_size inner_dim embed_dim attn_dim dim hidden_features
    intermediate_size""".split()
)
_CONFIG_WIDTHS = frozenset(
    """intermediate_size n_inner hidden_dim d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_sizes
    embedding_size ffn_hidden_size""".split()
)


class PaddedNorm(nn.Module):
    """A norm that still counts the removed channels, which were zero, in its statistics."""

    def __init__(self, norm: Any, removed: int) -> None:
        super().__init__()
        self.removed, self.eps = removed, norm.eps
        self.centred = isinstance(norm, nn.LayerNorm)
        self.weight, self.bias = norm.weight, getattr(norm, "bias", None)

    def forward(self, input: Tensor) -> Tensor:
        whole = F.pad(input, (0, self.removed))
        norm: Any = F.layer_norm if self.centred else F.rms_norm
        out: Tensor = (
            norm(whole, whole.shape[-1:], eps=self.eps)[..., : input.shape[-1]] * self.weight
        )
        return out if self.bias is None else out + self.bias


def resize(model: nn.Module, narrow: nn.Module, kept: Mapping[Coupled, Tensor]) -> None:
    """`narrow` is a copy of `model` that holds the smaller tensors already."""
    norms: dict[nn.Module, nn.Module] = {}
    for old, new in zip(model.modules(), narrow.modules(), strict=True):
        if type(new) in (nn.LayerNorm, nn.RMSNorm) and new.weight is not None:
            if removed := len(old.weight) - len(new.weight):  # type: ignore[arg-type]
                norms[new] = PaddedNorm(new, removed).train(new.training)
        else:
            _resize_layer(old, new)
    for parent in list(narrow.modules()):
        parent._modules.update({k: norms[c] for k, c in parent._modules.items() if c in norms})
    widths, heads = collections.defaultdict(set), set()
    for group, flags in kept.items():
        layers = [cut for cut in group.cuts if cut.role in ("writes", "reads")]
        sizes = {int((cut.units >= 0).sum()) for cut in layers}
        share, by_head = (int(flags.sum()), group.number), min(sizes) > group.number
        for path in _holders([cut.leaf for cut in layers]):
            old, new = model.get_submodule(path), narrow.get_submodule(path)
            for key, value in vars(old).items():
                if type(value) is int and (
                    (by_head and _HEADS.fullmatch(key) and value % group.number == 0)
                    or (key in _WIDTHS and value in sizes)
                ):
                    setattr(new, key, _scaled(value, share))
        if by_head:
            heads.add(share)
        for size in () if by_head else sizes:
            widths[size].add((share, layers[0].leaf))
    if hasattr(narrow, "save_pretrained"):
        _resize_config(narrow.config, widths, heads)


def _holders(leaves: list[str]) -> set[str]:
    """The modules that hold these layers, and the innermost one that holds them all."""
    paths = [leaf.split(".")[:-2] for leaf in leaves]
    shared = itertools.takewhile(lambda keys: len(set(keys)) == 1, zip(*paths, strict=False))
    return {".".join(path) for path in (*paths, [keys[0] for keys in shared])}


def _scaled(size: int, share: tuple[int, int]) -> int:
    return size * share[0] // share[1]


def _resize_layer(old: Any, new: Any) -> None:
    if isinstance(new, nn.Linear):
        new.out_features, new.in_features = new.weight.shape
    elif type(new).__name__ == "Conv1D":
        new.nx, new.nf = new.weight.shape
    elif isinstance(new, nn.modules.conv._ConvNd):
        if 1 < old.groups == old.in_channels and new.weight.shape[1] == 1 == old.weight.shape[1]:
            new.groups = old.groups * len(new.weight) // len(old.weight)
        sizes = len(new.weight), new.weight.shape[1] * new.groups
        new.out_channels, new.in_channels = sizes[::-1] if new.transposed else sizes
    elif isinstance(new, nn.modules.batchnorm._NormBase):
        vectors = [x for x in (new.weight, new.running_mean) if x is not None]
        new.num_features = len(vectors[0]) if vectors else new.num_features
    elif isinstance(new, nn.GroupNorm) and new.weight is not None:
        new.num_groups = old.num_groups * len(new.weight) // len(old.weight)
        new.num_channels = len(new.weight)
    elif isinstance(new, nn.PReLU):
        new.num_parameters = len(new.weight)


def _resize_config(
    config: Any, widths: Mapping[int, set[Any]], heads: set[tuple[int, int]]
) -> None:
    """Where every layer of a size has lost alike."""

    def scaled(key: str, size: Any) -> Any:
        side = key.partition("_")[0] if key.startswith(("encoder_", "decoder_")) else ""
        shares = {
            share
            for share, leaf in (widths.get(size, ()) if type(size) is int else ())
            if side in leaf
        }
        return _scaled(size, *shares) if len(shares) == 1 else size

    fields = dict(vars(config))
    if fields.get("n_inner", 0) is None:  # GPT-2 leaves its default unsaid
        fields["n_inner"] = 4 * config.n_embd
    sized_heads = any(fields.get(key) for key in ("head_dim", "d_kv"))
    for key, value in fields.items():
        if key in _CONFIG_WIDTHS:
            setattr(
                config,
                key,
                [scaled(key, x) for x in value]
                if isinstance(value, list | tuple)
                else scaled(key, value),
            )
        elif sized_heads and len(heads) == 1 and type(value) is int and _HEADS.fullmatch(key):
            setattr(config, key, _scaled(value, *heads))
