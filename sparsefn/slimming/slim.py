"""`slim`: removing layers, experts, heads and channels in one call, and then quantizing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from sparsefn.base.table import Table
from sparsefn.base.trees import Tree
from sparsefn.core.finalize import finalize
from sparsefn.core.transform import Transform
from sparsefn.export.huggingface.schemes import scheme
from sparsefn.models import state
from sparsefn.models.huggingface import is_causal_language_model, is_pretrained_model
from sparsefn.models.language_model import mixtures, router_names
from sparsefn.oneshot.calibration import Calibration
from sparsefn.oneshot.original import Original
from sparsefn.oneshot.problems import require_solver
from sparsefn.oneshot.run import oneshot
from sparsefn.oneshot.self_generation import blended
from sparsefn.oneshot.structure import residual_partners
from sparsefn.shrinking.configs import is_by_head
from sparsefn.slimming.blueprints import has_its_shapes, twin
from sparsefn.slimming.experts import kept_counts, without_experts
from sparsefn.slimming.layers import Accepts, without_layers
from sparsefn.slimming.narrowing import narrowed, planned_sizes
from sparsefn.slimming.recovery import Limits, recovered, require_batches
from sparsefn.slimming.refitting import origins_without, refitted
from sparsefn.slimming.removal import Removal
from sparsefn.solving.solvers import Reparametrization, Solver, refit

M = TypeVar("M", bound=nn.Module)
AnySolver = Solver | Reparametrization | None

_SMALLEST_GROUP = 32  # of inputs that share a scale, in the usual formats


@dataclass(frozen=True)
class Slimmed(Generic[M]):
    """What `sf.slim` returns. Every export takes `model` and `small` together.

    Attributes:
        model: the smaller module, in eval mode and with float weights.
        small: its finalized leaves, compressed as `then=` says.
        table: a row for each part that lost something, under its name in the original.
    """

    model: M
    small: Tree
    table: Table


@torch.inference_mode(False)
def slim(
    model: M,
    batches: Iterable[Any] | None = None,
    *,
    width: float = 0.0,
    heads: float = 0.0,
    layers: float = 0,
    experts: float = 0,
    multiple: int | None = None,
    recover: float = 0.0,
    recovery_batches: Iterable[Any] | None = None,
    then: str | Callable[[M], Transform] | None = None,
    solver: AnySolver = None,
    tokenizer: Any = None,
    seed: int = 0,
) -> Slimmed[M]:
    """Makes a smaller dense model in one call, and can quantize that.

    Layers and experts are chosen by the measured effect of their removal, and channels and heads by
    the solver. What stays is refitted to the outputs of the original's layers, and so is what `then`
    rounds. A transformers model gets a config that describes it, or else the table has a note.

    Args:
        model: the trained module, on the device to work on. It is not changed.
        batches: calibration data, as for `sf.oneshot`. A causal language model of transformers adds
            its own text, and needs none.
        width: the share to remove of each group of channels, such as an MLP's or an expert's.
        heads: the share of each layer's attention heads to remove.
        layers: how many layers to remove, or below 1 their share.
        experts: how many of each mixture's experts to remove, or below 1 their share.
        multiple: what each new width must be a multiple of, as far as the old one is. By default it
            is 32 with `then`. A larger power of two is taken if it is within 2.5% of the width.
        recover: seconds of `sf.recover` before `then`, which follows the recovered model.
        recovery_batches: more data for that, in place of `batches`.
        then: how to compress the smaller model: a name for `sf.export.scheme`, or a function from
            that model to a chain.
        solver: for `then`, as in `sf.oneshot`. An effort of `refit` also chooses the channels. With
            `nearest()`, they go by magnitude and nothing is refitted.
        tokenizer: as for `sf.oneshot`.
        seed: for the text that the model writes, and the order of the recovery's batches.

    Returns:
        A record with the smaller `model`, its leaves as `small`, and a `table` of what was removed.

    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    >>> int8 = lambda model: sf.quantize(sf.weights(model), sf.formats.integer(8))
    >>> result = sf.slim(model, [torch.randn(64, 4)], width=0.25, multiple=8, then=int8)
    >>> result.model[0].out_features, result.small["0.weight"].format.bits
    (24, 8)
    """
    removal = Removal(width, heads, layers, experts, multiple, recover)
    if then is not None and (
        isinstance(then, Transform) or not (callable(then) or type(then) is str)
    ):
        raise TypeError(
            "then= takes a scheme's name, or a function that makes a chain for the smaller model, "
            "such as lambda model: sf.quantize(sf.weights(model), sf.formats.integer(8))"
        )
    if recovery_batches is not None and not recover:
        raise ValueError("recovery_batches goes with recover=, a number of seconds. Pass that too.")
    if batches is None and not is_causal_language_model(model):
        raise ValueError(
            "slim needs batches. Only a causal language model of transformers writes its own."
        )
    require_use(solver, has_chain=then is not None)

    def chain_for(model: M) -> Transform:
        assert then is not None
        return scheme(model, then).tx if isinstance(then, str) else then(model)

    if then is not None:
        removal = before_rounding(removal)
    if isinstance(then, str):
        chain_for(model)  # an unknown name is refused before the long work
    data = Calibration.of(twin(model), batches, {})
    data = blended(data, (solver or refit()).generates, seed, tokenizer)
    more = None if recovery_batches is None else data.holding(recovery_batches)
    data, table = slimmed(data, removal, solver, more, tokenizer=tokenizer, seed=seed)
    smaller: Any = _with_own_memory(data.model, model)
    if then is None:
        return Slimmed(smaller, state.params(smaller) | state.buffers(smaller), table)
    tx, params = chain_for(smaller), dict(smaller.named_parameters())
    solved = oneshot(tx, params, model=smaller, batches=data.blend, solver=solver, seed=seed)
    return Slimmed(smaller, finalize(tx, *solved), table)


def before_rounding(removal: Removal) -> Removal:
    """With widths that groups of weights still divide, unless it has a multiple of its own."""
    return replace(removal, multiple=removal.multiple or _SMALLEST_GROUP)


def require_use(solver: AnySolver, has_chain: bool) -> None:
    """Raises if a solver is named that would have nothing to do."""
    if solver is not None:
        require_solver(solver)
        if not has_chain and _for_removal(solver) is None:
            raise ValueError(
                f"the solver {solver.name} has no part in removing anything, and nothing is quantized "
                "afterwards. Name a scheme too, or leave the solver out."
            )


def slimmed(
    whole: Calibration,
    removal: Removal,
    solver: AnySolver,
    recovery: Calibration | None = None,
    *,
    accepts: Accepts | None = None,
    tokenizer: Any = None,
    seed: int = 0,
) -> tuple[Calibration, Table]:
    """`slim` without `then`: the same calls for the smaller model, with what a solver should follow.

    Args:
        whole: its model is in eval mode. The smaller one may share memory with it.
        recovery: the same model with the calls to recover on, if those are others.
        accepts: whether a model with fewer layers can be shipped.
    """
    solver, model = _for_removal(solver), whole.model
    mends = solver is None or solver.solve is not None
    if removal.experts:
        kept_counts(model, removal.experts)
    if removal.recover:
        require_batches((recovery or whole).calls)
    plan = planned_sizes(whole, removal) if removal.width or removal.heads else None

    smaller, gone = (
        without_layers(whole, removal.layers, accepts) if removal.layers else (model, [])
    )
    origins = origins_without(model, smaller, gone)
    old = {name: origin.name for name, origin in origins.items()}
    rows: dict[str, dict[str, Any]] = {path: {"removed": "all"} for path in gone}
    routed: dict[str, list[int]] = {}
    if removal.experts:
        counts = mixtures(smaller)
        smaller, found = without_experts(whole.for_model(smaller), removal.experts, mends)
        for path, numbers in found.items():
            routed[name := _old_path(path, old)] = numbers
            rows[name] = _row("experts", counts[path], counts[path] - len(numbers))
            rows[name]["which"] = " ".join(map(str, numbers))
        origins = _without_routing(origins, smaller)
    original = Original(whole.runner(), residual_partners(whole.operations), origins)
    data = replace(whole, original=original).for_model(smaller)
    if mends and (gone or routed):
        data = refitted(data, whole, gone, routed)
    if plan is not None:
        groups, sizes = planned_sizes(data, removal) if gone or routed else plan
        for name, group in groups.groups.items():
            what = "heads" if is_by_head(group) else "channels"
            rows[old[name]] = _row(what, group.number, sizes[name])
        data = narrowed(data, groups, sizes, solver)

    summary: dict[str, Any] = {"parameters_before": _size(model), "parameters": _size(data.model)}
    if plan is not None and is_pretrained_model(model) and not has_its_shapes(data.model):
        summary["note"] = "no config can say these sizes, so from_pretrained cannot load the model"
    if removal.recover:
        limits = Limits(removal.recover)
        result = recovered(data.model, recovery or whole, limits, tokenizer=tokenizer, seed=seed)
        summary |= {"recovery_steps": result.steps, "divergence_before_recovery": result.before}
        summary["divergence"] = result.after
        if result.after < result.before:  # its layers have found their own way to the outputs
            data = whole.for_model(result.model)
    return data, Table(rows, "Removed", summary)


def _for_removal(solver: AnySolver) -> Solver | None:
    """An effort of `refit` or `nearest`. Others only round or mask, and leave this to the default."""
    serves = isinstance(solver, Solver) and (
        solver.solve is None or solver.name.startswith("refit")
    )
    return solver if serves and isinstance(solver, Solver) else None


def _row(what: str, before: int, after: int) -> dict[str, Any]:
    return {"removed": what, "before": before, "after": after}


def _old_path(path: str, old: dict[str, str]) -> str:
    """What a module was called before the layers closed up."""
    leaf = next(name for name in old if name.startswith(f"{path}." if path else ""))
    return ".".join(old[leaf].split(".")[: len(path.split(".")) if path else 0])


def _without_routing(origins: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """Routers and listed experts have other numbers now, and no counterpart."""
    routers = router_names(model)
    return {
        name: origin
        for name, origin in origins.items()
        if name not in routers and "experts" not in name.split(".")[:-2]
    }


def _size(model: nn.Module) -> int:
    return sum(leaf.numel() for leaf in model.parameters())


def _with_own_memory(smaller: nn.Module, model: nn.Module) -> nn.Module:
    """`smaller`, with copies of the leaves that it shares with `model`."""
    shared = {leaf.data_ptr() for leaf in model.parameters()}
    leaves = {name: leaf.detach() for name, leaf in smaller.named_parameters()}
    return state.copy_with(
        smaller, {n: x.clone() if x.data_ptr() in shared else x for n, x in leaves.items()}
    )
