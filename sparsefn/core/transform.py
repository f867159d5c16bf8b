"""The one protocol: a `Transform` is a chain of links, run over any pytree."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor

from sparsefn.core import trees
from sparsefn.core.branching import anywhere, either_tree
from sparsefn.core.guards import is_traced, no_checkpointing
from sparsefn.core.link import Link, Probe
from sparsefn.core.masks import held, joined, masked
from sparsefn.core.selectors import Selector, select
from sparsefn.core.tap import Hook, Tap
from sparsefn.core.trees import Leaves, State, Tree, listing, mismatch

T = TypeVar("T")
Seen = dict[str, Leaves]

_CHANGING = ("gradient", "optimizer", "weights", "prune")
_WRONG_ORDERS = {
    **{(stage, "gate"): "would let it act on steps that are not applied" for stage in _CHANGING},
    ("quantize", "gate"): "would let it count steps that are not applied",
    ("penalty", "gate"): "would let it count steps that are not applied",
    ("optimizer", "optimizer"): "would turn the first one's steps around",
    ("weights", "gradient"): "would rescale the change that it asks for",
    ("weights", "optimizer"): "would take the change that it asks for as a gradient",
    ("prune", "gradient"): "would rescale the updates that hold pruned weights at zero",
    ("prune", "optimizer"): "would move pruned weights away from zero",
    ("quantize", "prune"): "would leave scales fitted to weights that are then removed",
    **{
        ("average", stage): "would leave it averaging other weights"
        for stage in (*_CHANGING, "gate")
    },
}
_RIGHT_ORDER = (
    "The right order is gates such as accumulate, gradient transforms such as clipping, "
    "one optimizer, prune, then quantize, with freeze or assign after the optimizer and average last."
)


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Transform:
    """An optimizer, a pruner, a quantizer or a chain of them: pure functions and no state.

    `Transform(init, update, **fields)` makes a new link. `sparsefn.core.link.Link` lists the fields.

    >>> sign = sf.Transform(
    ...     init=lambda params: {},
    ...     update=lambda updates, state, params: ({n: u.sign() for n, u in updates.items()}, state),
    ... )
    >>> tx = sf.chain(sign, sf.sgd(0.5))
    >>> params = {"w": torch.zeros(2)}
    >>> tx.update({"w": torch.tensor([3.0, -0.1])}, tx.init(params), params)[0]
    {'w': tensor([-0.5000,  0.5000])}
    """

    _links: dict[str, Link]

    def __init__(
        self, init: Callable[..., State], update: Callable[..., tuple[Leaves, State]], **fields: Any
    ) -> None:
        link = Link(init, update, **fields)
        object.__setattr__(self, "_links", {link.name: link})

    def __repr__(self) -> str:
        return f"Transform({', '.join(self._links)})"

    @property
    def links(self) -> Mapping[str, Link]:
        """The links in order, by their keys in the state."""
        return MappingProxyType(self._links)

    def init(
        self,
        params: Tree,
        seed: int | Tensor = 0,
        step: int | Tensor = 0,
        *,
        trainable: Selector | None = None,
    ) -> State:
        """The first state, as if `step` updates were done. Only `trainable` leaves get moments."""
        leaves = {name: leaf.detach() for name, leaf in trees.tensors(params).items()}
        if not leaves:
            raise ValueError("the parameters hold no tensors. For a module, pass sf.params(model).")
        state = init_links(self, leaves, seed, step, trainable_leaves(leaves, trainable))
        _refuse_second_quantizer(self, leaves, state)
        return dict(trees.unshared(state, leaves))

    def update(
        self, updates: Tree, state: State, params: Tree, seen: Seen | None = None
    ) -> tuple[Tree, State]:
        """Turn gradients into updates for `sf.apply_updates`. A gradient of None freezes its leaf."""
        leaves = trees.tensors(params)
        check_state(self, leaves, state)
        stepped, after = advance(self, _by_leaf(updates, leaves, "gradients"), state, leaves, seen)
        stepped, after = trees.unshared((stepped, after), state, leaves)
        return trees.map_named(lambda name, _: stepped.get(name), params), after

    def view(self, params: Tree, state: State) -> Tree:
        """The weights that the forward pass uses, with straight-through gradients."""
        return trees.replace(params, trees.unshared(_viewed(self, params, state), params))

    def wrap(
        self, fn: Callable[..., Any], state: State, has_aux: bool = False
    ) -> Callable[..., tuple[Tensor, tuple[Any, Seen]]]:
        """`fn(params, *args)` run on the view, returning `(objective, (out, seen))`."""

        def wrapped(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[Tensor, tuple[Any, Seen]]:
            view = _viewed(self, params, state)
            with contextlib.nullcontext() if is_traced() else no_checkpointing():
                out, seen = forward(self, fn, params, view, state, args, kwargs)
            return objective(self, loss_of(out, has_aux), view, state), (out, seen)

        return wrapped

    def apply(self, fn: Callable[..., T], state: State) -> Callable[..., T]:
        """`fn(params, *args)` run on the view, for evaluation."""

        def applied(params: Tree, /, *args: Any, **kwargs: Any) -> T:
            # Kernels are chosen by strides, and shipped weights are contiguous.
            view = {n: leaf.contiguous() for n, leaf in _viewed(self, params, state).items()}
            return forward(self, fn, params, view, state, args, kwargs)[0]

        return applied

    def merge(self, first: Seen, second: Seen) -> Seen:
        """Join what two micro-batches or ranks observed."""
        merged = {key: dict(observed) for key, observed in first.items()}
        for key, observed in second.items():
            for name, observation in observed.items():
                _record(merged.setdefault(key, {}), name, observation, self._links[key].merge)
        return dict(trees.unshared(merged, first, second))


def chain(*transforms: Transform) -> Transform:
    """Run transforms one after another: gradient transforms, an optimizer, pruners, quantizers."""
    links: dict[str, Link] = {}
    kinds: dict[str, int] = {}
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise TypeError(f"chain takes transforms such as sf.adamw(1e-3), not {transform!r}")
        for link in transform._links.values():
            for key, earlier in links.items():
                if harm := _WRONG_ORDERS.get((earlier.stage, link.stage)):
                    raise ValueError(f"{link.name} after {key} {harm}. {_RIGHT_ORDER}")
            key = link.name
            while key in links:
                kinds[link.name] = kinds.get(link.name, 0) + 1
                key = f"{link.name}_{kinds[link.name]}"
            links[key] = link
    chained = object.__new__(Transform)
    object.__setattr__(chained, "_links", links)
    return chained


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """`params + updates`, leaf by leaf, in the parameters' own dtypes."""
    leaves = trees.tensors(params)
    moved = add_updates(leaves, _by_leaf(updates, leaves, "updates"))
    return trees.replace(
        params, {name: moved[name] if name in moved else p.clone() for name, p in leaves.items()}
    )


