"""The type that each leaf takes in a file, and its bytes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.table import Table
from sparsefn.export.gguf.plan import FilePlan, plan_tensors
from sparsefn.export.huggingface.plan import Leaf
from sparsefn.export.layer_table import layer_of, layer_row
from sparsefn.formats.compressed import Compressed, require_finite_leaves
from sparsefn.formats.gguf_blocks import as_gguf, gguf_type, to_blocks
from sparsefn.storage.gguf.floats import FLOATS
from sparsefn.storage.gguf.placement import Placement

_FIX = "Quantize it with sf.formats.gguf"


def gguf_support(model: nn.Module, leaves: Mapping[str, Leaf]) -> Table:
    """The type of each compressed layer, or why it is refused."""
    return type_table(plan_tensors(model), model, leaves)


def type_table(
    plan: FilePlan, model: nn.Module, leaves: Mapping[str, Leaf], floats: str | None = None
) -> Table:
    """A row for each compressed leaf that the file takes. One is read at a time."""
    rows = {}
    for name in plan.tensors_of:
        if isinstance(leaf := leaves[name], Compressed):
            rows[name] = layer_row(layer_of(model, name), leaf) | _columns(plan, name, leaf, floats)
    return Table(rows, "Kernels")


def tensor_data(plan: FilePlan, one: Placement, leaf: Leaf, kind: str) -> Sequence[Tensor]:
    """The bytes of each tensor of a placement."""
    require_finite_leaves({one.leaf: leaf})
    if isinstance(leaf, Compressed) and kind not in FLOATS:
        rows = to_blocks(as_gguf(leaf.moved("cpu")) or leaf)
    else:
        weight = leaf.dense() if isinstance(leaf, Compressed) else leaf.detach()
        rows = one.oriented(weight.cpu()).to(FLOATS[kind])
    parts = one.split(rows, [plan.shapes[name] for name in one.tensors])
    return [part.contiguous().view(torch.uint8) for part in parts]


def _columns(plan: FilePlan, name: str, leaf: Compressed, floats: str | None) -> dict[str, Any]:
    if cause := _refusal(plan, name, leaf):
        return {"refused": cause}
    format, notes = gguf_type(leaf.format), []
    kind = format.name if format else plan.float_type(name, floats)
    if format != leaf.format:
        notes.append("its scales are rounded to float16")
    if leaf.activations:
        notes.append("llama.cpp rounds activations in its own way")
    found = {"kernel": kind, "tensor": ", ".join(plan.tensors_of[name])}
    found |= {"note": "; ".join(notes)} if notes else {}
    return {**found, "bytes": plan.leaf_bytes(name, kind)}


def _refusal(plan: FilePlan, name: str, leaf: Compressed) -> str | None:
    for place, activation in leaf.activations.items():
        if activation.mask is not None or activation.threshold is not None:
            return f"llama.cpp cannot prune its {place}"
        if activation.format is not None and activation.format.bits < 8:
            return f"llama.cpp cannot round its {place} to {activation.format.name}"
    if leaf.format is None:
        return None
    if (matrix := plan.matrices.get(name)) is None:
        return "llama.cpp takes it only in float. Leave it out of the quantizer's selection"
    if leaf.layout.transposed != matrix.layout.transposed:
        return "its scales run along its outputs. Select it with sf.weights(model), which has its layout"
    if (format := gguf_type(leaf.format)) is None:
        return f"no type of GGUF holds {leaf.format.name}. {_FIX}"
    if misfit := format.describe_misfit(leaf.shape, leaf.layout):
        return f"it {misfit}"
    return None
