"""Predicting how much each option of each layer would change the model's output, once it is solved.

A solver feeds each rounding error into the layer's later inputs. So the weight changes by `E U`, where
`E` has the errors, which are about independent, and `U` follows from the Hessian of the inputs. With `G`
the weight's gradient, the output then changes by `sum(E^2 * (G U^T)^2)`. Rounding an input adds
`sum(g * error)^2`, where `g` is the gradient there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import Layout
from sparsefn.base.progress import progress
from sparsefn.formats.activation import Activation
from sparsefn.models.batches import Call
from sparsefn.models.huggingface import is_causal_language_model
from sparsefn.models.weights import embedding_names
from sparsefn.oneshot.calibration import Calibration, ordered_by_content
from sparsefn.oneshot.layerwise import layer_statistics
from sparsefn.oneshot.problems import solvable, tied_heads
from sparsefn.quantization.scales import least_squares
from sparsefn.quantization.sensitivity import squared_change
from sparsefn.solving.grids import search_grid
from sparsefn.solving.problem import Goal, Statistics
from sparsefn.solving.sweeps import error_feedback, reordered
from sparsefn.tuning.fisher import Fisher, fisher_factors
from sparsefn.tuning.options import Option

_SAMPLED_WEIGHTS = 2**14  # weights of a layer on which its options are tried
_MOST_CALLS, _TOKENS, _TOKENS_IN_A_CALL = 16, 4096, 512
_MOST_LOGITS = 2**25  # of one call
_DAMPING = 0.02
_FLOOR = 0.01  # of a typical input's energy, added to each

Roundings = Mapping[str, Mapping[int, Activation]]
"""For each layer, how some of its options, by their index, round its input."""


class _Columns(NamedTuple):
    """What a unit of squared error in each input's weights does to the output.

    Attributes:
        alone: with no solver.
        fed_back: when the inputs after it make up for it.
        refitted: when all the other inputs do.
        costs: how the solver itself weighs the inputs in fitting a grid. None if there is no solver.
    """

    alone: Tensor
    fed_back: Tensor
    refitted: Tensor
    costs: Tensor | None = None


def predicted_errors(
    data: Calibration,
    layouts: Mapping[str, Layout],
    options: Mapping[str, Sequence[Option]],
    solves: bool,
    roundings: Roundings,
) -> Tensor:
    """Returns the errors as `[layer, option]`. `solves` says that a solver will adjust the layers.

    For a language model they are twice the KL divergence, summed over the tokens of a sample.
    """
    for_gradients, for_hessians = (replace(data, calls=calls) for calls in _two_samples(data))
    of_inputs = {name: torch.zeros(len(options[name]), dtype=torch.float64) for name in layouts}

    def note(name: str, values: Tensor, gradient: Tensor) -> None:
        changes = {one: _change(one, values, gradient) for one in set(roundings[name].values())}
        for at, rounding in roundings[name].items():
            of_inputs[name][at] += changes[rounding]

    goals = {
        name: Goal(name, tuple(data.model.get_parameter(name).shape), layout, pieces=layout.stack)
        for name, layout in layouts.items()
    }
    fishers = fisher_factors(for_gradients, goals, list(roundings), note)
    fishers = {name: fisher for name, fisher in fishers.items() if fisher.rows.sum() > 0}
    solved = solvable(goals, embedding_names(data.model)) | tied_heads(goals, for_hessians)
    reached = {name: goal for name, goal in solved.items() if solves and name in fishers}
    runner = replace(data.runner(), rough=True)
    layers = layer_statistics(for_hessians, reached, runner, evens_rows=True) if reached else ()
    columns = {
        goal.name: _solved_columns(fishers[goal.name].sketch, statistics)
        for goal, _, statistics in progress(layers, "Reading inputs", len(reached))
    }
    found = []
    for name, goal in progress(goals.items(), "Trying formats"):
        weight = goal.matrices(data.dense(name).cpu()).flatten(0, 1)
        # If nothing reached it, nothing shows that it can be spared.
        rows, sketch = fishers.get(name) or _even(weight)
        own = columns.get(name) or _Columns(*[sketch.square().sum(0)] * 3)
        found.append(_errors_of_options(weight, rows, own, options[name]) + of_inputs[name])
    return torch.stack(found)


def _two_samples(data: Calibration) -> tuple[list[Call], list[Call]]:
    """Calls for the gradients, and if there are enough, others for the Hessians.

    Feedback looks better than it is on the very inputs that it was fitted to.
    """
    calls, most = list(data.calls), float(_MOST_CALLS)
    if is_causal_language_model(data.model):
        vocabulary = max(len(leaf) for leaf in data.model.parameters() if leaf.ndim)
        size = min(_TOKENS_IN_A_CALL, _MOST_LOGITS // vocabulary)
        calls = [piece for call in calls for piece in _pieces(call, size)]
        tokens = sum(next(iter(trees.tensors(call).values())).numel() for call in calls)
        most = min(2 * _MOST_CALLS, max(1, _TOKENS * len(calls) / tokens))
    calls, step = ordered_by_content(calls), math.ceil(len(calls) / most)
    return calls[step // 2 :: step], calls[::step]


def _pieces(call: Call, size: int) -> list[Call]:
    """A call on tokens alone, as calls on up to `size` tokens from the starts of its texts."""
    shapes = {x.shape for x in trees.tensors(call).values()}
    if len(shapes) != 1 or len(shape := shapes.pop()) != 2:
        return [call]
    rows = max(1, size // shape[1])
    return [
        trees.map_tensors(lambda x, at=at: x[at : at + rows, :size], call)  # type: ignore[misc]
        for at in range(0, shape[0], rows)
    ]


def _change(rounding: Activation, values: Tensor, gradient: Tensor) -> float:
    """With scales of its own, each token's error is independent, and so is a sample."""
    if rounding.dynamic == (-1,):
        values, gradient = (x.reshape(-1, x.shape[-1]) for x in (values, gradient))
    return squared_change(rounding, values, gradient)


