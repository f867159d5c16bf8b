"""The part of `sparsefn compress` that removes layers, experts, heads and channels."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.progress import logging_every_stage, print_line
from sparsefn.base.table import Table
from sparsefn.cli import machine
from sparsefn.cli.language_model import Source
from sparsefn.export.gguf.plan import plan_tensors
from sparsefn.models.batches import Call
from sparsefn.oneshot.calibration import Blend, Calibration
from sparsefn.slimming.removal import Removal
from sparsefn.slimming.slim import AnySolver, slimmed
from sparsefn.solving.solvers import nearest

_BYTES_TO_TRAIN = 20  # for each weight: it, its gradient, two moments and the best so far


@dataclass(frozen=True)
class Slimming:
    """A dense model in memory, and what to remove from it."""

    source: Source
    dense: Any
    removal: Removal
    solver: AnySolver
    is_gguf: bool

    def outline(self, probe: Tensor) -> Source:
        """A model of the shape to come, on which all else can be refused before the long work."""
        data = Calibration.of(self.dense, [probe], {})
        shapes_only = dataclasses.replace(self.removal, recover=0)
        model = slimmed(data, shapes_only, nearest(), accepts=self._accepts)[0].model
        needed = _BYTES_TO_TRAIN * sum(leaf.numel() for leaf in model.parameters())
        if self.removal.recover and not machine.fits(needed, data.device):
            raise ValueError(
                f"a recovery would take {needed / 1e9:.0f} GB more memory than the models do, and so "
                "much is not free. Leave it out."
            )
        return self.source.holding(model)

    def run(self, calibration: Blend, spare: Sequence[Tensor]) -> tuple[Source, Blend, Table]:
        """The smaller model, its calibration, and what was removed. `spare` is more text to recover on."""
        data = Calibration.of(self.dense, calibration, {})
        calls: list[Call] = [((window,), {}) for window in spare]
        more = data.holding(Blend([*calibration.given, *calls], calibration.own))
        options: dict[str, Any] = {"accepts": self._accepts, "tokenizer": self.source.tokenizer}
        data, table = slimmed(data, self.removal, self.solver, more, **options)
        return self.source.holding(data.model), data.blend, table

    def _accepts(self, model: Any) -> bool:
        """llama.cpp knows fewer patterns of layers than a config does."""
        try:
            return not self.is_gguf or bool(plan_tensors(model))
        except ValueError:
            return False


def loaded_whole(source: Source, device: torch.device, stream: bool | None, fits: bool) -> Any:
    """The dense model. Removing needs it beside the smaller one, so nothing can be streamed."""
    if stream:
        raise ValueError(
            "--stream does not go with removing layers, experts, heads or channels, which needs the "
            "whole model in memory. Leave it out. A narrower folder can then be streamed to a scheme."
        )
    if stream is None and not fits:
        with logging_every_stage():
            print_line("The model may not fit in memory, but removing parts cannot be streamed")
    return source.load(device)


def described(facts: Mapping[str, Any]) -> list[str]:
    """The summary's lines on what was removed and recovered."""
    if "removed" not in facts:
        return []
    rows: Mapping[str, Mapping[str, Any]] = facts["removed"]
    layers = [name.rpartition(".")[2] for name, row in rows.items() if row["removed"] == "all"]
    parts = [f"layer{'s' * (len(layers) > 1)} {', '.join(layers)}"] if layers else []
    alike = collections.Counter(
        f"{row['before'] - row['after']} of {row['before']} {row['removed']}"
        for row in rows.values()
        if "before" in row
    )
    parts += [f"{cut} in {count} place{'s' * (count > 1)}" for cut, count in alike.items()]
    lines = [
        f"Removed {'; '.join(parts)}. That leaves {facts['parameters']:,} of "
        f"{facts['parameters_before']:,} parameters."
    ]
    if "recovery_steps" in facts:
        before, after = facts["divergence_before_recovery"], facts["divergence"]
        change = f"took the held-out KL from {before:.3g} to {after:.3g}"
        outcome = change if after < before else "gained nothing, and changed nothing"
        lines.append(f"A recovery of {facts['recovery_steps']} steps {outcome}.")
    return lines
