"""A module's own `forward`, run on a chain's view and under its probes.

The outermost call opens a scope. So a submodule that is called alone gets one too, as does a layer that
gradient checkpointing runs again.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.sharding import is_sharded, require_unsharded
from sparsefn.base.trees import Leaves, State
from sparsefn.bridges.fsdp import RoundedInPlace
from sparsefn.core import learned_tensors
from sparsefn.core.link import Links
from sparsefn.core.phases import Seen, add_observation, compute_view, probe_hooks
from sparsefn.models.sites import split_site
from sparsefn.models.tap import Hook, Tap
from sparsefn.quantization.weights import WeightQuantizer


class Scopes:
    """Installed on a model until `remove`. A copy of the model takes a copy, with the state of the time.

    Attributes:
        learned: the tensors that links learn, as an optimizer holds them.
        seen: what the probes have observed since the last update.
        view, penalised: the last view, and what penalties have observed since the loss was last taken.
    """

    def __init__(self, links: Links, state: State, model: nn.Module, learned: Leaves) -> None:
        self.links, self.state, self.model, self.learned = links, state, model, learned
        self.seen: Seen = {}
        self.view: Leaves = {}
        self.penalised: Seen = {}
        self._open = self._trained = False
        self._acts = any(link.view or link.probes for link in links.values())
        self._straight = all(
            isinstance(link.spec, WeightQuantizer) and link.learn is None
            for link in links.values()
            if link.view
        )
        names = {leaf: name for name, leaf in model.named_parameters()}
        self._slots: list[tuple[dict[str, Any], str, str]] = [
            (module._parameters, key, names[leaf])
            for module in model.modules()
            for key, leaf in module._parameters.items()
            if leaf is not None
        ]
        self._tap: Tap | None = None
        params = self.params()
        # FSDP puts other tensors in the slots while a layer runs.
        self.shards = params if any(map(is_sharded, params.values())) else None
        self.in_place = RoundedInPlace(links, state, self.shards or {})
        if self.shards and not self._straight:
            require_unsharded(params, "a view that does more than round")
        for module in model.modules() if self._acts else ():
            if next(module.parameters(), None) is not None:
                vars(module)["forward"] = _Scoped(self, module)

    def __deepcopy__(self, memo: dict[int, Any]) -> Scopes:
        twin = memo[id(self)] = copy.copy(self)
        twin.reset()
        for key in ("state", "model", "learned", "_slots"):
            setattr(twin, key, copy.deepcopy(getattr(self, key), memo))
        return twin

    def reset(self) -> None:
        self.seen, self.view, self.penalised, self._trained = {}, {}, {}, False

    def remove(self) -> None:
        for module in self.model.modules():
            scoped = vars(module).get("forward")
            if isinstance(scoped, _Scoped) and scoped.scopes is self:
                del vars(module)["forward"]
                vars(module).update({"forward": scoped.own} if scoped.own else {})

    def params(self) -> Leaves:
        return getattr(self, "shards", None) or {
            name: slots[key] for slots, key, name in self._slots
        }

    @contextlib.contextmanager
    def opened(self, module: nn.Module) -> Iterator[None]:
        if self._open or not self._acts:
            yield
            return
        params, state = (
            self.params(),
            learned_tensors.with_learned(self.links, self.state, self.learned),
        )
        again = torch._C._current_graph_task_id() != -1 and bool(
            self.view
        )  # inside a backward pass
        trains = torch.is_grad_enabled() and not again
        # Kept from checkpointing, which must find the same tensors saved in both of its runs.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            view = params if self.shards else self.view if again else self._viewed(params, state)
            hooks, seen = probe_hooks(self.links, params, view, state)
        tap = Tap(view, self._guarded(hooks, view) if trains else hooks)
        self._open, self._tap, swapped = True, tap, [] if self.shards else self._slots
        try:
            if self.shards:
                self.in_place.before_forward()
                self.follow()
            for slots, key, name in swapped:
                slots[key] = view[name]
            with tap if hooks else contextlib.nullcontext():
                yield
        finally:
            self._open, self._tap = False, None
            if self.shards:
                self.in_place.after_forward()
            for slots, key, name in swapped:
                slots[key] = params[name]
        if module is self.model:
            tap.require_reached()
        # A pass in eval mode counts only if no pass of this step trains.
        if trains and (module.training or not self._trained):
            if module.training and not self._trained:
                self.seen, self.penalised, self._trained = {}, {}, True
            self.view = view
            self._note(seen)

    def follow(self) -> None:
        """Tell the tap of the weights that FSDP has just gathered."""
        if self._tap is not None:
            self._tap.names.update(
                {
                    slots[key]: name
                    for slots, key, name in self._slots
                    if name in self._tap.owners or self._tap.follows
                }
            )

    def _viewed(self, params: Leaves, state: State) -> Leaves:
        if not self._straight:
            return compute_view(self.links, params, state)
        view = dict(params)
        for key, link in self.links.items():
            if isinstance(link.spec, WeightQuantizer):
                rounded = link.spec.rounded(params, state[key])
                view |= {name: _straight(params[name], x) for name, x in rounded.items()}
        return view

    def _guarded(self, hooks: dict[str, Hook], view: Leaves) -> dict[str, Hook]:
        if not any(link.probes and link.penalty for link in self.links.values()):
            return hooks

        def guarded(site: str, hook: Hook) -> Hook:
            def run(*args: Any) -> Tensor:
                if not torch.is_grad_enabled():
                    raise ValueError(
                        f"{split_site(site, view)[0]!r} runs with no gradients, so a penalty on its "
                        "activations would do nothing. Checkpoint with use_reentrant=False."
                    )
                return hook(*args)

            return run

        return {site: guarded(site, hook) for site, hook in hooks.items()}

    def _note(self, seen: Seen) -> None:
        for key, observed in seen.items():
            link = self.links[key]
            kept = self.penalised if link.penalty else self.seen
            for site, value in observed.items():
                add_observation(
                    kept.setdefault(key, {}),
                    site,
                    value if link.penalty else value.detach(),
                    link.merge,
                )


class _Scoped:
    """Stands in for one module's `forward`."""

    def __init__(self, scopes: Scopes, module: nn.Module) -> None:
        self.scopes, self.module, self.own = scopes, module, vars(module).get("forward")

    @property
    def __signature__(self) -> inspect.Signature:  # transformers reads it
        return inspect.signature(self._forward)

    @property
    def _forward(self) -> Any:
        return self.own or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.scopes._open:
            if self.scopes.shards and hasattr(self.module, "unshard"):
                self.scopes.follow()
            return self._forward(*args, **kwargs)
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self)(*args, **kwargs)
        with self.scopes.opened(self.module):
            return self._forward(*args, **kwargs)

    def __reduce__(self) -> Any:
        raise TypeError(
            "an attached model cannot be pickled. Save its state_dict and the handle's."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> _Scoped:
        twin = memo[id(self)] = object.__new__(_Scoped)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class _Straight(torch.autograd.Function):
    """The rounded values, whose gradient goes to the weight. It makes no pass over either."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rounded: Tensor) -> Tensor:
        return rounded.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


_straight: Any = _Straight.apply
