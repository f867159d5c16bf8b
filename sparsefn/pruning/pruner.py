"""The pruning link: the state that holds masks and scores, and what each update does to it."""

from __future__ import annotations

import functools
import math
from array import array
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sparsefn.base import random
from sparsefn.base.branching import compute_if
from sparsefn.base.dtypes import upcast
from sparsefn.base.layout import Layout
from sparsefn.base.masks import apply_mask
from sparsefn.base.schedules import Number, Schedule, as_float64, value_at
from sparsefn.base.selectors import Selector, partition, select_weights, setting_values
from sparsefn.base.sharding import gather_full, require_unsharded, shard_like
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import describe_mismatch, format_names
from sparsefn.core.link import SET, counter
from sparsefn.models.weight_norm import fold_norms
from sparsefn.pruning import hidden, patterns
from sparsefn.pruning.masking import MaskRule, Quota, Ranking, Turnover
from sparsefn.pruning.measuring import changed_share, pruned_share
from sparsefn.pruning.removal import Elimination, Removal, as_coupled
from sparsefn.pruning.scores import Score
from sparsefn.pruning.target import MaskTarget
from sparsefn.pruning.timeline import NEVER, Sparsity, Timeline
from sparsefn.torch_compat.tracing import is_traced


@dataclass(frozen=True)
class Pruner:
    """The settings of one `sf.prune`. Its public methods are the link's hooks."""

    where: Selector
    timeline: Timeline
    rule: MaskRule
    scores: dict[str, Score]  # by role: "score", and perhaps "regrow"
    fingerprint: tuple[Number, ...]  # the final sparsities, and a checksum of pattern and budget
    turnover: Number
    behind: hidden.Behind
    decay: Number | Schedule

    @property
    def by_magnitude(self) -> bool:
        """Whether it has no ranking or grouping of its own, so that a solver may choose its masks."""
        rule = self.rule
        own = rule.together or rule.coupled or any(p.padded for p in setting_values(rule.pattern))
        return self.scores["score"].is_magnitude and not own

    @property
    def moves_weights(self) -> bool:
        """Whether it does more to an update than hold zeros."""
        return self.behind != "zero" or self.scores["score"].correct is not None

    @property
    def needs_gradients(self) -> bool:
        return any(score.needs_gradients for score in self.scores.values())

    def init(self, params: Leaves, seed: int, step: int) -> State:
        weights, layouts = self._selected(params, None)
        self.rule.quotas(weights, layouts)
        if self.scores["score"].correct:
            require_unsharded(weights, f"the score {self.scores['score'].name}")
        device = next(iter(weights.values())).device
        state = {
            "step": counter(step),
            "seed": counter(seed),
            "tick": counter(NEVER),
            "goal": self._fingerprint(),
            "churn": torch.zeros((), dtype=torch.float32, device=device),
            "mask": {
                n: torch.ones_like(w, dtype=torch.bool, memory_format=torch.contiguous_format)
                for n, w in weights.items()
            },
        }
        if self.rule.coupled:
            state["groups"] = counter(len(self.rule.coupled))
        for key, score in self._stateful().items():
            state[key] = {name: score.init(weight) for name, weight in weights.items()}
        if self.behind != "zero":
            state["hidden"] = {name: hidden.init(self.behind, w) for name, w in weights.items()}
        return state

    def check(self, params: Leaves, state: State) -> str | None:
        keys = ["step", "seed", "tick", "churn", "mask", *self._stateful()]
        keys += [] if self.behind == "zero" else ["hidden"]
        keys += ["groups"] if self.rule.coupled and "groups" in state else []
        if problem := describe_mismatch(state, dict.fromkeys([*keys, "goal"])):
            return problem
        if len(state["goal"]) != len(self.fingerprint):
            return "was made for another number of sparsities"
        return describe_mismatch(state["mask"], self._selected(params, state)[0])

    def claims(self, state: State) -> dict[str, str]:
        return dict.fromkeys(state["mask"] if self.moves_weights else (), SET)

    def masks(self, state: State) -> Leaves:
        return dict(state["mask"])

    def update(
        self, updates: Leaves, state: State, params: Leaves, grads: Leaves, masks: Leaves
    ) -> tuple[Leaves, State]:
        if self._only_counts(state):
            return updates, {**state, "step": state["step"] + 1}
        ranked = params if self.moves_weights else fold_norms(params)
        weights, layouts = self._selected(ranked, state)
        weights = {name: weight.detach() for name, weight in weights.items()}
        decay = value_at(self.decay, state["step"])
        if self.behind == "trained":  # the mask is the top of the dense weights that it will cover
            for name, weight in weights.items():
                dense = hidden.trained(state["hidden"][name], weight, updates.get(name, 0.0), decay)
                weights[name] = dense.detach()
        grads = self._gradients(grads, weights)
        done = state["step"] + 1
        # Comparing with what the mask has reached, not with the clock, also serves a run that
        # starts late and one that `oneshot` has already taken to the end.
        fingerprint = self._fingerprint()
        reached = torch.where((fingerprint == state["goal"]).all(), state["tick"], NEVER)
        tick = self.timeline.tick(done).maximum(reached)
        after = {**state, **self._scored(state, weights, grads, layouts)}
        after.update(step=done, tick=tick, goal=fingerprint)

        unchanged = {"mask": state["mask"], "churn": state["churn"]}
        if self.scores["score"].correct:
            unchanged["change"] = {name: upcast(torch.zeros_like(w)) for name, w in weights.items()}
        refresh = functools.partial(self._refreshed, state, after, weights, grads, layouts, masks)
        fresh = compute_if(tick > reached, refresh, unchanged)
        after.update(mask=fresh["mask"], churn=fresh["churn"])

        changes = fresh.get("change", {})
        updates = {
            n: update + changes[n] if n in changes else update for n, update in updates.items()
        }
        if self.behind != "zero":
            after["hidden"] = {}
            for name, kept in state["hidden"].items():
                update = updates[name] if name in updates else torch.zeros_like(kept)
                old, new = state["mask"][name], after["mask"][name]
                updates[name], after["hidden"][name] = hidden.step(
                    self.behind, kept, params[name], update, old, new, decay
                )
        return updates, after

    def problem(self, params: Leaves, state: State | None) -> dict[str, MaskTarget]:
        weights, layouts = self._selected(params, state)
        quotas = self.rule.quotas(weights, layouts)
        targets = self._targets(weights, layouts, quotas, state)
        if state is None or not (removal := self._removal(weights, layouts, quotas, state)).groups:
            return targets
        return {name: replace(target, removal=removal) for name, target in targets.items()}

    def _targets(
        self, weights: Leaves, layouts: dict[str, Layout], quotas: list[Quota], state: State | None
    ) -> dict[str, MaskTarget]:
        if not self.by_magnitude:
            cuts = [cut for group in (self.rule.coupled or {}).values() for cut in group.cuts]
            no_layers = {cut.leaf for cut in cuts if cut.role == "follows"}  # biases and norms
            return {n: MaskTarget(layout=layouts[n]) for n in weights if n not in no_layers}
        targets = {}
        for quota in quotas:
            (groups, target, keep), units = quota, quota.units
            for pool, share in self.rule.budget.pools(units, target.final):
                for name, limit in pool.items():
                    capped = min(float(share), limit / units[name].number)
                    sparsity: float | None = float(target.final) if keep else capped
                    if len(pool) > 1 and not keep:  # only ranking the pool tells each leaf's share
                        sparsity = pruned_share({name: state["mask"][name]}) if state else None
                    targets[name] = MaskTarget(sparsity, groups[name].first.pattern, layouts[name])
        return targets

    def _removal(
        self, weights: Leaves, layouts: dict[str, Layout], quotas: list[Quota], state: State
    ) -> Removal:
        own = {name: group for quota in quotas for name, group in quota.groups.items()}
        groups = {name: whole for name, group in own.items() if (whole := as_coupled(group))}
        most = {}
        if groups and self.scores["score"].is_magnitude and not is_traced():
            most = {n: lost for quota in quotas for n, lost in self.rule.most_lost(quota).items()}

        def masks(eliminations: Mapping[str, Elimination]) -> Leaves:
            ordered = {
                name: one.starting_with(own[name].pool(weights, "max", absolute=True) == 0)
                for name, one in eliminations.items()
            }
            ranking = self._ranking("score", state, weights, {})
            found = self.rule.masks(weights, layouts, ranking, eliminations=ordered)
            decided = own if self.rule.coupled else eliminations  # such groups share leaves
            return {n: found[n] for name in decided for n in own[name].members}

        most = {name: most[name] for name in groups.keys() & most.keys()}
        return Removal(groups, self.rule.coupled is not None, most, masks)

    def oneshot(self, params: Leaves, state: State, solved: Leaves) -> State:
        weights, layouts = self._selected(params, state)
        if self.scores["score"].needs_gradients:
            raise ValueError(
                f"the score of {format_names(weights)} needs gradients, which sf.oneshot does not take. "
                "Run n steps with sf.sgd(0.0) and sf.prune(..., start=n), or prune by magnitude."
            )
        state = {**state, "tick": counter(self.timeline.end)}
        own = {}
        if any(name not in solved for name in weights):
            own = self.rule.masks(weights, layouts, self._ranking("score", state, weights, {}))
        state["mask"] = {name: solved[name] if name in solved else own[name] for name in weights}
        if self.behind in ("last", "trained"):
            state["hidden"] = {
                n: upcast(apply_mask(w, ~state["mask"][n])) for n, w in weights.items()
            }
        return state

    def finalize(self, leaves: dict[str, Any], state: State, partial: bool) -> dict[str, Any]:
        if not partial and not torch.equal(state["goal"], self._fingerprint()):
            raise ValueError(
                f"the masks of {format_names(state['mask'])} were chosen for another sparsity, "
                "pattern or budget. Train on with this chain, or finalize with the one that made them."
            )
        if not partial and state["tick"] < self.timeline.end:
            done, end = int(state["step"]), self.timeline.end
            count = f"{done} of {end} updates are done"
            lack = count if done < end else "no update has chosen a mask"
            raise ValueError(
                f"pruning of {format_names(state['mask'])} has not finished: {lack}. Train on, call "
                "sf.oneshot, or pass partial=True to ship it as it is."
            )
        return {}

    def metrics(self, state: State) -> dict[str, Number]:
        # Masks are shaped like their leaves, so they can stand in for them.
        stand_ins = {n: torch.zeros(()).expand(mask.shape) for n, mask in state["mask"].items()}
        named = {name: stand_ins[name] for name in self.rule.coupled_within(stand_ins) or stand_ins}
        parts = partition(self.rule.sparsity, named)
        sizes = [sum(leaf.numel() for leaf in leaves.values()) for leaves, _ in parts]
        levels = [self.timeline.level(state["tick"], Sparsity.of(target)) for _, target in parts]
        pruned = sum(size * level for size, level in zip(sizes, levels, strict=True))
        return {
            "step": state["step"],
            "target_sparsity": pruned / sum(sizes),
            "sparsity": pruned_share(state["mask"]),
            "churn": state["churn"],
        }

    def _only_counts(self, state: State) -> bool:
        """Whether the next update has nothing else to do. Most have not, and eagerly that is quick to see."""
        if is_traced() or self.moves_weights or self.needs_gradients:
            return False
        due = int(state["step"]) + 1 >= self.timeline.next_tick(int(state["tick"]))
        fingerprint = array("f", map(float, self.fingerprint))  # float32, as in the state
        return not due and state["goal"].tolist() == fingerprint.tolist()

    def _selected(self, params: Leaves, state: State | None) -> tuple[Leaves, dict[str, Layout]]:
        layouts = select_weights(self.where, params, None if state is None else state["mask"])
        if self.rule.coupled and state is not None and "groups" not in state:
            # Earlier releases found fewer groups. A state of theirs goes on with those that it has.
            groups = self.rule.coupled_within(state["mask"]).values()
            layouts = {name: layouts[name] for group in groups for name in group.members} or layouts
        # Ties between leaves go by the order at `init`, whatever order the parameters now have.
        order = layouts if state is None or set(state["mask"]) != set(layouts) else state["mask"]
        return {name: params[name] for name in order}, layouts

    def _fingerprint(self) -> Tensor:
        return torch.stack([as_float64(part).detach() for part in self.fingerprint]).float()

    def _key(self, role: str) -> str:
        """Where the state of the score in this role is kept."""
        return self.scores[role].name if role == "score" else f"{role}_{self.scores[role].name}"

    def _stateful(self) -> dict[str, Score]:
        return {self._key(role): s for role, s in self.scores.items() if s.update is not None}

    def _gradients(self, grads: Leaves, weights: Leaves) -> Leaves:
        if not self.needs_gradients:
            return {}
        if frozen := [name for name in weights if name not in grads]:
            raise ValueError(
                f"{format_names(frozen)} are frozen, but their score needs gradients. "
                "Make them trainable (under sf.lora, with also_train=), or prune them by magnitude."
            )
        return {name: upcast(grads[name].detach()) for name in weights}

    def _scored(
        self, state: State, weights: Leaves, grads: Leaves, layouts: dict[str, Layout]
    ) -> State:
        """The scores' own states, one step on."""
        after: State = {}
        for key, score in self._stateful().items():
            assert score.update is not None
            after[key] = {}
            pools = "pool" in score.update_extras
            tilings = self.rule.tilings(weights, layouts) if pools else {}
            for name, weight in weights.items():
                extras: dict[str, Any] = {"name": name} if "name" in score.update_extras else {}
                if pools:
                    extras["pool"] = functools.partial(_unit_means, tilings[name])
                old = state[key][name]
                after[key][name] = score.update(old, upcast(weight), grads[name], **extras)
        return after

    def _ranking(self, role: str, state: State, weights: Leaves, grads: Leaves) -> Ranking:
        score = self.scores[role]

        def of(name: str) -> Tensor:
            extras: dict[str, Any] = {"name": name} if "name" in score.value_extras else {}
            if "grad" in score.value_extras:
                extras["grad"] = grads[name]
            if "state" in score.value_extras:
                extras["state"] = state[self._key(role)][name]
            if "noise" in score.value_extras:
                extras["noise"] = random.uniform(
                    weights[name], state["seed"], state["tick"], role, name
                )
            values = score.value(weights[name], **extras)
            if values.shape != weights[name].shape:
                raise ValueError(
                    f"the score of {name!r} has shape {tuple(values.shape)}: give it the leaf's"
                )
            return values

        return Ranking(of, score.absolute)

    def _refreshed(
        self,
        before: State,
        state: State,
        weights: Leaves,
        grads: Leaves,
        layouts: dict[str, Layout],
        earlier: Leaves,
    ) -> State:
        """New masks, their churn and any correction. `earlier` has the masks of earlier links."""
        if torch.compiler.is_compiling():
            # Worked out again inside the branch, so that on other steps they are updated in place.
            state = {**state, **self._scored(before, weights, grads, layouts)}
        weights = {n: apply_mask(w, earlier[n]) if n in earlier else w for n, w in weights.items()}
        level = functools.partial(self.timeline.level, state["tick"])
        turnover = None
        if "regrow" in self.scores:
            progress = self.timeline.progress(state["tick"])
            share = self.turnover * (1 + (math.pi * progress).cos()) / 2
            settled = (before["tick"] == NEVER) | (state["tick"] >= self.timeline.end)
            growth = self._ranking("regrow", state, weights, grads)
            ranking = Ranking(functools.partial(_outside, earlier, growth), growth.absolute)
            turnover = Turnover(torch.where(settled, 0.0, share), ranking)
        ranking = self._ranking("score", state, weights, grads)
        level_of = None if self.timeline.is_one_jump else level
        masks = self.rule.masks(weights, layouts, ranking, level_of, turnover)
        fresh: State = {"mask": masks, "churn": changed_share(before["mask"], masks)}
        if correct := self.scores["score"].correct:
            kept = state.get(self._key("score"), {})
            fresh["change"] = {
                n: upcast(correct(w, masks[n], kept.get(n))) for n, w in weights.items()
            }
        return fresh


def _outside(earlier: Leaves, ranking: Ranking, name: str) -> Tensor:
    """Nothing regrows where an earlier pruner holds a zero."""
    if name not in earlier:
        return ranking.of(name)
    return torch.where(earlier[name], ranking.of(name), 0.0 if ranking.absolute else -1e30)


def _unit_means(tiling: patterns.Tiling, values: Tensor) -> Tensor:
    if not tiling.within:
        return values
    return shard_like(tiling.spread(tiling.pool(gather_full(values), "mean")), values)
