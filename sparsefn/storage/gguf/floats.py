"""The values of a GGUF tensor of any type, as the `gguf` package decodes them."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.storage.gguf.container import package

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_PLAIN = {**FLOATS, "F64": torch.float64}
INTEGERS = {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}


def decoded(rows: Tensor, kind: str, dtype: torch.dtype = torch.float32) -> Tensor:
    """The floats of `rows`, whose last axis has the bytes of a row of the type `kind`."""
    if plain := _PLAIN.get(kind) or INTEGERS.get(kind):
        return rows.contiguous().view(plain).to(dtype)
    gguf, flat = package(), rows.reshape(-1, rows.shape[-1])
    number = gguf.GGMLQuantizationType[kind]
    out = torch.empty(gguf.quant_shape_from_byte_shape(flat.shape, number), dtype=dtype)
    step = max(1, CHUNK // out.shape[1])
    for source, target in zip(flat.split(step), out.split(step), strict=True):
        # As one row, since the package takes only a few at a time.
        values = gguf.quants.dequantize(source.reshape(1, -1).numpy(), number)
        target.copy_(torch.from_numpy(values).view(target.shape))
    return out.view(*rows.shape[:-1], -1)
