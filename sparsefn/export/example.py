"""Checking an export on one example, and on inputs like it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base import trees
from sparsefn.base.trees import Leaves, Tree
from sparsefn.export.verify import Run
from sparsefn.models.batches import Call
from sparsefn.models.outputs import output_tensors
from sparsefn.models.runner import Runner, copy_call

T = TypeVar("T")
_MOST_COPIES, _MOST_INPUTS, _ENOUGH_OUTPUTS = 7, 2**20, 2**13
_JITTER = 0.1  # of each value: several steps of an 8-bit grid


def outputs_on(call: Call, model: nn.Module, small: Tree) -> Run:
    """Runs a version of `model` on `call` and on its `varied` copies. It may change them in place."""

    def outputs(version: Callable[..., Any], one: Call) -> Leaves:
        args, kwargs = copy_call(one)
        return output_tensors(version(*args, **kwargs))

    runner = Runner.of(model, small)
    others = varied(call, lambda one: output_tensors(runner.run(copy_call(one))))
    return lambda version: (
        outputs(version, call) | joined([outputs(version, one) for one in others])
    )


def varied(example: T, run: Callable[[T], Leaves]) -> list[T]:
    """Copies of `example` with other values, if it says too little about an export's error.

    On few outputs, two roundings of equal quality differ by chance by more than the bound allows.
    """
    inputs = {name: x for name, x in trees.named(example).items() if isinstance(x, Tensor)}
    outputs = run(example)
    floats = [x for x in inputs.values() if x.is_floating_point() and x.numel() > 1]
    is_blank = bool(floats) and all(x.min() == x.max() for x in floats)
    fewest = min((x.numel() for x in outputs.values()), default=0) or _ENOUGH_OUTPUTS
    size = sum(x.numel() for x in inputs.values()) or _MOST_INPUTS
    count = min(_MOST_COPIES, _MOST_INPUTS // size - 1, _ENOUGH_OUTPUTS // fewest - 1)
    generator, copies = torch.Generator().manual_seed(0), []
    for shift in range(1, 1 + max(count, is_blank)):
        other = {name: _varied(name, x, shift, is_blank, generator) for name, x in inputs.items()}
        if all(other[name] is x for name, x in inputs.items()):
            break
        copy = trees.replace(example, other)
        with contextlib.suppress(Exception):  # whatever the model raises for values that it refuses
            if _shapes(run(copy)) == _shapes(outputs):
                copies.append(copy)
    return copies


def joined(results: Sequence[Leaves]) -> Leaves:
    """The outputs for `varied` copies, as one batch with names of its own."""
    if any(_shapes(one) != _shapes(results[0]) for one in results):
        return {}
    return {
        f"{name} (on inputs like the example)": torch.cat(
            [torch.atleast_1d(one[name]) for one in results]
        )
        for name in (results[0] if results else ())
    }


def _varied(name: str, x: Tensor, shift: int, is_blank: bool, generator: torch.Generator) -> Tensor:
    """Values stay within their range, and features in their places."""
    if name.endswith("input_ids") and x.ndim == 2 and x.shape[1] > 3:
        return torch.cat([x[:, :1], x[:, 1:-1].roll(shift, 1), x[:, -1:]], 1)
    if not x.is_floating_point() or x.ndim < 2 or "mask" in name:
        return x
    if is_blank:
        return torch.randn(x.shape, generator=generator).to(x)
    if x.ndim > 3:  # that axis is an image's height or width, wherever its channels are
        x = x.roll(shift * x.shape[-2] // (_MOST_COPIES + 1), -2)
    return x * (1 - _JITTER * torch.rand(x.shape, generator=generator)).to(x)


def _shapes(outputs: Leaves) -> dict[str, torch.Size]:
    return {name: x.shape for name, x in outputs.items()}