# What follows works on flat leaves and makes no copies. The methods above and `make_step` share it.


def add_updates(params: Leaves, updates: Leaves) -> Leaves:
    return {name: (params[name] + u).to(params[name].dtype) for name, u in updates.items()}


def trainable_leaves(
    params: Leaves, trainable: Selector | None, earlier: Collection[str] | None = None
) -> Leaves:
    names = params if trainable is None else select(trainable, params, earlier=earlier)
    return {name: params[name] for name in names if trees.is_trainable(params[name])}


def init_links(
    tx: Transform, params: Leaves, seed: int | Tensor, step: int | Tensor, trainable: Leaves
) -> State:
    extras = {"seed": seed, "step": step, "trainable": trainable}
    return {key: link.call("init", params, **extras) for key, link in tx._links.items()}


def check_state(tx: Transform, params: Leaves, state: State) -> None:
    if problem := state_problem(tx, params, state):
        raise ValueError(
            f"the state is from another model or chain: it {problem}. "
            "Make it with tx.init(params), from this chain and these parameters."
        )


def state_problem(tx: Transform, params: Leaves, state: State) -> str | None:
    if not isinstance(state, dict) or set(state) != set(tx._links):
        found = listing(state) if isinstance(state, dict) else f"a {type(state).__name__}"
        return f"holds {found}, and this chain's links are {listing(tx._links)}"
    for key, link in tx._links.items():
        if link.check is not None and (problem := link.check(params, state[key])):
            return f"{problem}, in {key!r}"
    return None


