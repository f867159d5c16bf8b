"""One backward pass from a random projection of the model's output to its activations."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.matmul import fastest_dtype
from sparsefn.base.trees import Leaves
from sparsefn.models import huggingface
from sparsefn.models.batches import Call
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.outputs import main_output, random_gradient
from sparsefn.models.runner import Load, Runner
from sparsefn.models.tap import Hook
from sparsefn.oneshot.calibration import Calibration

Watcher = Callable[[Tensor, Tensor], Tensor]
"""From an activation and its gradient to an observation, which adds over calls."""
MOST_SAVED = 2**29
"""The weights and activations that may be kept for a backward pass, as a count of values."""


def gradient_hooks(
    sites: Iterable[str], note: Callable[[str, Tensor, Tensor], None], device: torch.device | None
) -> tuple[dict[str, Hook], Tensor]:
    """Hooks by which a backward pass calls `note(site, activation, gradient)`.

    Returns:
        The hooks, and a zero that they add to each activation. Ask for its gradient, so that the
        pass reaches those that depend on no weight.
    """
    anchor = torch.zeros((), device=device, requires_grad=True)

    def watch(site: str, values: Tensor) -> Tensor:
        if values.numel() and torch.is_grad_enabled():
            kept, values = values.detach().clone(), values + anchor
            values.register_hook(functools.partial(note, site, kept))
        return values

    return {site: functools.partial(watch, site) for site in sites}, anchor


def quick_loader(data: Calibration, source: Load | None = None) -> Load:
    """The dense leaves, or those of `source`, in the fastest dtype that serves a backward pass."""
    parameters = dict(data.model.named_parameters())
    # Gradients underflow in float16.
    dtype = fastest_dtype(torch.float32, data.device)

    def load(name: str) -> Tensor:
        leaf = (source or data.dense)(name).to(data.device)
        is_cast = name in parameters and leaf.is_floating_point()
        return leaf.to(dtype if is_cast else leaf.dtype, copy=leaf.is_inference())

    return load


def watch_gradients(
    runner: Runner, call: Call, watchers: Mapping[str, Watcher], seed: int, weight: float
) -> Leaves:
    """What `watchers` observe in one call, or nothing if the model cannot be differentiated.

    The projection is relative to the output's size, and times `weight`. For a language model, the
    squared change that it measures is twice the KL divergence of a token.
    """
    seen: Leaves = {}

    def note(site: str, values: Tensor, gradient: Tensor) -> None:
        seen[site] = watchers[site](values, gradient) + seen.get(site, 0)

    def load(name: str) -> Tensor:  # autograd cannot save what was made in inference mode
        leaf = runner.load(name)
        return leaf.clone() if leaf.is_inference() else leaf

    @torch.inference_mode(False)
    @torch.enable_grad()
    def run() -> None:
        hooks, anchor = gradient_hooks(watchers, note, runner.device)
        out = main_output(replace(runner, load=load).watching(hooks).forward(call))
        if out is None or not out.requires_grad or not out.numel():
            return
        is_language = huggingface.can_generate(runner.model)
        finite = out.detach().nan_to_num(0, 0, 0)
        size = math.sqrt(out.shape[:-1].numel()) if is_language else float(upcast(finite).norm())
        if size:
            direction = random_gradient(finite, is_language, seed) * (weight / size)
            torch.autograd.grad(out, anchor, direction, allow_unused=True)

    try:
        run_in_eval_mode(runner.model, run)
    except RuntimeError:  # such as a write in place, or an operator with no derivative
        return {}
    return seen
