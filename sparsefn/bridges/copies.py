"""What a deep copy of an attached model computes.

A copy keeps the chain's state of its moment, as a teacher or a snapshot should. Once its weights are written
to, as a running average's are, it follows the run instead. It then computes what `sf.finalize` would ship
from its weights and the handle's state.
"""

from __future__ import annotations

import copy
import weakref
from typing import Any

import torch
from torch import nn

from sparsefn.base.trees import State
from sparsefn.bridges.forward import ViewedForward
from sparsefn.bridges.writes import WriteDetector
from sparsefn.core.link import Links
from sparsefn.models.attached import AFTER_COPY
from sparsefn.models.state import OwnHook

_copies: weakref.WeakSet[ModelCopy] = weakref.WeakSet()


class ModelCopy:
    """One deep copy of an attached model.

    Attributes:
        forward: the copy's own.
        source: the attached model, which a copy does not keep alive.
        links: those of the run.
        state: that of the run, whose entries are replaced at each step.
    """

    def __init__(self, forward: ViewedForward, origin: ViewedForward | ModelCopy) -> None:
        self.forward = forward
        self.links: Links = origin.links
        self.state: State = origin.state
        self.source: weakref.ref[nn.Module] = (
            origin.source if isinstance(origin, ModelCopy) else weakref.ref(origin.model)
        )
        self.follows = self.just_loaded = False
        self._writes = WriteDetector(forward.params())
        forward.before_pass = self.follow_if_written
        _copies.add(self)

    def follow_if_written(self) -> None:
        if self in _copies and not self.follows and self._writes.found(self.forward.params()):
            self.follows, self.just_loaded = True, False
            self.follow()

    def follow(self) -> None:
        self.forward.links, self.forward.state = self.links, self.state
        self.forward.set_masking(True)

    def take_snapshot(self) -> None:
        """Weights that have been loaded go with the run's state of that moment."""
        if self in _copies:
            self.follows, self.just_loaded = False, True
            self._writes = WriteDetector(self.forward.params())
            self.forward.links, self.forward.state = self.links, dict(self.state)
            self.forward.mask_if_needed()


class CopyHook:
    """A hook that does nothing on the attached model. On a deep copy, it calls a method of `ModelCopy`."""

    def __init__(self, owner: ViewedForward | ModelCopy, method: str) -> None:
        self.owner, self.method = owner, method

    def __call__(self, *_: Any) -> None:
        if isinstance(self.owner, ModelCopy) and not torch.compiler.is_compiling():
            getattr(self.owner, self.method)()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        owner = self.owner
        if AFTER_COPY in memo or (isinstance(owner, ModelCopy) and owner not in _copies):
            return copy.deepcopy(OwnHook(self))
        if isinstance(owner, ModelCopy):
            owner.follow_if_written()
        forward = copy.deepcopy(owner.forward if isinstance(owner, ModelCopy) else owner, memo)
        known = (one for one in _copies if one.forward is forward)  # made by the model's other hook
        return CopyHook(next(known, None) or ModelCopy(forward, owner), self.method)

    def __reduce__(self) -> Any:
        return OwnHook(self).__reduce__()


def _copies_of(model: nn.Module) -> list[ModelCopy]:
    return [one for one in _copies if one.source() is model] if _copies else []


def after_update(model: nn.Module) -> None:
    for one in _copies_of(model):
        one.just_loaded = False
        if not one.forward.installed:  # it cannot wrap its own `forward` once that has been called
            one.follow_if_written()


def after_new_state(run: ViewedForward) -> None:
    """Tells the copies of a model that it has been attached again, or that its run has been loaded."""
    for one in _copies_of(run.model):
        one.links, one.state = run.links, run.state
        one.follow_if_written()
        if one.follows:
            one.follow()
        elif one.just_loaded:
            one.take_snapshot()


def release_copy(model: nn.Module) -> None:
    """If `model` is a copy of an attached model, makes it an ordinary one."""
    for one in [one for one in _copies if one.forward.model is model]:
        _copies.discard(one)
        one.forward.remove()
