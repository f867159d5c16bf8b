"""Changes to the traced step that make the compiler's code safe under donation, and faster."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.matmul import LARGE, by_onednn, onednn_is_faster
from sparsefn.torch_compat.compiler import inductor_backend

aten = torch.ops.aten

_FRESH_PAGES = 2**23  # results past 32 MB are mapped anew each time; inductor reuses its own


torch.library.define("sparsefn::product", "(Tensor left, Tensor right, Tensor? bias) -> Tensor")
torch.library.impl("sparsefn::product", "cpu", by_onednn)
torch.library.register_fake(
    "sparsefn::product", lambda left, right, bias: left.new_empty(left.shape[0], right.shape[1])
)


def step_backend() -> Callable[..., Any]:
    """Inductor, with these changes as its last pass."""
    onednn = onednn_is_faster()

    def edit(graph: torch.fx.Graph) -> None:
        _read_before_writing(graph)
        for node in graph.nodes:
            if node.target is aten.convolution_backward.default:
                _prefer_channels_last(node)
            elif onednn and node.target in (aten.mm.default, aten.addmm.default):
                _multiply_with_onednn(node)

    return inductor_backend(edit, __file__, str(onednn))


def _read_before_writing(graph: torch.fx.Graph) -> None:
    """Copy an input that is written into another input, as when a link keeps the old weights.

    Inductor drops the clone that would have done it, and then reads what it has overwritten.
    """
    writes: list[Any] = [node for node in graph.nodes if node.target is aten.copy_.default]
    overwritten = {write.args[0] for write in writes}
    for write in writes:
        root = source = write.args[1]
        while getattr(root.target, "is_view", False) or root.target is operator.getitem:
            root = root.args[0]
        if root in overwritten:
            with graph.inserting_after(source if source.op != "placeholder" else writes[0].prev):
                copy = graph.call_function(aten.clone.default, (source,))
            copy.meta["val"] = source.meta["val"].clone()
            write.update_arg(1, copy)


def _prefer_channels_last(node: Any) -> None:
    """Inductor runs convolutions channels last, but gives their backward pass the traced strides.

    In one graph that would store each activation twice, once in each order.
    """
    weight = node.args[2].meta["val"]
    if not weight.is_cpu or weight.ndim != 4:
        return
    if weight.shape[1] == 1 and weight.is_contiguous() and weight.storage_offset() == 0:
        # With one input channel both orders are the same memory, and only strides tell the kernel.
        strides = torch.empty_like(weight, memory_format=torch.channels_last).stride()
        with node.graph.inserting_before(node):
            view = (node.args[2], list(weight.shape), list(strides))
            relabelled = node.graph.call_function(aten.as_strided.default, view)
        relabelled.meta["val"] = weight
        node.update_arg(2, relabelled)
    for source in node.args[:3]:
        if source.op != "placeholder":
            source.meta["val"] = torch.empty_like(
                source.meta["val"], memory_format=torch.channels_last
            )


def _multiply_with_onednn(node: Any) -> None:
    *bias, left, right = node.args
    if not node.kwargs and _suits(*(arg.meta["val"] for arg in (left, right, *bias))):
        node.target = torch.ops.sparsefn.product.default
        node.args = (left, right, bias[0] if bias else None)


def _suits(left: Tensor, right: Tensor, *bias: Tensor) -> bool:
    # Sizes that vary do not count, so the choice is the same whichever batch comes first.
    fixed = [n for n in (*left.shape, right.shape[1]) if isinstance(n, int)]
    result = [n for n in (left.shape[0], right.shape[1]) if isinstance(n, int)]
    return (
        left.is_cpu
        and math.prod(result) < _FRESH_PAGES
        and left.dtype == torch.float32
        and all(b.shape == right.shape[1:] and b.is_contiguous() for b in bias)
        and math.prod(sorted(fixed)[-2:]) >= LARGE
    )
