"""All that a file will hold but for its weights: known, or refused, before any is compressed."""

from __future__ import annotations

import collections
import functools
import math
import tempfile
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.layout import Layout
from sparsefn.base.outputs import PathLike
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.export.gguf.header import Typed, typed, typed_metadata, writer_after_header
from sparsefn.export.gguf.hyperparameters import hyperparameters, sizes_of
from sparsefn.export.gguf.vocabulary import PRE, fitting_name, vocabulary
from sparsefn.export.huggingface.plan import Leaf, require_exportable
from sparsefn.models import huggingface, language_model
from sparsefn.models.pretrained import blank_model
from sparsefn.models.state import persistent_tensors
from sparsefn.storage.gguf import reading
from sparsefn.storage.gguf.architectures import ARCHITECTURES, HEAD
from sparsefn.storage.gguf.container import package, read_header, tensor_bytes
from sparsefn.storage.gguf.floats import FLOATS, decoded
from sparsefn.storage.gguf.matching import matched
from sparsefn.storage.gguf.placement import Placement, is_derived

FILE_TYPE = "general.file_type"
# Of the names that llama.cpp shows for a file, the usual one for each type.
_MIXES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
# These say how a template was quantized, split or aligned, or that it was ours.
_NOT_INHERITED = ("quantize.", "split.", "sparsefn.", "general.alignment", "general.quantized_by")
_OWN_KEYS = ("general.architecture", "general.alignment", "sparsefn.", "split.")
# Parts of the names of weights that llama.cpp neither multiplies by nor looks rows up in: they are F32.
_NO_PRODUCTS = ("norm", "conv1d", "conv.conv", "_mix_", "altup", "laurel")


class Matrix(NamedTuple):
    """A leaf that llama.cpp takes quantized.

    Attributes:
        role: GGUF's name for the layer, such as "attn_v".
        block: the number of its block, if it is in one.
        shape: as in a file, with the length of a row last.
        layout: that of the leaf.
    """

    role: str
    block: int | None
    shape: tuple[int, ...]
    layout: Layout

    @property
    def is_router(self) -> bool:
        return self.role.startswith("ffn_gate_inp")


@dataclass(frozen=True)
class FilePlan:
    """A file, but for its weights and their types.

    Attributes:
        placements: where each leaf goes, in the order of the file. A tied one may go to two places.
        shapes: those of their tensors.
        derived: the tensors that come from the config.
        matrices: the leaves that may be quantized, or be floats of 16 bits.
        dtypes: those of the leaves.
        notes: where llama.cpp will differ from the model.
    """

    placements: Sequence[Placement]
    shapes: Mapping[str, tuple[int, ...]]
    derived: Mapping[str, Tensor]
    matrices: Mapping[str, Matrix]
    dtypes: Mapping[str, torch.dtype]
    metadata: Mapping[str, Typed]
    notes: Sequence[str]

    def float_type(self, name: str, floats: str | None = None) -> str:
        """The type of a leaf that is not quantized."""
        if name not in self.matrices or self.matrices[name].is_router:
            return "F32"
        return floats or next((n for n, x in FLOATS.items() if x == self.dtypes[name]), "F32")

    def leaf_bytes(self, name: str, kind: str) -> int:
        """What a leaf adds to the file if it has the type `kind`."""
        sizes = (tensor_bytes(kind, self.shapes[tensor]) for tensor in self.tensors_of[name])
        return sum(map(_aligned, sizes))

    @functools.cached_property
    def tensors_of(self) -> dict[str, list[str]]:
        """By leaf, its names in the file."""
        found: dict[str, list[str]] = collections.defaultdict(list)
        for one in self.placements:
            found[one.leaf] += one.tensors
        return dict(found)

    def size(self, types: Mapping[str, str], floats: str | None = None) -> int:
        """The bytes of the file in which some leaves have these `types`, and the others are floats."""
        kinds = (types.get(name) or self.float_type(name, floats) for name in self.tensors_of)
        return self._other_bytes + sum(map(self.leaf_bytes, self.tensors_of, kinds))

    @functools.cached_property
    def _other_bytes(self) -> int:
        types = dict.fromkeys(self.tensors_of, "F32")  # the header is as long with any
        with (
            tempfile.TemporaryDirectory() as home,
            self.writer(path := Path(home, "header"), types),
        ):
            sizes = [path.stat().st_size, *(x.nbytes for x in self.derived.values())]
        return sum(map(_aligned, sizes))

    def writer(self, path: Path, types: Mapping[str, str], file_type: str | None = None) -> Any:
        """A context in which the header is written. The derived tensors come first after it."""
        tensors = {name: ("F32", tuple(x.shape)) for name, x in self.derived.items()}
        weights: collections.Counter[str] = collections.Counter()
        for one in self.placements:
            tensors |= {name: (types[one.leaf], self.shapes[name]) for name in one.tensors}
            if one.block is not None:
                weights[types[one.leaf]] += sum(math.prod(self.shapes[n]) for n in one.tensors)
        name = (file_type or max(weights, key=weights.__getitem__, default="F32")).upper()
        name = _MIXES.get(name, name)
        number = package().LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]
        metadata = dict(self.metadata)
        metadata.setdefault(FILE_TYPE, typed(FILE_TYPE, int(number)))
        return writer_after_header(path, metadata, tensors)


