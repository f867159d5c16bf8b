"""Finding where a model's leaves lie in a file of any architecture, by comparing values.

Names only say where to look first. So a file of another model, or one whose converter did something
that a `Placement` cannot say, is refused and never misread.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base.progress import progress
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import Compressed
from sparsefn.storage.gguf.container import Header, package
from sparsefn.storage.gguf.floats import decoded
from sparsefn.storage.gguf.placement import (
    CHANGES,
    Placement,
    block_of,
    grouped_qkv,
    is_derived,
    rotary_pairs,
)

_SAMPLED_ROWS = 48
# Rounding to b bits loses about 2 / 2^b of a tensor's norm, and a wrong order of rows 1.4 of it.
_FLOAT_ERROR, _ROUNDING_ERROR, _MOST_ERROR = 0.01, 6, 0.75


def matched(
    header: Header,
    weights: Mapping[str, Tensor | Compressed],
    names: Iterable[str],
    optional: Container[str],
) -> list[Placement]:
    """The placement of each of `names`, among the `weights` that the file was made from.

    Raises:
        ValueError: if one of them that is not `optional` is not there, or if the file has others.
    """
    search = _Search(header)
    # A weight goes before its bias, and one whose name is known before those that must take the rest.
    names = sorted(names, key=lambda name: (name.endswith("bias"), not search.named(name)))
    for name in progress(names, f"Matching {header.path.name}"):
        if not search.place(name, weights[name]) and name not in optional:
            raise ValueError(
                f"{header.path} has no tensor with the values of {name!r}, in any arrangement that "
                "sparsefn knows. It must be a GGUF of this very model, and the model must still "
                "have its original weights."
            )
    for one in list(search.found.values()):  # a tied head may be there a second time
        if one.role == "token_embd" and "output.weight" in search.free:
            search.place(one.leaf, weights[one.leaf], "output.weight")
    if search.free:
        raise ValueError(
            f"{header.path} has {format_names(search.free)}, which the model lacks. It must be a "
            "GGUF of this very model."
        )
    order = {name: at for at, name in enumerate(header.tensors)}
    return sorted(search.found.values(), key=lambda one: order[one.tensors[0]])


class _Search:
    """`found` has the placements by their first tensor, and `free` the tensors that have none yet."""

    def __init__(self, header: Header) -> None:
        self.header = header
        self.found: dict[str, Placement] = {}
        self.by_leaf: dict[str, Placement] = {}
        self.free = {name: block_of(name) for name in header.tensors if not is_derived(name)}
        self.sample = functools.lru_cache(64)(self._sample)
        counts = (f"{header.architecture}.attention.head_count{kv}" for kv in ("", "_kv"))
        values = (header.metadata.get(key, 1) for key in counts)
        by_layer = (n for x in values for n in (x if isinstance(x, list) else [x]))
        self.heads = {1, *(n for n in by_layer if type(n) is int and n > 0)}
        known = {name: one for one, name in package().MODEL_ARCH_NAMES.items()}
        blocks = min(max(filter(None, self.free.values()), default=0) + 1, len(self.free))
        one = known.get(header.architecture)
        self.names = package().get_tensor_name_map(one, blocks) if one else None

    def named(self, leaf: str) -> str | None:
        """What llama.cpp's converter would call the leaf, if the file has that."""
        for name in (leaf, leaf.replace("language_model.", "")) if self.names else ():
            found = self.names.get_name(name, (".weight", ".bias"))  # type: ignore[union-attr]
            for one in (found, f"{found}.weight"):
                if one in self.header.tensors:
                    return str(one)
        return None

    def place(self, name: str, leaf: Tensor | Compressed, first: str | None = None) -> bool:
        weight = (leaf.dense() if isinstance(leaf, Compressed) else leaf).detach().cpu()
        first, block = first or self.named(name), block_of(name)
        nearby = [one for one, at in self.free.items() if at == block]
        for candidates in ([first] if first in self.free else [], nearby):
            fits = (self._fit(one, weight, candidates) for one in self._arrangements(name, weight))
            if (one := next(filter(None, fits), None)) is not None:
                self.found[one.tensors[0]] = one
                self.by_leaf.setdefault(name, one)
                for tensor in one.tensors:
                    del self.free[tensor]
                return True
        return False

    def _arrangements(self, name: str, weight: Tensor) -> Iterator[Placement]:
        layer = self.by_leaf.get(re.sub(r"\.bias$", ".weight", name).removesuffix("_bias"))
        if name.endswith("bias") and layer is not None:  # its values may all be alike
            biases = [one.removesuffix(".weight") + ".bias" for one in layer.tensors]
            yield Placement(name, biases, swap=layer.swap)
            return
        shapes = [None, tuple(weight.shape)] if 1 in weight.shape else [None]
        for change, shape, transposed in itertools.product(CHANGES, shapes, (False, True)):
            sizes = weight.squeeze().shape if shape else weight.shape
            if len(sizes) > transposed:
                one = Placement(name, [], transposed, None, change, shape)
                rows = sizes[-1] if transposed else sizes[one.row_axis(sizes)]
                yield from (replace(one, swap=swap) for swap in self._swaps(rows))

    def _swaps(self, rows: int) -> list[Sequence[int] | None]:
        swaps = [(1, rows // 2, 2)]  # gate and up in turn
        for heads in sorted(self.heads):
            swaps += [rotary_pairs(rows, heads), grouped_qkv(heads)]
        return [None, *(one for one in swaps if 0 not in one and rows % math.prod(one) == 0)]

    def _fit(self, one: Placement, weight: Tensor, candidates: Sequence[str]) -> Placement | None:
        """`one` with the tensors that hold its rows in turn, if there are such."""
        rows = replace(one, change="none").oriented(weight)
        axis = one.row_axis(rows.shape)
        left = one.reordered(torch.arange(rows.shape[axis]))
        tensors: list[str] = []
        while len(left):
            among = one.tensors[len(tensors) :][:1] if one.tensors else candidates
            holders = [n for n in among if n not in tensors and self._holds(n, one, rows, left)]
            if len(holders) != 1:
                return None
            tensors += holders
            left = left[self.header.tensors[holders[0]].shape[axis] :]
        return replace(one, tensors=tensors)

    def _holds(self, name: str, one: Placement, rows: Tensor, numbers: Tensor) -> bool:
        """Whether the tensor `name` has the first of the `rows` that `numbers` lists."""
        if name not in self.free or len((entry := self.header.tensors[name]).shape) != rows.ndim:
            return False
        axis = one.row_axis(rows.shape)
        shape = (*rows.shape[:axis], min(len(numbers), entry.shape[axis]), *rows.shape[axis + 1 :])
        if entry.shape != shape:
            return False
        chosen, theirs = self.sample(name, axis)
        ours = CHANGES[one.change][0](rows.index_select(axis, numbers[chosen]).float())
        bits = 8 * entry.nbytes / math.prod(entry.shape)
        allowed = min(_MOST_ERROR, _FLOAT_ERROR + _ROUNDING_ERROR / 2**bits)
        return bool((ours - theirs).norm() <= allowed * theirs.norm())

    def _sample(self, name: str, axis: int) -> tuple[Tensor, Tensor]:
        """The numbers of some rows of a tensor, and their values."""
        entry = self.header.tensors[name]
        if axis == len(entry.shape) - 1:
            return torch.arange(entry.shape[axis]), decoded(entry.read(), entry.type)
        generator = torch.Generator().manual_seed(0)
        chosen = torch.randperm(entry.shape[-2], generator=generator)[:_SAMPLED_ROWS]
        return chosen, decoded(entry.read()[..., chosen, :], entry.type)
