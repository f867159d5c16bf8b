"""One link of a chain: pure functions over leaves by name and the link's own state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Protocol, get_args

import torch
from torch import Tensor

from sparsefn.base.layout import Layout
from sparsefn.base.trees import Leaves, State
from sparsefn.base.validation import format_names
from sparsefn.core.traits import Traits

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

QUANTIZED, SET, ROUNDED_ACTIVATIONS = "quantized", "given new values", "given rounded activations"
"""Actions for the `claims` hook."""

_IMPLIED_TRAITS: dict[Stage, dict[str, Any]] = {
    "gate": {"on_gradients": True},
    "gradient": {"on_gradients": True},
    "optimizer": {"on_gradients": True, "may_optimize": True, "is_optimizer": True},
    "any": {"on_gradients": True, "may_optimize": True},
    "penalty": {"training_only": True},
    "prune": {"compresses": True},
    "quantize": {"compresses": True},
}

_SIGNATURES = {
    "init": (1, ("seed", "step", "trainable", "survey", "viewed")),
    "update": (3, ("seen", "grads", "masks", "viewed")),
    "view": (2, ("masks",)),
    "probes": (2, ("raw",)),
    "penalty": (2, ("seen",)),
    "oneshot": (2, ("masks", "observe", "compare", "differentiate", "solved")),
}
"""For the hooks that take extras: the number of their other arguments, and those extras."""


class Target(Protocol):
    """What a `problem` hook asks of one weight: an `sf.MaskTarget` or an `sf.GridTarget`."""

    @property
    def layout(self) -> Layout: ...


@dataclass(frozen=True)
class Link:
    """One link's hooks, as `sf.Transform` takes and describes them."""

    init: Callable[..., State]
    update: Callable[..., tuple[Leaves, State]]
    name: str = "custom"
    stage: Stage = "any"
    traits: Traits = field(default_factory=Traits)
    check: Callable[[Leaves, State], str | None] | None = None
    masks: Callable[[State], Leaves] | None = None
    view: Callable[..., Leaves] | None = None
    probes: Callable[..., dict[str, Probe]] | None = None
    merge: Callable[[Tensor, Tensor], Tensor] = torch.add
    oneshot: Callable[..., State] | None = None
    problem: Callable[[Leaves, State | None], Mapping[str, Target]] | None = None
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
    _asks_for: dict[str, tuple[str, ...]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.stage not in get_args(Stage):
            raise ValueError(
                f"stage must be one of {', '.join(get_args(Stage))}, not {self.stage!r}"
            )
        for hook, (count, extras) in _SIGNATURES.items():
            if (fn := getattr(self, hook)) is not None:
                require_arguments(f"{self.name}'s {hook}", fn, count, extras)
        asks_for = {
            hook: named_extras(getattr(self, hook), extras)
            for hook, (_, extras) in _SIGNATURES.items()
            if getattr(self, hook) is not None
        }
        object.__setattr__(self, "_asks_for", asks_for)
        implied = _IMPLIED_TRAITS.get(self.stage, {})
        object.__setattr__(self, "traits", replace(self.traits, **implied))

    @property
    def hooks(self) -> list[str]:
        """The names of the optional hooks that it has."""
        return [f.name for f in fields(self) if f.default is None and getattr(self, f.name)]

    @property
    def needs_forward(self) -> bool:
        return any(
            hook is not None
            for hook in (
                self.view,
                self.probes,
                self.penalty,
                self.loss,
                self.loss_scale,
                self.context,
            )
        )

    @property
    def sees_learned(self) -> bool:
        """Whether it is given the tensors that other links learn, as if they were parameters."""
        return self.traits.on_gradients and self.learn is None and self.frozen is None

    def asks_for(self, hook: str, extra: str) -> bool:
        return extra in self._asks_for[hook]

    def call(self, hook: str, *args: Any, **extras: Any) -> Any:
        """Runs the named hook with the extras that it asks for."""
        return getattr(self, hook)(*args, **{key: extras[key] for key in self._asks_for[hook]})


Links = Mapping[str, Link]
"""A chain: its links in order, by their keys in the state."""


def named_extras(fn: Callable[..., Any], extras: tuple[str, ...]) -> tuple[str, ...]:
    """Those of `extras` that `fn` takes as keywords."""
    parameters = _signature(fn).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return extras
    return tuple(extra for extra in extras if extra in parameters)


def require_arguments(
    what: str, fn: Callable[..., Any], count: int, extras: tuple[str, ...]
) -> None:
    """Checks that `fn` can be called with `count` arguments and the extras that it names."""
    try:
        _signature(fn).bind(*range(count), **dict.fromkeys(named_extras(fn, extras)))
    except TypeError as error:
        raise ValueError(
            f"{what} cannot be called ({error}). It is given {count} arguments by position, and by "
            f"name any of {format_names(extras, len(extras))}."
        ) from None


def _signature(fn: Callable[..., Any]) -> inspect.Signature:
    """A builtin such as `torch.abs` has none to read, and takes no extras."""
    return inspect.signature((lambda *args: None) if inspect.isbuiltin(fn) else fn)


def without_extras(hook: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    """`hook` with these extras given, so that no driver works them out for it."""

    def bound(*args: Any, **extras: Any) -> Any:
        return hook(*args, **extras, **fixed)

    signature = inspect.signature(hook)
    kept = [parameter for name, parameter in signature.parameters.items() if name not in fixed]
    bound.__signature__ = signature.replace(parameters=kept)  # type: ignore[attr-defined]
    return bound


def counter(step: int | Tensor) -> Tensor:
    """A count of applied updates. It lives on the CPU, where reading it stalls no device."""
    return torch.zeros((), dtype=torch.int64, device="cpu") + step


def start_count(params: Leaves, step: int | Tensor) -> State:
    """The `init` of a link whose only state is the count."""
    return {"step": counter(step)}


def pass_update(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
    """The `update` of a link that does nothing at a step."""
    return updates, state


def count_step(updates: Leaves, state: State, params: Leaves) -> tuple[Leaves, State]:
    """The `update` of a link that only counts."""
    return updates, {**state, "step": state["step"] + 1}


def add_learned(state: State, updates: Leaves) -> State:
    """The `learn` of a link that takes each update as it comes."""
    return {
        **state,
        "learned": {name: old + updates[name] for name, old in state["learned"].items()},
    }
