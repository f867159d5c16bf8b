"""One shot from files to files, for a checkpoint that does not fit in memory."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from sparsefn.base.outputs import check_writable
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.core.link import Link, Links
from sparsefn.core.phases import init_links
from sparsefn.core.transform import Transform
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed, dense, require_finite_leaves
from sparsefn.models.batches import calls_of
from sparsefn.models.huggingface import body_prefix
from sparsefn.models.module_names import block_of
from sparsefn.models.runner import Load
from sparsefn.models.sites import site_name
from sparsefn.models.state import persistent_tensors
from sparsefn.models.weights import embedding_names
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.fingerprint import Arguments, fingerprint, first_release_fingerprint
from sparsefn.oneshot.problems import (
    make_plan,
    require_solver,
    require_work,
    rounds_activations,
    solvable,
    targets_of,
)
from sparsefn.oneshot.solve_layers import solved_alone, solved_layers
from sparsefn.pruning.target import MaskTarget
from sparsefn.solving.problem import Solution
from sparsefn.solving.solvers import Rescaling, Solver, nearest, refit
from sparsefn.storage.files import is_ours, load, save
from sparsefn.storage.shards import INDEX, Checkpoint

_RUN = "run.safetensors"


def oneshot_checkpoint(
    tx: Transform,
    model: nn.Module,
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    batches: Iterable[Any] | None = None,
    solver: Solver | Rescaling | None = None,
    device: torch.device | str = "cpu",
) -> None:
    """Compresses a checkpoint that does not fit in memory, from files to files.

    It does what `sf.oneshot` and `sf.finalize` do, with one block of weights in memory at a time. Each
    block is written as it is finished, and after an interruption the same call goes on from there.

    Args:
        tx: a chain of quantizers, dynamic activations, and at most one pruner by magnitude for each
            leaf. What needs all leaves at once, such as a global threshold, is refused.
        model: it gives only the code, so build it under `sf.without_weights()`.
        source: a safetensors file, or a folder of them, with the names of the model's `state_dict`.
            It is only read.
        destination: a new or empty folder, for `sf.load` to read. One that holds anything but the
            work of this same call is refused.
        batches: calibration data, as in `sf.oneshot`.
        solver: one of `sf.solvers`. By default `refit()`, or with no batches `nearest()`.
        device: where to run the model and solve.

    >>> import safetensors.torch, tempfile
    >>> model = torch.nn.Linear(8, 4)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     safetensors.torch.save_model(model, dense := f"{folder}/dense.safetensors")
    ...     sf.oneshot_checkpoint(sf.prune("weight", 0.5), model, dense, f"{folder}/small")
    ...     sf.sparsity(sf.load(f"{folder}/small"))
    0.5
    """
    named, solver = solver, solver or (nearest() if batches is None else refit())
    require_solver(solver)
    if isinstance(solver, Rescaling) or solver.generates:
        raise ValueError(
            f"the solver {solver.name} needs the whole model in memory. Choose another."
        )
    if solver.solve and batches is None:
        raise ValueError("a solver needs data: pass batches=, or leave solver= out")
    checkpoint, folder = Checkpoint(Path(source)), Path(destination)
    read, stored = _reader(model, checkpoint)
    params = {name: leaf.detach().to("meta") for name, leaf in model.named_parameters()}
    activations = _require_streamable(tx.links, params)
    # No link has the values to choose a mask from, so all masks are chosen here.
    plan = make_plan(tx.links, params, None, chooses_masks=True, layers={})
    goals = plan.goals
    layers = solvable(goals, embedding_names(model)) if solver.solve else {}
    if named and solver.solve:
        require_work(solver, replace(plan, goals=layers), bool(activations))
    check_writable(folder)
    calls = [] if batches is None else calls_of(model, batches)
    config = getattr(model, "config", None)
    _claim(folder, Arguments(checkpoint.files, goals, activations, solver, params, config, calls))
    shards = _Shards(folder)

    def shipped(name: str, solved: Solution | None) -> Tensor | Compressed:
        weight, mask, grid = solved or (read(name), None, None)
        require_finite_leaves({name: weight}, may_be_infinite=() if name in params else [name])
        leaf = Compressed(weight, weight.dtype, mask, activations=activations.get(name, {}))
        if grid is not None and (format := goals[name].format):
            return leaf.encoded(format, goals[name].layout, grid)
        return leaf if solved or leaf.activations else weight

    def compressed(name: str) -> Tensor:
        return shards.dense(name) if name in shards.file_of else read(name)

    others = [name for name in stored if name not in layers and name not in shards.file_of]
    for name in progress(others, "Copying"):
        solution = solved_alone(read(name), goals[name]) if name in goals else None
        shards.add(name, shipped(name, solution))
    if layers:
        data = Calibration(model, calls, read, torch.device(device))
        hooks = {
            site_name(name, place): activation
            for name, places in activations.items()
            for place, activation in places.items()
            if solver.follows_dense
        }
        done = [name for name in layers if name in shards.file_of]
        runner = data.runner(compressed, hooks)
        for name, solved in solved_layers(solver, layers, data, runner, {}, done):
            shards.add(name, shipped(name, solved))
    shards.finish(stored)


def _require_streamable(links: Links, params: Leaves) -> dict[str, dict[str, Activation]]:
    """Raises unless each leaf can be compressed without the values of the others.

    Returns:
        By leaf, how the chain rounds its layer's activations.
    """
    leaves = {name: Compressed(leaf, leaf.dtype) for name, leaf in params.items()}
    pruned: set[str] = set()
    for key, link in links.items():
        targets = targets_of(key, link, params, None)
        for name, target in targets.items():
            if isinstance(target, MaskTarget):
                if target.sparsity is None:
                    _refuse(f"{key} ranks {name!r} with other leaves, or by a score of its own")
                if name in pruned:
                    _refuse(f"{key} prunes {name!r} again")
                pruned.add(name)
        acts = link.masks or link.view or link.probes or link.context or link.finalize
        if (acts or link.traits.compresses) and not targets and not link.traits.training_only:
            leaves |= _round_activations(key, link, params, leaves)
        elif link.masks and not any(isinstance(one, MaskTarget) for one in targets.values()):
            _refuse(f"{key} chooses its own masks")
    return {name: leaf.activations for name, leaf in leaves.items() if leaf.activations}


def _round_activations(
    key: str, link: Link, params: Leaves, leaves: dict[str, Compressed]
) -> dict[str, Compressed]:
    """What `link` ships, if it is a quantizer of activations that needs no data."""

    def no_data(*_: object) -> NoReturn:
        _refuse(f"{key} has static scales, where dynamic='token' would need no data")

    def no_survey() -> NoReturn:
        _refuse(f"{key} works on activations that only a run of the whole model can show")

    state = init_links({key: link}, params, 0, 0, {}, no_survey)[key] if link.probes else None
    if state is None or link.masks or link.view or not rounds_activations(link, state):
        _refuse(f"{key} is no pruner by magnitude and no quantizer")
    if link.oneshot:
        extras = {"masks": {}, "observe": no_data, "compare": no_data, "solved": {}}
        state = link.call("oneshot", params, state, **extras)
    if link.finalize is None:
        _refuse(f"{key} has no finalize hook")
    return link.finalize(leaves, state, False)


def _refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"this chain cannot be streamed: {cause}. Change that, or use sf.oneshot in memory."
    )


def _claim(folder: Path, arguments: Arguments) -> None:
    """Marks `folder` as the destination of this call. Raises if it holds anything else."""
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Name a folder for the compressed checkpoint.")
    file, current = folder / _RUN, fingerprint(arguments)
    run = load(file) if file.is_file() and is_ours(file) else None
    from_first_release = isinstance(run, int) and run == first_release_fingerprint(arguments)
    if from_first_release or not any(folder.glob("[!.]*")):
        save(file, current)
        return
    if not isinstance(run, int | dict) or (isinstance(run, dict) and run.keys() != current.keys()):
        raise ValueError(f"{folder} holds other files. Choose an empty folder.")
    if run != current:
        parts = [part for part in current if isinstance(run, dict) and run[part] != current[part]]
        detail = f" (changed: {', '.join(parts)})" if parts else ""
        raise ValueError(
            f"{folder} holds the work of another checkpoint, chain, solver or batches{detail}. "
            "Choose an empty folder, or delete that one."
        )


class _Shards:
    """The destination: a file for each block, written whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.open: dict[str, Tensor | Compressed] = {}
        self.read = functools.lru_cache(1)(load)
        self.files = sorted(folder.glob(f"shard-{5 * '[0-9]'}.safetensors"))
        # By leaf, its file, or None while it waits in the open block.
        self.file_of: dict[str, Path | None] = {n: file for file in self.files for n in load(file)}

    def add(self, name: str, leaf: Tensor | Compressed) -> None:
        if self.open and block_of(name) != block_of(next(iter(self.open))):
            self._write()
        self.open[name], self.file_of[name] = leaf, None

    def dense(self, name: str) -> Tensor:
        home = self.file_of[name]
        leaf: Tensor = dense((self.open if home is None else self.read(home))[name])
        return leaf

    def finish(self, order: list[str]) -> None:
        self._write()
        save(self.folder / INDEX, {"shards": [file.name for file in self.files], "order": order})

    def _write(self) -> None:
        if self.open:
            names = (self.folder / f"shard-{at:05}.safetensors" for at in itertools.count(1))
            self.files.append(next(name for name in names if name not in self.files))
            save(self.files[-1], self.open)
            self.file_of |= dict.fromkeys(self.open, self.files[-1])
            self.open = {}


