"""Checking a file before it takes its name, on what the `gguf` package decodes from it."""

from __future__ import annotations

from collections.abc import Container, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.chunking import CHUNK
from sparsefn.base.progress import progress, spinner
from sparsefn.export.gguf.plan import FilePlan
from sparsefn.export.huggingface.check import first_outputs, made_up_calls
from sparsefn.export.huggingface.plan import Leaf
from sparsefn.export.verify import Reference, Run, called
from sparsefn.formats.compressed import Compressed
from sparsefn.models.runner import Runner
from sparsefn.storage.gguf.container import Header, read_header
from sparsefn.storage.gguf.placement import Placement
from sparsefn.storage.gguf.reading import read_floats

# Of a row's largest value: floats or scales may have become 16 bits wide, and a norm has had 1 added.
_ROUNDING, _LEAST = 2**-7, 1e-6


def check_tensors(plan: FilePlan, path: Path, leaves: Mapping[str, Leaf]) -> None:
    """Reads each leaf back from the file, and raises unless it decodes to what was given."""
    header = read_header(path)
    for one in progress(plan.placements, "Checking tensors"):
        _read_back(header, one, leaves[one.leaf])


def check_by_running(
    plan: FilePlan, path: Path, model: Any, leaves: Mapping[str, Leaf], narrowed: Container[str]
) -> None:
    """Raises unless the file has the leaves, and the model computes from it as it does from them.

    The user asked for the leaves that are `narrowed` in 16 bits, so that error is not the export's.
    """
    header, given, calls = read_header(path), dict(leaves), made_up_calls(model)
    placements = progress(plan.placements, "Checking tensors")
    read = {one.leaf: _read_back(header, one, given[one.leaf]) for one in placements}
    runner = Runner.of(model, given | read)
    given |= {name: leaf for name, leaf in read.items() if name in narrowed}

    def on(count: int) -> Run:
        return lambda version: first_outputs(version, calls[:count], model)

    # On few tokens, one that a router sends elsewhere outweighs all rounding.
    with spinner("Running the file's weights"):
        for run in (on(1), on(len(calls))):
            reference, outputs = Reference.of(model, given, run), run(partial(called, runner))
            if reference.excess(outputs) <= 1:
                return
    reference.require(outputs, "the file", "Nothing was written. Quantize with sf.formats.gguf")


def _read_back(header: Header, one: Placement, leaf: Leaf) -> Tensor:
    given = leaf.dense() if isinstance(leaf, Compressed) else leaf.detach()
    found = read_floats(header, one, leaf.dtype)
    if not _is_close(found, given.cpu()):
        raise ValueError(
            f"{one.leaf!r} does not come back from the file as it was written. Its values or its "
            "scales may not fit float16. Nothing was written. Leave it in float, and floats= out."
        )
    return found.to(given.device)


def _is_close(found: Tensor, given: Tensor) -> bool:
    if found.shape != given.shape or torch.equal(found, given):
        return found.shape == given.shape
    step = max(1, CHUNK // given.shape[-1])
    chunks = (x.reshape(-1, x.shape[-1]).split(step) for x in (found, given))
    return all(
        ((a.float() - b).abs() <= _ROUNDING * b.abs().amax(1, True).float() + _LEAST).all()
        for a, b in zip(*chunks, strict=True)
    )
