"""Shapes, zeros, bytes and FLOPs, by layer."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sparsefn.base import trees
from sparsefn.base.layout import WITHIN_BLOCK, Layout
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.formats.compressed import Compressed, dense, meta_leaves
from sparsefn.formats.packing import stored_bytes
from sparsefn.models import state as model_state
from sparsefn.models.batches import call_of
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.runner import copy_call
from sparsefn.models.tap import Tap
from sparsefn.models.weights import all_weights, embedding_names, product_names
from sparsefn.torch_compat.dispatch import grouped_mm_operator

Row = dict[str, Any]


def layers(
    model: nn.Module, tree: Tree = None, example: Any = None, *, block: tuple[int, int] = (4, 1)
) -> Table:
    """Describes the size, sparsity and FLOPs of each layer.

    Args:
        model: the module.
        tree: parameters, or what `sf.finalize` returned. By default it is the model's own.
        example: one batch on which to count FLOPs, two for each multiply-add. Without it there are none.
        block: the outputs and inputs of a block, for the share of blocks that are all zero.

    Returns:
        A table with each matrix's layer, shape, parameters, format, sparsity, bits, bytes, `flops` and
        `flops_left`, those with a nonzero weight. The summary has the totals, with vectors and buffers,
        and the shares of zeros and of empty blocks in the pruned layers.

    >>> sf.analysis.layers(torch.nn.Linear(8, 4), example=torch.randn(2, 8))["weight"]["flops"]
    128
    """
    leaves = model_state.by_own_name(
        model, dict(model.named_parameters()) if tree is None else tree, will_run=False
    )
    layouts, buffers = all_weights(model), dict(model.named_buffers())
    flops = {} if example is None else _flops(model, layouts, example)
    rows = {name: size_row(leaf, layouts.layout_of(name), block) for name, leaf in leaves.items()}
    summary = size_summary(
        {name: row for name, row in rows.items() if name not in buffers}.values()
    )
    summary["bytes"] = sum(row["bytes"] for row in rows.values())
    shown: dict[str, Row] = {}
    known = product_names(model) | embedding_names(model)
    for name in layouts:
        kind = type(model.get_submodule(name.rpartition(".")[0])).__name__
        shown[name] = {"layer": kind, **visible(rows[name])}
        if flops:
            own = flops.get(name, 0 if name in known else None)
            left = own and round(own * (1 - rows[name]["sparsity"]))
            shown[name] |= {"flops": own, "flops_left": left}
    if flops:
        saved = sum(row["flops"] - row["flops_left"] for row in shown.values() if row["flops"])
        summary |= {"flops": flops[""], "flops_left": flops[""] - saved}
    return Table(shown, "Layers", summary)


def zeros(
    tree: Tree,
    where: Selector = "*",
    *,
    axis: int | None = None,
    block: tuple[int, int] | None = None,
) -> Table:
    """Shows where the zeros of each leaf are.

    Args:
        tree: parameters, or what `sf.finalize` returned.
        where: a selector of weights.
        axis: also give the sparsity at each index `along_axis`, and the share of `empty_slices`.
        block: also give the share of `empty_blocks` of this many outputs and inputs.

    Returns:
        A table with each leaf's `sparsity`, and the columns that `axis` and `block` ask for.

    >>> sf.analysis.zeros({"w": torch.tensor([[0.0, 0.0], [0.0, 1.0]])}, axis=0)["w"]
    {'sparsity': 0.75, 'empty_slices': 0.5, 'along_axis': [1.0, 0.5]}
    """
    leaves = {n: x for n, x in trees.named(tree).items() if isinstance(x, Tensor | Compressed)}
    rows = {}
    for name, layout in select_weights(where, meta_leaves(leaves)).items():
        kept = _nonzero(leaves[name])
        row: Row = {"sparsity": 1 - int(kept.count_nonzero()) / kept.numel()}
        rows[name] = row
        if axis is not None:
            if not -kept.ndim <= axis < kept.ndim:
                raise ValueError(f"{name!r} has no axis {axis}. Leave it out of the selector.")
            along = 1 - kept.movedim(axis, 0).reshape(kept.shape[axis], -1).double().mean(1)
            row |= {
                "empty_slices": float((along == 1).double().mean()),
                "along_axis": along.tolist(),
            }
        if block is not None:
            empty, count = _empty_blocks(kept, layout, block)
            row["empty_blocks"] = empty / count
    return Table(rows, "Zeros")


def size_row(leaf: Tensor | Compressed, layout: Layout, block: tuple[int, int]) -> Row:
    """One leaf's row. For a pruned leaf, "_blocks" counts the empty blocks and all blocks."""
    kept, size = _nonzero(leaf), stored_bytes(leaf)
    count, empty = kept.numel(), kept.numel() - int(kept.count_nonzero())
    format = getattr(leaf, "format", None)
    # Rounding leaves zeros too, and a float layer may hold a few by chance.
    pruned = getattr(leaf, "mask", None) is not None or (
        not format and kept.ndim > 1 and empty > count / 100
    )
    return {
        "shape": list(leaf.shape),
        "parameters": count,
        "format": format.name if format else str(leaf.dtype).removeprefix("torch."),
        "sparsity": empty / max(1, count),
        "bits": 8 * size / max(1, count),
        "bytes": size,
        "_blocks": _empty_blocks(kept, layout, block) if pruned and kept.ndim else None,
    }


