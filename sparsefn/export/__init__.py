"""Taking a finalized tree to where it runs faster: torch's kernels, ONNX, transformers, llama.cpp."""

from sparsefn.export.executorch.program import program
from sparsefn.export.gguf.file import gguf
from sparsefn.export.huggingface.folder import huggingface
from sparsefn.export.huggingface.schemes import scheme
from sparsefn.export.kernel_table import kernels
from sparsefn.export.onnx.file import onnx
from sparsefn.export.targets import support
from sparsefn.export.torch.module import module

__all__ = ["gguf", "huggingface", "kernels", "module", "onnx", "program", "scheme", "support"]
