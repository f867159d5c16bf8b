"""After the solver: training what a language model still has free, on its KL divergence from the dense one.

Codes and masks stay. The scales move, as do kept weights that are not rounded, and norms and biases.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base.dtypes import downcast, upcast
from sparsefn.base.memory import free_bytes
from sparsefn.base.progress import logging_every_stage, print_line, progress
from sparsefn.base.trees import Leaves
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.runner import Load, Runner
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.gradients import quick_loader
from sparsefn.solving.problem import Goal, Solution
from sparsefn.training.losses import distillation

_STEP = 512  # tokens
_HELD_OUT, _MOST_HELD_OUT = 8, 8  # one step's tokens in so many, and at most so many steps'
# Adam's rates, each as a share of the size of what it moves.
_SCALE_RATE, _WEIGHT_RATE, _GAIN_RATE = 3e-3, 1e-3, 2e-3
_BETAS = (0.8, 0.99)
# A step holds a change, its gradient, two moments, and the leaf with its own gradient.
_BYTES_FOR_EACH_VALUE = 24


class _Trainable(NamedTuple):
    """A leaf as a function of a change, which starts at zero."""

    change: Tensor
    rate: float
    solution: Callable[[Tensor], Solution]


@torch.inference_mode(False)
def distilled(
    solved: Mapping[str, Solution], goals: Mapping[str, Goal], data: Calibration, compressed: Runner
) -> tuple[dict[str, Solution], Leaves]:
    """The solutions after one pass over the text, and the norms and biases that moved with them.

    They are as they were unless that lowers the divergence on text that was held out.
    """
    unchanged: tuple[dict[str, Solution], Leaves] = dict(solved), {}
    if not data.own or len(steps := _steps(data)) < 2:
        return unchanged
    trainable = _trainables(solved, goals, data, compressed.load)
    needed = _BYTES_FOR_EACH_VALUE * sum(solved[name].weight.numel() for name in solved)
    if data.total(torch.tensor(int(needed > free_bytes(data.device)), device=data.device)):
        _say(f"It is not trained end to end, which would take {needed / 1e9:.0f} GB more memory.")
        return unchanged
    count = min(_MOST_HELD_OUT, max(1, len(steps) // _HELD_OUT))

    @functools.cache
    def current(name: str) -> Tensor:
        if (one := trainable.get(name)) is None:
            return compressed.load(name)
        return one.solution(one.change).weight

    teacher = data.runner(quick_loader(data))
    student = data.runner(quick_loader(data, current), compressed.hooks)

    def loss(ids: Tensor) -> Tensor:
        """The part of this rank's rows in the mean over all."""
        current.cache_clear()
        if not (rows := data.share(list(ids))):
            return torch.zeros((), device=data.device)
        call = (), {"input_ids": torch.stack(list(rows))}
        with torch.no_grad():
            wanted = teacher.forward(call).logits
        return distillation(student.forward(call).logits, wanted, 1.0) * len(rows) / len(ids)

    def held_out_loss() -> float:
        losses = (run_in_eval_mode(data.model, functools.partial(loss, x)) for x in steps[:count])
        return float(data.total(torch.stack(list(losses)).sum()))

    before = held_out_loss()
    try:
        _train(list(trainable.values()), loss, steps[count:], data)
    except RuntimeError as error:  # such as an operator with no derivative
        if data.group is not None:
            raise
        _say(f"It is not trained end to end, as its backward pass failed: {error}")
        return unchanged
    if not held_out_loss() < before:
        return unchanged
    moved = {name: _shipped(one, data.dense(name)) for name, one in trainable.items()}
    others = {name: one.weight for name, one in moved.items() if name not in solved}
    return {name: moved.get(name, one) for name, one in solved.items()}, others


def _say(line: str) -> None:
    with logging_every_stage():
        print_line(f"The model stays as it was solved. {line}")


def _steps(data: Calibration) -> list[Tensor]:
    rows = torch.cat([data.given_rows, *data.blend.own])
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
    return list(rows[order].split(max(1, _STEP // rows.shape[1])))


def _train(
    trainable: list[_Trainable],
    loss: Callable[[Tensor], Tensor],
    steps: list[Tensor],
    data: Calibration,
) -> None:
    groups = [{"params": [one.change.requires_grad_()], "lr": one.rate} for one in trainable]
    adam = torch.optim.Adam(groups, betas=_BETAS, eps=1e-12, fused=data.device.type == "cpu")
    decay = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, len(steps))

    @torch.enable_grad()
    def backward(ids: Tensor) -> None:
        if (value := loss(ids)).requires_grad:
            value.backward()

    for ids in progress(steps, "Training end to end"):
        run_in_eval_mode(data.model, functools.partial(backward, ids))
        for change, *_ in trainable:
            own = torch.zeros_like(change) if change.grad is None else change.grad
            change.grad = data.total(own).nan_to_num_(0, 0, 0)
        adam.step()
        decay.step()
        adam.zero_grad()
    for one in trainable:
        one.change.requires_grad_(False)


def _trainables(
    solved: Mapping[str, Solution], goals: Mapping[str, Goal], data: Calibration, load: Load
) -> dict[str, _Trainable]:
    found = {}
    for name, leaf in data.model.named_parameters():
        if name in solved:
            if goals[name].format is None:
                found[name] = _kept_weights(solved[name], data.device)
            elif goals[name].has_movable_scales and not goals[name].only_rounds_to_bytes:
                found[name] = _scales(solved[name], goals[name], data.device)
        # A vector that a link has changed must stay as the link made it.
        elif leaf.ndim == 1 and leaf.is_floating_point() and load(name).equal(data.dense(name)):
            found[name] = _gains(upcast(load(name).to(data.device, copy=True)))
    return found


def _gains(vector: Tensor) -> _Trainable:
    return _Trainable(torch.zeros_like(vector), _GAIN_RATE, lambda x: Solution(vector * (1 + x)))


def _kept_weights(solution: Solution, device: torch.device) -> _Trainable:
    weight = upcast(solution.weight.to(device))
    kept, rate = weight != 0, _WEIGHT_RATE * float(weight.square().mean().sqrt())
    return _Trainable(
        torch.zeros_like(weight), rate, lambda x: solution._replace(weight=weight + x * kept)
    )


def _scales(solution: Solution, goal: Goal, device: torch.device) -> _Trainable:
    format, layout, weight = goal.format, goal.layout, upcast(solution.weight.to(device))
    assert format is not None
    start = {key: part.to(device, copy=True) for key, part in (solution.grid or {}).items()}
    tiles = layout.tile(weight, format.block)
    codes = format.to_codes(format.encode(tiles, start))
    kept = weight != 0 if format.masks_zeros else None

    def on_scales(change: Tensor) -> Solution:
        grid = format.snap({**start, "scale": start["scale"] * (1 + change)})
        moved = layout.untile(
            format.decode(format.from_codes(codes), grid, change.dtype), goal.shape
        )
        return Solution(moved if kept is None else moved * kept, solution.mask, grid)

    return _Trainable(torch.zeros_like(start["scale"]), _SCALE_RATE, on_scales)


def _shipped(one: _Trainable, dense: Tensor) -> Solution:
    weight, mask, grid = one.solution(one.change)
    grid = grid and {key: part.to(dense.device) for key, part in grid.items()}
    return Solution(downcast(weight, dense.dtype).to(dense.device) + 0.0, mask, grid)
