"""One shot from files to files, for a checkpoint that does not fit in memory."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.outputs import check_writable
from sparsefn.base.progress import print_line, progress
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.core.transform import Transform
from sparsefn.formats.compressed import Compressed, dense, require_finite_leaves
from sparsefn.models.checkpoint_names import converted
from sparsefn.models.huggingface import is_causal_language_model
from sparsefn.models.runner import Load
from sparsefn.models.sites import site_name
from sparsefn.models.state import persistent_tensors
from sparsefn.models.weights import embedding_names
from sparsefn.oneshot.block_files import BlockFiles
from sparsefn.oneshot.calibration import Blend, Calibration
from sparsefn.oneshot.fingerprint import PARTS, Arguments, fingerprint, first_release_fingerprint
from sparsefn.oneshot.problems import (
    require_work,
    solvable,
    tied_heads,
)
from sparsefn.oneshot.reparametrize import Edits, edited, equalizing_edits, may_equalize
from sparsefn.oneshot.self_generation import blended
from sparsefn.oneshot.solve_layers import solved_alone, solved_layers, with_shared_scales
from sparsefn.oneshot.streamable import (
    blank_leaves,
    plan_from_shapes,
    require_streaming_solver,
)
from sparsefn.oneshot.structure import reworked_layers
from sparsefn.quantization.weights import require_finite
from sparsefn.solving.problem import Goal, Solution
from sparsefn.solving.solvers import Reparametrization, Solver, nearest, refit
from sparsefn.storage.files import is_ours, load, save
from sparsefn.storage.shards import Checkpoint

_RUN, _TEXT = "run.safetensors", "text.safetensors"


def oneshot_checkpoint(
    tx: Transform,
    model: nn.Module,
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    batches: Iterable[Any] | None = None,
    solver: Solver | Reparametrization | None = None,
    device: torch.device | str = "cpu",
    tokenizer: Any = None,
) -> None:
    """Compresses a checkpoint that does not fit in memory, from files to files.

    It does what `sf.oneshot` and `sf.finalize` do, with one block of weights in memory at a time. Each
    block is written as it is finished, and after an interruption the same call goes on from there.

    Args:
        tx: a chain of quantizers of weights and activations, and at most one pruner by magnitude for
            each leaf. What needs all leaves at once, such as a global threshold, is refused.
        model: it gives only the code, so build it under `sf.without_weights()`.
        source: a safetensors file, or a folder of them, with the names of the model's `state_dict`,
            or for a model of transformers those that it is published under. It is only read.
        destination: a new or empty folder, for `sf.load` to read. One that holds anything but the
            work of this same call is refused.
        batches: calibration data, as in `sf.oneshot`.
        solver: one of `sf.solvers`. By default `refit()`, or with no batches `nearest()`. If you
            name one and give no batches, a causal language model writes its own.
        device: where to run the model and solve.
        tokenizer: as in `sf.oneshot`.

    >>> import safetensors.torch, tempfile
    >>> model = torch.nn.Linear(8, 4)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     safetensors.torch.save_model(model, dense := f"{folder}/dense.safetensors")
    ...     sf.oneshot_checkpoint(sf.prune("weight", 0.5), model, dense, f"{folder}/small")
    ...     sf.sparsity(sf.load(f"{folder}/small"))
    0.5
    """
    named, solver = solver, solver or (nearest() if batches is None else refit())
    solver = require_streaming_solver(solver)
    if solver.solve and batches is None and not is_causal_language_model(model):
        raise ValueError("a solver needs data: pass batches=, or leave solver= out")
    checkpoint, folder = Checkpoint(Path(source)), Path(destination)
    read, stored = checkpoint_loader(model, checkpoint)
    params = {name: leaf.detach().to("meta") for name, leaf in model.named_parameters()}
    plan = plan_from_shapes(tx.links, params)
    goals = plan.goals
    _require_ours(folder)
    data = Calibration(model, [], read, torch.device(device)).holding(batches)
    calls = data.given if (is_writing := not data.own) else data.calls
    if is_writing and solver.solve:
        is_kept = (folder / _TEXT).is_file()
        data = data.holding(Blend(calls, load(folder / _TEXT))) if is_kept else data
        data = blended(data, solver.generates, 0, tokenizer)
    layers = (
        solvable(goals, embedding_names(model)) | tied_heads(goals, data) if solver.solve else {}
    )
    if solver.equalizes and may_equalize(tx.links, data):
        edits = equalizing_edits(tx.links, params, layers, data)
        if not _began_without(edits, folder, read):
            data = replace(data, dense=(read := functools.partial(edited, edits, read)))
    blanks = blank_leaves(tx.links, params, data)
    activations = {name: leaf.activations for name, leaf in blanks.items() if leaf.activations}
    if named and solver.solve:
        require_work(solver, replace(plan, goals=layers), bool(activations))
    config = getattr(model, "config", None)
    # Earlier runs did none of these, and go on.
    plain = replace(solver, generates=0, weighs_outputs=0, distills=False)
    _claim(folder, Arguments(checkpoint.files, goals, activations, plain, params, config, calls))
    if is_writing and data.own:
        save(folder / _TEXT, data.blend.own)  # a resumed run needs the very same tokens
    shards = BlockFiles(folder)
    if layers and not named:  # as in memory, the default rounds what it cannot solve
        reworked = set(reworked_layers(data.operations, layers))
        layers = {name: goal for name, goal in layers.items() if name not in reworked}

    def shipped(name: str, solved: Solution | None) -> Tensor | Compressed:
        weight, mask, grid = solved or (read(name), None, None)
        require_finite_leaves({name: weight}, may_be_infinite=() if name in params else [name])
        if name not in blanks:
            return weight
        leaf = replace(blanks[name], values=weight, mask=mask)
        if grid is not None and (format := goals[name].format):
            return leaf.encoded(format, goals[name].layout, grid)
        return leaf if solved or leaf.activations else weight

    def compressed(name: str) -> Tensor:
        leaf: Tensor = dense(shards[name]) if name in goals and name in shards else read(name)
        return leaf

    others = [name for name in stored if name not in layers and name not in shards]
    alone = with_shared_scales({n: goal for n, goal in goals.items() if n not in layers}, read, 1.0)
    for name in progress(others, "Rounding" if goals and not layers else "Copying"):
        shards.add(
            name, shipped(name, _without_data(read(name), alone[name]) if name in goals else None)
        )
    if layers:
        hooks = {
            site_name(name, place): activation
            for name, places in activations.items()
            for place, activation in places.items()
            if solver.follows_dense
        }
        if done := [name for name in layers if name in shards]:
            print_line(f"Resuming: {len(done)} of {len(layers)} layers are solved already")
        runner = data.runner(compressed, hooks)
        for name, solved in solved_layers(solver, layers, data, runner, {}, done):
            shards.add(name, shipped(name, solved))
            del solved
    shards.finish(stored)


def _began_without(edits: Edits, folder: Path, read: Load) -> bool:
    """Whether `folder` holds a leaf as it was, as from a release that did not equalize."""
    shards = BlockFiles(folder)
    copied = (name for name in edits if name in shards and isinstance(shards[name], Tensor))
    first = next((name for name in copied if not edited(edits, read, name).equal(read(name))), None)
    return first is not None and dense(shards[first]).equal(read(first))


def _without_data(leaf: Tensor, goal: Goal) -> Solution:
    """What is only quantized needs just its grid, as encoding rounds it with no copy in float32."""
    if goal.pattern or goal.format is None:
        return solved_alone(leaf, goal)
    require_finite(goal.name, leaf)
    goal = replace(goal, pieces=goal.layout.stack)
    return Solution(leaf, None, goal.fit(goal.matrices(leaf), None))


def checkpoint_loader(model: nn.Module, checkpoint: Checkpoint) -> tuple[Load, list[str]]:
    """A function from a leaf's name to its value in the model's dtype, and the names to ship."""
    own = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    slots = persistent_tensors(model)
    tensors = converted(model, checkpoint.shapes, checkpoint.__getitem__)
    keys = {leaf: name for name, leaf in reversed(slots.items()) if name in tensors}
    stored = [name for name in own if name in slots]
    found = {
        name: torch.empty(tensors[keys[own[name]]].shape, device="meta")
        for name in stored
        if own[name] in keys
    }
    if problem := describe_mismatch(found, {name: own[name] for name in stored}):
        spare = sorted(set(tensors) - set(slots))
        besides = f", and besides holds {format_names(spare)}" if spare else ""
        raise ValueError(
            f"the checkpoint does not fit this {type(model).__name__}: it {problem}{besides}. Use "
            "the model that it was saved from."
        )
    if empty := [name for name, leaf in own.items() if leaf.is_meta and name not in stored]:
        raise ValueError(
            f"the buffers {format_names(empty)} have no values. Build the model under sf.without_weights()."
        )

    def read(name: str) -> Tensor:
        leaf = own[name]
        return tensors[keys[leaf]].read().to(leaf.dtype) if leaf in keys else leaf.clone()

    return read, stored


def _require_ours(folder: Path) -> None:
    """Raises unless `folder` can be written, and is empty or holds the work of some such call."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder for the compressed checkpoint.")
    check_writable(folder)
    if any(folder.glob("[!.]*")) and _stored_fingerprint(folder) is None:
        raise ValueError(f"{folder} holds other files. Choose an empty folder.")


def _stored_fingerprint(folder: Path) -> int | dict[str, int] | None:
    run = load(file) if (file := folder / _RUN).is_file() and is_ours(file) else None
    return (
        run if isinstance(run, int) or (isinstance(run, dict) and set(run) == set(PARTS)) else None
    )


def _claim(folder: Path, arguments: Arguments) -> None:
    """Marks `folder` as the destination of this call. Raises if it holds the work of another."""
    run, current = _stored_fingerprint(folder), fingerprint(arguments)
    if run is None or (isinstance(run, int) and run == first_release_fingerprint(arguments)):
        save(folder / _RUN, current)
    elif run != current:
        parts = [part for part in current if isinstance(run, dict) and run[part] != current[part]]
        detail = f" (changed: {', '.join(parts)})" if parts else ""
        raise ValueError(
            f"{folder} holds the work of another checkpoint, chain, solver or batches{detail}. "
            "Choose an empty folder, or delete that one."
        )
