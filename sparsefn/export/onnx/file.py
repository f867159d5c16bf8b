"""Writing a compressed model as an ONNX file."""

from __future__ import annotations

import contextlib
import logging
import re
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparsefn.base import outputs
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import PathLike
from sparsefn.base.progress import spinner
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree, map_tensors
from sparsefn.export.huggingface.kv_cache import decoder_signature
from sparsefn.export.layer_table import layer_table, require_support
from sparsefn.export.onnx import saturation
from sparsefn.export.onnx.plan import operator_for, plan_graph, to_cpu_float32, unsupported_reason
from sparsefn.export.onnx.signature import Signature, forward_signature
from sparsefn.export.onnx.traceable import TraceableModel
from sparsefn.formats.compressed import dense, recipe_of
from sparsefn.models import state as model_state
from sparsefn.models.graph import trace_operations
from sparsefn.models.isolation import run_in_eval_mode

_OPSET = 21
_LARGEST = 2**31 - 2**26  # protobuf holds 2 GB
_PRODUCER = "sparsefn"


def onnx(
    model: nn.Module,
    small: Tree,
    example: Any,
    path: PathLike,
    *,
    cache: bool = False,
    exact: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes `model` as an ONNX file for ONNX Runtime, with the codes and scales of `small`.

    The graph computes in float32. Weights of over 2 GB go in a second file beside `path`.

    Args:
        model: the module, which gives the computation.
        small: its compressed weights, from `sf.finalize`. If they were trained apart from `model`,
            they must come with their buffers.
        example: one batch. The batch and sequence axes stay free wherever the model allows.
        path: the file to write.
        cache: for a causal language model, take and return the KV cache, to decode token by token.
        exact: round just as `sf.apply` does, at a cost in speed. By default convolutions and their
            residual adds give 8-bit results, and weight-only products round their inputs to 8 bits.
        overwrite: replace a file that this function did not write.

    Raises:
        ValueError: if ONNX cannot express a layer (`sf.export.support` lists them), or if `path`
            holds something else.
        OSError: if the file cannot be written.

    >>> import tempfile
    >>> model = torch.nn.Sequential(torch.nn.Linear(32, 4))
    >>> tx = sf.quantize(sf.weights(model), sf.formats.integer(4, group=32))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     sf.export.onnx(model, small, torch.randn(2, 32), f"{folder}/model.onnx")
    """
    import_optional("onnx.checker", "onnx")
    import_optional("onnxscript", "onnx")
    model, small = model_state.without_parametrizations(model, small)
    leaves = {n: to_cpu_float32(x) for n, x in model_state.by_own_name(model, small).items()}
    require_support("ONNX", onnx_support(model, leaves))
    outputs.check_file(path, _EXPORT, overwrite=overwrite)
    with spinner("Exporting to ONNX"):
        model = model_state.copy_with(model, dense(leaves)).to("cpu", torch.float32).eval()
        example = map_tensors(to_cpu_float32, example)
        signature = (decoder_signature if cache else forward_signature)(model, example)
        named = run_in_eval_mode(model, lambda: signature.call(model, *signature.inputs.values()))
        plan = plan_graph(model, leaves, trace_operations(model, example), exact)
        graph = TraceableModel(
            model, plan, lambda *args: tuple(signature.call(*args).values()), exact
        )
        program = _trace(graph.eval(), signature, list(named))
        saturation.add_saturation_guard(program.model.graph)
        if recipe := recipe_of(leaves):
            program.model.metadata_props["sparsefn.recipe"] = recipe
        _write(program.model, path, overwrite)


def onnx_support(model: nn.Module, leaves: dict[str, Any]) -> Table:
    """The operator of each compressed layer, or why it is refused."""
    return layer_table(
        model, leaves, lambda name, leaf: (operator_for(leaf), unsupported_reason(leaf))
    )


def _trace(graph: TraceableModel, signature: Signature, output_names: list[str]) -> Any:
    free = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in signature.axes.values())
    with torch.no_grad(), _quiet():
        program: Any = torch.onnx.export(
            graph,
            tuple(leaf.clone() for leaf in signature.inputs.values()),
            input_names=list(signature.inputs),
            output_names=output_names,
            dynamic_shapes=(free,),
            opset_version=_OPSET,
            verbose=False,
        )
    _name_axes(program.model, signature)
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    return program


def _name_axes(model: Any, signature: Signature) -> None:
    """Gives the free axes names such as "batch", in place of the tracer's "s21"."""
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


def _write(model: Any, path: PathLike, overwrite: bool) -> None:
    """Saves the model. Past protobuf's limit the weights go in a file of their own.

    Its name is new each time, so the earlier model stays whole until the one rename that replaces it.
    """
    model.producer_name, model.producer_version = _PRODUCER, None
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    target = Path(path).resolve()
    weights = f"{target.name}.{uuid.uuid4().hex[:8]}.weights" if size > _LARGEST else None
    with outputs.replacing_file(path, _EXPORT, overwrite=overwrite) as draft:
        stale = _weight_files(target)
        import_optional("onnx_ir", "onnx").save(model, draft, "protobuf", weights)
        import_optional("onnx.checker", "onnx").check_model(draft)
        if weights is not None:
            outputs.move_into_place(draft.with_name(weights), target.with_name(weights))
    for file in stale:
        file.unlink(missing_ok=True)


def _weight_files(path: Path) -> list[Path]:
    """The files that an earlier export at `path` keeps its weights in."""
    pattern = re.escape(path.name) + r"\.[0-9a-f]{8}\.weights"
    files = [file for file in path.parent.glob("*.weights") if re.fullmatch(pattern, file.name)]
    if not files or not path.exists() or not _is_export(path):
        return []
    graph = path.read_bytes()
    return [file for file in files if file.name.encode() in graph]


def _is_export(path: Path) -> bool:
    # The producer's name is protobuf's field 2, after the two bytes of the IR version.
    producer = outputs.head(path)[2:]
    if producer.startswith(b"\x12\x08" + _PRODUCER.encode()):
        return True
    if not producer.startswith(b"\x12\x07pytorch"):
        return False
    # The first release left torch as the producer, but named tensors such as "fc/weight:codes".
    model = import_optional("onnx", "onnx").ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except import_optional("google.protobuf.message", "onnx").DecodeError:
        return False
    own_name = re.compile(r"\w[\w/]*/(weight|bias)|\w[\w/]*:(codes|tiles|step)")
    if any(own_name.fullmatch(tensor.name) for tensor in model.graph.initializer):
        return True
    # A bare layer has no such names. Its weight was traced as a buffer, and its input as `*inputs`.
    traced = "".join(entry.value for entry in model.graph.metadata_props)
    return "\nb_weight: BUFFER " in traced and "\ninputs_0: USER_INPUT\n" in traced


_EXPORT = outputs.FileKind("an ONNX file that sparsefn wrote", _is_export, (".onnx",))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the exporter's remarks on its own internals and on optional packages."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
