"""Writing outputs without destroying the user's work.

An output replaces only an earlier output of the same kind, and never one of its own inputs, unless
`overwrite=True`. It is written as a draft in a scratch folder and then renamed into place.

A writer describes its output with a `FileKind` or a `FolderKind`, calls `check_file` or
`check_folder` before any long work, and writes inside `replacing_file` or `updating_folder`:

    NOTES = FileKind("notes that sparsefn wrote", lambda path: head(path).startswith(b"# sparsefn"))
    with replacing_file(path, NOTES, overwrite=overwrite, inputs=[source]) as draft:
        draft.write_text("# sparsefn ...")
"""

from __future__ import annotations

import contextlib
import fnmatch
import json
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError

PathLike = str | os.PathLike[str]

MANIFEST = "sparsefn-files.json"
"""In a folder, the name and CRC-32 of each file that sparsefn wrote there."""
SIGNATURE = re.compile(r"\n# Saved by sparsefn, CRC-32 \w{8}\n\Z")
"""The last line of a YAML file that sparsefn wrote."""
_FORMAT_SUFFIX = re.compile(
    r"\.(safetensors|onnx|gguf|tflite|h5|np[yz]|zip|jsonl?|ya?ml|toml|xml|[ct]sv|xlsx?|parquet"
    r"|html?|md|tex|pdf|png|svg|jpe?g|gif|webp|tiff?|eps)"
)


@dataclass(frozen=True)
class FileKind:
    """One kind of output file.

    Attributes:
        description: completes "the file is not ...", such as "a report that sparsefn wrote".
        recognises: tells from a file's content whether sparsefn wrote it as this kind.
        suffixes: those of its own formats, in lower case. A name with the suffix of another known
            format is refused. None allows any name.
    """

    description: str
    recognises: Callable[[Path], bool]
    suffixes: Sequence[str] | None = None


@dataclass(frozen=True)
class FolderKind:
    """One kind of output that is several files in a folder, which may hold the user's files too.

    Attributes:
        patterns: globs of the files that a loader would read as part of the output.
        entry_points: names of files without which nothing loads. They go first and arrive last.
        recognises: tells whether sparsefn wrote a file that the manifest does not list.
        essential: globs of the files that must be this output's own. The rest are accessories,
            such as a tokenizer, which the user may edit after they are written.
        defaults: names of files that are written only if the user has none.
    """

    patterns: Sequence[str]
    entry_points: Sequence[str]
    recognises: Callable[[Path], bool]
    essential: Sequence[str]
    defaults: Sequence[str]


class FolderPlan(NamedTuple):
    """What writing into a folder will do.

    Attributes:
        outgoing: the files that make way, each with its CRC-32 if sparsefn wrote it and else None.
        kept: the user's files that stay in place of new ones.
        ours: what the manifest will list. Under the name of a file that the user has edited it has
            the checksum of our version.
    """

    outgoing: dict[str, int | None]
    kept: set[str]
    ours: dict[str, int]


def check_file(
    path: PathLike, kind: FileKind, *, overwrite: bool = False, inputs: Iterable[PathLike] = ()
) -> None:
    """Raises unless a file of this kind may be written at `path`. It changes nothing.

    Raises:
        ValueError: if the suffix names another format, or if `overwrite` is false and the file is
            one of `inputs` or is neither empty nor of this kind.
        OSError: if the place cannot be written.
    """
    path = Path(path)
    with write_errors(path):
        if path.is_dir():
            raise IsADirectoryError("it is a folder. Name a file.")
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is a device or a pipe. Name an ordinary file.")
        if not overwrite:
            refuse_inputs([path], inputs)
            if holds_data(path) and not kind.recognises(path):
                raise refusal(path, f"is not {kind.description}")
        if kind.suffixes is not None:
            _check_suffix(path, kind.suffixes)
    check_writable(path)


@contextlib.contextmanager
def replacing_file(
    path: PathLike,
    kind: FileKind | None = None,
    *,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
) -> Iterator[Path]:
    """Yields the path of a draft, which takes the place of `path` if the block succeeds.

    It calls `check_file` first, unless there is no `kind`. A symbolic link is written through.
    """
    anything = FileKind("", lambda _: True)
    check_file(path, kind or anything, overwrite=overwrite, inputs=inputs)
    target = _resolved(path)
    with write_errors(path), scratch_folder(target) as scratch:
        yield (draft := scratch / "draft")
        move_into_place(draft, target)


