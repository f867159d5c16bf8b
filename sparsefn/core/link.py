"""One link of a chain: pure functions over leaves by name and the link's own state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from sparsefn.core.trees import Leaves, State

Stage = Literal[
    "gate",
    "gradient",
    "optimizer",
    "weights",
    "prune",
    "sparsify",
    "adapt",
    "fold",
    "quantize",
    "skip",
    "average",
    "penalty",
    "any",
]
Probe = Callable[..., tuple[Tensor, Tensor | None]]
"""Takes an activation. Returns the one to use in its place, and what it observed."""

QUANTIZED, SET = "quantized", "given new values"

_EXTRAS = {
    "init": ("seed", "step", "trainable", "survey", "viewed"),
    "update": ("seen", "grads", "masks", "viewed"),
    "view": ("masks",),
    "probes": ("raw",),
    "penalty": ("seen",),
    "oneshot": ("masks", "observe", "compare", "solved"),
}


@dataclass(frozen=True)
class Link:
    """The fields of `sf.Transform(init, update, ...)`. Only the first two are needed.

    Parameters, gradients and updates arrive as flat dicts by leaf name, whatever pytree the user
    has, and `state` is this link's own. A function is given those of its extras that it names.

    Attributes:
        init: `(params) -> state`. Extras: `seed`; `step`, the updates already done; `trainable`,
            the leaves that will have gradients; `survey()`, the model's operations on an example;
            `viewed()`, the parameters as earlier links show them to the forward pass.
        update: `(updates, state, params) -> (updates, state)`. Frozen leaves have no update.
            Extras: `grads`, raw and dense; `seen`, what this link's probes observed; `masks`, those
            of earlier links; `viewed()`, as in `init`, after this update.
        name: the link's key in the state.
        stage: its place in a chain, so that `chain` can refuse a wrong order.
        check: `(params, state) -> str | None`, why the state does not fit, in words that follow "it".
        masks: `(state) -> masks`. The chain keeps the weights at zero where they are False.
        view: `(params, state) -> leaves` that the forward pass uses in place of some parameters.
            Extra: `masks`, those of the whole chain.
        probes: `(view, state) -> probes`, by site. Extra: `raw`, the parameters before any view.
        merge: joins two observations of one probe.
        oneshot: `(params, state) -> state` at its final form. Extras: `masks`; `observe`, which
            takes probes and returns what they saw over the calibration batches; `compare`, which
            takes sets of probes and returns how much each changes the output; `solved`, the masks
            or grids that a solver has chosen for it, by leaf.
        spec: the settings of a pruner or a quantizer, for solvers to read.
        finalize: `(leaves, state, partial) -> leaves` to ship in place of some. It is given each
            parameter as a `Compressed`, with the work of earlier links done.
        observe: `(state, seen) -> state`, run before `update`, and also when a gate is shut.
        penalty: `(view, state) -> scalar` to add to the loss. Extra: `seen`.
        learn: `(state, updates) -> state`. The link keeps tensors in `state["learned"]`, which the
            chain's optimizer trains beside the parameters. This applies their updates.
        frozen: `(params, state) -> names` of the parameters that must not be trained.
        context: `(state, seen) -> context manager` to run the forward pass in, for a link that must
            reach the module itself. It may add to `seen`.
        loss: `(loss, state, seen, share) -> loss` in its place. `share` weighs any term that it adds.
        loss_scale: `(state) -> scalar` to multiply the objective by.
        gate: `(state) -> bool tensor`, read after `update`. If False, later links stand still and
            nothing is applied. They take this link's updates as the raw gradients.
        metrics: `(state) -> numbers` by name, for `sf.metrics`.
        claims: `(state) -> {leaf: what is done to it}`, where a second link must not do the same.
    """

    init: Callable[..., State]
    update: Callable[..., tuple[Leaves, State]]
    name: str = "custom"
    stage: Stage = "any"
    check: Callable[[Leaves, State], str | None] | None = None
    masks: Callable[[State], Leaves] | None = None
    view: Callable[..., Leaves] | None = None
    probes: Callable[..., dict[str, Probe]] | None = None
    merge: Callable[[Tensor, Tensor], Tensor] = torch.add
    oneshot: Callable[..., State] | None = None
    finalize: Callable[[dict[str, Any], State, bool], dict[str, Any]] | None = None
    observe: Callable[[State, Leaves], State] | None = None
    penalty: Callable[..., Tensor] | None = None
    learn: Callable[..., State] | None = None
    frozen: Callable[[Leaves, State], Collection[str]] | None = None
    context: Callable[[State, Leaves], AbstractContextManager[Any]] | None = None
    loss: Callable[..., Tensor] | None = None
    loss_scale: Callable[[State], Tensor] | None = None
    gate: Callable[[State], Tensor] | None = None
    metrics: Callable[[State], dict[str, Any]] | None = None
    claims: Callable[[State], dict[str, str]] | None = None
    spec: object = None
    _asks_for: dict[str, tuple[str, ...]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.stage not in get_args(Stage):
            raise ValueError(
                f"stage must be one of {', '.join(get_args(Stage))}, not {self.stage!r}"
            )
        asks_for = {
            role: named_extras(getattr(self, role), extras)
            for role, extras in _EXTRAS.items()
            if getattr(self, role) is not None
        }
        object.__setattr__(self, "_asks_for", asks_for)

    @property
    def needs_forward(self) -> bool:
        return any(
            hook is not None
            for hook in (self.view, self.probes, self.penalty, self.loss_scale, self.context)
        )

    @property
    def optimizes(self) -> bool:
        """Whether it is part of turning gradients into updates, and so sees learned tensors too."""
        return self.stage in ("gate", "gradient", "optimizer", "any") and self.learn is None

    def asks_for(self, role: str, extra: str) -> bool:
        return extra in self._asks_for[role]

    def call(self, role: str, *args: Any, **extras: Any) -> Any:
        """Run the function called `role` with the extras that it asks for."""
        return getattr(self, role)(*args, **{key: extras[key] for key in self._asks_for[role]})


Links = Mapping[str, Link]
"""A chain: its links in order, by their keys in the state."""


def named_extras(fn: Callable[..., Any], extras: tuple[str, ...]) -> tuple[str, ...]:
    """Those of `extras` that `fn` takes as keywords."""
    parameters = inspect.signature(fn).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return extras
    return tuple(extra for extra in extras if extra in parameters)


def counter(step: int | Tensor) -> Tensor:
    """A count of applied updates. It lives on the CPU, where reading it stalls no device."""
    return torch.zeros((), dtype=torch.int64, device="cpu") + step


def start_count(params: Leaves, step: int | Tensor) -> State:
    """The `init` of a link whose only state is the count."""
    return {"step": counter(step)}


def count_step(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
    """The `update` of a link that only counts."""
    return updates, {**state, "step": state["step"] + 1}


def add_learned(state: State, updates: Leaves) -> State:
    """The `learn` of a link that takes each update as it comes."""
    return {
        **state,
        "learned": {name: old + updates[name] for name, old in state["learned"].items()},
    }