def _even(weight: Tensor) -> Fisher:
    return Fisher(torch.ones(len(weight)), torch.full_like(upcast(weight[:1]), len(weight) ** 0.5))


def _solved_columns(sketch: Tensor, statistics: Statistics) -> _Columns:
    """As for GPTQ in act-order. The matrices of a stack share one Hessian, as each has few rows."""
    gram = statistics.gram.sum(0, True)
    energies = gram[0].diagonal()
    order = energies.argsort(descending=True, stable=True)
    typical = energies.where(energies > 0, torch.nan).nanmedian().nan_to_num(1.0)
    norms = (energies[order] + _FLOOR * typical).sqrt()
    unit = reordered(gram, order).div_(norms).div_(norms[:, None])
    scarce = min(1.0, len(order) / max(1.0, float(statistics.rows.sum())))
    unit[0].diagonal().fill_(1 + _DAMPING + scarce / 2)
    feedback, pivots = (part[0] for part in error_feedback(unit))
    alone = sketch.to(unit)[:, order]
    fed_back = (alone / norms) @ feedback.mT * norms
    # The diagonal of the inverse Hessian gives the share of an input that the others cannot predict.
    unexplained = 1 / (feedback.square_().mT @ pivots.reciprocal() * unit[0].diagonal())
    alone, fed_back = alone.square().sum(0), fed_back.square().sum(0)
    costs = pivots * norms.square()
    parts = alone, fed_back, fed_back.minimum(alone * unexplained), costs / costs.mean()
    return _Columns(*(part[order.argsort()].cpu() for part in parts))


def _errors_of_options(
    weight: Tensor, rows: Tensor, columns: _Columns, options: Sequence[Option]
) -> Tensor:
    """Prunes and rounds a sample of rows by each option, and returns the weighted squared errors."""
    count = min(len(weight), max(8, _SAMPLED_WEIGHTS // weight.shape[1]))
    # With no solver, weights are pruned by magnitude.
    saliency = 1 if columns.costs is None else columns.refitted
    scores = (upcast(weight[:: len(weight) // count]).square() * saliency).flatten().sort().values
    weight, shares = _sampled_rows(weight, rows, count)

    def total(error: Tensor, with_solver: Tensor, sparsity: float) -> Tensor:
        """The fewer weights are kept, the less they can make up for."""
        return shares @ error.square() @ (with_solver ** (1 - sparsity) * columns.alone**sparsity)

    found = {}
    for sparsity, format in dict.fromkeys(option[:2] for option in options):
        last = round(sparsity * len(scores)) - 1
        kept = weight if last < 0 else weight * (weight.square() * saliency > scores[last])
        found[sparsity, format] = total(weight - kept, columns.refitted, sparsity)
        if format is not None:
            goal, stack = Goal("", tuple(kept.shape), Layout(), format=format), kept[None]
            costs = columns.costs
            grid = (
                goal.fit(stack, least_squares())
                if costs is None
                else search_grid(stack, costs, goal)
            )
            error = format.round(stack, goal.spread(grid))[0] - kept
            found[sparsity, format] += total(error, columns.fed_back, sparsity)
    return torch.stack([found[option[:2]] for option in options]).double()


def _sampled_rows(weight: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Rows drawn by the error to expect of them, and the share of the Fisher that each stands for."""
    shares = rows.double() / rows.sum()
    expected = shares * torch.linalg.vector_norm(weight, dim=1).double().square()
    if count < len(weight) and (whole := expected.sum()) > 0:
        marks = (torch.arange(count) + 0.5) / count * whole
        chosen = torch.searchsorted(expected.cumsum(0), marks).clamp(max=len(weight) - 1)
        weight, shares = weight[chosen], shares[chosen] * whole / count / expected[chosen]
    return (weight := upcast(weight)), shares.to(weight)