def check_folder(
    folder: PathLike,
    kind: FolderKind,
    *,
    overwrite: bool = False,
    inputs: Iterable[PathLike] = (),
    new: Mapping[str, int] | None = None,
) -> FolderPlan:
    """Raises unless an output of this kind may be written into `folder`. It changes nothing.

    Args:
        new: the `checksums` of files that will be written, as far as they are known.
    """
    folder, new = Path(folder), new or {}
    _check_suffix(folder, ())
    with write_errors(folder):
        if folder.exists() and not folder.is_dir():
            raise NotADirectoryError("it is a file. Name a folder.")
        check_writable(folder)
        listed = _read_manifest(folder)
        if listed is None and not overwrite:
            raise refusal(folder / MANIFEST, "is not a list of files that sparsefn wrote")
        plan = _plan_folder(folder, kind, listed or set(), new, overwrite)
        if not overwrite:
            refuse_inputs([folder, *(folder / name for name in plan.outgoing)], inputs)
            if foreign := [name for name, crc in plan.outgoing.items() if crc is None]:
                cause = "would be loaded with this output, but something else wrote or changed it"
                raise refusal(folder / foreign[0], cause)
    return plan


def _plan_folder(
    folder: Path,
    kind: FolderKind,
    listed: set[tuple[str, int]],
    new: Mapping[str, int],
    overwrite: bool,
) -> FolderPlan:
    matched = (file for pattern in kind.patterns for file in folder.glob(pattern))
    needed = {*new, *(file.relative_to(folder).as_posix() for file in matched)}
    earlier = {name for name, _ in listed}
    core = [*kind.essential, *kind.defaults]
    accessories = {n for n in needed | earlier if not any(fnmatch.fnmatch(n, p) for p in core)}
    # If we write the same accessories as last time, the user's changes to them still apply.
    repeated = all((name, new[name]) in listed for name in accessories & set(new))
    outgoing: dict[str, int | None] = {}
    kept, edited = set(), set()
    for name in sorted(needed | earlier):
        if not os.path.lexists(file := folder / name):
            continue
        if name in needed and file.is_dir():
            raise IsADirectoryError(f"{file} is a folder, where a file must go. Move it.")
        crc = crc32(file) if file.is_file() else None
        replaceable = name in needed and file.is_file()
        if (name, crc) in listed or (
            replaceable and (not holds_data(file) or kind.recognises(file))
        ):
            outgoing[name] = crc
        elif overwrite and name in needed:
            outgoing[name] = None
        elif name in accessories and repeated:
            edited.add(name)
        elif name in kind.defaults or (replaceable and crc == new.get(name)):
            kept.add(name)
        elif name in needed:
            outgoing[name] = None
    if edited and accessories.isdisjoint(new):  # an edited tokenizer needs its other files
        outgoing = {n: crc for n, crc in outgoing.items() if n not in accessories}
    return FolderPlan(outgoing, kept | edited, {n: crc for n, crc in new.items() if n not in kept})


@contextlib.contextmanager
def updating_folder(
    folder: PathLike, kind: FolderKind, *, overwrite: bool = False, inputs: Iterable[PathLike] = ()
) -> Iterator[Path]:
    """Yields an empty folder, whose files replace the earlier output in `folder` on success.

    Other files are never moved, copied or opened. While files are being exchanged the folder has no
    entry point, so a process that dies there leaves nothing that loads, and can be run again.
    """
    target = _resolved(folder)
    with write_errors(folder), scratch_folder(target) as scratch:
        (draft := scratch / "draft").mkdir()
        yield draft
        new = checksums(draft)
        plan = check_folder(folder, kind, overwrite=overwrite, inputs=inputs, new=new)
        incoming = [name for name in new if name not in plan.kept]
        for name in incoming:
            _flush(draft / name, target / name)
        _write_manifest(target, [*plan.outgoing.items(), *plan.ours.items()])
        for name in sorted(plan.outgoing, key=lambda name: name not in kind.entry_points):
            (target / name).unlink()
        for name in sorted(incoming, key=lambda name: name in kind.entry_points):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).replace(target / name)
        _write_manifest(target, plan.ours.items())


def _check_suffix(path: Path, own: Sequence[str]) -> None:
    """Raises if the name says another format. Other endings, as in "run_0.5", say nothing."""
    if (suffix := path.suffix.lower()) not in own and _FORMAT_SUFFIX.fullmatch(suffix):
        fix = f"End its name with {' or '.join(own)}" if own else "Name a folder"
        raise ValueError(f"{path} cannot be written as {path.suffix}. {fix}.")


