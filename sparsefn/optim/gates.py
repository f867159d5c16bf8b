"""Gates: links that decide whether a step is applied. Later links count only applied steps."""

from __future__ import annotations

import torch
from torch import Tensor

from sparsefn.base.dtypes import compute_dtype, upcast
from sparsefn.base.norms import all_finite
from sparsefn.base.schedules import materialize
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import (
    describe_mismatch,
    require_count,
    require_finite,
    require_within,
)
from sparsefn.core.link import counter
from sparsefn.core.transform import Transform


def accumulate(steps: int) -> Transform:
    """Accumulates gradients over several calls, and applies one update with their mean.

    On the other calls the updates are zero, and later links and their schedules do not advance.
    Gradients that are left over when training stops stay in the state and are not applied.

    Args:
        steps: the calls of `tx.update` for each applied update.

    Returns:
        A gate, which goes at the start of a chain. It keeps a sum for each trainable leaf.

    >>> tx, params = sf.chain(sf.accumulate(2), sf.sgd(1.0)), {"w": torch.zeros(())}
    >>> state = tx.init(params)
    >>> for grad in (1.0, 3.0):
    ...     updates, state = tx.update({"w": torch.tensor(grad)}, state, params)
    ...     print(updates["w"])
    tensor(0.)
    tensor(-2.)
    """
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
        pending = torch.where(count >= steps, 0, count)
        totals = {name: state["sum"][name] + grad for name, grad in updates.items()}
        sums = {name: torch.where(pending == 0, 0, total) for name, total in totals.items()}
        means = {name: total / count for name, total in totals.items()}
        return means, {"held": pending, "sum": {**state["sum"], **sums}}

    return Transform(
        init,
        update,
        name="accumulate",
        stage="gate",
        check=check,
        gate=lambda state: state["held"] == 0,
    )


def skip_nonfinite() -> Transform:
    """Skips any step whose gradients hold an infinity or NaN.

    The updates of such a step are zero, and later links and their schedules do not advance.

    Returns:
        A gate, which goes at the start of a chain. `sf.metrics` reports its count as `skipped`.

    >>> tx, params = sf.chain(sf.skip_nonfinite(), sf.sgd(1.0)), {"w": torch.ones(1)}
    >>> updates, state = tx.update({"w": torch.tensor([torch.nan])}, tx.init(params), params)
    >>> updates["w"], sf.metrics(tx, state)["skipped"]
    (tensor([0.]), 1)
    """

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        return updates, _check_finite(state, updates)

    return Transform(
        _init_finite_state,
        update,
        name="skip_nonfinite",
        stage="gate",
        gate=lambda state: state["finite"],
        metrics=lambda state: {"skipped": state["skipped"]},
    )


def scale_loss(
    initial: float = 2.0**16, *, growth: float = 2.0, backoff: float = 0.5, every: int = 2000
) -> Transform:
    """Dynamic loss scaling for float16 training, as `torch.amp.GradScaler` does it.

    The loss is multiplied by a scale and the gradients are divided by it, so that small gradients do
    not underflow (Micikevicius et al., 2018, arXiv:1710.03740). A step that overflows is skipped.

    Args:
        initial: the first scale.
        growth: what the scale is multiplied by after `every` finite steps in a row.
        backoff: what the scale is multiplied by after an overflow.
        every: the finite steps in a row that make the scale grow.

    Returns:
        A gate, which goes at the start of a chain. `sf.metrics` reports `scale` and `skipped`.

    >>> tx, params = sf.chain(sf.scale_loss(1024.0), sf.sgd(1.0)), {"w": torch.ones(1)}
    >>> step = sf.make_step(lambda params, x: (params["w"] * x).sum(), tx, compile=False)
    >>> params, state, loss = step(params, tx.init(params), torch.tensor(torch.inf))
    >>> sf.metrics(tx, state)["scale"]
    512.0
    """
    require_finite(initial=initial, growth=growth)
    require_within("initial", initial, 1e-30)
    require_within("growth", growth, 1)
    require_within("backoff", backoff, 1e-30, 1)
    require_count("every", every, least=1)

    def init(params: Leaves) -> State:
        state = _init_finite_state(params)
        scale = torch.full_like(state["skipped"], initial, dtype=torch.float32)
        return {**state, "scale": scale, "streak": torch.zeros_like(state["skipped"])}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        (inverse,) = materialize(1 / state["scale"])
        grads = {name: upcast(grad) * inverse for name, grad in updates.items()}
        after = _check_finite(state, grads)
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


def _init_finite_state(params: Leaves) -> dict[str, Tensor]:
    device = next(iter(params.values())).device
    return {"finite": torch.tensor(True, device=device), "skipped": counter(0).to(device)}


def _check_finite(state: State, grads: Leaves) -> State:
    """The next state: whether `grads` are finite, and how many steps have been skipped."""
    finite = all_finite(grads)
    return {"finite": finite, "skipped": state["skipped"] + ~finite}
