"""Updating sizes such as `in_features`, in modules and configs, to match smaller tensors."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sparsefn.base import random
from sparsefn.models import huggingface
from sparsefn.pruning.channels import Coupled
from sparsefn.torch_compat.modules import Convolution, RunningNorm, replace_modules

_WIDTHS = frozenset(
    """all_head_size split_size inner_dim embed_dim attn_dim dim hidden_features
    intermediate_size""".split()
)


class PaddedNorm(nn.Module):
    """A norm that still counts the removed channels, which were zero, in its statistics."""

    def __init__(self, norm: Any, removed: int, axis: int = -1) -> None:
        super().__init__()
        self.removed, self.eps, self.axis = removed, norm.eps, axis
        self.centred = isinstance(norm, nn.LayerNorm)
        self.weight, self.bias = norm.weight, getattr(norm, "bias", None)

    def forward(self, input: Tensor) -> Tensor:
        whole = F.pad(input.movedim(self.axis, -1), (0, self.removed))
        norm: Any = F.layer_norm if self.centred else F.rms_norm
        out: Tensor = norm(whole, whole.shape[-1:], eps=self.eps)[..., : len(self.weight)]
        out = out * self.weight if self.bias is None else out * self.weight + self.bias
        return torch.movedim(out, -1, self.axis)


def resize(model: nn.Module, narrow: nn.Module, kept: Mapping[Coupled, Tensor]) -> None:
    """Updates the sizes in `narrow`, a copy of `model` that already holds the smaller tensors."""
    norms: dict[nn.Module, nn.Module] = {}
    for old, new in zip(model.modules(), narrow.modules(), strict=True):
        if isinstance(new, nn.LayerNorm | nn.RMSNorm) and new.weight is not None:
            removed = len(old.weight) - len(new.weight)  # type: ignore[arg-type]
            if removed and (axis := _normed_axis(old)) is not None:
                norms[new] = PaddedNorm(new, removed, axis).train(new.training)
        else:
            _resize_layer(old, new)
    replace_modules(narrow, norms)
    widths, heads = collections.defaultdict(set), set()
    for group, flags in kept.items():
        layers = [cut for cut in group.cuts if cut.role in ("writes", "reads")]
        sizes = {int((cut.units >= 0).sum()) for cut in layers}
        share, by_head = (int(flags.sum()), group.number), min(sizes) > group.number
        for path in _parent_modules([cut.leaf for cut in layers]):
            old, new = model.get_submodule(path), narrow.get_submodule(path)
            for key, value in vars(old).items():
                if type(value) is int and (
                    (
                        by_head
                        and huggingface.HEAD_COUNT.fullmatch(key)
                        and value % group.number == 0
                    )
                    or (key in _WIDTHS and value in sizes)
                ):
                    setattr(new, key, value * share[0] // share[1])
        if by_head:
            heads.add(share)
        for size in () if by_head else sizes:
            widths[size].add((share, layers[0].leaf))
    if huggingface.is_pretrained_model(narrow):
        huggingface.resize_config(narrow.config, widths, heads)


def _normed_axis(norm: Any) -> int | None:
    """The axis along which a norm works, or None for a subclass that computes something else."""
    if type(norm) in (nn.LayerNorm, nn.RMSNorm):
        return -1
    width = len(norm.weight)
    for axis, shape in ((-1, (1, 2, 3, width)), (1, (1, width, 2, 3)), (1, (1, width, 2))):
        x = random.normal(norm.weight.new_empty(shape), 0).to(norm.weight.dtype)
        with contextlib.suppress(RuntimeError, ValueError), torch.no_grad():
            tolerance = max(1e-4, 16 * torch.finfo(x.dtype).eps)
            if norm.forward(x).allclose(PaddedNorm(norm, 0, axis)(x), tolerance, tolerance):
                return axis
    return None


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


def _resize_recurrent(old: Any, new: Any) -> None:
    first = "weight_ih_l0" if isinstance(new, nn.RNNBase) else "weight_ih"
    rows, new.input_size = getattr(new, first).shape
    new.hidden_size = old.hidden_size * rows // len(getattr(old, first))
    if getattr(old, "proj_size", 0):
        new.proj_size = len(new.weight_hr_l0)
