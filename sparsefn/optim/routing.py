"""Running a chain on some leaves, over some steps, or on another device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from sparsefn.base.branching import where_tree
from sparsefn.base.schedules import in_range
from sparsefn.base.selectors import Selector, partition
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, require_range
from sparsefn.core.link import Stage, counter
from sparsefn.core.phases import init_links, penalties, state_problem, update_links
from sparsefn.core.transform import Transform, chain
from sparsefn.optim.metrics import link_metrics, merged_metrics


def by_leaf(chains: Mapping[Selector, Transform | None]) -> Transform:
    """A chain for each selector. The first that matches wins, every leaf needs one, and None freezes.

    >>> tx = sf.by_leaf({"*.bias": sf.sgd(0.1), "embed.*": None, "*": sf.adamw(1e-3)})
    """
    inner = [tx for tx in chains.values() if tx is not None]
    if len({tx is None or _stage("by_leaf", tx) == "optimizer" for tx in chains.values()}) > 1:
        raise ValueError(
            "by_leaf has an optimizer for some leaves only. Give each one, or None to freeze it; "
            "among gradient transforms, sf.chain() leaves a gradient as it is."
        )

    def parts(params: Leaves) -> dict[str, tuple[Leaves, Transform]]:
        return {
            str(at): part
            for at, part in enumerate(partition(chains, params))
            if part[1] is not None
        }

    def init(params: Leaves, seed: int, step: int, trainable: Leaves) -> State:
        return {
            key: init_links(tx.links, leaves, seed, step, _among(trainable, leaves))
            for key, (leaves, tx) in parts(params).items()
        }

    def check(params: Leaves, state: State) -> str | None:
        found = parts(params)
        problem = describe_mismatch(state, found)
        for key, (leaves, tx) in found.items():
            problem = problem or state_problem(tx.links, leaves, state[key])
        return problem

    def update(
        updates: Leaves, state: State, params: Leaves, grads: Leaves, masks: Leaves
    ) -> tuple[Leaves, State]:
        stepped, after = {}, {}  # type: Leaves, State
        for key, (leaves, tx) in parts(params).items():
            mine, raw, held = (_among(tree, leaves) for tree in (updates, grads, masks))
            some, after[key] = update_links(tx.links, mine, state[key], leaves, {}, raw, held)
            stepped.update(some)
        return stepped, after

    def penalty(params: Leaves, state: State) -> Tensor:
        terms = [
            p
            for key, (some, tx) in parts(params).items()
            for p in penalties(tx.links, some, state[key])
        ]
        return sum(terms[1:], terms[0])

    def metrics(state: State) -> dict[str, Any]:
        chosen = zip(state.items(), inner, strict=True)
        return merged_metrics({key: link_metrics(tx, own) for (key, own), tx in chosen})

    return _wrapping("by_leaf", inner, init, update, check, penalty, metrics)


def during(
    tx: Transform, start: int = 0, end: int | None = None, *, otherwise: Transform | None = None
) -> Transform:
    """Run `tx` from `start` applied updates until `end`, and `otherwise` outside that range.

    By default, outside it gradients pass unchanged, or nothing moves if `tx` holds an optimizer.
    Each of the two counts only its own steps.
    """
    require_range(start, end)
    optimizes = _stage("during", tx) == "optimizer"
    if otherwise is not None and (_stage("during", otherwise) == "optimizer") != optimizes:
        raise ValueError("during needs an optimizer in both tx and otherwise=, or in neither")
    inner = {"inside": tx, "outside": chain() if otherwise is None else otherwise}

    def init(params: Leaves, seed: int, step: int, trainable: Leaves) -> State:
        inside = (counter(step) - start).clamp(0, None if end is None else end - start)
        steps = {"inside": inside, "outside": step - inside}
        states = {
            side: init_links(one.links, params, seed, steps[side], trainable)
            for side, one in inner.items()
        }
        return {"step": counter(step), **states}

    def check(params: Leaves, state: State) -> str | None:
        problem = describe_mismatch(state, {"step": None, **inner})
        for side, one in inner.items():
            problem = problem or state_problem(one.links, params, state[side])
        return problem

    def update(
        updates: Leaves, state: State, params: Leaves, grads: Leaves, masks: Leaves
    ) -> tuple[Leaves, State]:
        sides = []
        for side, one in inner.items():
            stepped, after = update_links(one.links, updates, state[side], params, {}, grads, masks)
            if optimizes and not one.links:
                stepped = {name: torch.zeros_like(update) for name, update in stepped.items()}
            sides.append((stepped, {**state, side: after}))
        # A link may move a leaf that has no gradient, and the other side must then leave it be.
        names = {**sides[0][0], **sides[1][0]}
        sides = [
            ({n: u[n] if n in u else torch.zeros_like(names[n]) for n in names}, s)
            for u, s in sides
        ]
        stepped, after = where_tree(in_range(state["step"], start, end), *sides)
        return stepped, {**after, "step": state["step"] + 1}

    def penalty(params: Leaves, state: State) -> Tensor:
        inside, outside = (
            sum(penalties(one.links, params, state[side]), 0.0) for side, one in inner.items()
        )
        return torch.where(in_range(state["step"], start, end), inside, outside)

    def metrics(state: State) -> dict[str, Any]:
        sides = [link_metrics(one, state[side]) for side, one in inner.items()]
        now, idle = sides if in_range(state["step"], start, end) else reversed(sides)
        # The same keys at every step: an optimizer that is idle has a learning rate of zero.
        idle = {name: 0.0 if "learning_rate" in name else value for name, value in idle.items()}
        return {**idle, **now, "step": state["step"]}

    return _wrapping("during", list(inner.values()), init, update, check, penalty, metrics)


def offload(tx: Transform, device: torch.device | str = "cpu") -> Transform:
    """Keep the state of `tx`, usually an optimizer, on `device`, and run its update there.

    Each step copies the gradients and the parameters over, and the updates back.
    """
    _stage("offload", tx)

    def moved(leaves: Leaves) -> Leaves:
        return {name: leaf.to(device) for name, leaf in leaves.items()}

    def init(params: Leaves, seed: int, step: int, trainable: Leaves) -> State:
        there = moved(params)
        return init_links(tx.links, there, seed, step, _among(there, trainable))

    def update(
        updates: Leaves, state: State, params: Leaves, grads: Leaves
    ) -> tuple[Leaves, State]:
        there = moved(updates)
        raw = there if grads is updates else moved(grads)
        stepped, after = update_links(tx.links, there, state, moved(params), {}, raw, {})
        return {name: update.to(params[name].device) for name, update in stepped.items()}, after

    def penalty(params: Leaves, state: State) -> Tensor:
        terms = penalties(tx.links, params, state)
        return sum(terms[1:], terms[0])

    check = lambda params, state: state_problem(tx.links, params, state)  # noqa: E731
    return _wrapping("offload", [tx], init, update, check, penalty, lambda s: link_metrics(tx, s))


def _wrapping(
    name: str,
    inner: list[Transform],
    init: Callable[..., State],
    update: Callable[..., tuple[Leaves, State]],
    check: Callable[..., str | None],
    penalty: Callable[..., Tensor],
    metrics: Callable[..., dict[str, Any]],
) -> Transform:
    penalised = any(link.penalty for tx in inner for link in tx.links.values())
    stage = _stage(name, *inner)
    return Transform(
        init,
        update,
        name=name,
        stage=stage,
        check=check,
        penalty=penalty if penalised else None,
        metrics=metrics,
    )


def _stage(wrapper: str, *inner: Transform) -> Stage:
    """The place in a chain of a link that holds these."""
    links = [link for tx in inner for link in chain(tx).links.values()]
    for link in links:
        if (
            link.masks
            or link.view
            or link.probes
            or link.gate
            or link.context
            or link.stage == "average"
        ):
            raise ValueError(
                f"{wrapper} cannot hold {link.name}, which acts on the whole step. Put it in the outer "
                "chain: prune and quantize have their own selector, start and end."
            )
    stages = {link.stage for link in links}
    if {"gradient", "weights"} <= stages and "optimizer" not in stages:
        raise ValueError(
            f"{wrapper} holds links from before and after the optimizer. Use one for each."
        )
    order: tuple[Stage, ...] = ("optimizer", "weights", "gradient", "any")
    return next((stage for stage in order if stage in stages), "penalty")


def _among(leaves: Leaves, names: Leaves) -> Leaves:
    return {name: leaf for name, leaf in leaves.items() if name in names}