def visible(row: Mapping[str, Any]) -> Row:
    return {key: value for key, value in row.items() if not key.startswith("_")}


def size_summary(rows: Iterable[Row]) -> Row:
    rows = list(rows)
    pruned = [row for row in rows if row["_blocks"]]

    def sparsity(some: list[Row]) -> float:
        total = sum(row["parameters"] for row in some)
        return sum(row["sparsity"] * row["parameters"] for row in some) / total if total else 0.0

    parameters, size = (sum(row[key] for row in rows) for key in ("parameters", "bytes"))
    empty, blocks = (sum(row["_blocks"][at] for row in pruned) for at in (0, 1))
    return {
        "parameters": parameters,
        "bytes": size,
        "bits": 8 * size / max(1, parameters),
        "sparsity": sparsity(rows),
        "sparsity_of_pruned_layers": sparsity(pruned),
        "empty_blocks_of_pruned_layers": empty / max(1, blocks),
    }


def _nonzero(leaf: Tensor | Compressed) -> Tensor:
    values = dense(leaf) if isinstance(leaf, Compressed) else leaf.detach()
    return (values.float() if values.is_floating_point() and values.itemsize == 1 else values) != 0


def _empty_blocks(kept: Tensor, layout: Layout, block: tuple[int, int]) -> tuple[int, int]:
    used = layout.tile(kept.view(torch.uint8), (*block, 1)).amax(WITHIN_BLOCK)
    return used.numel() - int(used.count_nonzero()), used.numel()


def _flops(model: nn.Module, layouts: Mapping[str, Layout], example: Any) -> dict[str, int]:
    """By layer, and under "" for the whole model, as torch counts them."""
    from torch.utils.flop_counter import FlopCounterMode

    counter = FlopCounterMode(
        display=False, custom_mapping={grouped_mm_operator(): _grouped_mm_flops}
    )
    found: dict[str, int] = collections.defaultdict(int)

    def read(name: str, sign: int, values: Tensor) -> Tensor:
        found[name] += sign * counter.get_total_flops()
        return values

    hooks = {name: functools.partial(read, name, -1) for name in layouts}
    hooks |= {f"{name}:output": functools.partial(read, name, 1) for name in layouts}
    args, kwargs = copy_call(call_of(model, example))
    # The counter knows no fused attention for the CPU.
    with (
        sdpa_kernel(SDPBackend.MATH),
        counter,
        Tap(dict(model.named_parameters()), hooks),
    ):
        run_in_eval_mode(model, lambda: model(*args, **kwargs))
    return {**found, "": counter.get_total_flops()}


def _grouped_mm_flops(rows: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    """torch does not count a grouped product."""
    return 2 * rows.numel() * weight[-1]
