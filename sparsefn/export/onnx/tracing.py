"""Tracing a model into an ONNX graph of markers."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from sparsefn.base.optional_imports import import_optional
from sparsefn.export.onnx import graphs
from sparsefn.export.onnx.graphs import MARKERS, Model
from sparsefn.export.onnx.layers import collapse_layers
from sparsefn.export.onnx.lowering import Traced
from sparsefn.export.onnx.signature import Axes, Signature
from sparsefn.export.onnx.traceable import TraceableModel
from sparsefn.models.isolation import run_in_eval_mode

_TORCHSCRIPT_OPSET = 20  # the highest that the older tracer writes
_NOISY = ("torch.onnx", "torch.export", "torch.fx", "onnxscript")


def traces(
    model: nn.Module,
    leaves: dict[str, Any],
    signature: Signature,
    output_names: Sequence[str],
    opset: int,
) -> Iterator[Traced]:
    """Traces of `model` on `leaves`, each with fewer free axes. There is at least one."""
    module = TraceableModel(model, leaves, lambda *args: tuple(signature.call(*args).values()))
    attempts = [*_lengthened(model, signature)]
    attempts += [signature._replace(axes=axes) for axes in _attempts(signature)]
    failures = []
    for attempt in attempts:
        try:
            graph = _export(module.eval(), attempt, output_names, opset)
        except torch.onnx.OnnxExporterError as error:
            failures.append(error)
        else:
            yield Traced(graph, collapse_layers(graph, leaves), leaves)
    if len(failures) == len(attempts):
        raise ValueError(
            f"torch.onnx cannot trace this {type(model).__name__}: {_cause(failures[0])}. Export a "
            "module that leaves out that step, or use sf.export.module."
        ) from failures[0]


def _lengthened(model: nn.Module, signature: Signature) -> Iterator[Signature]:
    """The example with two entries on each free axis that has one, if the model takes that.

    At one, reshapes and copies take short cuts that are wrong at any other size.
    """
    inputs = {name: x.clone() for name, x in signature.inputs.items()}
    short = [
        (name, axis)
        for name, axes in signature.axes.items()
        for axis, label in axes.items()
        if inputs[name].shape[axis] == 1 and (label == "batch" or not signature.others)
    ]
    for name, axis in short:
        inputs[name] = inputs[name].repeat_interleave(2, axis)
    if not short:
        return
    try:
        with torch.no_grad():
            run_in_eval_mode(model, lambda: signature.call(model, *inputs.values()))
    except Exception:  # whatever the model's own code raises for a size that it cannot take
        return
    yield signature._replace(inputs=inputs)


def _attempts(signature: Signature) -> list[Axes]:
    """The free axes to try in turn: all, then the batch alone, then none."""
    if signature.demanded:
        return [signature.axes]
    batch = {
        n: {a: x for a, x in axes.items() if x == "batch"} for n, axes in signature.axes.items()
    }
    tries: list[Axes] = [signature.axes, batch, {name: {} for name in batch}]
    return [axes for at, axes in enumerate(tries) if axes not in tries[:at]]


def _export(
    module: TraceableModel, signature: Signature, names: Sequence[str], opset: int
) -> Model:
    free = tuple(dict.fromkeys(signature.axes[n], torch.export.Dim.AUTO) for n in signature.inputs)
    inputs = tuple(leaf.clone() for leaf in signature.inputs.values())
    export: Any = torch.onnx.export
    export = functools.partial(
        export, module, inputs, input_names=list(signature.inputs), output_names=list(names)
    )
    with torch.no_grad(), quiet():
        try:
            model = export(dynamic_shapes=(free,), opset_version=opset, verbose=False).model
        except torch.onnx.OnnxExporterError as error:
            # Only where the code asks how many rows it has selected. A branch on values stays refused.
            if "(Size-like symbols: u" not in _cause(error):
                raise
            try:
                with module.holding_weights():
                    model = _with_torchscript(export, signature, opset)
            except Exception:  # the first error says more
                raise error from error.__cause__
    for part in (model.graph, *graphs.all_nodes(model.graph), *graphs.all_values(model.graph)):
        part.metadata_props.clear()  # stack traces, with this machine's paths
    _rename_clashes(model.graph)
    return model


def _rename_clashes(graph: graphs.Graph) -> None:
    """The tracer names values for their operators, and an input or an output may be called `cat` too."""
    ends = [*graph.inputs, *graph.outputs]
    taken = {value.name for value in ends}
    for value in graphs.all_values(graph):
        if value.name in taken and value not in ends:
            value.name = f"{value.name}:inner"


def _with_torchscript(export: Any, signature: Signature, opset: int) -> Model:
    """torch's older tracer, for which detectors have written their non-maximum suppression."""
    file, axes = io.BytesIO(), {name: dict(free) for name, free in signature.axes.items()}
    opset = min(opset, _TORCHSCRIPT_OPSET)
    export(file, dynamo=False, dynamic_axes=axes, opset_version=opset, custom_opsets={MARKERS: 1})
    model = graphs.onnx_ir().from_proto(
        import_optional("onnx", "onnx").load_from_string(file.getvalue())
    )
    return import_optional("onnxscript.optimizer", "onnx").optimize(model)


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
    loggers = [logging.getLogger(name) for name in _NOISY]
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
