"""Number formats, for `sf.quantize` and `sf.quantize_activations`."""

from sparsefn.formats.codebook import Codebook, codebook, nf4
from sparsefn.formats.floating import bfloat16, float16, fp8, mxfp4, nvfp4
from sparsefn.formats.format import Format
from sparsefn.formats.gguf import gguf
from sparsefn.formats.integer import integer, ternary

__all__ = [
    "Codebook",
    "Format",
    "bfloat16",
    "codebook",
    "float16",
    "fp8",
    "gguf",
    "integer",
    "mxfp4",
    "nf4",
    "nvfp4",
    "ternary",
]
