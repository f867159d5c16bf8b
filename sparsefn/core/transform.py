"""The one protocol: a `Transform` is a chain of links, run over any pytree."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base import trees
from sparsefn.base.donated import require_not_donated
from sparsefn.base.frozen import frozen_names, marked_like
from sparsefn.base.masks import apply_mask
from sparsefn.base.selectors import Selector
from sparsefn.base.trees import Leaves, State, Tree
from sparsefn.base.validation import describe_mismatch
from sparsefn.core import learned_tensors
from sparsefn.core.link import Link, Links, Probe, Stage, Target
from sparsefn.core.order import require_order, require_separate_claims
from sparsefn.core.phases import (
    Seen,
    add_seen,
    add_updates,
    chain_masks,
    check_state,
    compute_updates,
    forward,
    init_links,
    masked_view,
    objective,
    scalar_loss,
)
from sparsefn.core.state import FROZEN, trainable_leaves
from sparsefn.core.traits import Traits
from sparsefn.models.graph import trace_operations
from sparsefn.torch_compat.autograd import no_checkpointing, require_no_recomputation
from sparsefn.torch_compat.tracing import is_traced

T = TypeVar("T")
_NO_TRAITS = Traits()


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class Transform:
    """An optimizer, a pruner, a quantizer or a chain of them: pure functions and no state.

    Calling the class makes a new link. Only `init` and `update` are needed. Every hook gets
    parameters, gradients and updates as flat dicts by leaf name, whatever pytree the user has, and
    `state` is this link's own. A hook also gets those of its extras that its signature names.

    Args:
        init: `(params) -> state`. Extras: `seed`; `step`, the updates already done; `trainable`,
            the leaves that will have gradients; `survey()`, the model's operations on an example;
            `viewed()`, the parameters as earlier links show them to the forward pass.
        update: `(updates, state, params) -> (updates, state)`. Frozen leaves have no update.
            Extras: `grads`, raw and dense; `seen`, what this link's probes observed; `masks`, those
            of earlier links; `viewed()`, as in `init`, after this update.
        name: the link's key in the state.
        stage: its place in a chain, so that `sf.chain` can refuse a wrong order.
        traits: what it declares about itself, as `sf.Traits`.
        check: `(params, state)` returns a description of the mismatch, such as "lacks 'fc.weight'",
            if `state` was not initialised for `params`, and else None.
        masks: `(state)` returns bool masks by leaf. The chain keeps the weights at zero where they
            are False.
        view: `(params, state)` returns leaves that the forward pass uses in place of some
            parameters. Extra: `masks`, those of the whole chain.
        probes: `(view, state)` returns, by site, functions from an activation to `(activation,
            observation)`. Extra: `raw`, the parameters before any view.
        merge: joins two observations of one probe.
        oneshot: `(params, state)` returns the state with all the link's work done, for `sf.oneshot`.
            Extras: `masks`, those of earlier links; `solved`, by leaf, the masks or grids that a
            solver chose for its `problem`; `observe(probes, merge)`, which returns what the probes
            see over the calibration batches; `compare(sets_of_probes)`, which returns how much each
            set changes the model's output.
        problem: `(params, state)` returns, by leaf, the `sf.MaskTarget` or `sf.GridTarget` that a
            solver must meet. `state` is that of its `oneshot` hook. It is None in
            `sf.oneshot_checkpoint`, where the parameters have only their shapes.
        finalize: `(leaves, state, partial)` returns leaves to ship in place of some. It is given
            each parameter as an `sf.Compressed`, with the work of earlier links done.
        observe: `(state, seen)` returns the state with the observations taken in. It runs before
            `update`, and also when a gate is shut.
        penalty: `(view, state)` returns a scalar to add to the loss. Extra: `seen`.
        learn: `(state, updates)` applies the optimizer's updates to the tensors that the link keeps
            in `state["learned"]`, which are trained beside the parameters.
        frozen: `(params, state)` returns the names of the parameters that must not be trained.
        context: `(state, seen)` returns a context manager to run the forward pass in, for a link
            that must reach the module itself. It may add to `seen`.
        loss: `(loss, state, seen, share)` returns a loss in place of the user's. `share` weighs any
            term that it adds.
        loss_scale: `(state)` returns a scalar to multiply the objective by.
        gate: `(state)` returns a bool tensor, and is read after `update`. If it is False, later
            links stand still and nothing is applied. They take this link's updates as the raw
            gradients.
        metrics: `(state)` returns numbers by name, for `sf.metrics`.
        claims: `(state)` returns `{leaf: action}`. `tx.init` raises if two links claim the same
            action on one leaf, such as two quantizers on one weight.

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
        self,
        init: Callable[..., State],
        update: Callable[..., tuple[Leaves, State]],
        *,
        name: str = "custom",
        stage: Stage = "any",
        traits: Traits = _NO_TRAITS,
        check: Callable[[Leaves, State], str | None] | None = None,
        masks: Callable[[State], Leaves] | None = None,
        view: Callable[..., Leaves] | None = None,
        probes: Callable[..., dict[str, Probe]] | None = None,
        merge: Callable[[Tensor, Tensor], Tensor] = torch.add,
        oneshot: Callable[..., State] | None = None,
        problem: Callable[[Leaves, State | None], Mapping[str, Target]] | None = None,
        finalize: Callable[[dict[str, Any], State, bool], dict[str, Any]] | None = None,
        observe: Callable[[State, Leaves], State] | None = None,
        penalty: Callable[..., Tensor] | None = None,
        learn: Callable[..., State] | None = None,
        frozen: Callable[[Leaves, State], Collection[str]] | None = None,
        context: Callable[[State, Leaves], AbstractContextManager[Any]] | None = None,
        loss: Callable[..., Tensor] | None = None,
        loss_scale: Callable[[State], Tensor] | None = None,
        gate: Callable[[State], Tensor] | None = None,
        metrics: Callable[[State], dict[str, Any]] | None = None,
        claims: Callable[[State], dict[str, str]] | None = None,
    ) -> None:
        link = Link(**{key: value for key, value in locals().items() if key != "self"})
        object.__setattr__(self, "_links", {link.name: link})

    def __repr__(self) -> str:
        return f"Transform({', '.join(self._links)})"

    @property
    def links(self) -> Links:
        """The links in order, by their keys in the state."""
        return MappingProxyType(self._links)

    def init(
        self,
        params: Tree,
        seed: int | Tensor = 0,
        step: int | Tensor | None = None,
        *,
        trainable: Selector | None = None,
        model: nn.Module | None = None,
        example: Any = None,
        previous: State | None = None,
    ) -> State:
        """Makes the first state. Selectors and shapes are checked here.

        Args:
            params: any pytree of tensors, such as `sf.params(model)`.
            seed: for the links that draw random numbers.
            step: the updates that count as done already. By default none, or those of `previous`.
            trainable: the leaves to train. The others are frozen and get no moments. By default all
                are trained, except those that came from the frozen part of a module.
            model: for links that need the shapes of activations, or operations with no weight.
            example: one batch, on which `model` is run once.
            previous: the state of a run that this chain takes over. Links whose keys are in it go on
                from there, and the others start at `step`. This adds or drops links in mid-run.

        Returns:
            Nested dicts of tensors, by link.

        >>> params, sgd = {"w": torch.randn(4, 4)}, sf.sgd(0.1, momentum=0.9)
        >>> _, state = sgd.update(params, sgd.init(params), params)
        >>> state = sf.chain(sgd, sf.prune("w", 0.5, end=10)).init(params, previous=state)
        >>> int(state["sgd"]["step"]), int(state["prune"]["step"])
        (1, 1)
        """
        if (model is None) != (example is None):
            raise ValueError("model= and example= go together: pass the model and one batch")
        given, previous = trees.tensors(params), previous or {}
        if not given:
            raise ValueError("the parameters hold no tensors. For a module, pass sf.params(model).")
        require_not_donated(given, previous)
        leaves = {name: leaf.detach() for name, leaf in given.items()}
        trained = trainable_leaves(leaves, trainable)
        if trainable is None and previous:
            trained = {n: leaf for n, leaf in trained.items() if n not in previous.get(FROZEN, ())}
        run = None if model is None else functools.cache(lambda: trace_operations(model, example))
        step = _step_of(previous) if step is None else step
        state = init_links(self.links, leaves, seed, step, trained, run, previous)
        if previous:
            check_state(self.links, leaves, state)
        require_separate_claims(self.links, state)
        if trainable is None and not previous:
            frozen = frozen_names(given)
        else:
            frozen = [name for name in trainable_leaves(leaves, None) if name not in trained]
        if frozen:
            state[FROZEN] = {name: {} for name in frozen}
        return dict(trees.without_aliasing(state, leaves, previous))

    def update(
        self, updates: Tree, state: State, params: Tree, seen: Seen | None = None
    ) -> tuple[Tree, State]:
        """Turns gradients into updates for `sf.apply_updates`.

        Args:
            updates: the gradients, in the structure of `params`. A gradient of None freezes its leaf.
            state: from `init`, or from the last update.
            params: the parameters before this update.
            seen: what `wrap` returned. A chain that only optimizes and prunes needs none.

        Returns:
            `(updates, state)`.

        >>> tx, params = sf.sgd(0.5), {"w": torch.zeros(2)}
        >>> tx.update({"w": torch.ones(2)}, tx.init(params), params)[0]
        {'w': tensor([-0.5000, -0.5000])}
        """
        leaves = trees.tensors(params)
        check_state(self.links, leaves, state)
        seen = _required_seen(self.links, seen)
        frozen = state.get(FROZEN, {})
        grads = {n: g for n, g in _by_leaf(updates, leaves, "gradients").items() if n not in frozen}
        grads |= learned_tensors.gradients_in(seen, learned_tensors.learned(self.links, state))
        # As in the other drivers, a link that moves weights finds those that it has masked at zero.
        moving = {key: k for key, k in self._links.items() if not k.traits.passes_updates}
        zeroed = {n: apply_mask(leaves[n], m) for n, m in chain_masks(moving, state).items()}
        stepped, after = compute_updates(self.links, grads, state, leaves | zeroed, seen)
        stepped |= {n: stepped[n] + (x - leaves[n]) for n, x in zeroed.items() if n in stepped}
        stepped, after = trees.without_aliasing((stepped, after), state, leaves)
        return trees.map_named(lambda name, _: stepped.get(name), params), after

    def view(self, params: Tree, state: State) -> Tree:
        """Computes the weights that the forward pass uses: masked, adapted and rounded.

        Args:
            params: the parameters.
            state: this chain's state for them.

        Returns:
            A tree like `params`, through which gradients pass straight.

        >>> tx, params = sf.quantize("w", sf.formats.integer(2)), {"w": torch.tensor([[1.0, 0.8]])}
        >>> tx.view(params, tx.init(params))
        {'w': tensor([[1., 1.]])}
        """
        check_state(self.links, trees.tensors(params), state)
        return trees.replace(params, trees.without_aliasing(_viewed(self, params, state), params))

    def wrap(
        self, fn: Callable[..., Any], state: State, has_aux: bool = False
    ) -> Callable[..., tuple[Tensor, tuple[Any, Seen]]]:
        """Makes a loss function run on the view, with the chain's work on activations in force.

        Args:
            fn: `(params, *args) -> loss`.
            state: this chain's state.
            has_aux: `fn` returns `(loss, aux)`.

        Returns:
            A function of `(params, *args)` for `torch.func.grad(..., has_aux=True)`. It returns
            `(objective, (out, seen))`: the loss plus any penalties, times any loss scale; what `fn`
            returned; and the observations for `update`.

        >>> tx, params = sf.group_lasso("w", 0.5), {"w": torch.tensor([[3.0, 4.0]])}
        >>> objective, (loss, seen) = tx.wrap(lambda p: p["w"].sum(), tx.init(params))(params)
        >>> float(loss), bool(objective > loss)
        (7.0, True)
        """

        def wrapped(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[Tensor, tuple[Any, Seen]]:
            def run(state: State) -> tuple[Tensor, tuple[Any, Seen]]:
                view = _viewed(self, params, state)
                with contextlib.nullcontext() if is_traced() else no_checkpointing():
                    out, seen = forward(self.links, fn, params, view, state, args, kwargs)
                loss = scalar_loss(out, has_aux)
                if not is_traced():
                    require_no_recomputation(loss)
                return objective(self.links, loss, view, state, seen), (out, seen)

            check_state(self.links, trees.tensors(params), state)
            return learned_tensors.differentiated(self.links, run, state)

        return wrapped

    def apply(self, fn: Callable[..., T], state: State) -> Callable[..., T]:
        """Makes a function run the forward pass that `wrap` trains, for evaluation.

        Args:
            fn: `(params, *args) -> anything`.
            state: this chain's state.

        Returns:
            A function with the arguments and the result of `fn`.

        >>> tx, params = sf.quantize("w", sf.formats.integer(2)), {"w": torch.tensor([[1.0, 0.8]])}
        >>> tx.apply(lambda p: p["w"].sum(), tx.init(params))(params)
        tensor(2.)
        """

        def applied(params: Tree, /, *args: Any, **kwargs: Any) -> T:
            check_state(self.links, trees.tensors(params), state)
            # Kernels are chosen by strides, and shipped weights are contiguous.
            view = {n: leaf.contiguous() for n, leaf in _viewed(self, params, state).items()}
            acting = {k: link for k, link in self._links.items() if not link.traits.training_only}
            return forward(acting, fn, params, view, state, args, kwargs)[0]

        return applied

    def merge(self, first: Seen, second: Seen) -> Seen:
        """Joins what two micro-batches or ranks observed.

        Args:
            first: the `seen` that `wrap` returned for one.
            second: that of the other.

        Returns:
            One `seen` for `update`, in which ranges cover both.

        >>> sf.sgd(0.1).merge({}, {})
        {}
        """
        merged = {key: dict(observed) for key, observed in first.items()}
        add_seen(self._links, merged, second)
        return dict(trees.without_aliasing(merged, first, second))


def chain(*transforms: Transform) -> Transform:
    """Runs transforms one after another, as `optax.chain` does.

    Args:
        *transforms: in the order gates, gradient transforms, an optimizer, edits, pruners, quantizers.
            An order that would give a wrong result is refused. Nested chains are flattened.

    Returns:
        One transform, whose state has a key for each link.

    >>> sf.chain(sf.adamw(1e-3), sf.prune("fc1.*", 0.5), sf.prune("fc2.*", 0.9))
    Transform(adamw, prune, prune_1)
    """
    links: dict[str, Link] = {}
    kinds: dict[str, int] = {}
    for transform in transforms:
        if not isinstance(transform, Transform):
            raise TypeError(f"chain takes transforms such as sf.adamw(1e-3), not {transform!r}")
        for link in transform._links.values():
            require_order(links, link)
            key = link.name
            while key in links:
                kinds[link.name] = kinds.get(link.name, 0) + 1
                key = f"{link.name}_{kinds[link.name]}"
            links[key] = link
    return from_links(links)


def from_links(links: Links) -> Transform:
    """A chain of these links under these keys, whose order is known to be right."""
    chained = object.__new__(Transform)
    object.__setattr__(chained, "_links", dict(links))
    return chained


def apply_updates(params: Tree, updates: Tree) -> Tree:
    """Adds updates to parameters, leaf by leaf, in the parameters' own dtypes.

    Args:
        params: any pytree of tensors.
        updates: what `tx.update` returned. None leaves a leaf as it is.

    Returns:
        New parameters, in the structure of `params`.

    >>> sf.apply_updates({"w": torch.ones(2)}, {"w": torch.tensor([0.5, -1.0])})
    {'w': tensor([1.5000, 0.0000])}
    """
    leaves = trees.tensors(params)
    require_not_donated(leaves)
    moved = add_updates(leaves, _by_leaf(updates, leaves, "updates"))
    moved = {name: moved[name] if name in moved else p.clone() for name, p in leaves.items()}
    return trees.replace(params, marked_like(moved, leaves))


def _step_of(state: State) -> int | Tensor:
    """The updates that a run has applied, as the first link that counts them has it."""
    steps = [
        leaf
        for name, leaf in trees.tensors(state).items()
        if name.endswith(".step") and not trees.is_trainable(leaf)
    ]
    return steps[0] if steps else 0


def _required_seen(links: Links, seen: Seen | None) -> Seen:
    for key, link in links.items():
        if seen is None and link.needs_forward:
            raise ValueError(
                f"{key} acts in the forward pass, so its gradients must come through tx.wrap:\n"
                "    grads, (loss, seen) = grad(tx.wrap(loss_fn, state), has_aux=True)"
                "(params, *batch)\n"
                "    updates, state = tx.update(grads, state, params, seen=seen)"
            )
    return seen or {}


def _viewed(tx: Transform, params: Tree, state: State) -> Leaves:
    return masked_view(tx.links, trees.tensors(params), state)


def _by_leaf(tree: Tree, params: Leaves, what: str) -> Leaves:
    """The tensors of a tree that must match `params`, where None stands for a frozen leaf."""
    given = {
        n: leaf for n, leaf in trees.named(tree).items() if isinstance(leaf, Tensor) or n in params
    }
    expected = {n: leaf for n, leaf in params.items() if n in given or trees.is_trainable(leaf)}
    if problem := describe_mismatch(given, expected):
        raise ValueError(
            f"the tree of {what} does not fit the parameters: it {problem}. "
            "Give it their structure, with None for a frozen leaf."
        )
    return {
        n: given[n] for n, p in expected.items() if given[n] is not None and trees.is_trainable(p)
    }
