"""Wrappers that run a chain on some leaves, over some steps, or on another device."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefn.base.branching import where_tree
from sparsefn.base.schedules import Number, in_range
from sparsefn.base.selectors import Selector, partition
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, format_names, require_range
from sparsefn.core.link import Links, counter, without_extras
from sparsefn.core.order import stage_of_wrapper
from sparsefn.core.phases import init_links, penalties, replaced_loss, state_problem, update_links
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform, chain
from sparsefn.optim.metrics import link_metrics, merged_metrics

_FORWARDED = ("check", "metrics", "penalty", "loss", "claims")
"""The optional hooks that a wrapper passes on. It refuses a link with any other."""


class _Inner(NamedTuple):
    """One of a wrapper's chains with its state. Where `active` is a False tensor, it is idle."""

    links: Links
    state: State
    active: Tensor | None = None


def by_leaf(chains: Mapping[Selector, Transform | None]) -> Transform:
    """Gives different leaves different chains, as `optax.multi_transform` does.

    Args:
        chains: a chain for each selector. The first that matches wins, every leaf needs one, and None
            freezes its leaves. They may hold optimizers, gradient transforms, penalties and edits.

    Returns:
        One link.

    >>> tx = sf.by_leaf({"bias": sf.sgd(0.5), "*": None})
    >>> params = {"weight": torch.ones(1), "bias": torch.ones(1)}
    >>> tx.update(params, tx.init(params), params)[0]
    {'weight': None, 'bias': tensor([-0.5000])}
    """
    inner = {str(at): chain(tx) for at, tx in enumerate(chains.values()) if tx is not None}
    if len({tx is None or _optimizes(tx) for tx in chains.values()}) > 1:
        raise ValueError(
            "by_leaf has an optimizer for some leaves only. Give each one, or None to freeze it; "
            "among gradient transforms, sf.chain() leaves a gradient as it is."
        )

    def shares(params: Leaves) -> dict[str, Leaves]:
        parts = enumerate(partition(chains, params))
        return {str(at): leaves for at, (leaves, tx) in parts if tx is not None}

    def init(params: Leaves, seed: int, step: int, trainable: Leaves, survey: Any) -> State:
        return {
            key: init_links(inner[key].links, leaves, seed, step, _among(trainable, leaves), survey)
            for key, leaves in shares(params).items()
        }

    def update(
        updates: Leaves, state: State, params: Leaves, grads: Leaves, masks: Leaves, viewed: Any
    ) -> tuple[Leaves, State]:
        stepped, after = {}, {}  # type: Leaves, State
        for key, leaves in shares(params).items():
            own, raw, held = (_among(tree, leaves) for tree in (updates, grads, masks))
            some, after[key] = _update(inner[key], own, state[key], leaves, raw, held, viewed)
            stepped.update(some)
        return stepped, after

    def metrics(state: State) -> dict[str, Any]:
        return merged_metrics({key: link_metrics(tx, state[key]) for key, tx in inner.items()})

    return _wrapper(
        "by_leaf",
        list(inner.values()),
        init,
        update,
        metrics,
        state_keys=list(inner),
        unpack=lambda state: [_Inner(tx.links, state[key]) for key, tx in inner.items()],
        leaves_of=lambda params: list(shares(params).values()),
    )


def during(
    tx: Transform, start: int = 0, end: int | None = None, *, otherwise: Transform | None = None
) -> Transform:
    """Runs a chain only over a range of steps.

    Args:
        tx: optimizers, gradient transforms, penalties or edits. It counts only its own steps.
        start: the applied updates before `tx` first runs.
        end: the applied updates after which it no longer does. None is never.
        otherwise: what runs outside that range. By default gradients then pass unchanged, or nothing
            moves if `tx` holds an optimizer.

    Returns:
        One link.

    >>> tx = sf.during(sf.sgd(0.5), start=10, otherwise=sf.sgd(0.25))
    >>> params = {"w": torch.ones(1)}
    >>> tx.update(params, tx.init(params), params)[0]
    {'w': tensor([-0.2500])}
    """
    require_range(start, end)
    inner = {"inside": chain(tx), "outside": chain() if otherwise is None else chain(otherwise)}
    optimizes = _optimizes(tx)
    if otherwise is not None and _optimizes(otherwise) != optimizes:
        raise ValueError("during needs an optimizer in both tx and otherwise=, or in neither")

    def init(params: Leaves, seed: int, step: int, trainable: Leaves, survey: Any) -> State:
        inside = (counter(step) - start).clamp(0, None if end is None else end - start)
        steps = {"inside": inside, "outside": step - inside}
        states = {
            side: init_links(one.links, params, seed, steps[side], trainable, survey)
            for side, one in inner.items()
        }
        return {"step": counter(step), **states}

    def update(
        updates: Leaves, state: State, params: Leaves, grads: Leaves, masks: Leaves, viewed: Any
    ) -> tuple[Leaves, State]:
        sides = []
        for side, one in inner.items():
            stepped, after = _update(one, updates, state[side], params, grads, masks, viewed)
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

    def metrics(state: State) -> dict[str, Any]:
        sides = [link_metrics(one, state[side]) for side, one in inner.items()]
        now, idle = sides if in_range(state["step"], start, end) else reversed(sides)
        # The same keys at every step: an optimizer that is idle has a learning rate of zero.
        idle = {name: 0.0 if "learning_rate" in name else value for name, value in idle.items()}
        return {**idle, **now, "step": state["step"]}

    def unpack(state: State) -> list[_Inner]:
        inside = in_range(state["step"], start, end)
        return [
            _Inner(inner["inside"].links, state["inside"], inside),
            _Inner(inner["outside"].links, state["outside"], ~inside),
        ]

    return _wrapper(
        "during",
        list(inner.values()),
        init,
        update,
        metrics,
        state_keys=["step", *inner],
        unpack=unpack,
        leaves_of=lambda params: [params, params],
    )


