"""What all optimizers share: step counts, hyperparameters, moments, and half-precision weights."""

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
from sparsefn.base.validation import describe_mismatch, format_names, require_finite
from sparsefn.core.link import counter
from sparsefn.core.transform import Transform
from sparsefn.optim.half_precision import is_half, master_weight, round_stochastically
from sparsefn.torch_compat.tracing import is_traced

Setting: TypeAlias = "Number | Schedule | Mapping[Selector, Number | Schedule]"
Rule = Callable[..., tuple[Tensor, ...]]
"""The arithmetic for one leaf: `(grad, weight, *moments, *scalars) -> (update, *moments)`."""

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def optimizer(
    name: str,
    rule: Rule,
    moments: tuple[str, ...],
    scalars_for: Callable[..., tuple[Number, ...]],
    settings: Mapping[str, Setting],
    stochastic_rounding: bool,
) -> Transform:
    """Builds an optimizer link that applies `rule` to each leaf that has a gradient.

    The state has two counters. Schedules read `step`, the step of the run. Bias correction reads
    `count`, this optimizer's own updates. They differ after `tx.init(params, step=n)`.

    Args:
        name: the link's key in the state.
        rule: the arithmetic for one leaf.
        moments: the state's key for each moment that `rule` takes and returns.
        scalars_for: `(count, *settings) -> scalars` for `rule`, where `count` starts at 1. It runs in
            float64, once a step for all leaves that share their settings, device and dtype.
        settings: the hyperparameters by name, in that order. One is `learning_rate`.
        stochastic_rounding: round half-precision weights at random, and keep no master copy.
    """
    require_finite(**settings)
    counters = ("step", "count", "seed") if stochastic_rounding else ("step", "count")

    def has_master(leaf: Tensor) -> bool:
        return is_half(leaf) and not stochastic_rounding

    def init(params: Leaves, seed: int, step: int, trainable: Leaves) -> State:
        _entry_indices(settings, params)  # raises now if a mapping misses a leaf
        initial = {"step": step, "count": 0, "seed": seed}
        state: State = {key: counter(initial[key]) for key in counters}
        for moment in moments:
            state[moment] = {
                n: torch.zeros_like(p, dtype=compute_dtype(p)) for n, p in trainable.items()
            }
        if master := {n: upcast(p) for n, p in trainable.items() if has_master(p)}:
            state["master"] = master
        return state

    def check(params: Leaves, state: State) -> str | None:
        problem = describe_mismatch(
            {k: None for k in state if k != "master"}, dict.fromkeys(counters + moments)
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
        count, entries = state["count"] + 1, _entry_indices(settings, params)
        after = {key: dict(slot) if isinstance(slot, dict) else slot for key, slot in state.items()}
        scalars: dict[Any, tuple[Tensor, ...]] = {}
        stepped = {}
        for leaf, grad in updates.items():
            stored = params[leaf]
            require_slots(leaf, stored, state)
            weight = (
                master_weight(stored, state["master"][leaf])
                if has_master(stored)
                else upcast(stored)
            )
            device_and_dtype = weight.device, _REAL.get(weight.dtype, weight.dtype)
            indices = entries.get(leaf, ())
            if (device_and_dtype, indices) not in scalars:
                exact = scalars_for(count, *_settings_at(settings, indices, state["step"]))
                scalars[device_and_dtype, indices] = materialize(
                    *(to_device(as_float64(s), *device_and_dtype) for s in exact)
                )
            grad = grad if grad.dtype == weight.dtype else grad.to(weight.dtype)
            operands = grad, weight, *(state[moment][leaf] for moment in moments)
            step, *new_moments = _apply_rule(rule, operands, scalars[device_and_dtype, indices])
            for moment, value in zip(moments, new_moments, strict=True):
                after[moment][leaf] = value
            if has_master(stored):
                after["master"][leaf] = weight + step
                step = after["master"][leaf] - stored
            elif is_half(stored):
                noise = random.uniform(weight, state["seed"], state["step"], leaf)
                step = round_stochastically(weight + step, stored.dtype, noise) - weight
            stepped[leaf] = step
        return stepped, {**after, "step": state["step"] + 1, "count": count}

    def metrics(state: State) -> dict[str, Number]:
        rates = setting_values(settings["learning_rate"])
        labels = [
            f"learning_rate_{index}" if index else "learning_rate" for index in range(len(rates))
        ]
        return {
            "step": state["step"],
            **{k: value_at(r, state["step"]) for k, r in zip(labels, rates, strict=True)},
        }

    return Transform(init, update, name=name, stage="optimizer", check=check, metrics=metrics)


def _entry_indices(settings: Mapping[str, Setting], params: Leaves) -> dict[str, tuple[int, ...]]:
    """For each leaf, the index of the entry that it matches in each setting that is a mapping."""
    entries: dict[str, tuple[int, ...]] = {}
    for setting in settings.values():
        if isinstance(setting, Mapping):
            for index, (leaves, _) in enumerate(partition(setting, params)):
                entries.update({leaf: (*entries.get(leaf, ()), index) for leaf in leaves})
    return entries


def _settings_at(
    settings: Mapping[str, Setting], indices: tuple[int, ...], step: Tensor
) -> list[Tensor]:
    """The value of each setting at `step`, for a leaf with these `_entry_indices`."""
    remaining, values = iter(indices), []
    for name, setting in settings.items():
        entry = (
            setting_values(setting)[next(remaining)] if isinstance(setting, Mapping) else setting
        )
        value = as_float64(value_at(entry, step))
        if callable(entry) and not is_traced():
            require_finite(**{f"the value that the schedule of {name} returns": value})
        values.append(value)
    return values


def _apply_rule(
    rule: Rule, operands: tuple[Tensor, ...], scalars: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Calls `rule`, treating a complex number as two real ones as torch.optim does."""
    if not operands[0].is_complex():
        return rule(*operands, *scalars)
    results = rule(*(torch.view_as_real(operand.resolve_conj()) for operand in operands), *scalars)
    return tuple(torch.view_as_complex(result) for result in results)
