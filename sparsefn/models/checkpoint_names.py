"""A checkpoint's tensors under the names of a model's `state_dict`, each read when it is asked for.

Published files often have other names than the model, and a tensor for each expert. transformers
knows how to convert them, but does so only while it loads the whole model.
"""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.optional_imports import import_optional
from sparsefn.models.huggingface import is_pretrained_model

Read = Callable[[str], Tensor]
_Sources = list[tuple[str, str]]  # each key of the files, with the converter's pattern for it


class StoredTensor(NamedTuple):
    """A tensor that is still in its files."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]


def converted(
    model: nn.Module, shapes: Mapping[str, Sequence[int]], read: Read
) -> dict[str, StoredTensor]:
    """The tensors of a checkpoint by the model's names. Those that it has no use for keep their own.

    Args:
        model: only its names and its config count, so it may have no weights.
        shapes: the shape of each tensor, by its key in the files.
        read: gives a tensor by that key.
    """

    def as_stored(key: str) -> StoredTensor:
        return StoredTensor(tuple(shapes[key]), functools.partial(read, key))

    if not is_pretrained_model(model):
        return {key: as_stored(key) for key in shapes}
    loading = import_optional("transformers.core_model_loading", "transformers")
    mappings = import_optional("transformers.conversion_mapping", "transformers")
    transforms = mappings.get_model_conversion_mapping(model)
    renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
    own = model.state_dict()
    rename = functools.partial(
        loading.rename_source_key, base_model_prefix=model.base_model_prefix, meta_state_dict=own
    )

    found: dict[str, StoredTensor] = {}
    joined: dict[str, _Sources] = collections.defaultdict(list)
    for key in sorted(shapes, key=loading.dot_natural_key):  # which puts experts in order
        name, pattern = rename(key, renamings, converters)
        if name not in own:
            name, pattern = rename(key, [], [])
        if pattern is None:
            found[name] = as_stored(key)
        else:
            joined[name].append((key, pattern))

    by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
    for first, sources in joined.items():
        convert = functools.partial(_convert, model, by_pattern[sources[0][1]], first, sources)
        try:
            blanks = convert(lambda key: torch.empty(shapes[key], device="meta"))
        except (RuntimeError, LookupError, ValueError) as error:
            raise ValueError(
                f"the checkpoint's tensors for {first!r} do not fit together ({error}). Some may be "
                "missing: copy it again."
            ) from None
        for name, blank in blanks.items():
            found[name] = StoredTensor(
                tuple(blank.shape), functools.partial(_one_of, convert, read, name)
            )
    return found


def _convert(
    model: Any, converter: Any, first: str, sources: _Sources, read: Read
) -> dict[str, Tensor]:
    """What one of transformers' converters makes of `sources`. `first` names its first result."""
    converter = copy.deepcopy(converter)  # it collects the tensors in itself
    for key, pattern in sources:
        converter.add_tensor(first, key, pattern, functools.partial(read, key))
    results = converter.convert(first, model=model, config=model.config)
    return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def _one_of(convert: Callable[[Read], dict[str, Tensor]], read: Read, name: str) -> Tensor:
    return convert(read)[name].contiguous()
