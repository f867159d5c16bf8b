"""Calibration batches as calls of the model, with their padding taken out.

Rows of one length are run together, with only their real positions. Padding then reaches no statistic,
not even inside attention or a mixture of experts.
"""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.validation import format_names
from sparsefn.models import huggingface
from sparsefn.torch_compat.modules import uncompiled

Call = tuple[tuple[Any, ...], dict[str, Any]]
"""A model's positional and keyword arguments."""
_LABEL_NAMES = ("y", "label", "labels", "target", "targets")
_ROWS_IN_A_CALL = 8  # of a data set, where so many have one length


class _Row(dict[str, Any]):
    """One sample of a data set of the `datasets` library, by column."""


def batch_arguments(batch: Any) -> Call:
    """A batch is a tensor, a tuple of positional arguments or a mapping of keyword arguments."""
    if isinstance(batch, Mapping):
        return (), dict(batch)
    return tuple(batch) if isinstance(batch, (tuple, list)) else (batch,), {}


def call_of(model: nn.Module, batch: Any) -> Call:
    """The model's arguments in `batch`, without any labels that its `forward` does not take."""
    args, kwargs = batch_arguments(_as_batch(model, batch) if isinstance(batch, _Row) else batch)
    signature = _signature(model)
    takes = signature.parameters
    if len(args) == 2 and isinstance(args[0], Mapping) and args[0].keys() <= takes.keys():
        args, kwargs = batch_arguments(args[0])  # (keywords, labels)
    if len(args) > 1:
        # A DataLoader collates each sample's tuple into a list.
        args = _without_labels(args, signature, collated=isinstance(batch, list))
    if not any(p.kind is p.VAR_KEYWORD for p in takes.values()):
        kwargs = {k: v for k, v in kwargs.items() if k in takes or k not in _LABEL_NAMES}
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ValueError(
            f"a batch does not fit {type(model).__name__}.forward: {error}. A batch is a tensor, a "
            "tuple of the model's arguments, which labels may follow, or a mapping of its keywords."
        ) from None
    return args, kwargs


def _as_batch(model: nn.Module, row: _Row) -> dict[str, Tensor]:
    """The columns that `forward` names, as tensors with a batch axis."""
    takes = _signature(model).parameters
    # An encoder-decoder makes its decoder's input from the labels. Others would only take a loss.
    names = [
        name
        for name in row
        if name in takes
        and (
            name not in _LABEL_NAMES
            or takes[name].default is inspect.Parameter.empty
            or huggingface.is_encoder_decoder(model)
        )
    ]
    if not names:
        raise ValueError(
            f"the data set has the columns {format_names(row)}, and {type(model).__name__}.forward "
            f"takes {format_names(takes)}. Tokenize or rename them first, with its map method."
        )
    floats = (leaf.dtype for leaf in model.parameters() if leaf.is_floating_point())
    dtype, batch = next(floats, torch.float32), {}
    for name in names:
        if row[name] is None:
            continue
        try:
            value = torch.as_tensor(row[name])
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"the column {name!r} of the data set is no array of numbers ({error}). Convert it "
                "first, with its map method."
            ) from None
        batch[name] = value.to(dtype) if value.is_floating_point() else value
    # A tokenizer or a processor that returns tensors has added the axis already.
    has_axis = "input_ids" in batch and batch["input_ids"].ndim > 1
    return batch if has_axis else {name: value[None] for name, value in batch.items()}


def _signature(model: nn.Module) -> inspect.Signature:
    """That of `forward`. For the wrapper that `torch.compile` returns, that of the module inside."""
    return inspect.signature(uncompiled(model).forward)