def advance(
    tx: Transform, grads: Leaves, state: State, params: Leaves, seen: Seen | None
) -> tuple[Leaves, State]:
    """Every link's update in turn."""
    state = dict(state)
    for key, link in tx._links.items():
        if seen is None and link.needs_forward:
            raise ValueError(
                f"{key} acts in the forward pass, so its gradients must come through tx.wrap:\n"
                "    grads, (loss, seen) = grad(tx.wrap(loss_fn, state), has_aux=True)"
                "(params, *batch)\n"
                "    updates, state = tx.update(grads, state, params, seen=seen)"
            )
        if link.observe is not None:
            state[key] = link.observe(state[key], (seen or {}).get(key, {}))
    return run_links(tx._links, grads, state, params, seen or {}, grads, {})


def run_links(
    links: Mapping[str, Link],
    updates: Leaves,
    state: State,
    params: Leaves,
    seen: Seen,
    grads: Leaves,
    masks: Leaves,
) -> tuple[Leaves, State]:
    after: State = {}
    for key, link in links.items():
        extras = {"seen": seen.get(key, {}), "grads": grads, "masks": masks}
        before = updates
        updates, after[key] = link.call("update", updates, state[key], params, **extras)
        _require_leaves(updates, params, f"{key}'s update")
        if link.gate is not None:
            rest = {k: later for k, later in links.items() if k not in after}
            passed = link.gate(after[key])
            updates, later = _gated(
                passed, rest, updates, {k: state[k] for k in rest}, params, seen
            )
            return updates, {**after, **later}
        own = {} if link.masks is None else link.masks(after[key])
        masks = joined(masks, own)
        moved = {n: m for n, m in masks.items() if n in own or updates.get(n) is not before.get(n)}
        updates = held(updates, params, moved)
    return updates, after


def _gated(
    passed: Tensor,
    links: Mapping[str, Link],
    grads: Leaves,
    state: State,
    params: Leaves,
    seen: Seen,
) -> tuple[Leaves, State]:
    zeros = {name: torch.zeros_like(grad) for name, grad in grads.items()}
    if not torch.compiler.is_compiling() and not anywhere(passed):
        return zeros, state
    grads = either_tree(passed, grads, zeros)  # what is thrown away must not raise on NaN
    updates, after = run_links(links, grads, state, params, seen, grads, {})
    nothing = {name: torch.zeros_like(update) for name, update in updates.items()}
    return either_tree(passed, updates, nothing), either_tree(passed, after, state)


def objective(tx: Transform, loss: Tensor, view: Leaves, state: State) -> Tensor:
    """What is differentiated: the loss plus every penalty, times any loss scale."""
    loss = sum(penalties(tx, view, state), loss)
    for key, link in tx._links.items():
        if link.loss_scale is not None:
            loss = loss * link.loss_scale(state[key])
    return loss


def penalties(tx: Transform, view: Leaves, state: State) -> list[Tensor]:
    return [
        link.penalty(view, state[key])
        for key, link in tx._links.items()
        if link.penalty is not None
    ]


def masks_of(tx: Transform, state: State) -> Leaves:
    found = [link.masks(state[key]) for key, link in tx._links.items() if link.masks]
    return functools.reduce(joined, found, {})


