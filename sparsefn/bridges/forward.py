"""A module's own `forward`, run on a chain's view and under its probes.

The outermost call opens a scope, in which the view stands in for the parameters. So a submodule that is
called alone gets one too, as does a layer that gradient checkpointing runs again.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base.masks import has_nonzero_pruned
from sparsefn.base.sharding import is_sharded, require_unsharded
from sparsefn.base.trees import Leaves, State
from sparsefn.bridges.fsdp import RoundedInPlace
from sparsefn.core import learned_tensors
from sparsefn.core.link import Links
from sparsefn.core.phases import (
    Seen,
    add_observation,
    chain_masks,
    compute_view,
    masked_view,
    probe_hooks,
)
from sparsefn.models.attached import AFTER_COPY, running_on
from sparsefn.models.sites import split_site
from sparsefn.models.tap import Hook, Tap
from sparsefn.models.weight_norm import fill_empty_slices, norm_names
from sparsefn.torch_compat.autograd import in_backward
from sparsefn.torch_compat.modules import child_table, parameter_table


class ViewedForward:
    """Stands in for the `forward` of a model and of its layers, whenever the chain changes that pass.

    Attributes:
        learned: the tensors that links learn, as an optimizer holds them.
        seen: what the probes have observed since the last update.
        view: that of the last pass that trained.
        penalised: what penalties have observed since the loss was last taken.
        reworks: whether the view does more than round.
        shards: under FSDP, the parameters, as other tensors are in their slots while a layer runs.
        before_pass: called as each scope opens.
    """

    def __init__(self, links: Links, state: State, model: nn.Module, learned: Leaves) -> None:
        self.links, self.state, self.model, self.learned = links, state, model, learned
        self.before_pass: Callable[[], None] | None = None
        self.installed = self.is_masking = False
        self._read_slots()
        self._closed()
        self.shards: Leaves = {}
        if any(map(is_sharded, self.params().values())):
            self.shards = self.params()
        self.in_place = RoundedInPlace(links, state, self.shards)
        self.reworks = any(k.view and not k.traits.straight_through for k in links.values())
        if self.reworks:
            require_unsharded(self.shards, "a view that does more than round")
        self.set_masking(False)

    @property
    def acts(self) -> bool:
        """Whether the chain changes the forward pass of a model whose pruned weights are zero."""
        if any(link.view or link.probes for link in self.links.values()):
            return True
        # Weight norm divides by zero where a whole slice is pruned.
        return not chain_masks(self.links, self.state).keys().isdisjoint(norm_names(self.params()))

    def __deepcopy__(self, memo: dict[int, Any]) -> ViewedForward:
        twin = memo[id(self)] = copy.copy(self)
        twin._closed()
        twin.state, twin.learned, twin.before_pass = dict(self.state), {}, None
        twin.model, twin._slots = copy.deepcopy((self.model, self._slots), memo)
        twin._children = []
        memo.get(AFTER_COPY, []).append(twin.remove)
        return twin

    def params(self) -> Leaves:
        return self.shards or {name: slots[key] for slots, key, name in self._slots}

    def has_new_layers(self) -> bool:
        """Whether submodules have been added or replaced."""
        changed = (tuple(table.values()) != was for table, was in self._children)
        return not self.shards and any(changed)

    def follow_new_layers(self) -> None:
        self.remove()
        self._read_slots()
        self.set_masking(self.is_masking)

    def reset(self) -> None:
        """Forgets the passes since the last update."""
        self.seen: Seen = {}
        self.view: Leaves = {}
        self.penalised: Seen = {}
        self._trained = False

    def set_masking(self, masking: bool) -> None:
        """Whether the view applies the masks too. It need not while pruned weights are really zero."""
        self.is_masking = masking and any(link.masks for link in self.links.values())
        if not (self.acts or self.is_masking):
            self.remove()
        elif not self.installed:
            for module in self.model.modules():
                if next(module.parameters(), None) is not None:
                    vars(module)["forward"] = _ScopedForward(self, module)
            self.installed = True

    def mask_if_needed(self) -> None:
        params, masks = self.params(), chain_masks(self.links, self.state)
        self.set_masking(any(has_nonzero_pruned(params[n], m) for n, m in masks.items()))

    def remove(self) -> None:
        for module in self.model.modules() if self.installed else ():
            scoped = vars(module).get("forward")
            if isinstance(scoped, _ScopedForward) and scoped.owner is self:
                del vars(module)["forward"]
                vars(module).update({"forward": scoped.own} if scoped.own else {})
        self.installed = False

    @property
    def is_open(self) -> bool:
        """Whether the caller is inside a scope. Autograd may run a backward pass on its own thread."""
        return self._thread is not None and (self._thread == threading.get_ident() or in_backward())

    @contextlib.contextmanager
    def scope(self, module: nn.Module) -> Iterator[None]:
        """Inside, the model's parameters are the view, and the probes are in force."""
        if self.is_open or not self.installed or self._holds_given_leaves():
            yield
            return
        with self._lock:
            if self.before_pass is not None:
                self.before_pass()
            params, state = self.params(), self.state
            if self.learned:
                state = learned_tensors.with_learned(self.links, state, self.learned)
            recomputing = in_backward() and bool(self.view)
            trains = torch.is_grad_enabled() and not recomputing
            # Kept from checkpointing, which must find the same tensors saved in both of its runs.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                view = self.view if recomputing else self._view_of(params, state)
                hooks, seen = probe_hooks(self.links, params, view, state)
            tap = Tap(view, self._guarded(hooks, view) if trains else hooks)
            with self._swapped(params, view, tap), tap if hooks else contextlib.nullcontext():
                yield
            if module is self.model:
                tap.require_reached()
            if trains:
                self._note(view, seen, module.training)

    def follow_fsdp(self) -> None:
        """Tells the tap of the weights that FSDP has just gathered."""
        if (tap := self._tap) is not None:
            for slots, key, name in self._slots:
                if name in tap.owners or tap.follows:
                    tap.names[slots[key]] = name

    def _read_slots(self) -> None:
        modules = list(self.model.modules())
        names = {leaf: name for name, leaf in self.model.named_parameters()}
        self._slots: list[tuple[dict[str, Any], str, str]] = [
            (parameter_table(module), key, names[leaf])
            for module in modules
            for key, leaf in parameter_table(module).items()
            if leaf is not None
        ]
        tables = filter(None, map(child_table, modules))
        self._children = [(table, tuple(table.values())) for table in tables]

    def _holds_given_leaves(self) -> bool:
        if (given := running_on.get()) is None:
            return False
        slots, key, _ = self._slots[0]
        return any(leaf is slots[key] for leaf in given.values())

    def _closed(self) -> None:
        self._lock = threading.RLock()
        self._thread: int | None = None
        self._tap: Tap | None = None
        self.reset()

    def _view_of(self, params: Leaves, state: State) -> Leaves:
        if self.shards:
            return params  # they are rounded in place
        view_of = masked_view if self.is_masking else compute_view
        return fill_empty_slices(view_of(self.links, params, state))

    @contextlib.contextmanager
    def _swapped(self, params: Leaves, view: Leaves, tap: Tap) -> Iterator[None]:
        try:
            self._thread, self._tap = threading.get_ident(), tap
            if self.shards:
                self.in_place.before_forward()
                self.follow_fsdp()
            else:
                self._fill(view)
            yield
        finally:
            try:
                self._close(params)
            except KeyboardInterrupt:  # the module must never keep a part of the view
                self._close(params)
                raise

    def _close(self, params: Leaves) -> None:
        if not self.shards:
            self._fill(params)
        elif self._thread is not None:
            self.in_place.after_forward()
        self._thread = self._tap = None

    def _fill(self, leaves: Leaves) -> None:
        for slots, key, name in self._slots:
            slots[key] = leaves[name]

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

    def _note(self, view: Leaves, seen: Seen, training_mode: bool) -> None:
        """Keeps a pass's observations. One in eval mode counts only if none of this step is in training."""
        if self._trained and not training_mode:
            return
        if training_mode and not self._trained:
            self.reset()
            self._trained = True
        self.view = view
        for key, observed in seen.items():
            link = self.links[key]
            kept = (self.penalised if link.penalty else self.seen).setdefault(key, {})
            for site, value in observed.items():
                add_observation(kept, site, value if link.penalty else value.detach(), link.merge)


class _ScopedForward:
    """One module's `forward`, inside a scope."""

    def __init__(self, owner: ViewedForward, module: nn.Module) -> None:
        self.owner, self.module, self.own = owner, module, vars(module).get("forward")

    @property
    def __signature__(self) -> inspect.Signature:  # transformers reads it
        return inspect.signature(self._forward)

    @property
    def _forward(self) -> Any:
        return self.own or type(self.module).forward.__get__(self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self)(*args, **kwargs)
        if self.owner.is_open:
            if self.owner.shards and hasattr(self.module, "unshard"):
                self.owner.follow_fsdp()
            return self._forward(*args, **kwargs)
        with self.owner.scope(self.module):
            return self._forward(*args, **kwargs)

    def __reduce__(self) -> Any:
        if self.owner.acts:
            raise TypeError(
                "an attached model cannot be pickled. Save its state_dict and the handle's."
            )
        plain = (self.own,) if self.own else (type(self.module).forward, self.module)
        return functools.partial, plain

    def __deepcopy__(self, memo: dict[int, Any]) -> _ScopedForward:
        twin = memo[id(self)] = object.__new__(_ScopedForward)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin
