"""Writing an ONNX model to the disk, and recognising the files of an earlier export."""

from __future__ import annotations

import contextlib
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sparsefn.base import outputs
from sparsefn.base.optional_imports import import_optional
from sparsefn.base.outputs import PathLike
from sparsefn.export.onnx.graphs import Model, onnx_ir

_LARGEST = 2**31 - 2**26  # protobuf holds 2 GB
_PRODUCER = "sparsefn"


class Draft(NamedTuple):
    """Where a model is written and tried before it takes its name, and the name of its weights' file."""

    path: Path
    weights: str

    def save(self, model: Model) -> Path:
        """Replaces the draft. Past protobuf's limit the weights go in a file of their own."""
        model.producer_name, model.producer_version = _PRODUCER, None
        self.path.with_name(self.weights).unlink(missing_ok=True)
        weights = self.weights if stored_bytes(model) > _LARGEST else None
        onnx_ir().save(model, self.path, "protobuf", weights)
        return self.path


def stored_bytes(model: Model) -> int:
    return sum(value.const_value.nbytes for value in model.graph.initializers.values())


@contextlib.contextmanager
def replacing_model(path: PathLike, overwrite: bool) -> Iterator[Draft]:
    """Yields a draft, which takes the place of `path` if the block succeeds.

    The weights' name is new each time, so the earlier model stays whole until the one rename.
    """
    target = Path(path).resolve()
    weights = f"{target.name}.{uuid.uuid4().hex[:8]}.weights"
    with outputs.replacing_file(path, EXPORT, overwrite=overwrite) as draft:
        stale = _weight_files(target)
        yield Draft(draft, weights)
        if draft.with_name(weights).exists():
            outputs.move_into_place(draft.with_name(weights), target.with_name(weights))
    for file in stale:
        file.unlink(missing_ok=True)


def _weight_files(path: Path) -> list[Path]:
    """The files that an earlier export at `path` keeps its weights in."""
    pattern = re.escape(path.name) + r"\.[0-9a-f]{8}\.weights"
    files = [file for file in path.parent.glob("*.weights") if re.fullmatch(pattern, file.name)]
    if not files or not path.exists() or not _is_export(path):
        return []
    graph = path.read_bytes()
    return [file for file in files if file.name.encode() in graph]


def _is_export(path: Path) -> bool:
    # The producer's name is protobuf's field 2, after the two bytes of the IR version.
    producer = outputs.head(path)[2:]
    if producer.startswith(b"\x12\x08" + _PRODUCER.encode()):
        return True
    if not producer.startswith(b"\x12\x07pytorch"):
        return False
    # The first release left torch as the producer, but named tensors such as "fc/weight:codes".
    model = import_optional("onnx", "onnx").ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except import_optional("google.protobuf.message", "onnx").DecodeError:
        return False
    own_name = re.compile(r"\w[\w/]*/(weight|bias)|\w[\w/]*:(codes|tiles|step)")
    if any(own_name.fullmatch(tensor.name) for tensor in model.graph.initializer):
        return True
    # A bare layer has no such names. Its weight was traced as a buffer, and its input as `*inputs`.
    traced = "".join(entry.value for entry in model.graph.metadata_props)
    return "\nb_weight: BUFFER " in traced and "\ninputs_0: USER_INPUT\n" in traced


EXPORT = outputs.FileKind("an ONNX file that sparsefn wrote", _is_export, (".onnx",))
