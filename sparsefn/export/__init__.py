"""Taking a finalized tree to where it runs faster: torch's kernels, ONNX Runtime, transformers."""

from sparsefn.export.hf_folder import huggingface
from sparsefn.export.onnx_file import onnx
from sparsefn.export.targets import support
from sparsefn.export.torch_module import kernels, module

__all__ = ["huggingface", "kernels", "module", "onnx", "support"]
