"""Writing a compressed model as an ONNX file."""

from __future__ import annotations

import contextlib
import glob
import logging
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import replacing_file
from sparsefn.base.progress import spinner
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree, map_tensors
from sparsefn.export.onnx import saturation
from sparsefn.export.onnx.graph import Graph
from sparsefn.export.onnx.plan import in_float32, operator_for, refusal
from sparsefn.export.onnx.plan import planned as plan_layers
from sparsefn.export.onnx.signature import Signature, plain, with_cache
from sparsefn.export.refusals import listed, require_support
from sparsefn.formats.compressed import dense, recipe_of
from sparsefn.models import state as model_state
from sparsefn.models.graph import eval_mode, trace_operations

_OPSET = 21
_LARGEST = 2**31 - 2**26  # protobuf holds 2 GB


def onnx(
    model: nn.Module,
    small: Tree,
    example: Any,
    path: str | os.PathLike[str],
    *,
    cache: bool = False,
    exact: bool = False,
) -> None:
    """Write `model`, with the codes and scales of `small`, for ONNX Runtime. It computes in float32.

    Args:
        example: one batch. The batch and sequence axes stay free wherever the model allows.
        cache: for a causal language model: take and return keys and values, to decode token by token.
        exact: round just as `sf.apply` does, at a cost in speed. By default convolutions and their
            residual adds give 8-bit results, and weight-only products round their inputs to 8 bits.
    """
    checker = import_optional("onnx.checker", "onnx")
    import_optional("onnxscript", "onnx")
    leaves = {n: in_float32(x) for n, x in model_state.by_own_name(model, small).items()}
    require_support("ONNX", plan(model, leaves))
    with replacing_file(Path(path)) as draft, spinner("Exporting to ONNX"):
        model = model_state.copy_with(model, dense(leaves)).to("cpu", torch.float32).eval()
        example = map_tensors(in_float32, example)
        signature = (with_cache if cache else plain)(model, example)
        with eval_mode(model):
            outputs = list(signature.call(model, *signature.inputs.values()))
        planned = plan_layers(model, leaves, trace_operations(model, example), exact)
        graph = Graph(model, planned, lambda *args: tuple(signature.call(*args).values()), exact)
        program = _traced(graph.eval(), signature, outputs)
        saturation.guard(program.model.graph)
        if recipe := recipe_of(leaves):
            program.model.metadata_props["sparsefn.recipe"] = recipe
        data = _write(program.model, draft, Path(path).resolve())
        checker.check_model(draft)
        if data is not None:
            data.replace(Path(path).resolve().with_name(data.name))
    for stale in (
        Path(path).resolve().parent.glob(f"{glob.escape(Path(path).name)}.{'?' * 8}.weights")
    ):
        if data is None or stale.name != data.name:
            stale.unlink()


def plan(model: nn.Module, leaves: dict[str, Any]) -> Table:
    return listed(
        model,
        leaves,
        lambda name, leaf: (operator_for(leaf), refusal(leaf)),
    )


def _traced(graph: Graph, signature: Signature, outputs: list[str]) -> Any:
    free = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in signature.axes.values())
    with torch.no_grad(), _quiet():
        program: Any = torch.onnx.export(
            graph,
            tuple(leaf.clone() for leaf in signature.inputs.values()),
            input_names=list(signature.inputs),
            output_names=outputs,
            dynamic_shapes=(free,),
            opset_version=_OPSET,
            verbose=False,
        )
    _name_axes(program.model, signature)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def _name_axes(model: Any, signature: Signature) -> None:
    """Say "batch" in place of the tracer's "s21"."""
    ir, graph = import_optional("onnx_ir", "onnx"), model.graph
    names: dict[Any, str | int] = {}
    for node in graph:  # the tracer cannot know that these operators fix a width
        if (
            node.op_type in ("MatMul", "Gemm", "MatMulNBits")
            and not node.attributes.get_int("transB")
            and all(x.shape for x in node.inputs[:2])
        ):
            width = node.attributes.get_int("K") or node.inputs[1].shape[-2:][0]
            if isinstance(width, int):
                names[node.inputs[0].shape[-1]] = width
    for value, axes in zip(graph.inputs, signature.axes.values(), strict=True):
        for axis, label in axes.items():
            if not isinstance(size := value.shape[axis], int) and size not in names:
                taken = sum(str(name).startswith(label) for name in names.values())
                names[size] = f"{label}_{taken}" if taken and label != "batch" else label
    for value in (*graph.inputs, *(output for node in graph for output in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape([n if isinstance(n, int) else names.get(n) for n in value.shape])


def _write(model: Any, draft: Path, target: Path) -> Path | None:
    """Past protobuf's limit the weights go in a file of their own, under a name that is new."""
    ir = import_optional("onnx_ir", "onnx")
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    name = f"{target.name}.{uuid.uuid4().hex[:8]}.weights" if size > _LARGEST else None
    ir.save(model, draft, "protobuf", name)
    return None if name is None else draft.with_name(name)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter remarks on its own workings, and on packages that it could translate."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