def _reader(model: nn.Module, checkpoint: Checkpoint) -> tuple[Load, list[str]]:
    """A function from a leaf's name to its value in the model's dtype, and the names to ship."""
    own = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    slots = persistent_tensors(model)
    body = body_prefix(model)
    keys = {
        leaf: key
        for n, leaf in slots.items()
        for key in (n.removeprefix(body), n)
        if key in checkpoint
    }
    stored = [name for name in own if name in slots]
    found = {
        name: torch.empty(checkpoint.shapes[keys[own[name]]], device="meta")
        for name in stored
        if own[name] in keys
    }
    if problem := describe_mismatch(found, {name: own[name] for name in stored}):
        spare = sorted(set(checkpoint) - set(keys.values()))
        raise ValueError(
            f"the checkpoint does not fit this {type(model).__name__}: it {problem}, and besides "
            f"holds {format_names(spare)}. It must have the names of the model's state_dict, which "
            "transformers keeps only with save_pretrained(..., save_original_format=False)."
        )
    if empty := [name for name, leaf in own.items() if leaf.is_meta and name not in stored]:
        raise ValueError(
            f"the buffers {format_names(empty)} have no values. Build the model under sf.without_weights()."
        )

    def read(name: str) -> Tensor:
        leaf = own[name]
        return checkpoint[keys[leaf]].to(leaf.dtype) if leaf in keys else leaf.clone()

    return read, stored
