"""What each target supports."""

from __future__ import annotations

from typing import Literal

from torch import nn

from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.base.validation import format_names
from sparsefn.export.executorch import program
from sparsefn.export.gguf.tensors import gguf_support
from sparsefn.export.huggingface import plan
from sparsefn.export.onnx.tables import onnx_support
from sparsefn.export.torch import module
from sparsefn.models import state as model_state

_COLUMNS = ("layers", "weights", "inputs", "fusions")
_INTEGERS = "integers of up to 8 bits, a scale for each output"
_MATRICES = "Linear, Embedding, Conv1D, experts"
_KERNELS = {
    "module": {
        "int8": (
            "linear, convolution",
            _INTEGERS,
            "integers of up to 8 bits; static for a convolution",
            "BatchNorm, activation function, the next layer's rounding",
        ),
        "float": (
            "linear, convolution",
            "as for int8, where that is slower",
            "8-bit integers, which are not rounded",
            "BatchNorm, activation function",
        ),
        "int4 weights": ("linear", "integers of up to 4 bits, groups a multiple of 32", "any", ""),
        "int8 weights": ("linear", _INTEGERS, "any", ""),
        "bfloat16 weights": ("linear", "large, and exact in bfloat16", "any", ""),
        "csr": ("linear", "at least half zeros", "any", ""),
        "bsr": ("linear", "zeros in square blocks of 16 or more", "any", ""),
        "2:4": ("linear, on CUDA", "2:4 in half precision, sizes a multiple of 64", "any", ""),
        "lookup": ("embedding", "any format", "", ""),
        "dense": ("any", "any", "any", ""),
    },
    "program": {
        "int8": (
            "linear, convolution",
            _INTEGERS,
            "static integers of up to 8 bits",
            "BatchNorm, ReLU, ReLU6, residual add",
        ),
        "dynamic int8": ("linear", _INTEGERS, "integers of up to 8 bits", "BatchNorm"),
        "dynamic int4": (
            "linear",
            "integers of up to 4 bits, groups a multiple of 32",
            "integers of up to 8 bits",
            "BatchNorm",
        ),
        "float": ("any", "any", "any", "BatchNorm"),
    },
    "onnx": {
        "QDQ": (
            "linear, convolution",
            _INTEGERS,
            "static integers of up to 8 bits",
            "BatchNorm, ReLU, residual add",
        ),
        "dynamic int8": (
            "linear, LSTM, GRU",
            _INTEGERS,
            "8-bit integers, with a dynamic scale for the tensor or for each token",
            "",
        ),
        "MatMulNBits": (
            "linear",
            "integers of up to 8 bits, groups a multiple of 16",
            "floats, or integers",
            "",
        ),
        "float": ("any", "any", "floats, or integers", ""),
    },
    "huggingface": {
        "pack-quantized": (
            "Linear, Embedding, Conv1D, experts",
            "integers of up to 8 bits; groups divide the inputs",
            "floats, or for a Linear integers of up to 8 bits",
            "",
        ),
        "naive-quantized": (
            "Linear, Embedding",
            "integers in bytes, where a model loads no packed ones",
            "floats, or integers of up to 8 bits",
            "",
        ),
        "int-quantized": ("Linear", "8-bit integers", "8-bit integers", ""),
        "float-quantized": ("Linear, Conv1D, experts", "FP8 e4m3", "floats, or FP8 e4m3", ""),
        "nvfp4-pack-quantized": ("Linear, experts", "NVFP4", "floats, or NVFP4", ""),
        "mxfp4-pack-quantized": ("Linear, experts", "MXFP4", "floats, or MXFP4", ""),
        "mxfp4": ("gpt-oss's experts", "MXFP4, with all other layers in float", "floats", ""),
        "dense": ("any", "floats, pruned or not", "floats", ""),
    },
    "gguf": {
        "Q4_0, Q5_0, Q8_0": (
            _MATRICES,
            "those formats, or signed integers in groups of 32",
            "floats",
            "",
        ),
        "Q4_1, Q5_1": (
            _MATRICES,
            "those formats, or unsigned integers in groups of 32",
            "floats",
            "",
        ),
        "IQ4_NL": (_MATRICES, "that format; rows a multiple of 32", "floats", ""),
        "Q2_K to Q6_K, IQ4_XS": (_MATRICES, "those formats; rows a multiple of 256", "floats", ""),
        "F32, F16, BF16": ("any", "floats, pruned or not", "floats", ""),
    },
}
_SUPPORT_TABLES = {
    "module": module.module_support,
    "program": program.program_support,
    "onnx": onnx_support,
    "huggingface": plan.folder_support,
    "gguf": gguf_support,
}


def support(
    target: Literal["module", "program", "onnx", "huggingface", "gguf"],
    model: nn.Module | None = None,
    small: Tree = None,
) -> Table:
    """Lists what a target supports, or what it would make of one model. Nothing is exported.

    Args:
        target: "module", "program", "onnx", "huggingface" or "gguf", after the function of `sf.export`.
        model: the module to ask about. It goes with `small`.
        small: its compressed weights, from `sf.finalize`.

    Returns:
        With no model, a row for each kernel, with the `layers`, `weights`, `inputs` and `fusions`
        that it takes. With one, a row for each compressed weight, with its `kernel` or the reason
        why it is `refused`.

    >>> sf.export.support("onnx")["QDQ"]["fusions"]
    'BatchNorm, ReLU, residual add'
    """
    if target not in _KERNELS:
        raise ValueError(f"there is no target {target!r}. Choose among {format_names(_KERNELS)}.")
    if (model is None) != (small is None):
        raise ValueError("model and small go together: pass both, or neither")
    if model is not None:
        model, small = model_state.without_parametrizations(
            model, small, keep_weight_norm=target == "huggingface"
        )
        return _SUPPORT_TABLES[target](model, model_state.by_own_name(model, small))
    rows = {name: dict(zip(_COLUMNS, row, strict=True)) for name, row in _KERNELS[target].items()}
    return Table(rows, f"sf.export.{target}")
