"""Which links may follow which, and which may share a leaf."""

from __future__ import annotations

from sparsefn.base.trees import State
from sparsefn.core.link import Link, Links, Stage

_CHANGING = ("gradient", "optimizer", "weights", "prune")
_WRONG_ORDERS = {
    **{(stage, "gate"): "would let it act on steps that are not applied" for stage in _CHANGING},
    **{
        (stage, "gate"): "would let it count steps that are not applied"
        for stage in ("sparsify", "fold", "quantize", "penalty")
    },
    ("quantize", "adapt"): "would move the weights off their grid",
    ("quantize", "fold"): "would move the weights off their grid",
    ("quantize", "sparsify"): "would leave scales fitted to activations that are then removed",
    ("adapt", "average"): "would average only the frozen weights, and not the adapters",
    ("fold", "adapt"): "would add to weights that are already rescaled",
    ("optimizer", "optimizer"): "would turn the first one's steps around",
    ("weights", "gradient"): "would rescale the change that it asks for",
    ("weights", "optimizer"): "would take the change that it asks for as a gradient",
    ("prune", "gradient"): "would rescale the updates that hold pruned weights at zero",
    ("prune", "optimizer"): "would move pruned weights away from zero",
    ("prune", "weights"): "would overrule the weights that the pruner brings back",
    **{
        ("skip", stage): "would ship layers that are skipped"
        for stage in ("adapt", "fold", "quantize")
    },
    ("quantize", "prune"): "would leave scales fitted to weights that are then removed",
    **{
        ("average", stage): "would leave it averaging other weights"
        for stage in (*_CHANGING, "gate")
    },
}
_RIGHT_ORDER = (
    "The right order is gates such as accumulate, gradient transforms such as clipping, "
    "one optimizer, prune, then quantize, with freeze or assign just after the optimizer and average "
    "last. Before quantize come lora, fold_batch_norm and activation sparsity, in that order, "
    "and after it skip_layers."
)


def require_order(earlier: Links, link: Link) -> None:
    for key, before in earlier.items():
        if harm := _WRONG_ORDERS.get((before.stage, link.stage)):
            raise ValueError(f"{link.name} after {key} {harm}. {_RIGHT_ORDER}")


def stage_of_wrapper(wrapper: str, links: list[Link]) -> Stage:
    """The place in a chain of a link that holds these."""
    stages = {link.stage for link in links}
    if last := [link.name for link in links if link.stage == "average"]:
        raise ValueError(
            f"{wrapper} cannot hold {last[0]}, which acts on the whole step. Put it in the outer chain."
        )
    if {"gradient", "weights"} <= stages and "optimizer" not in stages:
        raise ValueError(
            f"{wrapper} holds links from before and after the optimizer. Use one for each."
        )
    order: tuple[Stage, ...] = ("optimizer", "weights", "gradient", "any")
    others = [link.stage for link in links if link.stage != "penalty"]
    return next((stage for stage in (*order, *others) if stage in stages), "penalty")


def require_separate_claims(links: Links, state: State) -> None:
    owners: dict[tuple[str, str], str] = {}
    for key, link in links.items():
        for claim in (link.claims(state[key]) if link.claims else {}).items():
            first = owners.setdefault(claim, key)
            if first != key and link.stage != "weights":  # among edits, the later one simply wins
                raise ValueError(
                    f"{claim[0]!r} would be {claim[1]} twice, by {first} and by {key}. "
                    "Give each of them its own leaves."
                )
