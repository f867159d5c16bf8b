"""Writing beside a path and renaming, so that a failure leaves what was there."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_PREFIX = ".sparsefn-"


@contextlib.contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Where to write a file that then takes the place of `path`."""
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file.")
    with _beside(target) as folder:
        yield (draft := folder / "draft")
        _finish(draft, target, folder)
        draft.replace(target)


@contextlib.contextmanager
def replacing_folder(path: Path, outdated: Callable[[str], bool]) -> Iterator[Path]:
    """Where to write a folder that then takes the place of `path`.

    What the earlier folder held is carried over, unless it is written anew or its name is `outdated`.
    """
    target = path.resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{path} is a file. Name a folder.")
    if Path.cwd().is_relative_to(target):
        raise ValueError(f"{path} holds the working directory. Name a folder of its own.")
    with _beside(target) as folder:
        draft = folder / "draft"
        draft.mkdir()
        yield draft
        for file in draft.iterdir():
            _finish(file, target / file.name, folder)
        if not target.exists():
            draft.rename(target)
            return
        shutil.copytree(
            target,
            draft,
            symlinks=True,
            dirs_exist_ok=True,
            ignore=lambda at, names: [
                n for n in names if Path(at) == target and (outdated(n) or (draft / n).exists())
            ],
        )
        # Outside the scratch folder, so that no clean-up can take the only copy.
        earlier = target.rename(folder.with_name(f"{folder.name}-earlier"))
        try:
            draft.rename(target)
        except BaseException:
            earlier.rename(target)
            raise
        shutil.rmtree(earlier)


@contextlib.contextmanager
def _beside(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=_PREFIX) as folder:
        yield Path(folder)


def _finish(file: Path, earlier: Path, scratch: Path) -> None:
    """Onto the disk, with the permissions of the `earlier` file or of an ordinary one."""
    if file.is_file():
        with file.open("rb+") as opened:
            os.fsync(opened.fileno())
        (blank := scratch / "blank").touch()  # safetensors makes private files
        shutil.copymode(earlier if earlier.is_file() else blank, file)
