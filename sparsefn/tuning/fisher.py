"""Predicting how much each option of each layer would change the model's output.

To second order that is `sum(F * change^2)`, where `F` is the diagonal of the Fisher matrix. It is
discounted by what a solver can make up for through the layer's other inputs. Rounding an input adds
`sum(g * error)^2`, where `g` is the gradient there.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import Layout
from sparsefn.base.progress import progress
from sparsefn.base.trees import Leaves
from sparsefn.formats.activation import Activation
from sparsefn.models import huggingface, runner
from sparsefn.models.batches import Call
from sparsefn.models.isolation import run_in_eval_mode
from sparsefn.models.outputs import main_output, random_gradient
from sparsefn.models.tap import Tap
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.gradients import gradient_hooks
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.quantization.fitting import fit_grid
from sparsefn.quantization.scales import least_squares
from sparsefn.quantization.sensitivity import squared_change
from sparsefn.solving.problem import Goal
from sparsefn.tuning.options import Option

_SAMPLED_WEIGHTS = 2**15  # weights of a layer on which its options are tried
_MOST_CALLS, _DAMPING = 16, 0.02


Roundings = Mapping[str, Mapping[int, Activation]]
"""For each layer, how some of its options, by their index, round its input."""


def predicted_errors(
    data: Calibration,
    layouts: Mapping[str, Layout],
    options: Mapping[str, Sequence[Option]],
    solved: set[str],
    roundings: Roundings,
) -> Tensor:
    """Returns the errors as `[layer, option]`. A solver will adjust the layers in `solved`."""
    data = replace(data, calls=data.calls[:: math.ceil(len(data.calls) / _MOST_CALLS)])
    of_inputs = {name: torch.zeros(len(options[name]), dtype=torch.float64) for name in layouts}

    def note(name: str, values: Tensor, gradient: Tensor) -> None:
        for at, rounding in roundings[name].items():
            of_inputs[name][at] += squared_change(rounding, values, gradient)

    fisher = _fisher_diagonal(data, list(layouts), list(roundings), note)
    goals = {
        name: Goal(name, tuple(fisher[name].shape), layout, pieces=layout.stack)
        for name, layout in layouts.items()
    }
    unexplained = _unexplained_variance(
        data, {name: goal for name, goal in goals.items() if name in solved}
    )
    rows = []
    for name, goal in progress(goals.items(), "Trying formats"):
        weight, importance = (
            goal.matrices(upcast(x).cpu()).flatten(0, 1)
            for x in (data.dense(name), fisher.pop(name))
        )
        share = unexplained.get(name, torch.ones(()))
        rows.append(_errors_of_options(weight, importance, share, options[name]) + of_inputs[name])
    return torch.stack(rows)


def _fisher_diagonal(
    data: Calibration,
    names: list[str],
    watched: list[str],
    note: Callable[[str, Tensor, Tensor], None],
) -> Leaves:
    """Sums the squared gradients of each weight under random gradients of the output.

    `note` is called with each `watched` layer, its input, and the gradient of that.
    """
    model, calls = data.model, data.calls
    leaves = {name: data.dense(name).detach().requires_grad_() for name in names}
    sums = {name: upcast(torch.zeros_like(leaf)) for name, leaf in leaves.items()}
    hooks, anchor = gradient_hooks(watched, note, data.device)

    @torch.enable_grad()
    def accumulate(call: Call, seed: int) -> None:
        args, kwargs = runner.copy_call(call, data.device)
        outputs, _ = Tap(leaves, hooks).run(runner.call, model, leaves, {}, *args, **kwargs)
        if (out := main_output(outputs)) is None:
            raise ValueError("the model gives no floating output by which to weigh its layers")
        probe = random_gradient(out.detach(), huggingface.can_generate(model), seed)
        grads = torch.autograd.grad(out, [*leaves.values(), anchor], probe, allow_unused=True)
        for name, grad in zip(leaves, grads, strict=False):
            if grad is not None:
                sums[name].addcmul_(grad, grad)

    # A few probes of few calls would be mostly chance.
    for seed, call in enumerate(progress(list(calls) * max(1, 8 // len(calls)), "Weighing layers")):
        run_in_eval_mode(model, functools.partial(accumulate, call, seed))
    return sums


def _unexplained_variance(data: Calibration, goals: dict[str, Goal]) -> Leaves:
    """For each input of each layer, the share of its variance that the others cannot predict."""
    found = {}
    layers = layer_statistics(data, goals, data.runner(), evens_rows=True) if goals else ()
    for goal, _, statistics in progress(layers, "Reading inputs", len(goals)):
        norms = statistics.gram.diagonal(dim1=1, dim2=2).sqrt().clamp(min=1e-12)[:, None]
        unit = statistics.gram / norms / norms.mT
        scarce = (unit.shape[1] / statistics.rows.clamp(min=1)).clamp(max=1)[:, None]
        unit.diagonal(dim1=1, dim2=2).fill_(1).add_(_DAMPING + scarce / 4)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(unit)).diagonal(dim1=1, dim2=2)
        found[goal.name] = (1 / (inverse * unit.diagonal(dim1=1, dim2=2))).mean(0).cpu()
    return found


def _errors_of_options(
    weight: Tensor, fisher: Tensor, unexplained: Tensor, options: Sequence[Option]
) -> Tensor:
    """Prunes and rounds a sample of rows by each option, and returns the weighted squared errors."""
    # Rows are drawn by their importance, which an embedding has in only a few.
    totals = fisher.sum(1).double()
    if not totals.sum() > 0:  # nothing reached it, so nothing shows that it can be spared
        fisher, totals = torch.ones_like(fisher), torch.full_like(totals, fisher.shape[1])
    count = min(len(weight), max(8, _SAMPLED_WEIGHTS // weight.shape[1]))
    if count < len(weight):
        marks = (torch.arange(count) + 0.5) / count * totals.sum()
        rows = torch.searchsorted(totals.cumsum(0), marks).clamp(max=len(weight) - 1)
        weight, fisher = (
            weight[rows],
            fisher[rows] * (totals.sum() / count / totals[rows]).float()[:, None],
        )
    # With no data to go by, weights are pruned by magnitude.
    order = (
        (weight.square() * (fisher.mean(0) * unexplained if unexplained.ndim else 1))
        .flatten()
        .argsort()
    )
    found = {}
    for sparsity, format in dict.fromkeys(option[:2] for option in options):
        kept = (
            weight.flatten().index_fill(0, order[: round(sparsity * len(order))], 0).view_as(weight)
        )
        total = (fisher * unexplained ** (1 - sparsity) * (weight - kept).square()).sum()
        if format is not None:
            tiles = format.round(
                Layout().tile(kept, format.block), fit_grid(kept, format, Layout(), least_squares())
            )
            error = Layout().untile(tiles, kept.shape) - kept
            total = total + (fisher * unexplained ** ((1 - sparsity) / 2) * error.square()).sum()
        found[sparsity, format] = total
    return torch.stack([found[option[:2]] for option in options]).double()
