"""Tracing a model into an ONNX graph of markers."""

from __future__ import annotations

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from sparsefn.export.onnx import graphs
from sparsefn.export.onnx.graphs import Model
from sparsefn.export.onnx.layers import collapse_layers
from sparsefn.export.onnx.lowering import Traced
from sparsefn.export.onnx.signature import Axes, Signature
from sparsefn.export.onnx.traceable import TraceableModel


def trace(
    model: nn.Module,
    leaves: dict[str, Any],
    signature: Signature,
    output_names: Sequence[str],
    opset: int,
) -> Traced:
    """Traces `model` on `leaves`. If it must, it fixes the axes that the user did not ask for."""
    module = TraceableModel(model, leaves, lambda *args: tuple(signature.call(*args).values()))
    first: Exception | None = None
    for axes in _attempts(signature):
        try:
            graph = _export(module.eval(), signature._replace(axes=axes), output_names, opset)
        except torch.onnx.OnnxExporterError as error:
            first = first or error
        else:
            return Traced(graph, collapse_layers(graph, leaves), leaves)
    raise ValueError(
        f"torch.onnx cannot trace this {type(model).__name__}: {_cause(first)}. Export a module that "
        "leaves out that step, or use sf.export.module."
    ) from first


def _attempts(signature: Signature) -> list[Axes]:
    """The free axes to try in turn: all, then the batch alone, then none."""
    if signature.demanded:
        return [signature.axes]
    batch = {
        n: {a: x for a, x in axes.items() if x == "batch"} for n, axes in signature.axes.items()
    }
    tries: list[Axes] = [signature.axes, batch, {name: {} for name in batch}]
    return [axes for at, axes in enumerate(tries) if axes not in tries[:at]]


def _export(module: nn.Module, signature: Signature, names: Sequence[str], opset: int) -> Model:
    free = tuple(dict.fromkeys(signature.axes[n], torch.export.Dim.AUTO) for n in signature.inputs)
    with torch.no_grad(), quiet():
        program: Any = torch.onnx.export(
            module,
            tuple(leaf.clone() for leaf in signature.inputs.values()),
            input_names=list(signature.inputs),
            output_names=list(names),
            dynamic_shapes=(free,),
            opset_version=opset,
            verbose=False,
        )
    model = program.model
    for part in (model.graph, *graphs.all_nodes(model.graph), *graphs.all_values(model.graph)):
        part.metadata_props.clear()  # stack traces, with this machine's paths
    return model


def _cause(error: BaseException | None) -> str:
    while error is not None and error.__cause__ is not None:
        error = error.__cause__
    return re.sub(r"\x1b\[\d+m", "", str(error)).strip().partition("\n")[0][:300].rstrip(".")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the exporter's remarks on its own internals and on optional packages."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
