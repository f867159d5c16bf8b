"""The Fisher matrix of each weight, in two small factors, from backward passes on a few calls.

The gradients `G` are those of a random projection of the output. So `sum(G * change)^2` is on average
the squared change of the output, which for a language model is twice its KL divergence.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefn.base.chunking import chunk_slices
from sparsefn.base.dtypes import upcast
from sparsefn.base.matmul import has_bfloat16
from sparsefn.base.progress import progress
from sparsefn.models import huggingface
from sparsefn.models.batches import Call
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.outputs import main_output, random_gradient
from sparsefn.models.runner import Runner
from sparsefn.models.saved_tensors import reloading
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.gradients import gradient_hooks
from sparsefn.solving.problem import Goal

_SKETCH_ROWS = 64
_LEAST_PASSES = 8  # a few probes of few calls would be mostly chance


class Fisher(NamedTuple):
    """What the gradients `G` of one weight sum to. The rows of a stack's matrices follow one another.

    Attributes:
        rows: the sum of `G^2` in each row.
        sketch: random mixtures `S` of the rows of `G`, so that `S^T S` is about the sum of `G^T G`.
    """

    rows: Tensor
    sketch: Tensor


def fisher_factors(
    data: Calibration,
    goals: Mapping[str, Goal],
    watched: Iterable[str],
    note: Callable[[str, Tensor, Tensor], None],
) -> dict[str, Fisher]:
    """The factors of each of `goals` that a gradient reaches. Only one weight's gradient is held.

    `note` is called with each `watched` layer, its input, and the gradient of that.
    """
    model, found = data.model, dict[str, Fisher]()
    is_language, generator = huggingface.can_generate(model), torch.Generator().manual_seed(0)
    hooks, anchor = gradient_hooks(watched, note, data.device)

    def add(name: str, gradient: Tensor) -> None:
        whole = goals[name].matrices(gradient).flatten(0, 1)
        if name not in found:
            found[name] = Fisher(torch.zeros(len(whole)), torch.zeros(_SKETCH_ROWS, whole.shape[1]))
        mixtures = torch.randn(len(whole), _SKETCH_ROWS, generator=generator) / _SKETCH_ROWS**0.5
        for span in chunk_slices(whole, 0):
            rows = upcast(whole[span]).nan_to_num(0.0, 0.0, 0.0)
            found[name].rows[span] += rows.square().sum(1).cpu()
            found[name].sketch.add_((mixtures[span].to(rows).T @ rows).cpu())

    def widened(name: str) -> Tensor:
        """Gradients underflow in float16, and bfloat16 is slow where it is emulated."""
        leaf = data.runner().load(name)
        is_fast = leaf.dtype == torch.bfloat16 and has_bfloat16(data.device)
        return upcast(leaf) if is_language and leaf.is_floating_point() and not is_fast else leaf

    load, saving = reloading(widened, spills=any(leaf.is_meta for leaf in model.parameters()))

    @functools.lru_cache(2)  # a loop over experts asks for the same leaves many times
    def watching(name: str) -> Tensor:
        if name not in goals:
            return load(name)
        leaf: Tensor = _Watched.apply(anchor, functools.partial(load, name), name, add)
        return leaf

    @torch.enable_grad()
    def accumulate(call: Call) -> None:
        with saving:
            out = main_output(Runner(model, watching, hooks, data.device).forward(call))
        watching.cache_clear()
        if out is None:
            raise ValueError("the model gives no floating output by which to weigh its layers")
        if out.requires_grad:
            probe = _probe(out.detach(), is_language, generator)
            torch.autograd.grad(out, anchor, probe, allow_unused=True)

    calls = list(data.calls) * max(1, _LEAST_PASSES // len(data.calls))
    for call in progress(calls, "Weighing layers"):
        run_in_eval_mode(model, functools.partial(accumulate, call))
    return found


def _probe(out: Tensor, is_language: bool, generator: torch.Generator) -> Tensor:
    """A random gradient of `out`, made in chunks, as a large vocabulary's logits are many."""
    rows = out.reshape(-1, *out.shape[-1:])
    probe = torch.empty_like(rows)
    for span in chunk_slices(rows, 0):
        seed = int(torch.randint(2**31, (), generator=generator))
        probe[span] = random_gradient(upcast(rows[span]), is_language, seed)
    return probe.view(out.shape)


class _Watched(torch.autograd.Function):
    """A leaf whose gradient goes to a function. Unlike `requires_grad_`, it keeps neither alive."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, load: Callable[[], Tensor], name: str, add: Any
    ) -> Tensor:
        ctx.add = functools.partial(add, name)
        return load().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.add(gradient)
        return (None,) * 4
