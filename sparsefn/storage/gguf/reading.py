"""Reading a GGUF file as leaves, under the names and in the layouts of transformers."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from sparsefn.base.norms import all_finite
from sparsefn.base.outputs import PathLike
from sparsefn.base.validation import format_names
from sparsefn.formats.compressed import Compressed
from sparsefn.formats.gguf import TYPES
from sparsefn.formats.gguf_blocks import from_blocks
from sparsefn.storage.compressed_tensors import LazyLeaves, Leaf, with_found_mask
from sparsefn.storage.gguf.architectures import ARCHITECTURES, HEAD, Architecture, Sizes
from sparsefn.storage.gguf.container import Header, damaged, read_header
from sparsefn.storage.gguf.floats import FLOATS, INTEGERS, decoded
from sparsefn.storage.gguf.matching import matched
from sparsefn.storage.gguf.placement import Placement, is_derived

# What our own files add to the metadata, so that their leaves come back as they were.
DTYPE, BODY, PLACEMENTS = "sparsefn.dtype", "sparsefn.body", "sparsefn.placements"
_DTYPES = {str(one): one for one in (torch.float16, torch.bfloat16)}
_FUSED_EXPERTS = "ffn_gate_up_exps"
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError)


class StoredLeaf(NamedTuple):
    """What a file has of one leaf."""

    type: str
    shape: tuple[int, ...]
    nbytes: int


def read_gguf(path: PathLike, like: Mapping[str, Leaf] | None = None) -> LazyLeaves:
    """The leaves of a file, each read when it is asked for.

    Args:
        like: the model's own leaves, whose names and dtypes the result takes. For an architecture
            that is not in the table, their values show which tensor is which.
    """
    header = read_header(path)
    own = _DTYPES.get(str(header.metadata.get(DTYPE)), torch.float32)
    readers = {}
    for name, one in _by_leaf(header, like).items():
        dtype = like[name].dtype if like is not None and name in like else own
        readers[name] = functools.partial(_checked_leaf, header, one, dtype)
    return LazyLeaves(readers)


def stored_leaves(path: PathLike) -> dict[str, StoredLeaf]:
    """The type, shape and size of each leaf of a file, with no tensor read."""
    header, found = read_header(path), {}
    for name, one in _by_leaf(header, None).items():
        entries = [header.tensors[tensor] for tensor in one.tensors]
        try:
            blank = one.restored(one.joined([torch.empty(x.shape, device="meta") for x in entries]))
        except _MALFORMED as error:
            raise damaged(path, f"{one.tensors[0]!r} has a wrong shape") from error
        kind = "+".join(dict.fromkeys(entry.type for entry in entries))
        found[name] = StoredLeaf(kind, tuple(blank.shape), sum(x.nbytes for x in entries))
    return found


def read_floats(header: Header, one: Placement, dtype: torch.dtype) -> torch.Tensor:
    """A leaf as the `gguf` package decodes it."""
    entries = (header.tensors[name] for name in one.tensors)
    exact = dtype if one.change == "none" else torch.float32
    return one.restored(one.joined([decoded(x.read(), x.type, exact) for x in entries])).to(dtype)


def described(placements: Sequence[Placement]) -> str:
    """The value of `PLACEMENTS`."""
    return json.dumps([dataclasses.astuple(one) for one in placements], separators=(",", ":"))


def _by_leaf(header: Header, like: Mapping[str, Leaf] | None) -> dict[str, Placement]:
    placements = _known_placements(header, like or ())
    if placements is None and like and not any(_is_blank(leaf) for leaf in like.values()):
        placements = matched(header, like, like, optional=like)
    elif placements is None:
        placements = [Placement(name, [name]) for name in header.tensors]
    by_leaf: dict[str, Placement] = {}
    for one in placements:
        by_leaf.setdefault(one.leaf, one)
    if like and HEAD not in like and _has_copied_head(header):
        by_leaf.pop(HEAD, None)
    return by_leaf


def _has_copied_head(header: Header) -> bool:
    head, table = (header.tensors.get(f"{role}.weight") for role in ("output", "token_embd"))
    return bool(head and table and head.type == table.type and head.read().equal(table.read()))


def _is_blank(leaf: Leaf) -> bool:
    return (leaf.values if isinstance(leaf, Compressed) else leaf).is_meta


def _known_placements(header: Header, names: Collection[str]) -> list[Placement] | None:
    """Those that the file or the table gives, if either does."""
    architecture, metadata = ARCHITECTURES.get(header.architecture), header.metadata
    try:
        if PLACEMENTS in metadata:
            possible = [Placement(*fields) for fields in json.loads(metadata[PLACEMENTS])]
        elif architecture is not None and f"{header.architecture}.block_count" in metadata:
            own = metadata.get(BODY, architecture.body)
            body = architecture.body_among(names) if names else own
            possible = _in_table(header, architecture, body)
        else:
            return None
        found = [one for one in possible if all(name in header.tensors for name in one.tensors)]
    except (*_MALFORMED, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(header.path, cause) from error
    placed = {name for one in found for name in one.tensors}
    spare = [name for name in header.tensors if name not in placed and not is_derived(name)]
    if inner := [name for name in spare if name.startswith("blk.")]:
        raise ValueError(
            f"{header.path} has {format_names(inner)}, which transformers' {header.architecture} has "
            "no place for. It is damaged, or it is no plain language model."
        )
    return found + [Placement(name, [name]) for name in spare]  # such as a reranker's classifier


def _in_table(header: Header, architecture: Architecture, body: str) -> list[Placement]:
    def count(key: str, default: int | None = None) -> int:
        key = f"{header.architecture}.{key}"
        value = header.metadata[key] if default is None else header.metadata.get(key, default)
        if type(value) is not int or value < 1:
            raise ValueError(f"its {key} is {value!r}")
        return value

    heads = count("attention.head_count")
    head_size = count("attention.key_length", count("embedding_length") // heads)
    if (depth := count("block_count")) > len(header.tensors):
        raise ValueError(f"it has {len(header.tensors)} tensors for {depth} blocks")
    sizes = Sizes(depth, heads, count("attention.head_count_kv", heads), head_size)
    found = list(architecture.placements(sizes, body))
    # The converter has an option to keep gate and up together.
    pairs = (one for one in found if len(one.tensors) == 2)
    return found + [Placement(x.leaf, [f"blk.{x.block}.{_FUSED_EXPERTS}.weight"]) for x in pairs]


def _checked_leaf(header: Header, one: Placement, dtype: torch.dtype) -> Leaf:
    try:
        leaf = _leaf(header, one, dtype)
    except NotImplementedError as error:
        raise ValueError(
            f"{one.tensors[0]!r} in {header.path} has a type that the gguf package cannot decode "
            f"({error}). Upgrade that."
        ) from error
    except _MALFORMED as error:
        raise damaged(header.path, f"{one.tensors[0]!r} cannot be read ({error})") from error
    parts = [leaf.values, *leaf.grid.values()] if isinstance(leaf, Compressed) else [leaf]
    if not all(all_finite(part) for part in parts if part.is_floating_point()):
        raise damaged(header.path, f"{one.tensors[0]!r} holds NaN or infinity")
    return leaf


def _leaf(header: Header, one: Placement, dtype: torch.dtype) -> Leaf:
    entries = [header.tensors[name] for name in one.tensors]
    shape, kinds = entries[0].shape, {entry.type for entry in entries}
    if integers := INTEGERS.get(entries[0].type):
        return read_floats(header, one, integers)
    if not one.is_matrix(shape):
        return read_floats(header, one, dtype)
    if len(kinds) == 1 and (kind := entries[0].type) in TYPES:
        rows = one.joined([entry.read() for entry in entries])
        return from_blocks(rows, kind, one.layout(shape), dtype)
    weight = read_floats(header, one, dtype)
    return with_found_mask(weight, one.layout(shape)) if kinds <= FLOATS.keys() else weight