def refusal(path: PathLike, cause: str) -> ValueError:
    """The error for an existing file that may not be replaced. `cause` follows "exists and"."""
    return ValueError(
        f"{path} exists and {cause}. Write somewhere else, or pass overwrite=True to replace it."
    )


def refuse_inputs(outputs: Sequence[Path], inputs: Iterable[PathLike]) -> None:
    """Raises if an output is one of `inputs`, under any spelling of its path or through a link."""
    for source in filter(os.path.exists, inputs):
        for output in outputs:
            if output.exists() and output.samefile(source):
                raise refusal(output, "is one of the inputs")


def check_writable(path: PathLike) -> None:
    """Raises an `OSError` unless a file can be made at `path`, or in it if it is a folder."""
    with write_errors(path), scratch_folder(_resolved(path)) as scratch:
        (scratch / "probe").write_bytes(b"\0")


@contextlib.contextmanager
def write_errors(path: PathLike) -> Iterator[None]:
    """Turns a failure to write into an `OSError` of one line that names `path`."""
    try:
        yield
    except Exception as error:
        # Libraries in Rust, such as tokenizers, raise a bare Exception.
        failed = isinstance(error, OSError | SafetensorError) or "(os error " in str(error)
        if not failed or str(error).startswith("could not write "):
            raise
        cause = " ".join(str(getattr(error, "strerror", None) or error).split())
        builtin = isinstance(error, OSError) and type(error).__module__ == "builtins"
        short: Any = (type(error) if builtin else OSError)(f"could not write {path}: {cause}")
        short.errno = getattr(error, "errno", None)
        raise short from error


@contextlib.contextmanager
def scratch_folder(target: Path) -> Iterator[Path]:
    """A temporary folder on the file system of `target`, so that a rename moves files there."""
    home = next(folder for folder in (target, *target.parents) if folder.exists())
    if home == target and not home.is_dir():
        home = target.parent
    with tempfile.TemporaryDirectory(dir=home, prefix=".sparsefn-") as scratch:
        yield Path(scratch)


def move_into_place(draft: Path, target: Path) -> None:
    """Flushes `draft` and renames it to `target`, whose folders are created."""
    _flush(draft, target)
    target.parent.mkdir(parents=True, exist_ok=True)
    draft.replace(target)


def _flush(draft: Path, target: Path) -> None:
    """Puts `draft` on the disk, with the permissions of `target` or else of an ordinary file."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    (blank := draft.with_name(".blank")).touch()  # safetensors makes private files
    shutil.copymode(target if target.is_file() else blank, draft)
    blank.unlink()


def holds_data(path: Path) -> bool:
    """Whether `path` is a file that is not empty."""
    return path.is_file() and path.stat().st_size > 0


def head(path: Path, size: int = 4096) -> bytes:
    """The first bytes of a file, to recognise it by."""
    with path.open("rb") as file:
        return file.read(size)


def signed(text: str) -> str:
    """`text` with a last comment that marks it as ours for as long as nobody edits it."""
    return f"{text}\n# Saved by sparsefn, CRC-32 {zlib.crc32(text.encode()):08x}\n"


def is_signed(path: Path) -> bool:
    """Whether a file holds what `signed` returned, unedited."""
    text = head(path, 2**24).decode(errors="replace").replace("\r\n", "\n")
    return text == signed(SIGNATURE.sub("", text))


def crc32(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            crc = zlib.crc32(chunk, crc)
    return crc


def checksums(folder: Path) -> dict[str, int]:
    """The CRC-32 of each file under `folder`, by its relative name."""
    files = sorted(file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): crc32(file) for file in files}


def _resolved(path: PathLike) -> Path:
    return Path(os.path.realpath(path))


def _read_manifest(folder: Path) -> set[tuple[str, int]] | None:
    """The names and checksums that the manifest lists, or None if that file is something else."""
    if not holds_data(folder / MANIFEST):
        return set()
    try:
        entries = json.loads((folder / MANIFEST).read_bytes())["sparsefn wrote"]
        inside = _resolved(folder)
        return {
            (name, crc)
            for name, crc in entries
            if _resolved((folder / name).parent).is_relative_to(inside)
        }
    except (ValueError, LookupError, TypeError, RecursionError):
        return None


def _write_manifest(folder: Path, entries: Iterable[tuple[str, int | None]]) -> None:
    with replacing_file(folder / MANIFEST) as draft:
        ours = [(name, crc) for name, crc in entries if crc is not None]
        draft.write_text(json.dumps({"sparsefn wrote": ours}) + "\n", "utf-8")
