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
from torch import Tensor, nn

from sparsefn.base.trees import State
from sparsefn.bridges.forward import ViewedForward
from sparsefn.models.attached import AFTER_COPY
from sparsefn.models.state import OwnHook
from sparsefn.torch_compat.autograd import version_of

_SAMPLE = 8  # values of each leaf
_copies: weakref.WeakSet[CopyTracker] = weakref.WeakSet()


class CopyTracker:
    """A `load_state_dict` hook of the attached model. Each deep copy of that model gets its own.

    Attributes:
        forward: that of the model or copy that holds this hook.
        run: the handle's state, whose entries are replaced at each step.
    """

    def __init__(self, forward: ViewedForward, run: State) -> None:
        self.forward, self.run = forward, run
        self._snapshot: list[tuple[int, Tensor]] = []

    def __call__(self, *_: Any) -> None:
        """Weights that have just been loaded are masked as they will ship, and are not changed."""
        if self in _copies:
            self._take_snapshot(self.run)
        if self in _copies or self.forward.state is self.run:
            self.forward.mask_if_needed()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        if AFTER_COPY in memo:
            return copy.deepcopy(OwnHook(self))
        twin = CopyTracker(copy.deepcopy(self.forward, memo), self.run)
        twin.forward.before_pass = twin.follow_if_changed
        twin._take_snapshot(self.forward.state)
        _copies.add(twin)
        return twin

    def __reduce__(self) -> Any:
        return OwnHook(self).__reduce__()

    def follow_if_changed(self) -> None:
        if self.forward.state is self.run:
            return
        # A write through `.data` leaves the version as it was, so some values are compared too.
        for leaf, (version, values) in zip(self._leaves(), self._snapshot, strict=True):
            if version_of(leaf) != version or not torch.equal(now := _sample(leaf), values.to(now)):
                self.forward.state = self.run
                self.forward.set_masking(True)
                return

    def _take_snapshot(self, state: State) -> None:
        self.forward.state = dict(state)
        self._snapshot = [(version_of(leaf), _sample(leaf).clone()) for leaf in self._leaves()]

    def _leaves(self) -> list[Tensor]:
        return list(self.forward.params().values())


def update_copies(run: State) -> None:
    """Call this after each step. A copy of a model that is only pruned has no other time to look."""
    for tracker in list(_copies) if _copies else ():
        if tracker.run is run and not tracker.forward.installed:
            tracker.follow_if_changed()


def release_copy(model: nn.Module) -> None:
    """If `model` is a copy of an attached model, makes it an ordinary one."""
    for tracker in [tracker for tracker in _copies if tracker.forward.model is model]:
        _copies.discard(tracker)
        tracker.forward.state = dict(tracker.forward.state)
        tracker.forward.remove()


def _sample(leaf: Tensor) -> Tensor:
    return leaf.detach().flatten()[:: max(1, leaf.numel() // _SAMPLE)]
