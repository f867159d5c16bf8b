"""Writing the header of a file, with a checksum that marks the file as ours."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sparsefn.base.outputs import FileKind
from sparsefn.storage.gguf.container import Header, package, parse_header, tensor_bytes

# llama.cpp's tools copy metadata into the files that they make, so a mere label would claim those too.
_CHECKSUM = "sparsefn.header_crc32"


class Typed(NamedTuple):
    """A value of the metadata with GGUF's type for it, and for an array that of its items."""

    value: Any
    type: int
    item: int | None = None


def typed(key: str, value: Any) -> Typed:
    """`value` with the type that llama.cpp expects: counts are unsigned, but for those in arrays."""
    kinds = package().GGUFValueType
    by_class = {bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32, str: kinds.STRING}
    is_array = isinstance(value, list | tuple)
    classes = set(map(type, value)) if is_array else {type(value)}
    kind = by_class.get(classes.pop()) if len(classes) == 1 else None
    if kind is None or not isinstance(key, str):
        raise ValueError(
            f"the metadata {key!r} must be a string, a number, a bool or a list of one of those, "
            f"not {value!r}"
        )
    if is_array:
        return Typed(list(value), kinds.ARRAY, kinds.INT32 if kind == kinds.UINT32 else kind)
    return Typed(value, kinds.INT64 if kind == kinds.UINT32 and not 0 <= value < 2**32 else kind)


def typed_metadata(header: Header) -> dict[str, Typed]:
    """A file's metadata, but for empty arrays, which the `gguf` package does not write."""
    return {key: Typed(x, *header.types[key]) for key, x in header.metadata.items() if x != []}


@contextlib.contextmanager
def writer_after_header(
    path: Path, metadata: Mapping[str, Typed], tensors: Mapping[str, tuple[str, Sequence[int]]]
) -> Iterator[Any]:
    """Yields a `GGUFWriter` that awaits the bytes of `tensors`, which are given by type and shape."""
    gguf = package()
    writer = gguf.GGUFWriter(path, metadata["general.architecture"].value)
    writer.kv_data[0].clear()
    for key, one in {**metadata, _CHECKSUM: typed(_CHECKSUM, 0)}.items():
        writer.add_key_value(key, *one)
    for name, (kind, shape) in tensors.items():
        size, number = tensor_bytes(kind, tuple(shape)), gguf.GGMLQuantizationType[kind]
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, number)
    with contextlib.closing(writer):
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        end = writer.fout[0].tell()
        writer.write_ti_data_to_file()
        with path.open("rb+") as file:
            crc = _checksum(file.read(), end)
            file.seek(end - 4)
            file.write(crc.to_bytes(4, "little"))
        yield writer


def _checksum(header: bytes, end: int) -> int:
    """Of all the header but the four bytes before `end`, which hold the checksum itself."""
    return zlib.crc32(header[end:], zlib.crc32(header[: end - 4]))


def _is_ours(path: Path) -> bool:
    """From the header alone, so that a file that was cut short can be written again."""
    try:
        header = parse_header(path)
    except ValueError:
        return False
    with path.open("rb") as file:
        raw = file.read(header.nbytes)
    end = raw.rfind(_CHECKSUM.encode()) + len(_CHECKSUM) + 8  # after its type and its value
    return header.metadata.get(_CHECKSUM) == _checksum(raw, end)


OUR_FILE = FileKind("a GGUF file as sparsefn wrote it", _is_ours, (".gguf",))