def plan_file(
    model: Any,
    tokenizer: Any = None,
    template: PathLike | None = None,
    originals: Mapping[str, Leaf] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> FilePlan:
    """Plans the file for a model, which may have no weights. The arguments are `write_gguf`'s."""
    metadata = dict(metadata or {})
    if taken := [key for key in metadata if str(key).startswith(_OWN_KEYS)]:
        raise ValueError(f"metadata= cannot set {format_names(taken)}. Leave that to the export.")
    plan = plan_tensors(model) if template is None else _from_template(model, template, originals)
    if tokenizer is None and template is None:
        raise ValueError(
            "llama.cpp needs the tokenizer in the file. Pass tokenizer=, as AutoTokenizer loads it."
        )
    kept, new = dict(plan.metadata), {}
    if tokenizer is not None:
        pre = metadata.get(PRE) or (kept[PRE].value if PRE in kept else None)
        kept = {key: value for key, value in kept.items() if not key.startswith("tokenizer.")}
        name = kept["general.name"].value if "general.name" in kept else _name_of(model)
        new = vocabulary(tokenizer, model, pre) | {"general.name": fitting_name(name, tokenizer)}
    new["general.quantization_version"] = package().GGML_QUANT_VERSION
    if len(dtypes := set(plan.dtypes.values())) == 1:
        new[reading.DTYPE] = str(dtypes.pop())
    kept |= {key: typed(key, value) for key, value in (new | metadata).items() if value != []}
    towers = ["the file has only the text part"] if language_model.tower_names(model) else []
    return replace(plan, metadata=kept, notes=[*plan.notes, *towers])


def plan_tensors(model: Any) -> FilePlan:
    """The plan for a model whose architecture is in the table, with no tokenizer in it yet."""
    slots = _text_slots(model)
    config = model.config.get_text_config()
    names = (name for name, one in ARCHITECTURES.items() if config.model_type in one.model_types)
    if (name := next(names, None)) is None:
        known = ", ".join(kind for one in ARCHITECTURES.values() for kind in one.model_types)
        raise ValueError(
            f"sparsefn knows llama.cpp's tensors for {known}, and not for {config.model_type}. Make "
            "a GGUF of this model with llama.cpp's convert_hf_to_gguf.py, and pass it as template=."
        )
    architecture, found = ARCHITECTURES[name], hyperparameters(config, name)
    body = architecture.body_among(slots)
    placements = [x for x in architecture.placements(sizes_of(config), body) if x.leaf in slots]
    if spare := slots.keys() - {one.leaf for one in placements}:
        raise ValueError(
            f"llama.cpp's {name} has no place for {format_names(sorted(spare))}. Export the plain "
            "language model, or use sf.export.huggingface."
        )
    if problem := describe_mismatch(slots, _text_slots(blank_model(model.config, type(model)))):
        raise ValueError(
            f"llama.cpp builds a model from its config, and this one is not as its config says: it "
            f"{problem}. Shrink every layer alike."
        )
    if HEAD in slots and architecture.head == "tied":
        raise ValueError(
            f"llama.cpp's {name} always uses the embedding as its head, and this model has a head of "
            "its own. Tie them, or use sf.export.huggingface."
        )
    if HEAD not in slots and architecture.head == "required":
        placements.append(Placement(placements[0].leaf, ["output.weight"]))
    shapes: dict[str, tuple[int, ...]] = {}
    for one in placements:
        whole = one.oriented(slots[one.leaf].detach().to("meta"))
        parts = whole.chunk(len(one.tensors), one.row_axis(whole.shape))
        shapes |= {n: tuple(part.shape) for n, part in zip(one.tensors, parts, strict=True)}
    values = {"general.architecture": name, "general.type": "model", **found.values}
    values |= {reading.BODY: body} if body != architecture.body else {}
    metadata = {key: typed(key, value) for key, value in values.items()}
    return _plan(slots, placements, shapes, found.tensors, metadata, found.notes)


def _from_template(model: Any, path: PathLike, originals: Mapping[str, Leaf] | None) -> FilePlan:
    slots, header = _text_slots(model), read_header(path)
    if originals is None and any(slot.is_meta for slot in slots.values()):
        raise ValueError(
            "template= is checked against the model's original weights, and this model has none. "
            "Load it with them."
        )
    buffers = {name for name, slot in slots.items() if not isinstance(slot, nn.Parameter)}
    weights = slots if originals is None else originals
    placements = matched(header, weights, [name for name in slots if name in weights], buffers)
    derived = {n: decoded(x.read(), x.type) for n, x in header.tensors.items() if is_derived(n)}
    inherited = typed_metadata(header).items()
    metadata = {k: x for k, x in inherited if not k.startswith((*_NOT_INHERITED, FILE_TYPE))}
    metadata[reading.PLACEMENTS] = typed(reading.PLACEMENTS, reading.described(placements))
    shapes = {name: entry.shape for name, entry in header.tensors.items()}
    quantized = {name for name, entry in header.tensors.items() if entry.type != "F32"}
    return _plan(slots, placements, shapes, derived, metadata, [], quantized)


def _plan(
    slots: Mapping[str, Tensor],
    placements: Sequence[Placement],
    shapes: Mapping[str, tuple[int, ...]],
    derived: Mapping[str, Tensor],
    metadata: Mapping[str, Typed],
    notes: Sequence[str],
    quantized: Container[str] = (),
) -> FilePlan:
    """`quantized` has the tensors that a template shows need not be F32."""
    matrices: dict[str, Matrix] = {}
    for one in placements:
        slot, name = slots[one.leaf], one.tensors[0]
        is_product = name.endswith(".weight") and not any(part in name for part in _NO_PRODUCTS)
        if one.is_matrix(slot.shape) and (is_product or name in quantized):
            shape = tuple(one.oriented(slot.detach().to("meta")).shape)
            matrices.setdefault(one.leaf, Matrix(one.role, one.block, shape, one.layout(shape)))
    dtypes = {one.leaf: slots[one.leaf].dtype for one in placements}
    return FilePlan(placements, shapes, derived, matrices, dtypes, metadata, notes)


def _text_slots(model: Any) -> dict[str, Tensor]:
    """The tensors that text reaches, each under its first name."""
    require_exportable(model, "a GGUF file")
    if not huggingface.can_generate(model):
        raise ValueError(
            f"a GGUF file holds a language model with its head, and {type(model).__name__} is none. "
            "Load it with AutoModelForCausalLM."
        )
    stored, towers = set(persistent_tensors(model).values()), language_model.tower_names(model)
    own = (*model.named_parameters(), *model.named_buffers())
    return {name: slot for name, slot in own if slot in stored and name not in towers}


def _name_of(model: Any) -> str:
    path = Path(model.config.name_or_path)
    # The hub's cache keeps a model in models--owner--name/snapshots/revision.
    name = (
        path.parents[1].name.rpartition("--")[2] if path.parent.name == "snapshots" else path.name
    )
    return name or str(model.config.model_type)


def _aligned(size: int) -> int:
    return size + -size % int(package().GGUF_DEFAULT_ALIGNMENT)
