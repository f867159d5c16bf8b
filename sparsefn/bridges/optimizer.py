"""A chain's updates, around the step of a torch.optim optimizer."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch

from sparsefn.base.dtypes import upcast
from sparsefn.base.trees import Leaves, State
from sparsefn.bridges.zeroing import Holder
from sparsefn.core import learned_tensors
from sparsefn.core.link import Link, Links
from sparsefn.core.phases import Seen, add_updates, chain_masks, compute_view, update_links
from sparsefn.core.traits import HostSettings
from sparsefn.pruning.pruner import Pruner

_AHEAD = ("gradient", "any", "penalty")
_READ_ONLY = ("sparsify", "adapt", "fold", "quantize", "skip", "penalty")


class Stepper:
    """`before` and `after` one applied update. They replace the entries of `state`, and write `params`.

    Most links never read the update itself. Then no copy of the weights is taken: pruners run first, as
    their scores see the weights before the update, and the others run on its result.
    """

    def __init__(self, links: Links, state: State, ahead: int | None) -> None:
        keys = list(links)
        if ahead is None:
            ahead = len(list(itertools.takewhile(lambda key: links[key].stage in _AHEAD, keys)))
        self.links, self.state = links, state
        self.ahead = {k: links[k] for k in keys[:ahead] if links[k].stage != "penalty"}
        self.behind = {k: links[k] for k in keys if k not in self.ahead}
        self.copies = not all(map(_ignores_updates, self.behind.values()))
        self.reads_gradients = (
            bool(self.ahead)
            or self.copies
            or any(
                isinstance(link.spec, Pruner) and link.spec.needs_gradients
                for link in links.values()
            )
        )
        self._earlier: tuple[Leaves, Leaves] = {}, {}

    def start(self, params: Leaves) -> None:
        """Call this whenever the state has been replaced."""
        self._hold = Holder(chain_masks(self.links, self.state), params)
        self._hold(params)

    def before(self, params: Leaves, learned: Leaves, seen: Seen) -> None:
        state = self.state
        for key, link in self.links.items():
            if link.observe is not None:
                state[key] = link.observe(state[key], seen.get(key, {}))
        for name in (
            params.keys() - learned_tensors.unfrozen(self.links, params, params, state).keys()
        ):
            params[name].grad = None
        grads = self._gradients({**params, **learned}) if self.reads_gradients else {}
        if self.copies:
            self._earlier = {name: leaf.detach().clone() for name, leaf in params.items()}, grads
            return
        changed = False
        for key, link in self.behind.items():
            if link.masks:
                earlier = {k: self.links[k] for k in itertools.takewhile(key.__ne__, self.links)}
                was = link.masks(state[key])
                extras = {"grads": grads, "masks": chain_masks(earlier, state)}
                state[key] = link.call("update", {}, state[key], params, **extras)[1]
                changed |= any(
                    mask is not was[name] for name, mask in link.masks(state[key]).items()
                )
        if changed:
            self._hold = Holder(chain_masks(self.links, state), params)

    def after(self, params: Leaves, learned: Leaves, seen: Seen) -> None:
        state = self.state
        if self.copies:
            self._run_on_updates(params, seen)
        else:
            self._hold(params)
            done: dict[str, Link] = {}
            for key, link in self.behind.items():
                if not link.masks:
                    extras = {"seen": seen.get(key, {}), "viewed": _viewer(done, params, state)}
                    state[key] = link.call(
                        "update", {}, state[key], params, grads={}, masks={}, **extras
                    )[1]
                done[key] = link
        for key, link in self.links.items():
            if link.learn is not None:
                old = state[key]["learned"]
                state[key] = link.learn(
                    state[key], {n: learned[n].detach() - x for n, x in old.items()}
                )
                for name, value in state[key]["learned"].items():
                    learned[name].copy_(value)
                    learned[name].grad = None

    def _gradients(self, leaves: Leaves) -> Leaves:
        """The raw gradients. Those that the optimizer will read go through the links ahead of it."""
        raw = {
            name: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
            for name, leaf in leaves.items()
            if leaf.requires_grad
        }
        if self.ahead:
            own = {key: self.state[key] for key in self.ahead}
            changed, own = update_links(self.ahead, raw, own, leaves, {}, raw, {})
            self.state.update(own)
            for name, leaf in leaves.items():
                if leaf.grad is not None:
                    leaf.grad = changed[name].to(leaf.dtype) if name in changed else None
        return raw

    def _run_on_updates(self, params: Leaves, seen: Seen) -> None:
        (earlier, grads), self._earlier = self._earlier, ({}, {})
        moves = {
            n: upcast(leaf.detach()) - earlier[n]
            for n, leaf in params.items()
            if leaf.is_floating_point()
        }
        own = {key: self.state[key] for key in self.behind}
        updates, own = update_links(self.behind, moves, own, earlier, seen, grads, {})
        self.state.update(own)
        changed = {
            name: update for name, update in updates.items() if update is not moves.get(name)
        }
        for name, value in add_updates(earlier, changed).items():
            params[name].copy_(value)


def _ignores_updates(link: Link) -> bool:
    if isinstance(link.spec, Pruner):
        return not link.spec.moves_weights
    return link.stage in _READ_ONLY or link.name in ("keep_zeros", "keep_mask")


def _viewer(links: Links, params: Leaves, state: State) -> Callable[[], Leaves]:
    return lambda: compute_view(
        links, {name: leaf.detach() for name, leaf in params.items()}, state
    )


def hosted_by(links: Links) -> tuple[str | None, HostSettings | None]:
    found = ((key, link.traits.host) for key, link in links.items() if link.traits.host)
    return next(found, (None, None))
