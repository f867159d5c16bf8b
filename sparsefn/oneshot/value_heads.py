"""Attention's values: the outputs of one layer that reach the next mixed only across tokens."""

from __future__ import annotations

import collections
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.trees import map_tensors
from sparsefn.models.graph import Operation
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.structure import LINEAR, MOVING

_VALUES_AT = {"scaled_dot_product_attention": 2, "matmul": 1, "__matmul__": 1, "bmm": 1}


class ValueHeads(NamedTuple):
    """The layers on either side of one attention.

    Attributes:
        writer: the layer that gives the values, and perhaps the queries and keys too.
        reader: the layer that reads the heads.
        rows: as `[heads, head size]`, the output of `writer` that each input of `reader` comes from.
            Heads that share their values have the same rows.
    """

    writer: Operation
    reader: Operation
    rows: Tensor


def value_heads(data: Calibration) -> list[ValueHeads]:
    """Finds them by one run, in which each output of a writer is its own number at every token.

    Attention averages over tokens, so the numbers arrive as they were, however a model packs them.
    """
    found = [pair for operation in data.operations if (pair := _attention_before(operation))]
    writers = collections.Counter(writer for writer, _, _ in found)
    found = [pair for pair in found if writers[pair[0]] == 1]  # later layers may share values
    if not found:
        return []
    arrived: dict[str, Tensor] = {}

    def numbered(out: Tensor) -> Tensor:
        return torch.arange(1, out.shape[-1] + 1).to(out).expand_as(out).contiguous()

    def noting(name: str, x: Tensor) -> Tensor:
        arrived[name] = x.reshape(-1, x.shape[-1]).median(0).values.cpu()
        return torch.zeros_like(x)

    hooks = {f"{writer.weight}:output": numbered for writer, _, _ in found}
    hooks |= {reader.weight: functools.partial(noting, reader.weight) for _, reader, _ in found}
    # Half floats cannot count so far.
    runner = data.runner(lambda name: _widened(data.dense(name)), hooks)
    runner.run(map_tensors(_widened, data.calls[0]))
    heads = []
    for writer, reader, size in found:
        numbers = arrived.get(reader.weight)
        if numbers is None or len(numbers) % size or (numbers - numbers.round()).abs().max() > 0.1:
            continue  # as where a sink takes some of the attention
        rows = numbers.round().long().view(-1, size) - 1
        if rows.min() >= 0 and len(rows.unique()) == rows.unique(dim=0).numel():
            heads.append(ValueHeads(writer, reader, rows))
    return heads


def _widened(values: Tensor) -> Tensor:
    return upcast(values) if values.is_floating_point() else values


def _attention_before(reader: Operation) -> tuple[Operation, Operation, int] | None:
    """If this layer alone reads an attention: the layer that gives the values, itself, and their size."""
    if not _is_plain_layer(reader):
        return None
    mixing = _before_moves(reader.operands[reader.name == "addmm"], alone=True)
    if mixing is None or mixing.name not in _VALUES_AT or mixing.kind == "output":
        return None
    writer = _before_moves(mixing.operands[_VALUES_AT[mixing.name]], alone=False)
    return (writer, reader, mixing.shapes[-1][-1]) if writer and _is_plain_layer(writer) else None


def _is_plain_layer(operation: Operation) -> bool:
    """Whether its weight and any bias are leaves as they are stored."""
    stored = len(operation.leaves) == len(operation.operands) - 1
    return operation.kind == "output" and operation.name in LINEAR and stored


def _before_moves(source: Operation | str | None, alone: bool) -> Operation | None:
    """The operation that computed these values. If `alone`, nothing else may read them on the way."""
    while isinstance(source, Operation) and (source.only_user or not alone):
        if source.name == "cat" and source.shapes[:-2] == [(0,)]:  # onto an empty KV cache
            source = source.operands[1]
        elif source.name in MOVING:
            source = source.operands[0]
        else:
            return source
    return None
