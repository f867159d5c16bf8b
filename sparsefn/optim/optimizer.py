"""What all optimizers share: counting, hyperparameters, moments by leaf, and half precision."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from sparsefn.base import random
from sparsefn.base.dtypes import compute_dtype, to_device, upcast
from sparsefn.base.schedules import Number, Schedule, as_float64, materialize, value_at
from sparsefn.base.selectors import Selector, partition, setting_values
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.core.link import counter
from sparsefn.core.transform import Transform
from sparsefn.optim.half_precision import exact_weight, is_half, rounded_at_random

Setting: TypeAlias = "Number | Schedule | Mapping[Selector, Number | Schedule]"
Rule = Callable[..., tuple[Tensor, ...]]
"""The arithmetic for one leaf: `(grad, weight, *moments, *scalars) -> (update, *moments)`."""

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def optimizer(
    name: str,
    rule: Rule,
    moments: tuple[str, ...],
    scalars_for: Callable[..., tuple[Number, ...]],
    settings: tuple[Setting, ...],
    stochastic_rounding: bool,
) -> Transform:
    """A link that runs `rule` on each leaf that has a gradient.

    Its scalars are `scalars_for(count, *settings)`, worked out once a step in float64. The first
    setting is the learning rate. `count` numbers this optimizer's own updates from 1, and schedules
    read the run's step. They differ when a run starts at a later step, which must not move Adam's
    bias correction.
    """
    counts = ("step", "count", "seed") if stochastic_rounding else ("step", "count")

    def has_master(leaf: Tensor) -> bool:
        return is_half(leaf) and not stochastic_rounding

    def init(params: Leaves, seed: int, step: int, trainable: Leaves) -> State:
        _entries(settings, params)
        first = {"step": step, "count": 0, "seed": seed}
        state: State = {key: counter(first[key]) for key in counts}
        for moment in moments:
            state[moment] = {
                n: torch.zeros_like(p, dtype=compute_dtype(p)) for n, p in trainable.items()
            }
        if master := {n: upcast(p) for n, p in trainable.items() if has_master(p)}:
            state["master"] = master
        return state

    def check(params: Leaves, state: State) -> str | None:
        problem = describe_mismatch(
            {k: None for k in state if k != "master"}, dict.fromkeys(counts + moments)
        )
        for slot in (*moments, "master"):
            kept = state.get(slot, {})
            problem = problem or describe_mismatch(
                kept, {n: params[n] for n in kept if n in params}
            )
        return problem

    def require_slots(leaf: str, weight: Tensor, state: State) -> None:
        slots = (*moments, "master") if has_master(weight) else moments
        if any(
            leaf not in state.get(s, {}) or state[s][leaf].dtype != compute_dtype(weight)
            for s in slots
        ):
            raise ValueError(
                f"{name} has no state for {format_names([leaf])} as {weight.dtype}: the state is "
                "from another model, dtype or trainable=. Make it with tx.init(params), and give "
                "make_step the same trainable=."
            )

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        count, entries = state["count"] + 1, _entries(settings, params)
        after = {key: dict(slot) if isinstance(slot, dict) else slot for key, slot in state.items()}
        scalars: dict[Any, tuple[Tensor, ...]] = {}
        stepped = {}
        for leaf, grad in updates.items():
            stored = params[leaf]
            require_slots(leaf, stored, state)
            weight = (
                exact_weight(stored, state["master"][leaf])
                if has_master(stored)
                else upcast(stored)
            )
            kind = weight.device, _REAL.get(weight.dtype, weight.dtype)
            chosen = entries.get(leaf, ())
            if (kind, chosen) not in scalars:
                values = (as_float64(value_at(v, state["step"])) for v in _chosen(settings, chosen))
                exact = scalars_for(count, *values)
                scalars[kind, chosen] = materialize(
                    *(to_device(as_float64(s), *kind) for s in exact)
                )
            grad = grad if grad.dtype == weight.dtype else grad.to(weight.dtype)
            operands = grad, weight, *(state[moment][leaf] for moment in moments)
            step, *fresh = _on_reals(rule, operands, scalars[kind, chosen])
            for moment, value in zip(moments, fresh, strict=True):
                after[moment][leaf] = value
            if has_master(stored):
                after["master"][leaf] = weight + step
                step = after["master"][leaf] - stored
            elif is_half(stored):
                chance = random.uniform(weight, state["seed"], state["step"], leaf)
                step = rounded_at_random(weight + step, stored.dtype, chance) - weight
            stepped[leaf] = step
        return stepped, {**after, "step": state["step"] + 1, "count": count}

    def metrics(state: State) -> dict[str, Number]:
        rates = setting_values(settings[0])
        labels = [
            f"learning_rate_{index}" if index else "learning_rate" for index in range(len(rates))
        ]
        return {
            "step": state["step"],
            **{k: value_at(r, state["step"]) for k, r in zip(labels, rates, strict=True)},
        }

    return Transform(init, update, name=name, stage="optimizer", check=check, metrics=metrics)


def _entries(settings: tuple[Setting, ...], params: Leaves) -> dict[str, tuple[int, ...]]:
    """For each leaf, which entry it takes of each setting that is a mapping."""
    entries: dict[str, tuple[int, ...]] = {}
    for setting in settings:
        if isinstance(setting, Mapping):
            for index, (leaves, _) in enumerate(partition(setting, params)):
                entries.update({leaf: (*entries.get(leaf, ()), index) for leaf in leaves})
    return entries


def _chosen(settings: tuple[Setting, ...], entries: tuple[int, ...]) -> list[Any]:
    indices = iter(entries)
    return [setting_values(s)[next(indices)] if isinstance(s, Mapping) else s for s in settings]


def _on_reals(
    rule: Rule, operands: tuple[Tensor, ...], scalars: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Run `rule` with each complex number as two real ones, as torch.optim does."""
    if not operands[0].is_complex():
        return rule(*operands, *scalars)
    results = rule(*(torch.view_as_real(operand.resolve_conj()) for operand in operands), *scalars)
    return tuple(torch.view_as_complex(result) for result in results)
