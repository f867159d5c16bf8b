"""The header of a GGUF file, and the bytes of its tensors.

The `gguf` package's own reader takes seconds over a vocabulary, and believes a damaged count.
"""

from __future__ import annotations

import io
import math
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import PathLike, head

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_NUMBERS = dict(enumerate("BbHhIif?")) | {
    10: "Q",
    11: "q",
    12: "d",
}  # by type, as `struct` has them
_STRING, _ARRAY = 8, 9
_MOST_AXES = 4
_LARGEST = 2**26  # of a count or a value. A whole tokenizer.json, which some files hold, is less
_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)")


class TensorEntry(NamedTuple):
    """A tensor that is still in its file. Its `shape` is in torch's order, which reverses GGUF's."""

    type: str
    shape: tuple[int, ...]
    file: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self.type, self.shape)

    def read(self) -> Tensor:
        """Its bytes, with those of each row along the last axis."""
        found = np.fromfile(self.file, np.uint8, self.nbytes, offset=self.offset)
        if found.size != self.nbytes:
            raise damaged(self.file, "it is cut short")
        return torch.from_numpy(found).view(*self.shape[:-1], -1)


class Header(NamedTuple):
    """What a file says of itself. `types` has the type of each value, and that of an array's items."""

    path: Path
    metadata: dict[str, Any]
    types: dict[str, tuple[int, int | None]]
    tensors: dict[str, TensorEntry]
    nbytes: int

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def package() -> Any:
    """The `gguf` package."""
    return import_optional("gguf", "gguf")


def is_gguf(path: PathLike) -> bool:
    """Whether `path` is a file that begins as GGUF does, or that is named so and may be damaged."""
    path = Path(path)
    return path.is_file() and (path.suffix.lower() == ".gguf" or head(path, len(_MAGIC)) == _MAGIC)


def tensor_bytes(kind: str, shape: tuple[int, ...]) -> int:
    """The size of a tensor of the type `kind`, such as "Q4_K" or "F16"."""
    weights, size = package().GGML_QUANT_SIZES[package().GGMLQuantizationType[kind]]
    if shape[-1] % weights:
        raise ValueError(f"{kind} needs rows of a multiple of {weights} weights, not {shape[-1]}")
    return int(math.prod(shape) // weights * size)


def damaged(path: PathLike, cause: object) -> ValueError:
    return ValueError(f"{path} is damaged: {cause}. Copy or download it again.")


def read_header(path: PathLike) -> Header:
    """The header of a file that is whole, with the tensors of its other parts if it is split."""
    first, *others = (_whole(part) for part in _parts(Path(path)))
    tensors = {name: one for part in (first, *others) for name, one in part.tensors.items()}
    if (count := first.metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise ValueError(
            f"{path} is part of a split model, and {len(tensors)} of its {count} tensors are here. "
            "Keep all parts in one folder, under the names that llama-gguf-split gave them."
        )
    return first._replace(tensors=tensors)


def parse_header(path: Path) -> Header:
    """The header of one file, whatever follows it."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(
                f"{path} is no GGUF file: it begins with {head(path, 8)!r}. Copy or download it again."
            )
        version = int.from_bytes(file.read(4), "little")
        if version not in _VERSIONS:
            raise ValueError(
                f"{path} is damaged, big-endian or of another version of GGUF than 2 and 3. Copy "
                "or convert it again."
            )
        try:
            return _Parser(file).header(path)
        except ValueError as error:
            raise damaged(path, error) from None


def _parts(path: Path) -> Iterator[Path]:
    found = _PART.search(path.name)
    if found is None or not int(found[2]) or "split.count" not in parse_header(path).metadata:
        yield path
        return
    for number in range(1, int(found[2]) + 1):
        yield path.with_name(_PART.sub(f"-{number:05}-of-{found[2]}", path.name))


def _whole(path: Path) -> Header:
    header, size = parse_header(path), path.stat().st_size
    needed = max((one.offset + one.nbytes for one in header.tensors.values()), default=0)
    if needed > size:
        raise damaged(path, f"it is cut short, at {size:,} of {needed:,} bytes")
    return header


class _Parser:
    """Reads values in turn. No count is believed that the rest of the file has no room for."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, start = file, file.tell()
        self.left = file.seek(0, io.SEEK_END) - start
        file.seek(start)

    def header(self, path: Path) -> Header:
        tensor_count, key_count = self.count(), self.count()
        metadata, types = {}, {}
        for _ in range(key_count):
            key, kind = self.name(), self.number("I")
            if key in metadata:
                raise ValueError(f"it has the key {key!r} twice")
            item = self.number("I") if kind == _ARRAY else None
            values = self.values(kind, 1) if item is None else [self.values(item, self.count())]
            metadata[key], types[key] = values[0], (kind, item)
        entries = [self.tensor(path) for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", package().GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError(f"its alignment is {alignment!r}")
        end = self.file.tell()
        start, offset, tensors = end + -end % alignment, 0, {}
        for name, entry in entries:  # llama.cpp too takes them only in order and without gaps
            if name in tensors or entry.offset != offset:
                raise ValueError(f"the tensor {name!r} is out of place")
            tensors[name] = entry._replace(offset=start + offset)
            offset += entry.nbytes + -entry.nbytes % alignment
        return Header(path, metadata, types, tensors, end)

    def tensor(self, path: Path) -> tuple[str, TensorEntry]:
        name, axes = self.name(), self.number("I")
        shape = self.numbers("Q", axes)[::-1] if axes <= _MOST_AXES else ()
        if not shape or 0 in shape:
            raise ValueError(f"the tensor {name!r} has no shape")
        kind, types = self.number("I"), package().GGMLQuantizationType
        if kind not in list(types):
            raise ValueError(f"{name!r} has the type {kind}, which this gguf package does not know")
        return name, TensorEntry(types(kind).name, shape, path, self.number("Q"))

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self.string() for _ in range(count)]
        if kind not in _NUMBERS:
            raise ValueError(f"its header has a value of the type {kind}")
        return list(self.numbers(_NUMBERS[kind], count))

    def name(self) -> str:
        name = self.string()
        if not isinstance(name, str) or not name or not name.isprintable():
            raise ValueError("its header has a name that is no text")
        return name

    def string(self) -> str | bytes:
        raw = self.take(int.from_bytes(self.take(8), "little"))
        try:
            return raw.decode()
        except UnicodeDecodeError:  # a token may be part of a character
            return raw

    def count(self) -> int:
        count = self.number("Q")
        self.require(count)
        return count

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def take(self, size: int) -> bytes:
        self.require(size)
        self.left -= size
        return self.file.read(size)

    def require(self, size: int) -> None:
        if size > min(self.left, _LARGEST):
            raise ValueError("it is cut short, or its header has a wrong length")
