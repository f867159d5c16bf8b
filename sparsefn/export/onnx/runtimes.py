"""Loading and running an ONNX file, and asking the runtime what it made of each layer."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.trees import Leaves
from sparsefn.export.onnx import graphs

RUNTIMES = {"onnxruntime": "ONNX Runtime", "openvino": "OpenVINO", "tensorrt": "TensorRT"}
_INTEGER_OPERATORS = re.compile(r"QLinear|QGemm|QAttention|.*Integer|DynamicQuantize|MatMulNBits")


class RuntimeFailure(Exception):
    """The runtime refused to load a file, or to run it."""


class Session(NamedTuple):
    """A loaded file.

    Attributes:
        run: gives the outputs in order.
        integer_operators: the integer operators of the optimized graph, by the key of their weight.
            It is None if the runtime was not asked, or cannot be.
    """

    run: Callable[[Leaves], list[torch.Tensor]]
    integer_operators: dict[str, list[str]] | None = None


def require_runtime(runtime: str) -> None:
    if runtime not in RUNTIMES:
        raise ValueError(
            f"runtime must be one of {', '.join(map(repr, RUNTIMES))}, not {runtime!r}"
        )
    import_optional(
        *(("openvino", "openvino") if runtime == "openvino" else ("onnxruntime", "onnx"))
    )


def load(runtime: str, path: Path, *, inspect: bool = False, threads: int = 1) -> Session:
    """A file for TensorRT has only standard operators, and ONNX Runtime runs them unfused."""
    with _failures():
        if runtime == "openvino":
            call, operators = _openvino(path, inspect, threads)
        else:
            call, operators = _onnxruntime(path, runtime == "onnxruntime", inspect, threads)

    def run(inputs: Leaves) -> list[torch.Tensor]:
        with _failures():
            arrays = call({name: x.contiguous().numpy() for name, x in inputs.items()})
        return [torch.as_tensor(array) for array in arrays]

    return Session(run, operators)


@contextlib.contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except (MemoryError, OSError):
        raise
    except Exception as error:  # the runtimes' errors share no class
        raise RuntimeFailure(" ".join(str(error).split())[:400].rstrip(".")) from error


def _onnxruntime(path: Path, optimize: bool, inspect: bool, threads: int) -> tuple[Any, Any]:
    ort = import_optional("onnxruntime", "onnx")
    options, optimized = ort.SessionOptions(), path.with_name("optimized.onnx")
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    elif inspect:
        options.optimized_model_filepath = str(optimized)
        key = "session.optimized_model_external_initializers_file_name"
        options.add_session_config_entry(key, "optimized.weights")
    session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    operators: dict[str, list[str]] | None = None
    if optimize and inspect:
        operators = {}
        for node in graphs.all_nodes(graphs.onnx_ir().load(optimized).graph):
            if _INTEGER_OPERATORS.match(node.op_type):
                for key in _weight_keys(x.name for x in node.inputs if x and x.is_initializer()):
                    operators.setdefault(key, []).append(node.op_type)
    return lambda arrays: session.run(None, arrays), operators


def _openvino(path: Path, inspect: bool, threads: int) -> tuple[Any, Any]:
    core = import_optional("openvino", "openvino").Core()
    # By default some CPUs would compute in bfloat16, and round the inputs of weight-only layers.
    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    model = core.compile_model(core.read_model(path), "CPU", settings)
    names = {name for port in model.inputs for name in port.get_names()}

    def call(arrays: dict[str, Any]) -> Any:
        return model({name: x for name, x in arrays.items() if name in names}).to_tuple()

    operators: dict[str, list[str]] = {}
    for node in model.get_runtime_model().get_ordered_ops() if inspect else ():
        facts = {key: value.astype(str) for key, value in node.get_rt_info().items()}
        is_product = facts["layerType"] in ("Convolution", "FullyConnected", "MatMul")
        if is_product and facts["runtimePrecision"] in ("u8", "i8"):
            for key in _weight_keys(facts["originalLayersNames"].split(",")):
                operators.setdefault(key, []).append(f"{facts['layerType']} int8")
    return call, operators if inspect else None


def _weight_keys(names: Any) -> set[str]:
    """The names of a layer's tensors and of its product start with its key and a colon."""
    return {name.partition(":")[0] for name in names if ":" in name}