def view_of(tx: Transform, params: Leaves, state: State) -> Leaves:
    """The view of parameters whose pruned weights are already zero."""
    for key, link in tx._links.items():
        if link.view:
            viewed = link.view(params, state[key])
            _require_leaves(viewed, params, f"{key}'s view")
            params = {**params, **viewed}
    return params


def forward(
    tx: Transform,
    fn: Callable[..., T],
    params: Tree,
    view: Leaves,
    state: State,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[T, Seen]:
    """Run `fn` on `view`, in the structure of `params`, with every link's probes in force."""
    seen: Seen = {}
    hooks: dict[str, Hook] = {}
    for key, link in tx._links.items():
        if link.probes:
            seen[key] = {}
            for name, probe in link.probes(view, state[key]).items():
                hooks[name] = recording(probe, seen[key], name, link.merge, hooks.get(name))
    return Tap(view, hooks).run(fn, trees.replace(params, view), *args, **kwargs), seen


def recording(
    probe: Probe, seen: Leaves, name: str, merge: Callable[..., Tensor], first: Hook | None = None
) -> Hook:
    """A hook that runs `first`, then `probe`, and adds what that observes to `seen[name]`."""

    def hook(values: Tensor) -> Tensor:
        values, observation = probe(first(values) if first else values)
        if observation is not None:
            _record(seen, name, observation, merge)
        return values

    return hook


def loss_of(out: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(out, tuple) and len(out) == 2):
        raise ValueError("with has_aux=True the loss function must return a pair, (loss, aux)")
    loss = out[0] if has_aux else out
    if not isinstance(loss, Tensor) or loss.ndim:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(
            f"the loss must be a scalar tensor, not {found}. Reduce it with .mean(), "
            "or pass has_aux=True if the function returns (loss, aux)."
        )
    return loss


def _require_leaves(found: Leaves, params: Leaves, source: str) -> None:
    if unknown := [name for name in found if name not in params]:
        raise ValueError(
            f"{source} returned {listing(unknown)}. Return a flat dict by the leaves' names."
        )


def _record(seen: Leaves, name: str, observation: Tensor, merge: Callable[..., Tensor]) -> None:
    seen[name] = merge(seen[name], observation) if name in seen else observation


def _viewed(tx: Transform, params: Tree, state: State) -> Leaves:
    leaves = trees.tensors(params)
    check_state(tx, leaves, state)
    pruned = {name: masked(leaves[name], mask) for name, mask in masks_of(tx, state).items()}
    return view_of(tx, {**leaves, **pruned}, state)


def _by_leaf(tree: Tree, params: Leaves, what: str) -> Leaves:
    """The tensors of a tree that must match `params`, where None stands for a frozen leaf."""
    given = {
        n: leaf for n, leaf in trees.named(tree).items() if isinstance(leaf, Tensor) or n in params
    }
    expected = {n: leaf for n, leaf in params.items() if n in given or trees.is_trainable(leaf)}
    if problem := mismatch(given, expected):
        raise ValueError(
            f"the tree of {what} does not fit the parameters: it {problem}. "
            "Give it their structure, with None for a frozen leaf."
        )
    return {
        n: given[n] for n, p in expected.items() if given[n] is not None and trees.is_trainable(p)
    }


def _refuse_second_quantizer(tx: Transform, params: Leaves, state: State) -> None:
    quantizers = [(k, link.view) for k, link in tx._links.items() if link.stage == "quantize"]
    if len(quantizers) > 1:
        with torch.no_grad():
            uses = Counter(n for key, view in quantizers if view for n in view(params, state[key]))
        if twice := [name for name, count in uses.items() if count > 1]:
            raise ValueError(
                f"{listing(twice)} would be quantized twice. Give each quantize its own leaves, "
                "or give one of them a mapping from selector to format."
            )
