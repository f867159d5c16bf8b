"""Training the solved weights end to end, to give the dense model's output on the calibration data.

Masks stay as they are. A language model trains on copies of the batches in which it has rewritten
some tokens itself, so that a few thousand tokens go much further.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.core.activation import rounded_within
from sparsefn.core.dataflow import evaluating
from sparsefn.core.formats import Grid
from sparsefn.core.precision import narrowed, widened
from sparsefn.core.products import has_bfloat16
from sparsefn.core.progress import progress
from sparsefn.core.trees import Leaves
from sparsefn.oneshot.batches import Call
from sparsefn.oneshot.calibration import main_output
from sparsefn.oneshot.layerwise import Calibration
from sparsefn.oneshot.solved import Solved
from sparsefn.oneshot.streams import Side
from sparsefn.solving.problem import Goal

K = {"lr": 3e-3, "slr": 2e-3, "rewrite": 0.3, "per": 2}


class _Trained:
    """One leaf: its weights before rounding, and the logarithm of a factor on each scale."""

    def __init__(
        self, solved: Solved, goal: Goal, factor: Tensor | None, data: Calibration
    ) -> None:
        self.solved, self.goal, self.device = solved, goal, data.device
        self.factor = None if factor is None else factor.to(data.device)
        self.weight = widened(solved.weight).to(data.device, copy=True).requires_grad_()
        self.kept = data.dense(goal.name).to(data.device) != 0
        for mask in (solved.mask, goal.held):
            self.kept = self.kept if mask is None else self.kept & mask.to(data.device)
        self.first = {key: part.to(data.device) for key, part in (solved.grid or {}).items()}
        self.stretch = torch.zeros_like(self.first.get("scale", self.weight[:0])).requires_grad_()

    def grid(self) -> Grid:
        if self.goal.format is None or not self.first:
            return {}
        return self.goal.format.snap(
            {**self.first, "scale": self.first["scale"] * self.stretch.exp()}
        )

    def value(self) -> Tensor:
        format, layout = self.goal.format, self.goal.layout
        if format is None:
            return self.weight
        weight = self.weight if self.factor is None else self.weight * self.factor
        tiles = rounded_within(layout.tile(weight, format.block), format, self.grid())
        rounded = layout.untile(tiles, weight.shape)
        return rounded if self.factor is None else rounded / self.factor

    def backward(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.value().backward(gradient.to(self.weight.dtype).mul_(self.kept.view(torch.int8)))

    def result(self) -> Solved:
        old = self.solved
        grid = (
            None
            if old.grid is None
            else {k: v.detach().to(old.weight.device) for k, v in self.grid().items()}
        )
        return Solved(
            narrowed(self.value().detach(), old.weight.dtype).to(old.weight.device), old.mask, grid
        )


def distilled(
    passes: int,
    solved: dict[str, Solved],
    goals: Mapping[str, Goal],
    data: Calibration,
    compressed: Side,
    factors: Leaves,
    seed: int,
) -> dict[str, Solved]:
    """`solved` after that many passes over the data, unless they leave it further from the dense model."""
    dtype = torch.bfloat16 if has_bfloat16(data.device) else None
    casting = torch.autocast(
        data.device.type, dtype, enabled=dtype is not None, cache_enabled=False
    )
    leaves = {
        name: _Trained(one, goals[name], factors.get(name), data) for name, one in solved.items()
    }
    teacher = {name: data.dense(name).to(data.device, dtype) for name in solved}

    def student() -> Leaves:
        with torch.no_grad():
            return {
                n: leaf.value().to(teacher[n].dtype, copy=True).requires_grad_()
                for n, leaf in leaves.items()
            }

    def outputs(call: Call, weights: Leaves, others: Side) -> tuple[Tensor, bool]:
        with casting:
            return _output(
                data.run(
                    call, lambda n: weights[n] if n in weights else others.load(n), others.hooks
                )
            )

    def distance() -> float:
        weights = student()
        pairs = (
            (outputs(c, weights, compressed), outputs(c, teacher, Side(data.dense))[0])
            for c in data.calls[:4]
        )
        return sum(
            float(widened(_slope(*mine, theirs)[0]).square().sum()) for mine, theirs in pairs
        )

    groups: list[dict[str, Any]] = [
        {"params": [leaf.stretch for leaf in leaves.values()], "lr": K["slr"]}
    ]
    for leaf in leaves.values():  # a step is a share of the leaf's typical weight
        groups.append(
            {
                "params": [leaf.weight],
                "lr": K["lr"] * float(leaf.weight.detach().square().mean().sqrt()),
            }
        )
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    generator = torch.Generator().manual_seed(seed)
    order = torch.cat([torch.randperm(len(data.calls), generator=generator) for _ in range(passes)])
    steps = order.split(max(1, round(len(data.calls) * K["per"] / 32)))
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda done: (
            min(1, 10 * (done + 1) / len(steps)) * (1 + math.cos(math.pi * done / len(steps))) / 2
        ),
    )
    calls = list(data.calls)
    with evaluating(data.model):
        before = distance()
        for step in progress(steps, "Distilling"):
            weights = student()
            for at in step.tolist():
                wanted, _ = outputs(calls[at], teacher, Side(data.dense))
                with torch.enable_grad():
                    out, are_logits = outputs(calls[at], weights, compressed)
                slope, wanted = _slope(out.detach(), are_logits, wanted)
                out.backward(slope, inputs=list(weights.values()))
                calls[at] = _rewritten(data, data.calls[at], wanted, generator)
            with torch.enable_grad():
                for name, leaf in leaves.items():
                    leaf.backward(weights.pop(name).grad)
            optimizer.step()
            optimizer.zero_grad()
            rates.step()
        return (
            {name: leaf.result() for name, leaf in leaves.items()}
            if distance() < before
            else solved
        )


def _output(out: Any) -> tuple[Tensor, bool]:
    """The model's main output, and whether it holds the logits of classes."""
    if (main := main_output(out)) is None:
        raise ValueError("the model has no floating output to distil. Use sf.solvers.refit().")
    return main, main is getattr(out, "logits", None) and main.shape[-1] > 1


def _slope(out: Tensor, are_logits: bool, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of the KL divergence or of the squared error, and what `out` was compared with."""
    if not are_logits:
        return out - wanted, wanted
    wanted = wanted.softmax(-1)
    return out.softmax(-1).sub_(wanted), wanted


def _rewritten(data: Calibration, call: Call, shares: Tensor, generator: torch.Generator) -> Call:
    """For a causal language model, `call` with some tokens drawn from its own predictions."""
    args, kwargs = call
    tokens = args[0] if args else kwargs.get("input_ids")
    config = getattr(data.model, "config", None)
    causal = getattr(data.model, "can_generate", bool)() and not getattr(
        config, "is_encoder_decoder", True
    )
    if not causal or not isinstance(tokens, Tensor) or tokens.shape != shares.shape[:-1]:
        return call
    chosen = torch.rand(tokens[:, 1:].shape, generator=generator) < K["rewrite"]
    below = shares[:, :-1][chosen].float().cumsum(1)
    draws = torch.rand(len(below), 1, generator=generator).to(below.device) * below[:, -1:]
    tokens = tokens.clone()
    tokens[:, 1:][chosen] = torch.searchsorted(below, draws)[:, 0].to(tokens)
    return ((tokens, *args[1:]), kwargs) if args else ((), {**kwargs, "input_ids": tokens})
