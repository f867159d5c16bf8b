"""Building a model of transformers from its config, and the names under which it is published."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from sparsefn.base.layout import Layout
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.trees import Leaves
from sparsefn.models.without_weights import without_weights


def model_class(config: Any) -> Any:
    """The class that a checkpoint was saved from. An auto class would drop its towers."""
    hf = import_optional("transformers", "transformers")
    for name in config.architectures or ():
        if isinstance(found := getattr(hf, name, None), type):
            return found
    for mapping in (hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, hf.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(
        f"transformers {hf.__version__} has no {' or '.join(config.architectures or ['model'])} for "
        f'the type {config.model_type!r}. Upgrade it, or mend "architectures" in config.json.'
    )


def blank_model(config: Any, kind: Any = None) -> Any:
    """The model that the config builds, with no weights and the dtypes that loading would give them.

    Its class is `kind`, or else the config's own.
    """
    with without_weights(), torch.random.fork_rng([]):
        model = (kind or model_class(config))._from_config(copy.deepcopy(config))
    for pattern, dtype in model._get_dtype_plan(model.dtype).items():
        for name, leaf in model.state_dict(keep_vars=True).items():
            if leaf.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                leaf.data = leaf.data.to(dtype)
    return model.eval()


def missing_tensors(blank: nn.Module, report: Mapping[str, Any]) -> list[str]:
    """The tensors that `from_pretrained` reports as missing, but for buffers that no file holds.

    compressed-tensors makes those of a quantized layer look stored, such as Gemma's `embed_scale`.
    """
    computed = {name for name, _ in blank.named_buffers()} - blank.state_dict().keys()
    return sorted(set(report["missing_keys"]) - computed)


class Piece(NamedTuple):
    """Some outputs of one expert of a stack, which a published checkpoint holds as a linear layer."""

    layer: str
    expert: int
    rows: slice


@dataclass(frozen=True)
class PublishedNames:
    """How the tensors of `model` are named and split in the checkpoints that servers read."""

    model: Any

    def renamed(self, name: str) -> str | None:
        """The published name of a tensor, or None if it is also split, joined or reordered."""
        key, pattern = self._loading.rename_source_key(name, *self._reversed, reverse=True)
        return key if pattern is None else None

    def converted(self, tensors: Leaves) -> Leaves:
        """The tensors as they are published. Those that are joined must come together."""
        found: Leaves = self._loading.revert_weight_conversion(self._holder, tensors)
        return found

    def pieces(self, name: str, layout: Layout) -> list[Piece]:
        """The layers that a quantized folder has for stacked experts, if transformers reads any."""
        outputs = layout.features(self.model.get_parameter(name).shape)[0]
        path, _, key = name.rpartition(".")
        if is_split_when_loaded(self.model.get_submodule(path)):
            parts = ("gate_proj", "up_proj") if key == "gate_up_proj" else (key,)
            size, path = outputs // len(parts), self.renamed(path) or path
            return [
                Piece(f"{path}.{expert}.{part}", expert, slice(at * size, (at + 1) * size))
                for expert in range(layout.stack)
                for at, part in enumerate(parts)
            ]
        # Each row holds its own number, which shows where the conversion puts it.
        numbers = torch.arange(layout.stack * outputs).view(-1, outputs, 1).expand(-1, -1, 2)
        if self.renamed(name) or layout.transposed or not self._splits_experts(name):
            return []
        pieces = []
        for key, rows in self.converted({name: numbers}).items():
            first = int(rows.flatten()[0])
            in_order = torch.arange(first, first + len(rows))[:, None].expand(-1, 2)
            if not (key.endswith(".weight") and torch.equal(rows, in_order)):
                return []
            expert, start = divmod(first, outputs)
            pieces.append(
                Piece(key.removesuffix(".weight"), expert, slice(start, start + len(rows)))
            )
        return sorted(pieces, key=lambda piece: (piece.expert, piece.rows.start))

    def _splits_experts(self, name: str) -> bool:
        _, pattern = self._loading.rename_source_key(name, *self._reversed, reverse=True)
        converter = next(one for one in self._reversed[1] if pattern in one.source_patterns)
        splits = any(isinstance(op, self._loading.SplitModulelist) for op in converter.operations)
        return splits and len(converter.source_patterns) == 1

    @property
    def _loading(self) -> Any:
        return import_optional("transformers.core_model_loading", "transformers")

    @functools.cached_property
    def _holder(self) -> Any:
        """The model, as if it had been loaded from a checkpoint with the published names."""
        mappings = import_optional("transformers.conversion_mapping", "transformers")
        used = [
            one.source_patterns for one in getattr(self.model, "_weight_conversions", None) or ()
        ]
        holder = copy.copy(self.model)

        def is_published(step: Any) -> bool:
            if not isinstance(step, self._loading.PrefixChange):
                return True
            # Only some checkpoints of a family have a prefix, but vLLM needs that of a vision tower.
            is_tower = step.scope_prefix and step.prefix_to_remove == "vision_model"
            return bool(is_tower) or step.source_patterns in used

        steps = mappings.get_model_conversion_mapping(self.model, add_legacy=False)
        holder._weight_conversions = [step for step in steps if is_published(step)]
        return holder

    @functools.cached_property
    def _reversed(self) -> tuple[list[Any], list[Any]]:
        """The renamings and the converters, from the model's names to the published ones."""
        steps = [one.reverse_transform() for one in self._holder._weight_conversions[::-1]]
        renamings = [one for one in steps if isinstance(one, self._loading.WeightRenaming)]
        return renamings, [one for one in steps if isinstance(one, self._loading.WeightConverter)]


def is_split_when_loaded(experts: nn.Module) -> bool:
    """Whether transformers puts linear layers in the place of this module, for a quantized folder."""
    quantizers = import_optional("transformers.quantizers.base", "transformers")
    patch = quantizers.MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(experts).__name__, {})
    return "compressed-tensors" in patch.get("quantization_methods", ())


def takes_own_mxfp4(experts: nn.Module) -> bool:
    """Whether these are the experts of the loaders' "mxfp4" method, their only way to quantize them."""
    return type(experts).__name__ == "GptOssExperts"
