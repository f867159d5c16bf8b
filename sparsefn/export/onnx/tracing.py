"""Tracing a model into an ONNX graph of markers."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import sys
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


def traces(
    model: nn.Module,
    leaves: dict[str, Any],
    signature: Signature,
    output_names: Sequence[str],
    opset: int,
) -> Iterator[Traced]:
    """Traces of `model` on `leaves`, each with fewer free axes. There is at least one."""
    module = TraceableModel(model, leaves, lambda *args: tuple(signature.call(*args).values()))
    failures, attempts = [], _attempts(signature)
    for axes in attempts:
        try:
            graph = _export(module.eval(), signature._replace(axes=axes), output_names, opset)
        except torch.onnx.OnnxExporterError as error:
            failures.append(error)
        else:
            yield Traced(graph, collapse_layers(graph, leaves), leaves)
    if len(failures) == len(attempts):
        raise ValueError(
            f"torch.onnx cannot trace this {type(model).__name__}: {_cause(failures[0])}. Export a "
            "module that leaves out that step, or use sf.export.module."
        ) from failures[0]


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
    inputs = tuple(leaf.clone() for leaf in signature.inputs.values())
    options = {"input_names": list(signature.inputs), "output_names": list(names)}
    export: Any = functools.partial(
        torch.onnx.export, **options, opset_version=opset, verbose=False
    )  # type: ignore[arg-type]
    with torch.no_grad(), quiet():
        try:
            program = export(module, inputs, dynamic_shapes=(free,))
        except torch.onnx.OnnxExporterError as error:
            is_data_dependent = "data-dependent" in _cause(error)
            if (
                not is_data_dependent
                or (followed := _following_example(module, inputs, free)) is None
            ):
                raise
            program = export(followed)
    model = program.model
    for part in (model.graph, *graphs.all_nodes(model.graph), *graphs.all_values(model.graph)):
        part.metadata_props.clear()  # stack traces, with this machine's paths
    return model


def _following_example(module: nn.Module, inputs: Any, free: Any) -> Any:
    """A program that follows the example where the code asks whether a selection is empty or large.

    A detector does so around its non-maximum suppression. It is None if the code branches on a
    tensor's values, or needs an exact count, as other inputs would then take another path.
    """
    try:
        program = torch.export.draft_export(module, inputs, dynamic_shapes=(free,))
    except Exception:  # the first error says more
        return None
    for node in program.graph.nodes:
        operator = str(node.target)
        if operator.startswith(("aten.item", "aten._local_scalar_dense")):
            return None
        if "_assert_scalar" in operator and re.search(
            r"expression Eq\([^,]*\bu\d+.*, \d+\) on", node.args[1]
        ):
            return None
    return program


def _cause(error: BaseException | None) -> str:
    while error is not None and error.__cause__ is not None:
        error = error.__cause__
    return re.sub(r"\x1b\[\d+m", "", str(error)).strip().partition("\n")[0][:300].rstrip(".")


class _WithoutGraphs:
    """A stream that drops the partial graph which a failed trace prints. A spinner still gets through."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if "def forward(self" in text else int(self.stream.write(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silences the exporter's remarks on its own internals and on optional packages."""
    loggers = [logging.getLogger(f"torch.{name}") for name in ("onnx", "export", "fx")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    stream: Any = _WithoutGraphs(sys.stderr)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(stream):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