def offload(tx: Transform, device: torch.device | str = "cpu") -> Transform:
    """Keeps the state of a chain on another device, and runs its update there.

    Each step copies the gradients and the parameters over, and the updates back.

    Args:
        tx: usually an optimizer, whose moments then take no memory on the accelerator.
        device: where its state lives.

    Returns:
        One link.

    >>> tx = sf.offload(sf.adamw(1e-3))
    >>> tx.init({"w": torch.ones(2)})["offload"]["adamw"]["mean"]["w"].device
    device(type='cpu')
    """
    tx = chain(tx)

    def moved(leaves: Leaves) -> Leaves:
        return {name: leaf.to(device) for name, leaf in leaves.items()}

    def init(params: Leaves, seed: int, step: int, trainable: Leaves, survey: Any) -> State:
        there = moved(params)
        return init_links(tx.links, there, seed, step, _among(there, trainable), survey)

    def update(
        updates: Leaves, state: State, params: Leaves, grads: Leaves, masks: Leaves, viewed: Any
    ) -> tuple[Leaves, State]:
        there = moved(updates)
        raw = there if grads is updates else moved(grads)
        stepped, after = _update(
            tx, there, state, moved(params), raw, moved(masks), lambda: moved(viewed())
        )
        return {name: update.to(params[name].device) for name, update in stepped.items()}, after

    return _wrapper(
        "offload",
        [tx],
        init,
        update,
        lambda state: link_metrics(tx, state),
        state_keys=list(tx.links),
        unpack=lambda state: [_Inner(tx.links, state)],
        leaves_of=lambda params: [params],
    )


def _wrapper(
    name: str,
    inner: list[Transform],
    init: Callable[..., State],
    update: Callable[..., tuple[Leaves, State]],
    metrics: Callable[[State], dict[str, Any]],
    *,
    state_keys: list[str],
    unpack: Callable[[State], list[_Inner]],
    leaves_of: Callable[[Leaves], list[Leaves]],
) -> Transform:
    """A link that passes its hooks on to the `inner` chains.

    Args:
        unpack: from the wrapper's state, each of those chains with its own.
        leaves_of: from the parameters, those that each of the chains works on.
    """
    links = [link for tx in inner for link in tx.links.values()]
    for link in links:
        if refused := [hook for hook in link.hooks if hook not in _FORWARDED]:
            raise ValueError(
                f"{name} cannot hold {link.name}, which acts on the whole step through "
                f"{format_names(refused)}. Put it in the outer chain: prune and quantize have their own "
                "selector, start and end."
            )

    def check(params: Leaves, state: State) -> str | None:
        if problem := describe_mismatch(dict.fromkeys(state), dict.fromkeys(state_keys)):
            return problem
        for one, leaves in zip(unpack(state), leaves_of(params), strict=True):
            problem = problem or state_problem(one.links, leaves, one.state)
        return problem

    def penalty(view: Leaves, state: State) -> Tensor:
        terms = [
            term if one.active is None else torch.where(one.active, term, 0.0)
            for one, leaves in zip(unpack(state), leaves_of(view), strict=True)
            for term in penalties(one.links, leaves, one.state)
        ]
        return sum(terms[1:], terms[0])

    def loss(loss: Tensor, state: State, seen: Leaves, share: Number) -> Tensor:
        for one in unpack(state):
            replaced = replaced_loss(one.links, loss, one.state, {}, share)
            loss = replaced if one.active is None else torch.where(one.active, replaced, loss)
        return loss

    def claims(state: State) -> dict[str, str]:
        return {
            leaf: action
            for one in unpack(state)
            for key, link in one.links.items()
            if link.claims
            for leaf, action in link.claims(one.state[key]).items()
        }

    unused: dict[str, Any] = {"grads": {}, "masks": {}, "viewed": dict}
    unused = {k: v for k, v in unused.items() if not any(x.asks_for("update", k) for x in links)}
    return Transform(
        init,
        without_extras(update, **unused),
        name=name,
        stage=stage_of_wrapper(name, links),
        traits=Traits(passes_updates=all(link.traits.passes_updates for link in links)),
        check=check,
        metrics=metrics,
        penalty=penalty if any(link.penalty for link in links) else None,
        loss=loss if any(link.loss for link in links) else None,
        claims=claims,
    )


def _update(
    tx: Transform,
    updates: Leaves,
    state: State,
    params: Leaves,
    grads: Leaves,
    masks: Leaves,
    viewed: Callable[[], Leaves],
) -> tuple[Leaves, State]:
    # The outer view would not show the step of an optimizer that is inside.
    outer = None if _optimizes(tx) else viewed
    return update_links(tx.links, updates, state, params, {}, grads, masks, viewed=outer)


def _optimizes(tx: Transform) -> bool:
    return any(link.traits.is_optimizer for link in tx.links.values())


def _among(leaves: Leaves, names: Leaves) -> Leaves:
    return {name: leaf for name, leaf in leaves.items() if name in names}
