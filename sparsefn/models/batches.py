"""Calibration batches as calls of the model, with their padding taken out.

Rows of one length are run together, with only their real positions. Padding then reaches no statistic,
not even inside attention or a mixture of experts.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.models.graph import batch_arguments

Call = tuple[tuple[Any, ...], dict[str, Any]]
_MASKS = ("attention_mask", "decoder_attention_mask")


def require_several(batches: Iterable[Any]) -> Iterable[Any]:
    if isinstance(batches, Tensor | Mapping):
        raise ValueError("batches is one batch, where an iterable of them is needed: pass [batch]")
    return batches


def calls_of(model: nn.Module, batches: Iterable[Any]) -> list[Call]:
    calls: list[Call] = []
    alike: dict[object, list[dict[str, Any]]] = {}
    most = 1
    for args, kwargs in map(batch_arguments, require_several(batches)):
        _require_callable(model, args, kwargs)
        named = _by_name(model, args, kwargs)
        if named is None or not (masks := _padded(model, named)):
            calls.append((args, kwargs))
            continue
        size = len(next(iter(masks.values())))
        most = max(most, size)
        for key, value in named.items():
            if isinstance(value, Tensor) and value.ndim > 1 and len(value) not in (1, size):
                raise ValueError(
                    f"the padding of a batch cannot be cut out: {key!r} has {len(value)} rows and the "
                    f"mask has {size}. Pass batches with no padding, such as one sample in each."
                )
        for row in _rows(named, masks, size):
            outline = [(k, v[0].shape if isinstance(v, list) else id(v[0])) for k, v in row.items()]
            alike.setdefault(tuple(outline), []).append(row)
    for rows in alike.values():
        calls += [((), _stacked(rows[at : at + most])) for at in range(0, len(rows), most)]
    if not calls:
        raise ValueError("batches is empty, or all padding. Pass at least one batch of real data.")
    return calls


def _require_callable(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"a batch does not fit {type(model).__name__}.forward: {error}. A batch holds only the "
            "model's arguments, so leave labels out: (x for x, y in loader)."
        ) from None


def _by_name(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return {**dict(zip(names, args, strict=False)), **kwargs} if len(args) <= len(names) else None


def _padded(model: nn.Module, named: dict[str, Any]) -> dict[str, Tensor]:
    """For each argument that runs along a padded sequence, the mask of its real positions."""
    two_sided = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    masks = [tensors.get(key) for key in _MASKS]
    if two_sided and masks[1] is None and "labels" in tensors and tensors["labels"].ndim == 2:
        masks[1] = tensors["labels"] != -100
    found: dict[str, Tensor] = {}
    for decoding, mask in enumerate(masks):
        if mask is None or mask.ndim != 2 or mask.all() or ((mask != 0) & (mask != 1)).any():
            continue
        along = [
            key
            for key, value in tensors.items()
            if value.shape[:2] == mask.shape
            and decoding == (key.startswith("decoder_") or (two_sided and key == "labels"))
        ]
        if set(along) - set(_MASKS):
            found |= dict.fromkeys(along, mask.bool())
    return found


def _rows(named: dict[str, Any], masks: dict[str, Tensor], size: int) -> Iterator[dict[str, Any]]:
    """Each row: its own part of an argument in a list, and one that all share in a tuple."""
    for index in range(size):
        if all(mask[index].any() for mask in masks.values()):
            yield {
                key: [value[index][masks[key][index]] if key in masks else value[index]]
                if isinstance(value, Tensor) and value.shape[:1] == (size,)
                else (value,)
                for key, value in named.items()
            }


def _stacked(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        key: torch.stack([row[key][0] for row in rows]) if isinstance(value, list) else value[0]
        for key, value in rows[0].items()
    }
