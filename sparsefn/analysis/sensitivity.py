"""How sensitive each layer is to pruning and to quantization."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from sparsefn.analysis.arguments import loss_calls, model_calls, runner_for
from sparsefn.analysis.layer_errors import relative_error, squared_sums
from sparsefn.analysis.replay import Replay
from sparsefn.base import trees
from sparsefn.base.dtypes import upcast
from sparsefn.base.progress import progress
from sparsefn.base.selectors import Selector, select_weights
from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.base.validation import require_within
from sparsefn.core.phases import scalar_loss
from sparsefn.formats.compressed import Compressed
from sparsefn.models import state as model_state
from sparsefn.models.outputs import main_output
from sparsefn.models.runner import Runner, copy_call
from sparsefn.models.sites import split_site
from sparsefn.oneshot.solve_layers import solved_alone
from sparsefn.pruning.patterns import Pattern
from sparsefn.solving.problem import Goal

LEVELS = (0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95)
_UNSTRUCTURED = Pattern()


def pruning_estimate(params: Tree, where: Selector, levels: Sequence[float] = LEVELS) -> Table:
    """Estimates each weight's sensitivity to magnitude pruning, with no data.

    The error at a level is `norm(removed) / norm(weight)`, where that share of the smallest values is
    removed.

    Args:
        params: the parameters.
        where: a selector of weights.
        levels: the sparsities to try.

    Returns:
        A table with a row for each weight and a column for each level. The summary's `prunability` is
        1 minus the error, averaged over all weights and over levels from 0 to 1. It is 0.60 for normally
        distributed weights, and nearer 1 the more of their norm lies in a few values.

    >>> sf.analysis.pruning_estimate({"w": torch.tensor([[3.0, 4.0]])}, "w", [0.5])["w"]
    {'0.5': 0.6}
    """
    leaves = trees.tensors(params)
    rows, areas = {}, []
    for level in levels:
        require_within("each level", level, 0, 1)
    for name in progress(select_weights(where, leaves), "Ranking weights"):
        sizes = upcast(leaves[name].detach()).abs().flatten().cpu().numpy()
        sizes.sort()  # numpy's is vectorised, and many times faster than torch's
        ends = np.array([round(level * len(sizes)) for level in (*levels, *np.linspace(0, 1, 101))])
        cuts = np.unique(ends)
        parts = [np.einsum("i,i", part, part, dtype=np.float64) for part in np.split(sizes, cuts)]
        removed = np.cumsum(parts)[np.searchsorted(cuts, ends)]
        errors = np.sqrt(removed / (removed[-1] or 1))
        rows[name] = {
            f"{level:g}": float(error) for level, error in zip(levels, errors, strict=False)
        }
        curve = errors[len(levels) :]
        areas.append((1 - (curve[1:] + curve[:-1]).mean() / 2, len(sizes)))
    prunability = sum(area * size for area, size in areas) / sum(size for _, size in areas)
    return Table(
        rows, "Relative error of each weight, by sparsity", {"prunability": float(prunability)}
    )


def pruning_loss(
    loss_fn: Callable[..., Tensor],
    params: Tree,
    where: Selector,
    batches: Iterable[Any],
    levels: Sequence[float] = LEVELS,
    *,
    pattern: Pattern = _UNSTRUCTURED,
) -> Table:
    """Measures how much the loss rises when one layer at a time is pruned by magnitude.

    Args:
        loss_fn: `loss_fn(params, *batch)` returns a scalar. It must not change the model's buffers.
        params: the parameters, which are not changed.
        where: a selector of weights.
        batches: an iterable of arguments for `loss_fn`: tensors, tuples or mappings of keywords.
        levels: the sparsities to try.
        pattern: one of `sf.patterns`. By default it is unstructured.

    Returns:
        A table of the rise in the mean loss, with a row for each weight and a column for each level.
        The summary has the dense model's `loss`.

    >>> model, x = torch.nn.Linear(4, 2), torch.randn(8, 4)
    >>> loss_fn = lambda params, x: sf.call(model, params, {}, x)[0].square().mean()
    >>> sf.analysis.pruning_loss(loss_fn, sf.params(model), "weight", [x], [0, 0.5])["weight"]["0"]
    0.0
    """
    leaves = {name: leaf.detach() for name, leaf in trees.tensors(params).items()}
    layouts = select_weights(where, leaves)
    rises = {name: [0.0] * len(levels) for name in layouts}
    baselines: list[float] = []
    for call in loss_calls(loss_fn, params, batches, "Pruning each layer"):
        replay = Replay()

        def loss(changed: dict[str, Tensor], replay: Replay = replay, call: Any = call) -> float:
            args, kwargs = copy_call(call)
            run = functools.partial(
                loss_fn, trees.replace(params, leaves | changed), *args, **kwargs
            )
            return float(scalar_loss(replay.run(run, *changed.values()), False))

        baselines.append(loss({}))
        for name, layout in layouts.items():
            for at, level in enumerate(levels):
                require_within("each level", level, 0, 1)
                goal = Goal(name, tuple(leaves[name].shape), layout, pattern, level)
                rises[name][at] += (
                    loss({name: solved_alone(leaves[name], goal).weight}) - baselines[-1]
                    if level
                    else 0
                )
    rows = {
        name: {f"{level:g}": rise / len(baselines) for level, rise in zip(levels, own, strict=True)}
        for name, own in rises.items()
    }
    return Table(rows, "Rise in the loss, by sparsity", {"loss": sum(baselines) / len(baselines)})


def quantization_error(model: nn.Module, small: Tree, batches: Iterable[Any]) -> Table:
    """Measures the error of the model's output with one layer compressed, and with all but one.

    A layer's activations are compressed along with its weight, and pruned layers count as compressed.

    Args:
        model: the module, which holds the float weights.
        small: what `sf.finalize` returned for those weights, with no rescaling or folding. Under
            `sf.solvers.nearest()` each figure is the layer's own. Other solvers also adjust a layer to
            make up for those before it.
        batches: an iterable of the model's inputs, as for `sf.oneshot`. It is read once.

    Returns:
        A table of relative errors, with a row for each compressed layer: `alone` with only that layer
        compressed, and `restored` with only that layer in float. The summary has `all_compressed`.

    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> tx = sf.quantize("weight", sf.formats.integer(4))
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> sf.analysis.quantization_error(model, small, [x])["weight"]["restored"]
    0.0
    """
    leaves = model_state.by_own_name(model, small)
    names = [name for name, leaf in leaves.items() if isinstance(leaf, Compressed)]
    if not names:
        raise ValueError("small has no compressed layer. Pass what sf.finalize returned.")
    exact, compressed = runner_for(model), runner_for(model, leaves)
    for name, leaf in leaves.items():
        if name not in names and not leaf.to(exact.device).equal(exact.load(name)):
            raise ValueError(
                f"small has another {name!r} than the model, so their layers cannot be mixed. Make it "
                "from this model with solver=sf.solvers.nearest(), and no folding."
            )
    sums: dict[tuple[str, str], Any] = {}
    for call in model_calls(model, batches, "Trying each layer"):
        wanted = None
        for key, base, other in (("alone", exact, compressed), ("restored", compressed, exact)):
            replay = Replay()
            out = main_output(replay.run(functools.partial(base.run, call)))
            if (wanted := out if wanted is None else wanted) is None:
                raise ValueError("the model gives no floating output to compare")
            for name in ("", *names):
                if name:
                    mixed = _with_layer(base, name, other, replay)
                    out = main_output(
                        replay.run(functools.partial(mixed.run, call), other.load(name))
                    )
                assert out is not None
                sums[name, key] = sums.get((name, key), 0) + squared_sums(out, wanted)
    rows = {
        name: {key: relative_error(sums[name, key]) for key in ("alone", "restored")}
        for name in names
    }
    return Table(
        rows,
        "Error of the model's output",
        {"all_compressed": relative_error(sums["", "restored"])},
    )


def _with_layer(base: Runner, name: str, other: Runner, replay: Replay) -> Runner:
    """`base`, with one layer's weight and activations as `other` has them."""

    def is_of_layer(site: str) -> bool:
        return split_site(site, {name})[0] == name

    hooks = {site: hook for site, hook in base.hooks.items() if not is_of_layer(site)}
    hooks |= {s: replay.diverging(hook) for s, hook in other.hooks.items() if is_of_layer(s)}
    return dataclasses.replace(
        base, load=lambda key: (other if key == name else base).load(key), hooks=hooks
    )
