"""Links that decide whether a step is applied. They go first, and later links count only those that are."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import compute_dtype, upcast
from sparsefn.base.norms import all_finite
from sparsefn.base.schedules import materialize
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, require_count, require_within
from sparsefn.core.link import counter
from sparsefn.core.transform import Transform


def accumulate(steps: int) -> Transform:
    """Apply one update for every `steps` calls, with the mean of their gradients."""
    require_count("steps", steps, least=1)

    def init(params: Leaves, trainable: Leaves) -> State:
        sums = {
            name: torch.zeros_like(leaf, dtype=compute_dtype(leaf))
            for name, leaf in trainable.items()
        }
        return {"held": counter(0), "sum": sums}

    def check(params: Leaves, state: State) -> str | None:
        return describe_mismatch(
            state["sum"], {name: params[name] for name in state["sum"] if name in params}
        )

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        if problem := describe_mismatch(
            {n: state["sum"][n] for n in updates if n in state["sum"]}, updates
        ):
            raise ValueError(
                f"accumulate's state {problem}. Give tx.init and make_step one trainable=."
            )
        count = state["held"] + 1
        held = torch.where(count >= steps, 0, count)
        totals = {name: state["sum"][name] + grad for name, grad in updates.items()}
        sums = {name: torch.where(held == 0, 0, total) for name, total in totals.items()}
        means = {name: total / count for name, total in totals.items()}
        return means, {"held": held, "sum": {**state["sum"], **sums}}

    return Transform(
        init,
        update,
        name="accumulate",
        stage="gate",
        check=check,
        gate=lambda state: state["held"] == 0,
    )


def skip_nonfinite() -> Transform:
    """Skip a step whose gradients hold an infinity or NaN. `sf.metrics` counts them."""

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        return updates, _judged(state, updates)

    return Transform(
        _unjudged,
        update,
        name="skip_nonfinite",
        stage="gate",
        gate=lambda state: state["finite"],
        metrics=lambda state: {"skipped": state["skipped"]},
    )


def scale_loss(
    initial: float = 2.0**16, *, growth: float = 2.0, backoff: float = 0.5, every: int = 2000
) -> Transform:
    """Dynamic loss scaling for float16, as `torch.amp.GradScaler` does it.

    The objective is multiplied by a scale and the gradients divided by it. An overflow skips the step
    and multiplies the scale by `backoff`; `every` good steps in a row multiply it by `growth`.
    """
    require_within("initial", initial, 1e-30)
    require_within("growth", growth, 1)
    require_within("backoff", backoff, 1e-30, 1)
    require_count("every", every, least=1)

    def init(params: Leaves) -> State:
        state = _unjudged(params)
        scale = torch.full_like(state["skipped"], initial, dtype=torch.float32)
        return {**state, "scale": scale, "streak": torch.zeros_like(state["skipped"])}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        (inverse,) = materialize(1 / state["scale"])
        grads = {name: upcast(grad) * inverse for name, grad in updates.items()}
        after = _judged(state, grads)
        streak = torch.where(after["finite"], state["streak"] + 1, 0)
        factor = torch.where(after["finite"], torch.where(streak >= every, growth, 1.0), backoff)
        scale = state["scale"] * factor
        scale = torch.where(scale.isfinite() & (scale >= 1e-30), scale, state["scale"])
        return grads, {**after, "scale": scale, "streak": streak % every}

    return Transform(
        init,
        update,
        name="scale_loss",
        stage="gate",
        gate=lambda state: state["finite"],
        loss_scale=lambda state: state["scale"],
        metrics=lambda state: {"skipped": state["skipped"], "scale": state["scale"]},
    )


def _unjudged(params: Leaves) -> dict[str, Tensor]:
    device = next(iter(params.values())).device
    return {"finite": torch.tensor(True, device=device), "skipped": counter(0).to(device)}


def _judged(state: State, grads: Leaves) -> State:
    finite = all_finite(grads)
    return {"finite": finite, "skipped": state["skipped"] + ~finite}
