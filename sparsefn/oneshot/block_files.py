"""The destination of a streamed run: a file for each block of the model, written whole or not at all."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from sparsefn.formats.compressed import Compressed
from sparsefn.models.module_names import block_of
from sparsefn.storage.files import load, save
from sparsefn.storage.shards import INDEX

_FILES_IN_MEMORY = 2  # a block's solved layers are in one file, and its other leaves in another


class BlockFiles(Mapping[str, Tensor | Compressed]):
    """The leaves that are in a folder so far. Each is read when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._open: dict[str, Tensor | Compressed] = {}
        self._read = functools.lru_cache(_FILES_IN_MEMORY)(load)
        self._files = sorted(folder.glob(f"shard-{5 * '[0-9]'}.safetensors"))
        # By leaf, its file, or None while it waits in the open block.
        self._file_of: dict[str, Path | None] = {n: f for f in self._files for n in load(f)}

    def __getitem__(self, name: str) -> Tensor | Compressed:
        home = self._file_of[name]
        leaf: Tensor | Compressed = (self._open if home is None else self._read(home))[name]
        return leaf

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)

    def add(self, name: str, leaf: Tensor | Compressed) -> None:
        """Takes a leaf, and writes the open block if that leaf is of another."""
        if self._open and block_of(name) != block_of(next(iter(self._open))):
            self._write()
        self._open[name], self._file_of[name] = leaf, None

    def finish(self, order: list[str]) -> None:
        """Writes the last block, and the index by which `sf.load` reads the leaves in `order`."""
        self._write()
        save(self._folder / INDEX, {"shards": [file.name for file in self._files], "order": order})
        self._file_of = {name: self._file_of[name] for name in order}

    def _write(self) -> None:
        if self._open:
            names = (self._folder / f"shard-{at:05}.safetensors" for at in itertools.count(1))
            taken = set(self._files)
            self._files.append(next(name for name in names if name not in taken))
            save(self._files[-1], self._open)
            self._file_of |= dict.fromkeys(self._open, self._files[-1])
            self._open = {}
            self._read.cache_clear()