def _without_labels(
    args: tuple[Any, ...], signature: inspect.Signature, collated: bool
) -> tuple[Any, ...]:
    slots = [p for p in signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]
    if slots and slots[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        slots += slots[-1:] * len(args)
    count = max(1, min(len(args), len(slots)))
    while count > 1 and _is_label(args[count - 1], slots[count - 1], args[0], collated):
        count -= 1
    return args[:count]


def _is_label(value: Any, slot: inspect.Parameter, first: Any, collated: bool) -> bool:
    """Whether a batch's last item is its labels, and not meant for the argument in its position.

    Raises where it could be either.
    """
    is_required = slot.default is slot.empty and slot.kind is not slot.VAR_POSITIONAL
    wants_labels = slot.name in _LABEL_NAMES or "label" in slot.name
    if is_required or wants_labels or not isinstance(value, Tensor) or not value.ndim:
        return False
    hint = str(slot.annotation)
    if isinstance(slot.default, bool | str) or ("bool" in hint and "Tensor" not in hint):
        return True
    shape = first.shape if isinstance(first, Tensor) else torch.Size()
    # A column is one value for each sample too, unless the inputs are sequences of one token.
    one_per_sample = value.ndim == 1 or (value.numel() == len(value) and value.shape != shape)
    if isinstance(slot.default, int | float) and collated and one_per_sample:
        return True
    if "mask" in slot.name:
        is_binary = bool(((value == 0) | (value == 1)).all())
        if one_per_sample or not (is_binary or value.is_floating_point()):
            return True
        if (is_binary or bool((value <= 0).all())) and value.shape[-1] in (shape or value.shape):
            return False
    elif slot.name.endswith("_ids") and (one_per_sample or bool((value < 0).any())):
        return True
    elif "length" in slot.name or slot.name.endswith("lens"):
        return False
    # What goes to *args has no keyword, so a tuple there is taken at its word.
    if collated or (one_per_sample and slot.kind is not slot.VAR_POSITIONAL):
        raise ValueError(
            f"the last item of a batch could be labels, or the optional argument {slot.name!r} of "
            "the model. Leave labels out, as in (x for x, y in loader), or pass each batch as a "
            "mapping of the model's keywords."
        )
    return False


def require_several(batches: Iterable[Any]) -> Iterable[Any]:
    """`batches`, as `call_of` takes them one by one. The rows of a data set are batches of one."""
    if hasattr(batches, "with_format"):
        if isinstance(batches, Mapping):
            raise ValueError(f"batches has the splits {format_names(batches)}. Pass one of them.")
        return map(_Row, batches)
    if isinstance(batches, Tensor | Mapping):
        raise ValueError("batches is one batch, where an iterable of them is needed: pass [batch]")
    return batches


def calls_of(model: nn.Module, batches: Iterable[Any]) -> list[Call]:
    """A call for each batch. Padded batches become calls on rows of one length, with no padding."""
    calls: list[Call] = []
    alike: dict[object, list[dict[str, Any]]] = {}
    most = 1
    for batch in require_several(batches):
        args, kwargs = call_of(model, batch)
        named = _by_name(model, args, kwargs)
        masks = {} if named is None else _padded(model, named)
        is_row = isinstance(batch, _Row) and all(len(value) == 1 for value in kwargs.values())
        if is_row and not all(map(torch.numel, kwargs.values())):
            continue  # an empty text
        if named is None or not (masks or is_row):
            calls.append((args, kwargs))
            continue
        size = 1 if is_row else len(next(iter(masks.values())))
        most = max(most, _ROWS_IN_A_CALL if is_row else size)
        for key, value in named.items():
            if isinstance(value, Tensor) and value.ndim > 1 and len(value) not in (1, size):
                raise ValueError(
                    f"the padding of a batch cannot be cut out: {key!r} has {len(value)} rows and the "
                    f"mask has {size}. Pass batches with no padding, such as one sample in each."
                )
        for row in _rows(named, masks, size):
            outline = [(k, v[0].shape if isinstance(v, list) else id(v[0])) for k, v in row.items()]
            alike.setdefault(tuple(outline), []).append(row)
    # In an order that does not depend on that of the batches.
    groups = [sorted(rows, key=_checksum) for rows in alike.values()]
    for rows in sorted(groups, key=lambda rows: _checksum(rows[0])):
        calls += [((), _stacked(rows[at : at + most])) for at in range(0, len(rows), most)]
    if not calls:
        raise ValueError("batches is empty, or all padding. Pass at least one batch of real data.")
    return calls


def _by_name(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    parameters = _signature(model).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return {**dict(zip(names, args, strict=False)), **kwargs} if len(args) <= len(names) else None


def _padded(model: nn.Module, named: dict[str, Any]) -> dict[str, Tensor]:
    """For each argument that runs along a padded sequence, the mask of its real positions."""
    two_sided = huggingface.is_encoder_decoder(model)
    tensors = {key: value for key, value in named.items() if isinstance(value, Tensor)}
    masks = [tensors.get(key) for key in huggingface.ATTENTION_MASKS]
    if two_sided and masks[1] is None and "labels" in tensors and tensors["labels"].ndim == 2:
        masks[1] = tensors["labels"] != huggingface.IGNORED_LABEL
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
        if set(along) - set(huggingface.ATTENTION_MASKS):
            found |= dict.fromkeys(along, mask.bool())
    return found or _key_padding(model, tensors)


def _key_padding(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`_padded` for one of torch's masks, where the batch is first and all inputs run along the mask."""
    names = [key for key in tensors if key.endswith("key_padding_mask")]
    if len(names) != 1 or not all(getattr(m, "batch_first", True) for m in model.modules()):
        return {}
    mask = tensors[names[0]]
    padding = mask if mask.dtype == torch.bool else mask.isneginf()
    others = [key for key in tensors if key != names[0]]
    is_plain = all(tensors[key].shape[:2] == mask.shape and "mask" not in key for key in others)
    return dict.fromkeys(tensors, ~padding) if others and is_plain and padding.any() else {}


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


def _checksum(row: dict[str, Any]) -> list[int]:
    parts = [value[0].detach().cpu() for value in row.values() if isinstance(value, list)]
    return [zlib.crc32(x.contiguous().flatten().view(torch.uint8).numpy().tobytes()) for x in parts]


def _stacked(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        key: torch.stack([row[key][0] for row in rows]) if isinstance(value, list) else value[0]
        for key, value in rows[0].items()
    }
