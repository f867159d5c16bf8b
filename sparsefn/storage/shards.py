"""Checkpoints of many files: reading plain safetensors one tensor at a time, and folders of `sf.save`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

INDEX = "index.safetensors"
"""In a folder of shards, the file that lists them. It is written last."""
RECIPE = "sparsefn.yaml"
"""In a folder of weights, the recipe that made them."""


def open_safetensors(path: str | PathLike[str]) -> Any:
    """Opens a file without mapping it, as a mapping counts whole against a limit on memory."""
    return safe_open(path, "pt", backend="pread")


class Checkpoint(Mapping[str, Tensor]):
    """The tensors of a safetensors file, or of a folder of them. Each is read when asked for."""

    def __init__(self, path: Path) -> None:
        self.files = _files(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors names them, such as "BF16"
        self._file_of: dict[str, Path] = {}
        self._open: tuple[Path, Any] | None = None
        for file in self.files:
            try:
                with open_safetensors(file) as opened:
                    keys = opened.keys()
                    shapes = {key: tuple(opened.get_slice(key).get_shape()) for key in keys}
                    self.dtypes |= {key: opened.get_slice(key).get_dtype() for key in keys}
            except SafetensorError as error:
                raise ValueError(
                    f"{file} is truncated, damaged or not a safetensors file ({error}). Copy it again."
                ) from error
            if twice := [key for key in shapes if key in self._file_of]:
                raise ValueError(
                    f"{twice[0]!r} is in both {self._file_of[twice[0]]} and {file}. "
                    "Keep one checkpoint there."
                )
            self.shapes |= shapes
            self._file_of |= dict.fromkeys(shapes, file)

    def __getitem__(self, name: str) -> Tensor:
        # A shard of a mixture lists thousands of tensors, so its header is read once for a run of them.
        if self._open is None or self._open[0] != self._file_of[name]:
            self._open = self._file_of[name], open_safetensors(self._file_of[name])
        leaf: Tensor = self._open[1].get_tensor(name)
        return leaf

    def __contains__(self, name: object) -> bool:
        return name in self._file_of

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    single, index = path / "model.safetensors", path / "model.safetensors.index.json"
    if single.is_file() and (index.is_file() or (path / "config.json").is_file()):
        return [single]  # as transformers does, whatever else the folder holds
    if index.is_file():
        return _indexed_files(index)
    # macOS leaves files that begin with a dot beside those that it copies.
    if files := sorted(
        file for file in path.glob("*.safetensors") if not file.name.startswith(".")
    ):
        return files
    raise FileNotFoundError(f"{path} is no safetensors file, nor a folder that holds any")


def _indexed_files(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_bytes())["weight_map"].values())
        files = [index.parent / name for name in sorted(names)]
    except ValueError as error:
        raise ValueError(f"{index} is damaged: it is not JSON ({error}). Copy it again.") from error
    except (LookupError, TypeError, AttributeError, RecursionError):
        files = []
    if not files:
        raise ValueError(f"{index} is damaged: it needs a weight_map. Copy it again.")
    if missing := [file for file in files if not file.is_file()]:
        raise FileNotFoundError(f"{index} lists {missing[0]}, which is missing. Copy it again.")
    return files
