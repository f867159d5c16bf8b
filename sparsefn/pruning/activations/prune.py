"""Pruning activations by their running mean magnitude, which `sf.prune` ranks as it does weights."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sparsefn.base.schedules import Number, as_float64
from sparsefn.base.selectors import Selector, setting_values
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import require_within
from sparsefn.core.link import Link, Probe
from sparsefn.core.traits import Traits
from sparsefn.core.transform import Transform
from sparsefn.formats.activation import Activation, within_sample
from sparsefn.formats.compressed import Compressed
from sparsefn.models.site_selection import At, Survey, require_seen, select_sites, shapes_of
from sparsefn.models.sites import split_site, with_activations
from sparsefn.pruning import ramps
from sparsefn.pruning.prune import prune

_CUBIC = ramps.cubic()
# The importance of a unit that has only been zero. Zero itself is for one that was never seen.
_FLOOR = 1e-30
_CAP = 10


class _WeightPruner(NamedTuple):
    """The link of `sf.prune` for one sparsity, and the `goal` that it expects in its state."""

    link: Link
    goal: Tensor


def prune_activations(
    where: Selector,
    sparsity: Number | Mapping[Selector, Number | None],
    *,
    at: At = "inputs",
    unit: Literal["feature", "position"] = "feature",
    start: int = 0,
    end: int | None = None,
    every: int | None = None,
    ramp: ramps.Ramp = _CUBIC,
    decay: float = 0.99,
) -> Transform:
    """Sets the least active units of each selected activation to zero, and keeps them there.

    A unit's importance is a moving average of its magnitude:
    `importance = decay * importance + (1 - decay) * mean(|x|)`. Masks follow the schedule of
    `sf.prune`. An activation that has shown only zeros when masks are chosen cannot be ranked, and
    stays whole. In `sf.oneshot`, no sample counts for more than ten typical ones of its batch.
    The masks' shapes come from `tx.init(params, model=model, example=batch)`.

    Args:
        where: the layers whose activations are pruned, usually `sf.weights(model)`.
        sparsity: the share of units to remove, or a mapping from selector to a share or to None,
            which leaves a layer alone.
        at: which activations, as in `sf.quantize_activations`.
        unit: a "feature" is a channel of a convolution or an entry of the last axis. A "position"
            is any entry of one sample, so all samples must then have the example's shape.
        start: the number of updates before pruning begins. With no `end` it all happens then.
        end: the number of updates after which the target holds.
        every: the number of updates between new masks, as in `sf.prune`.
        ramp: how the sparsity rises from `start` to `end`, one of `sf.ramps`.
        decay: the decay of the moving average, at each update in which the layer ran.

    Returns:
        A `Transform`, to chain before any quantizer.

    >>> model, tx = torch.nn.Linear(4, 1), sf.prune_activations("weight", 0.5)
    >>> x = torch.tensor([[3.0, 0.1, -2.0, 0.2]])
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model), model=model, batches=[x]))
    >>> small["weight"].activations["input"].mask
    tensor([ True, False,  True, False])
    """
    shares = tuple(share for share in setting_values(sparsity) if share is not None)
    require_within("decay", decay, 0, 1 - 1e-9)
    if unit not in ("feature", "position"):
        raise ValueError(f"unit must be 'feature' or 'position', not {unit!r}")

    pruners = []
    for share in shares:
        link = prune(_every_leaf, share, start=start, end=end, every=every, ramp=ramp).links[
            "prune"
        ]
        example = {"unit": torch.zeros(1, device="cpu")}
        pruners.append(_WeightPruner(link, link.call("init", example, seed=0, step=0)["goal"]))
    # Each site's setting is the index of its pruner.
    indices: Any = 0
    if isinstance(sparsity, Mapping):
        pruned = [selector for selector, share in sparsity.items() if share is not None]
        indices = dict.fromkeys(sparsity) | {selector: i for i, selector in enumerate(pruned)}
    chosen = select_sites(where, at, indices)

    def goal() -> Tensor:
        return torch.stack([as_float64(share).detach() for share in shares]).float()

    def state_for(pruner: _WeightPruner, shared: State, masks: Leaves) -> State:
        """A pruner's own state. Its goal is off if the masks were chosen for other sparsities."""
        stale = len(shared["goal"]) != len(shares) or (shared["goal"] != goal()).any()
        return {**shared, "goal": pruner.goal + stale, "mask": masks}

    def run_pruners(
        params: Leaves,
        importance: Leaves,
        shared: State | None,
        hook: Callable[[Link, Leaves, State], State],
    ) -> State:
        """Runs `hook` of each pruner on its sites' importance, and joins the states into one."""
        index_of = chosen.settings(params, importance)
        masks: Leaves = {}
        after: State = {}
        for index, pruner in enumerate(pruners):
            if leaves := {site: importance[site] for site in importance if index_of[site] == index}:
                own = shared and state_for(pruner, shared, {s: shared["mask"][s] for s in leaves})
                after = hook(pruner.link, leaves, own or {})
                masks |= after["mask"]
        return {**after, "goal": goal(), "mask": {site: masks[site] for site in importance}}

    def init(params: Leaves, step: int, survey: Survey) -> State:
        sites, shapes = chosen.find(params, survey), shapes_of(survey())
        unseen = [site for site in sites if site not in shapes]
        require_seen(unseen, params, "Pass an example that reaches them")
        importance = {}
        for site, axes in chosen.token_axes(params, sites).items():
            axis = within_sample(axes, len(shapes[site]))[0]
            features = (shapes[site][axis], *[1] * (-1 - axis))
            shape = shapes[site][1:] if unit == "position" else features
            weight = params[split_site(site, params)[0]]
            importance[site] = weight.new_zeros(shape, dtype=torch.float32)

        def first(link: Link, leaves: Leaves, _: State) -> Any:
            return link.call("init", leaves, seed=0, step=step)

        return {
            "importance": importance,
            "pending": {site: torch.stack([blank, blank]) for site, blank in importance.items()},
            "pruner": run_pruners(params, importance, None, first),
        }

    def probes(params: Leaves, state: State) -> dict[str, Probe]:
        masks = state["pruner"]["mask"]
        return {site: functools.partial(_probe, site, mask) for site, mask in masks.items()}

    def observe(state: State, seen: Leaves) -> State:
        pending = {s: sums + seen[s] if s in seen else sums for s, sums in state["pending"].items()}
        return {**state, "pending": pending}

    def update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
        importance = {}
        for site, sums in state["pending"].items():
            old = state["importance"][site]
            importance[site] = torch.where(sums[1] > 0, old.lerp(_mean(sums), 1 - decay), old)
        return updates, {
            "importance": importance,
            "pending": {site: torch.zeros_like(sums) for site, sums in state["pending"].items()},
            "pruner": run_pruners(params, importance, state["pruner"], _update_masks),
        }

    def oneshot(params: Leaves, state: State, observe: Callable[..., Leaves]) -> State:
        robust = {s: functools.partial(_robust_probe, p) for s, p in probes(params, state).items()}
        seen = observe(robust, torch.add)
        unseen = [site for site in state["pending"] if site not in seen or not seen[site][1].any()]
        require_seen(unseen, params, "Calibrate on batches that reach them")
        importance = {site: _mean(seen[site]) for site in state["pending"]}
        pruner = run_pruners(params, importance, state["pruner"], _final_masks)
        return {**state, "importance": importance, "pruner": pruner}

    def finalize(leaves: dict[str, Compressed], state: State, partial: bool) -> dict[str, Any]:
        masks = state["pruner"]["mask"]
        if finished := pruners[0].link.finalize:  # they all have one schedule
            finished({}, state_for(pruners[0], state["pruner"], masks), partial)
        if not partial:
            unseen = [site for site, mean in state["importance"].items() if not mean.any()]
            require_seen(unseen, leaves, "Pass partial=True to ship them as they are")
        return with_activations(leaves, {s: Activation(mask.clone()) for s, mask in masks.items()})

    return Transform(
        init,
        update,
        name="prune_activations",
        stage="sparsify",
        traits=Traits(passes_updates=True),
        check=chosen.check("importance", "pending", "pruner"),
        claims=lambda state: dict.fromkeys(state["importance"], "given pruned activations"),
        probes=probes,
        observe=observe,
        oneshot=oneshot,
        finalize=finalize,
    )


