"""One shot from files to files, for a checkpoint that does not fit in memory."""

from __future__ import annotations

import functools
import itertools
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base import trees
from sparsefn.base.progress import progress
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.core.transform import Transform
from sparsefn.formats.compressed import Compressed, dense
from sparsefn.models.batches import Call, calls_of
from sparsefn.models.lockstep import Load, ModelVariant
from sparsefn.models.sites import site_name
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.outliers import block_of
from sparsefn.oneshot.problems import dynamic_activations, require_fit, separate_goals
from sparsefn.oneshot.solve_layers import Solved, solved_alone, solved_layers
from sparsefn.solving.problem import Goal
from sparsefn.solving.solvers import Solver, nearest, refit
from sparsefn.storage.files import load, save
from sparsefn.storage.shards import INDEX, Checkpoint

_RUN = "run.safetensors"


def oneshot_checkpoint(
    tx: Transform,
    model: nn.Module,
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    batches: Iterable[Any] | None = None,
    solver: Solver | None = None,
    device: torch.device | str = "cpu",
) -> None:
    """`sf.oneshot` and `sf.finalize`, from safetensors files to a folder that `sf.load` reads.

    One block of weights is in memory at a time, and is written as it is finished. After an
    interruption, the same call goes on from there.

    Args:
        model: it gives only the code, so build it under `sf.without_weights()`.
        source: a safetensors file, or a folder of them, with the names of the model's `state_dict`.
    """
    solver = solver or (nearest() if batches is None else refit())
    require_fit(solver, tx.links)
    if solver.balance or solver.generates:
        raise ValueError(
            f"the solver {solver.name} needs the whole model in memory. Choose another."
        )
    if solver.solve and batches is None:
        raise ValueError("a solver needs data: pass batches=, or leave solver= out")
    checkpoint, folder = Checkpoint(Path(source)), Path(destination)
    read, stored = _reader(model, checkpoint)
    params = {name: leaf.detach().to("meta") for name, leaf in model.named_parameters()}
    goals, activations = separate_goals(tx.links, params), dynamic_activations(tx.links, params)
    calls = [] if batches is None else calls_of(model, batches)
    shards = _Shards(
        folder,
        _fingerprint(
            checkpoint, goals, [activations, solver, params, getattr(model, "config", None)], calls
        ),
    )

    def shipped(name: str, solved: Solved | None) -> Tensor | Compressed:
        weight, mask, grid = solved or (read(name), None, None)
        leaf = Compressed(weight, weight.dtype, mask, activations=activations.get(name, {}))
        if grid is not None and (format := goals[name].format):
            return leaf.encoded(format, goals[name].layout, grid)
        return leaf if solved or leaf.activations else weight

    def compressed(name: str) -> Tensor:
        return shards.dense(name) if name in shards.homes else read(name)

    layers = {name: goal for name, goal in goals.items() if solver.solve and not goal.layout.lookup}
    for name in progress(
        [n for n in stored if n not in layers and n not in shards.homes], "Copying"
    ):
        shards.add(
            name, shipped(name, solved_alone(read(name), goals[name]) if name in goals else None)
        )
    if layers:
        data = Calibration(model, calls, read, torch.device(device))
        hooks = {
            site_name(name, place): activation
            for name, places in activations.items()
            for place, activation in places.items()
            if solver.follows_dense
        }
        done = [name for name in layers if name in shards.homes]
        for name, solved in solved_layers(
            solver, layers, data, ModelVariant(compressed, hooks), {}, done
        ):
            shards.add(name, shipped(name, solved))
    shards.finish(stored)


class _Shards:
    """The destination: a file for each block, written whole or not at all."""

    def __init__(self, folder: Path, fingerprint: int) -> None:
        if not (folder / _RUN).exists() and not any(folder.glob("[!.]*")):
            save(folder / _RUN, fingerprint)
        if not (folder / _RUN).exists() or load(folder / _RUN) != fingerprint:
            raise ValueError(
                f"{folder} holds other files, or the work of another checkpoint, chain, solver or "
                "batches. Choose an empty folder, or delete that one."
            )
        self.folder, self.open = folder, {}  # type: Path, dict[str, Tensor | Compressed]
        self.read = functools.lru_cache(1)(load)
        self.files = sorted(folder.glob("shard-*.safetensors"))
        self.homes: dict[str, Path | None] = {
            name: file for file in self.files for name in load(file)
        }

    def add(self, name: str, leaf: Tensor | Compressed) -> None:
        if self.open and block_of(name) != block_of(next(iter(self.open))):
            self._write()
        self.open[name], self.homes[name] = leaf, None

    def dense(self, name: str) -> Tensor:
        home = self.homes[name]
        leaf: Tensor = dense((self.open if home is None else self.read(home))[name])
        return leaf

    def finish(self, order: list[str]) -> None:
        self._write()
        save(self.folder / INDEX, {"shards": [file.name for file in self.files], "order": order})

    def _write(self) -> None:
        if self.open:
            names = (
                self.folder / f"shard-{number:05}.safetensors" for number in itertools.count(1)
            )
            self.files.append(next(name for name in names if name not in self.files))
            save(self.files[-1], self.open)
            self.homes |= dict.fromkeys(self.open, self.files[-1])
            self.open = {}


def _reader(model: nn.Module, checkpoint: Checkpoint) -> tuple[Load, list[str]]:
    """A function from a leaf's name to its value in the model's dtype, and the names to ship."""
    own = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    slots = {
        n: leaf for n, leaf in model.state_dict(keep_vars=True).items() if isinstance(leaf, Tensor)
    }
    # transformers stores some models without the name of their body.
    body = f"{getattr(model, 'base_model_prefix', '')}."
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
        return (
            checkpoint[keys[own[name]]].to(own[name].dtype)
            if own[name] in keys
            else own[name].clone()
        )

    return read, stored


def _fingerprint(
    checkpoint: Checkpoint, goals: Mapping[str, Goal], settings: list[Any], calls: list[Call]
) -> int:
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in checkpoint.files]
    text = re.sub(r" at 0x\w+", "", repr([files, goals, settings]))  # addresses differ between runs
    crc = zlib.crc32(text.encode())
    for leaf in trees.tensors(calls).values():
        crc = zlib.crc32(leaf.cpu().contiguous().flatten().view(torch.uint8).numpy().data, crc)
    return crc
