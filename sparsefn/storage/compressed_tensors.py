"""Reading a folder of transformers, in float or in the compressed-tensors format, a leaf at a time."""

from __future__ import annotations

import collections
import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import Compressed
from sparsefn.models.checkpoint_names import converted
from sparsefn.models.pretrained import Piece, PublishedNames, blank_model
from sparsefn.models.state import persistent_tensors
from sparsefn.models.weights import all_weights
from sparsefn.storage.compressed_layers import layer_leaf, own_mxfp4_leaf, stacked
from sparsefn.storage.shards import Checkpoint

CONFIG = "config.json"
_PRUNED = 0.1  # a matrix of floats with this share of zeros has not got them by chance
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, re.error)

Leaf = Tensor | Compressed


class LazyLeaves(Mapping[str, Leaf]):
    """Leaves by name, each read from its files whenever it is asked for."""

    def __init__(self, readers: Mapping[str, Callable[[], Leaf]]) -> None:
        self._readers = readers

    def __getitem__(self, name: str) -> Leaf:
        return self._readers[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def read_folder(folder: Path, model: Any = None) -> LazyLeaves:
    """The folder's tensors under the names of `model`, or of the model that its config builds."""
    quantization, checkpoint = _read_config(folder / CONFIG)[1], Checkpoint(folder)
    model = described_model(folder) if model is None else model
    try:
        return _Folder(folder, model, quantization, checkpoint).leaves()
    except (TypeError, LookupError, AttributeError, re.error) as error:
        raise ValueError(
            f"{folder / CONFIG} is damaged: its quantization_config cannot be followed ({error!r}). "
            "Copy it again."
        ) from error


def with_found_mask(weight: Tensor, layout: Layout) -> Leaf:
    """A matrix from a file that holds no masks, as a pruned leaf if it has many zeros."""
    if layout.lookup or not weight.numel():
        return weight
    is_pruned = _PRUNED <= 1 - int(weight.count_nonzero()) / weight.numel() < 1
    return Compressed(weight, weight.dtype, weight != 0, layout=layout) if is_pruned else weight


def described_model(folder: Path) -> Any:
    """The model that the folder's config builds, in float and without weights."""
    hf = import_optional("transformers", "transformers")
    settings = _read_config(folder / CONFIG)[0]
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in hf.CONFIG_MAPPING:
        raise ValueError(
            f"{folder / CONFIG} has the model_type {kind!r}, which transformers {hf.__version__} does "
            "not know. Upgrade it. sparsefn runs no code from a folder."
        )
    try:
        return blank_model(hf.CONFIG_MAPPING[kind].from_dict(settings))
    except Exception as error:  # the hub's validation has classes of its own
        raise ValueError(f"{folder / CONFIG} builds no model: {error}") from error


def _read_config(file: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config's other settings, and its quantization."""
    try:
        settings = json.loads(file.read_bytes(), object_hook=_with_special_floats)
        holders = (settings, settings.get("text_config") or {})
        keys = ("quantization_config", "compression_config")
        found = [holder.pop(key, None) for holder in holders for key in keys]
        quantization: dict[str, Any] = next(filter(None, found), {})
        method = quantization.get("quant_method", "compressed-tensors")
        quantization = quantization.get("quantization_config") or quantization
    except (ValueError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{file} is damaged: it is no JSON object ({error}). Copy it again."
        ) from None
    if method not in ("compressed-tensors", "compressed_tensors", "sparseml", "mxfp4"):
        raise ValueError(
            f"{file.parent} is quantized with {method!r}, and sf.load reads compressed-tensors. "
            "Start from the float model."
        )
    if quantization.get("transform_config"):
        raise ValueError(
            f"{file.parent} rotates its activations while it runs (transform_config), which no leaf "
            "can say. Load it with transformers."
        )
    return settings, quantization


def _with_special_floats(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as an object, since JSON has no such number."""
    return float(entry["__float__"]) if list(entry) == ["__float__"] else entry


class _Folder:
    """Finds the tensors of each of a model's leaves."""

    def __init__(
        self, path: Path, model: Any, quantization: Mapping[str, Any], checkpoint: Checkpoint
    ) -> None:
        self.path, self.model, self.checkpoint = path, model, checkpoint
        self.quantization, self.layouts = quantization, all_weights(model)
        self.parts: dict[str, list[str]] = collections.defaultdict(list)
        for key in checkpoint:
            layer, _, part = key.rpartition(".")
            self.parts[layer].append(part)
        # A folder with FP4 asks for bfloat16, whatever its floats are.
        dtypes = [
            checkpoint.dtypes[key] for key in checkpoint if key.endswith((".weight", ".bias"))
        ]
        only_single = "F32" in dtypes and not {"F16", "BF16"} & set(dtypes)
        is_fp4 = "fp4" in json.dumps(quantization)
        self.dtype = torch.float32 if only_single and is_fp4 else model.dtype

    def leaves(self) -> LazyLeaves:
        readers: dict[str, Callable[[], Leaf]] = {}
        names = PublishedNames(self.model)
        layers = {layer for layer, parts in self.parts.items() if _is_compressed(parts)}
        taken = set(layers)
        for name, layout in self.layouts.items():
            pieces = names.pieces(name, layout) if layout.stack_axis else []
            if pieces and all(piece.layer in self.parts for piece in pieces):
                readers[name] = functools.partial(self._experts, pieces, name, layout)
                taken.update(piece.layer for piece in pieces)
                layers -= {piece.layer for piece in pieces}
            elif f"{name}_blocks" in self.checkpoint and f"{name}_scales" in self.checkpoint:
                readers[name] = functools.partial(self._own_mxfp4, name, layout)
        # transformers' own conversion names the rest. It is told of one weight for each layer.
        shapes = {
            key: shape
            for key, shape in self.checkpoint.shapes.items()
            if key.rpartition(".")[0] not in taken or key.endswith(".bias")
        }
        stand_ins = {f"{layer}.weight": (0, 0) for layer in layers}
        for name, stored in converted(self.model, stand_ins, lambda key: key).items():  # type: ignore[arg-type, return-value]
            readers.setdefault(name, functools.partial(self._layer, name, stored.read))
        compressed = list(readers)
        for name, stored in converted(self.model, shapes, self.checkpoint.__getitem__).items():
            readers.setdefault(name, stored.read)
        return LazyLeaves(self._by_own_name(readers, compressed))

    def _by_own_name(
        self, readers: Mapping[str, Callable[[], Leaf]], compressed: Sequence[str]
    ) -> dict[str, Callable[[], Leaf]]:
        """One reader for each tensor of the model, under the first of its names."""
        slots = persistent_tensors(self.model)
        by_slot = {slots[name]: readers[name] for name in reversed(slots) if name in readers}
        own = dict((*self.model.named_parameters(), *self.model.named_buffers()))
        unused = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        spare = [
            n for n in compressed if n not in slots and not any(re.search(p, n) for p in unused)
        ]
        if spare:
            raise ValueError(
                f"the {type(self.model).__name__} that {self.path / CONFIG} describes has no place for "
                f"{format_names(spare)}. Copy both again."
            )
        optional = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        parameters = [n for n, _ in self.model.named_parameters() if n not in optional]
        if missing := [name for name in parameters if own[name] not in by_slot]:
            raise ValueError(
                f"{self.path} lacks {format_names(missing)} of its {type(self.model).__name__}. Copy "
                "it again."
            )
        return {
            name: functools.partial(self._checked, name, slot.shape, by_slot[slot])
            for name, slot in own.items()
            if slot in by_slot
        }

    def _checked(self, name: str, shape: torch.Size, read: Callable[[], Leaf]) -> Leaf:
        try:
            leaf = read()
            if leaf.shape != shape:
                raise ValueError(f"it has the shape {tuple(leaf.shape)}, not {tuple(shape)}")
            if isinstance(leaf, Tensor) and name in self.layouts and leaf.itemsize == 1:
                raise ValueError(f"it is stored as {leaf.dtype}, with no scales")
        except _MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"{name!r} in {self.path} cannot be read: {cause}. Copy the folder again."
            ) from error
        layout = self.layouts.get(name)
        if isinstance(leaf, Compressed) or layout is None:
            return leaf
        return with_found_mask(leaf, layout)

    def _layer(self, name: str, key_of: Callable[[], Any]) -> Leaf:
        layer, path = key_of().removesuffix(".weight"), name.rpartition(".")[0]
        module, layout = self.model.get_submodule(path), self.layouts.layout_of(name)
        classes = [kind.__name__ for kind in type(module).__mro__]
        leaf = self._matrix(layer, [layer, path], [*classes, "Linear"], layout.transposed)
        if isinstance(leaf, Compressed) and isinstance(module, nn.Embedding):
            return Compressed(leaf.values, leaf.dtype, None, leaf.format, layout, leaf.grid)
        return leaf

    def _experts(self, pieces: Sequence[Piece], name: str, layout: Layout) -> Leaf:
        experts: list[list[Leaf]] = [[] for _ in range(layout.stack)]
        for piece in pieces:
            paths = [piece.layer, name.rpartition(".")[0]]
            experts[piece.expert].append(self._matrix(piece.layer, paths, ["Linear"]))
        return stacked(experts, layout, self._has_uneven_experts)

    @functools.cached_property
    def _has_uneven_experts(self) -> bool:
        """Whether the matrices that some expert joins have one scale each, and these differ.

        A stack can say that only by output. Then all are read so, as an export needs one format.
        """
        names, files = PublishedNames(self.model), self.checkpoint
        seen: dict[tuple[str, int, str], float] = {}
        for name, layout in self.layouts.items():
            for piece in names.pieces(name, layout) if layout.stack_axis else ():
                for part in ("weight_scale", "weight_zero_point"):
                    key = f"{piece.layer}.{part}"
                    if key in files and math.prod(files.shapes[key]) == 1:
                        value = float(files[key])
                        if seen.setdefault((name, piece.expert, part), value) != value:
                            return True
        return False

    def _own_mxfp4(self, name: str, layout: Layout) -> Leaf:
        blocks, scales = (self.checkpoint[name + suffix] for suffix in ("_blocks", "_scales"))
        return own_mxfp4_leaf(blocks, scales, self.dtype, layout)

    def _matrix(
        self, layer: str, paths: Sequence[str], classes: Sequence[str], transposed: bool = False
    ) -> Leaf:
        parts = {part: self.checkpoint[f"{layer}.{part}"] for part in self.parts[layer]}
        return layer_leaf(parts, self._scheme(paths, classes), self.dtype, transposed)

    def _scheme(self, paths: Sequence[str], classes: Sequence[str]) -> Any:
        """A name beats a pattern, and that beats a class."""
        named = (self._targets[path] for path in paths if path in self._targets)
        matched = (
            group
            for target, group in self._targets.items()
            if target.startswith("re:") and any(re.match(target[3:], path) for path in paths)
        )
        by_class = (self._targets[kind] for kind in classes if kind in self._targets)
        return next(named, None) or next(matched, None) or next(by_class, None)

    @functools.cached_property
    def _targets(self) -> dict[str, Any]:
        groups = (self.quantization.get("config_groups") or {}).values()
        return {target: group for group in groups for target in group["targets"]}


def _is_compressed(parts: Sequence[str]) -> bool:
    has_codes = "weight" in parts or "weight_packed" in parts
    return "weight_packed" in parts or (has_codes and "weight_scale" in parts) or "bitmask" in parts
