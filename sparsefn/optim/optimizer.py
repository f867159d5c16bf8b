"""What all optimizers share: counting, hyperparameters, moments by leaf, and half precision."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from sparsefn.core.formats import wide_dtype, widened
from sparsefn.core.link import counter
from sparsefn.core.schedules import Number, Schedule, as_float64, at, computed_once
from sparsefn.core.transform import Transform
from sparsefn.core.trees import Leaves, State, listing, mismatch

Rule = Callable[..., tuple[Tensor, ...]]
"""The arithmetic for one leaf: `(grad, weight, *moments, *scalars) -> (update, *moments)`."""

_REAL = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def optimizer(
    name: str,
    rule: Rule,
    moments: tuple[str, ...],
    scalars_for: Callable[..., tuple[Number, ...]],
    *hyperparameters: Number | Schedule,
) -> Transform:
    """A link that runs `rule` on each leaf that has a gradient.

    Its scalars are `scalars_for(count, *hyperparameters)`, worked out once a step in float64.
    `count` numbers this optimizer's own updates from 1, and schedules read the run's step. They
    differ when a run starts at a later step, which must not move Adam's bias correction.
    """

    def init(params: Leaves, step: int, trainable: Leaves) -> State:
        state: State = {"step": counter(step), "count": counter(0)}
        for moment in moments:
            state[moment] = {
                n: torch.zeros_like(p, dtype=wide_dtype(p)) for n, p in trainable.items()
            }
        if master := {n: widened(p) for n, p in trainable.items() if _is_half(p)}:
            state["master"] = master
        return state

    def check(params: Leaves, state: State) -> str | None:
        keys = dict.fromkeys(("step", "count", *moments))
        problem = mismatch({key: None for key in state if key != "master"}, keys)
        for slot in (*moments, "master"):
            kept = state.get(slot, {})
            problem = problem or mismatch(kept, {n: params[n] for n in kept if n in params})
        return problem

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        _require_slots(name, updates, state, moments, params)
        count = state["count"] + 1
        settings = (as_float64(at(value, state["step"])) for value in hyperparameters)
        exact = [as_float64(scalar) for scalar in scalars_for(count, *settings)]
        scalars: dict[tuple[torch.device, torch.dtype], tuple[Tensor, ...]] = {}
        after = {key: dict(slot) if isinstance(slot, dict) else slot for key, slot in state.items()}
        stepped = {}
        for leaf, grad in updates.items():
            weight = params[leaf]
            if _is_half(weight):
                weight = _exact_weight(weight, state["master"][leaf])
            kind = weight.device, _REAL.get(weight.dtype, weight.dtype)
            if kind not in scalars:
                scalars[kind] = computed_once(*(scalar.to(*kind) for scalar in exact))
            grad = grad if grad.dtype == weight.dtype else grad.to(weight.dtype)
            operands = grad, weight, *(state[moment][leaf] for moment in moments)
            step, *fresh = _on_reals(rule, operands, scalars[kind])
            for moment, value in zip(moments, fresh, strict=True):
                after[moment][leaf] = value
            if _is_half(params[leaf]):
                after["master"][leaf] = weight + step
                step = after["master"][leaf] - params[leaf]
            stepped[leaf] = step
        return stepped, {**after, "step": state["step"] + 1, "count": count}

    return Transform(init, update, name=name, stage="optimizer", check=check)


def _is_half(leaf: Tensor) -> bool:
    return leaf.dtype in (torch.float16, torch.bfloat16)


def _exact_weight(weight: Tensor, master: Tensor) -> Tensor:
    """A half-precision weight with the small steps that rounding has not let through yet.

    The float32 copy counts only while it still rounds to the weight, so pruning or editing a weight
    needs no word to the optimizer. Distance decides, because compilers drop a cast down and back.
    """
    kind, wide = torch.finfo(weight.dtype), widened(weight)
    spacing = wide.abs().clamp(min=kind.smallest_normal) * kind.eps
    return torch.where((master - wide).abs() <= spacing, master, wide)


def _on_reals(
    rule: Rule, operands: tuple[Tensor, ...], scalars: tuple[Tensor, ...]
) -> tuple[Tensor, ...]:
    """Run `rule` with each complex number as two real ones, as torch.optim does."""
    if not operands[0].is_complex():
        return rule(*operands, *scalars)
    results = rule(*(torch.view_as_real(operand.resolve_conj()) for operand in operands), *scalars)
    return tuple(torch.view_as_complex(result) for result in results)


def _require_slots(
    name: str, updates: Leaves, state: State, moments: tuple[str, ...], params: Leaves
) -> None:
    missing = [
        leaf
        for leaf in updates
        if any(leaf not in state[moment] for moment in moments)
        or (_is_half(params[leaf]) and leaf not in state.get("master", {}))
    ]
    if missing:
        raise ValueError(
            f"{name} has no state for {listing(missing)}: the state is from another model, dtype or "
            "trainable=. Make it with tx.init(params), and give make_step the same trainable=."
        )
