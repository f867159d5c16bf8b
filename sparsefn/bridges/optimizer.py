"""The phases of a chain's update, run around the step of a torch.optim optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from dataclasses import replace

import torch

from sparsefn.base import trees
from sparsefn.base.dtypes import upcast
from sparsefn.base.trees import Leaves, State
from sparsefn.bridges.masking import InPlaceMasks
from sparsefn.core import learned_tensors
from sparsefn.core.link import Link, Links, pass_update
from sparsefn.core.phases import (
    Seen,
    add_updates,
    chain_masks,
    compute_view,
    observe,
    update_links,
)
from sparsefn.core.state import unfrozen


class HostedUpdate:
    """A chain's update, cut in two where a host's optimizer takes its step.

    `before` and `after` replace the entries of `state`, and write to the parameters and their gradients.
    Links ahead of the optimizer change the gradients. Links behind it get the optimizer's step, which is
    found by copying the weights first. If all of those pass their updates, no copy is needed.

    Attributes:
        masks: those in force, ready to apply.
        reads_gradients: whether any link does.
        reads_steps: whether any link reads the optimizer's step, so that the weights must be copied.
    """

    def __init__(self, links: Links, state: State, optimizer_at: int | None) -> None:
        """`optimizer_at` is the number of links before the optimizer, if the chain says so."""
        if optimizer_at is None:
            optimizer_at = len(list(itertools.takewhile(_may_precede_optimizer, links.values())))
        self.links, self.state = links, state
        early = list(links)[:optimizer_at]
        viewing = [key for key, link in links.items() if link.asks_for("update", "viewed")]
        self._ahead = [k for k in early if k in viewing or not links[k].traits.passes_updates]
        self._behind = [key for key in links if key not in self._ahead]
        self._late = [key for key in self._behind if key in viewing]
        behind = [links[key] for key in self._behind]
        # Without a copy, the view after the step has every mask applied, those of later links too.
        from_late = behind[self._behind.index(self._late[0]) :] if self._late else []
        self.reads_steps = any(not link.traits.passes_updates for link in behind) or any(
            link.masks for link in from_late
        )
        self._keeps_gradients = any(
            links[key].asks_for("update", "grads")
            for key in (self._behind if self.reads_steps else self._late)
        )
        self.reads_gradients = bool(self._ahead) or any(
            link.asks_for("update", "grads") for link in behind
        )
        self._grads: Leaves = {}
        self._weights: Leaves = {}

    def start(self, params: Leaves) -> None:
        """Applies the masks. Call this whenever the state has been replaced."""
        self.masks = InPlaceMasks(chain_masks(self.links, self.state))
        self.masks.apply(params)

    def before(self, params: Leaves, learned: Leaves, seen: Seen) -> None:
        self.state.update(observe(self.links, self.state, seen))
        grads, ahead = self.transform_gradients(params, learned, seen)
        self.state.update(ahead)
        if self._keeps_gradients:  # an optimizer may overwrite them
            self._grads = {name: grad.clone() for name, grad in grads.items()}
        if self.reads_steps:
            self._weights = {name: leaf.detach().clone() for name, leaf in params.items()}
        else:  # scores see the weights before the update
            keys = [key for key in self._behind if key not in self._late]
            self._update_states(keys, params, seen, grads)

    def transform_gradients(
        self, params: Leaves, learned: Leaves, seen: Seen
    ) -> tuple[Leaves, State]:
        """Puts in each `.grad` what the optimizer must read.

        Returns the raw gradients, if a link reads them, and the next state of the links ahead.
        """
        free = unfrozen(self.links, params, params, self.state)
        for name in params.keys() - free.keys():
            params[name].grad = None
        if not self.reads_gradients:
            return {}, {}
        leaves = {n: leaf for n, leaf in {**free, **learned}.items() if leaf.requires_grad}
        raw = {n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in leaves.items()}
        if not self._ahead:
            return raw, {}
        links = {key: self.links[key] for key in self._ahead}
        changed, after = update_links(
            links,
            raw,
            self.state,
            params,
            seen,
            raw,
            {},
            learned,
            viewed=lambda: compute_view(links, params, self.state),
        )
        after = trees.without_aliasing(after, params, learned, raw, changed)
        for name, leaf in leaves.items():
            if leaf.grad is not None:
                leaf.grad = changed[name].to(leaf.dtype) if name in changed else None
        return raw, after

    def after(self, params: Leaves, learned: Leaves, seen: Seen) -> None:
        grads, self._grads = self._grads, {}
        old = learned_tensors.learned(self.links, self.state)
        updates = {name: learned[name].detach() - value for name, value in old.items()}
        if self.reads_steps:
            updates = self._transform_step(params, updates, old, seen, grads)
        else:
            self.masks.apply(params)
            self._update_states(self._late, params, seen, grads)
        if learned:
            self.state.update(learned_tensors.apply_learned(self.links, self.state, updates))
            for name, value in learned_tensors.learned(self.links, self.state).items():
                learned[name].copy_(value)
                learned[name].grad = None

    def between_optimizers(self, params: Leaves) -> None:
        """Keeps the zeros after one of several optimizers, unless links are waiting to read its step."""
        if not self.reads_steps:
            self.masks.apply(params)

    def _update_states(self, keys: list[str], params: Leaves, seen: Seen, grads: Leaves) -> None:
        """Calls `update`, with no updates, on links that would only pass them."""
        earlier: dict[str, Link] = {}
        for key, link in self.links.items() if keys else ():
            if key in keys:
                was = self.state[key]
                masks = chain_masks(earlier, self.state) if link.asks_for("update", "masks") else {}
                _, self.state[key] = link.call(
                    "update",
                    {},
                    was,
                    params,
                    seen=seen.get(key, {}),
                    grads=grads,
                    masks=masks,
                    viewed=lambda: compute_view(earlier, _detached(params), self.state),
                )
                self._note_masks({key: was})
            earlier[key] = link

    def _transform_step(
        self, params: Leaves, updates: Leaves, learned: Leaves, seen: Seen, grads: Leaves
    ) -> Leaves:
        """Runs the links behind the optimizer on the step that it took, and writes what they change."""
        weights, self._weights, was = self._weights, {}, dict(self.state)
        moving = unfrozen(self.links, params, params, self.state)
        steps = {n: upcast(x.detach()) - weights[n] for n, x in moving.items() if x.requires_grad}
        links = _only_running(self.links, self._behind)
        updates, after = update_links(
            links, steps | updates, self.state, weights, seen, grads, {}, learned
        )
        self.state.update(after)
        self._note_masks(was)
        changed = {n: u for n, u in updates.items() if n in params and u is not steps.get(n)}
        dropped = {name: weights[name] for name in steps.keys() - updates.keys()}
        for name, value in (dropped | add_updates(weights, changed)).items():
            params[name].copy_(value)
        return updates

    def _note_masks(self, earlier: State) -> None:
        """Makes the masks ready again, if any link's differ from those in its `earlier` state."""
        for key, was in earlier.items():
            if masks_of := self.links[key].masks:
                old = masks_of(was)
                if any(mask is not old[name] for name, mask in masks_of(self.state[key]).items()):
                    self.masks = InPlaceMasks(chain_masks(self.links, self.state))
                    return


def _may_precede_optimizer(link: Link) -> bool:
    return (link.traits.on_gradients or link.traits.training_only) and link.masks is None


def _only_running(links: Links, keys: Collection[str]) -> Links:
    """The chain, in which the other links still show their views but have no update to make."""
    return {
        k: link if k in keys else replace(link, update=pass_update) for k, link in links.items()
    }


def _detached(params: Leaves) -> Leaves:
    return {name: leaf.detach() for name, leaf in params.items()}