def _every_leaf(name: str, leaf: Tensor) -> bool:
    return True


def _update_masks(link: Link, importance: Leaves, state: State) -> State:
    _, state = link.call("update", {}, state, importance, grads={}, masks={})
    return _spare_unranked(state, importance)


def _final_masks(link: Link, importance: Leaves, state: State) -> State:
    return _spare_unranked(link.call("oneshot", importance, state, solved={}, masks={}), importance)


def _spare_unranked(state: State, importance: Leaves) -> State:
    """Keeps every unit of an activation that has shown nothing to rank them by."""
    masks = {s: mask | (importance[s].amax() < 2 * _FLOOR) for s, mask in state["mask"].items()}
    return {**state, "mask": masks}


def _probe(site: str, mask: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The masked activation, and each unit's sum of magnitudes and their number."""
    sizes = values.shape[-mask.ndim :]
    fits = (n in (1, size) for n, size in zip(mask.shape, sizes, strict=True))
    if len(sizes) < mask.ndim or not all(fits):
        raise ValueError(
            f"the activation at {site!r} has shape {tuple(values.shape)}, which its mask of "
            f"{tuple(mask.shape)} does not fit. Keep the example's shape, or prune by 'feature'."
        )
    # A unit with nothing finite sums to less than zero, and is not counted.
    marker = -torch.finfo(values.dtype).tiny
    total = values.detach().abs().nan_to_num(marker, marker).float().sum_to_size(mask.shape)
    count = (total >= 0).float() * (values.numel() // mask.numel())
    return Activation(mask)(values), torch.stack([total.clamp(min=0), count])


def _robust_probe(probe: Probe, values: Tensor) -> tuple[Tensor, Tensor | None]:
    """`probe`, where no sample of the batch counts for more than `_CAP` typical ones."""
    if values.ndim < 2 or values.numel() == 0:
        return probe(values)
    totals = values.abs().nan_to_num(0.0, 0.0).flatten(1).sum(1, dtype=torch.float32)
    limit = _CAP * totals.where(totals > 0, torch.nan).nanmedian()
    shares = torch.where(totals > limit, limit / totals, 1.0).view(-1, *[1] * (values.ndim - 1))
    return probe(values)[0], probe((values * shares).to(values.dtype))[1]


def _mean(sums: Tensor) -> Tensor:
    return (sums[0] / sums[1].clamp(min=1)).clamp(min=_FLOOR)
