"""A tree as a JSON outline and flat tensors. docs/file-format.md specifies both."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.sharding import is_sharded
from sparsefn.base.trees import Leaves, Tree, child_name, open_node
from sparsefn.formats import entries
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.format import Format, Grid
from sparsefn.formats.packing import lists_zeros, pack

DEEPEST = 64


def encode(tree: Tree) -> tuple[Any, Leaves]:
    """The outline of `tree`, and the tensors that it refers to."""
    encoder = _Encoder()
    return encoder.node(tree, "", 0), encoder.stored


class _Encoder:
    def __init__(self) -> None:
        self.stored: Leaves = {}
        self.ordinals: dict[object, int] = {}
        self.memory: set[int] = set()

    def node(self, tree: Tree, name: str, depth: int) -> Any:
        if depth > DEEPEST:
            raise ValueError(f"the tree nests deeper than {DEEPEST} levels at {name[:60]!r}...")
        if isinstance(tree, (Tensor, Compressed)):
            return self.leaf(tree, name)
        opened = open_node(tree)
        if opened is None:
            return {"value": _plain(tree, f"the leaf {name!r}")}
        pairs = [
            [_plain(key, f"a key of {name!r}"), self.node(child, child_name(name, key), depth + 1)]
            for key, child in opened[0]
        ]
        if type(tree) in (list, tuple):
            return {type(tree).__name__: [child for _, child in pairs]}
        return {"dict": pairs}

    def leaf(self, leaf: Tensor | Compressed, name: str) -> Any:
        if isinstance(leaf, Tensor) and (leaf.is_meta or leaf.layout != torch.strided):
            raise ValueError(f"{name!r} is a meta or sparse tensor. Save an ordinary one.")
        if is_sharded(leaf):
            raise ValueError(f"{name!r} is a DTensor. Use sf.distributed.save, or finalize first.")
        identity = _identity(leaf)
        if identity in self.ordinals:
            return {"same": self.ordinals[identity]}
        self.ordinals[identity] = len(self.ordinals)
        if isinstance(leaf, Compressed):
            return {"compressed": self.compressed(leaf, name)}
        if leaf.dtype == torch.bool:
            return {"bits": self.store(name, pack(leaf.cpu(), 1)), "shape": list(leaf.shape)}
        if leaf.is_complex():
            return {"complex": self.store(name, torch.view_as_real(leaf.resolve_conj()))}
        return {"tensor": self.store(name, leaf)}

    def compressed(self, leaf: Compressed, name: str) -> dict[str, Any]:
        entry = {"shape": list(leaf.shape), "dtype": str(leaf.dtype).removeprefix("torch.")}
        parts: dict[str, Any] = {}
        values = leaf.values.reshape(-1)
        if leaf.mask is not None:
            kept = leaf.mask.reshape(-1)
            values = values.masked_select(kept)
            if lists_zeros(leaf.format, len(kept), len(values)):
                parts["zeros"] = self.store(f"{name}:zeros", (~kept).nonzero().flatten())
            else:
                parts["mask"] = self.store(f"{name}:mask", pack(kept.cpu(), 1))
        if leaf.format:
            values = leaf.format.pack_codes(values.cpu())
            parts["layout"] = dataclasses.asdict(leaf.layout)
            parts |= self.quantization(leaf.format, leaf.grid, name, entries.FOR_WEIGHTS)
        if leaf.activations:
            parts["activations"] = {
                place: self.activation(activation, f"{name}:{place}")
                for place, activation in leaf.activations.items()
            }
        if leaf.output_range is not None:
            parts["output_range"] = self.store(f"{name}:output_range", leaf.output_range)
        if leaf.trained:
            parts["trained"] = True
        return {**entry, **parts, "values": self.store(f"{name}:values", values)}

    def activation(self, activation: Activation, name: str) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        if activation.format:
            static = activation.dynamic is None
            needed = entries.FOR_STATIC_ACTIVATIONS if static else entries.FOR_DYNAMIC_ACTIVATIONS
            parts = self.quantization(activation.format, activation.grid, name, needed)
        if "scale" in activation.grid and activation.grid["scale"].ndim:
            parts["scale_shape"] = list(activation.grid["scale"].shape)
        if activation.dynamic is not None:
            parts["dynamic"] = list(activation.dynamic)
        if activation.threshold is not None:
            parts["threshold"] = self.store(f"{name}:threshold", activation.threshold)
        if activation.mask is not None:
            parts["mask"] = self.store(f"{name}:mask", pack(activation.mask.cpu(), 1))
            parts["shape"] = list(activation.mask.shape)
        return parts

    def quantization(
        self, format: Format, grid: Grid, name: str, needed: tuple[str, ...]
    ) -> dict[str, Any]:
        packed = format.pack_grid(grid) if grid else {}
        keys = {key: self.store(f"{name}:{key}", part.flatten()) for key, part in packed.items()}
        return {"format": entries.to_entry(format, name, needed), "grid": keys}

    def store(self, key: str, tensor: Tensor) -> str:
        while key in self.stored or key == "__metadata__":
            key += "'"
        tensor = tensor.detach().cpu().resolve_neg().contiguous()
        memory = tensor.untyped_storage().data_ptr()
        self.stored[key] = tensor.clone() if memory in self.memory else tensor  # safetensors' rule
        self.memory.add(memory)
        return key


def _identity(leaf: Tensor | Compressed) -> object:
    """Equal for tied weights, even as the separate tensors that `state_dict` makes of them."""
    if isinstance(leaf, Compressed) or leaf.numel() == 0 or leaf.is_conj() or leaf.is_neg():
        return id(leaf)
    return leaf.device, leaf.data_ptr(), leaf.dtype, leaf.shape, leaf.stride()


def _plain(value: Any, what: str) -> Any:
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise TypeError(
        f"{what} is a {type(value).__name__}, which a file cannot hold without pickle. "
        "Convert it to a tensor, a string, a number or None."
    )
