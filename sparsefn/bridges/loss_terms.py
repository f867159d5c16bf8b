"""The terms that links add to an ordinary loop's loss: distillation, and penalties on activations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.schedules import Number
from sparsefn.bridges.forward import ViewedForward
from sparsefn.core.phases import Seen, add_seen, objective
from sparsefn.torch_compat.autograd import graph_nodes


class _Pass(NamedTuple):
    """What one forward pass observed, and its output's own loss with the terms."""

    seen: Seen
    training: bool
    loss: Tensor | None


class LossTerms:
    """Keeps each forward pass's observations until a loss takes them.

    Attributes:
        needed: the links that must have the loss.
        watched: where links' contexts put what they observe.
        taken: whether a loss of this step has had the terms.
        in_output: whether to add them to an output's own `loss`.
    """

    def __init__(self, forward: ViewedForward) -> None:
        self.forward, self.links = forward, forward.links
        self.needed = [
            key
            for key, link in self.links.items()
            if link.loss or link.loss_scale or (link.penalty and link.probes)
        ]
        self.watched: Seen = {}
        self.taken, self.in_output = False, True
        self._passes: list[_Pass] = []

    def reset(self) -> None:
        self._drained()
        self._passes, self.taken = [], False

    def after_forward(self, module: nn.Module, args: Any, kwargs: Any, out: Any) -> None:
        if not torch.is_grad_enabled():
            return
        seen, loss = self._drained(), None
        if self.in_output and isinstance(out, Mapping) and "loss" in out:
            out["loss"] = loss = self._added(out["loss"], seen, _share(kwargs))  # type: ignore[index]
            if loss.requires_grad:
                loss.register_hook(lambda _: self._take())
        # A pass in eval mode counts only if none trains, and then only the last.
        trained = [earlier for earlier in self._passes if earlier.training]
        if module.training or not trained:
            self._passes = [*trained, _Pass(seen, module.training, loss)]

    def added_to(self, loss: Tensor, share: Number) -> Tensor:
        passes = self._passes
        if not torch.is_grad_enabled() or _comes_from(loss, [own.loss for own in passes]):
            return loss
        seen = self._drained()
        for own in passes:
            add_seen(self.links, seen, own.seen)
        self._take()
        return self._added(loss, seen, share)

    def _take(self) -> None:
        self._passes, self.taken = [], True

    def _added(self, loss: Tensor, seen: Seen, share: Number) -> Tensor:
        forward = self.forward
        return objective(
            self.links, loss, forward.view or forward.params(), forward.state, seen, share
        )

    def _drained(self) -> Seen:
        seen = {**self.forward.penalised, **{key: dict(own) for key, own in self.watched.items()}}
        self.forward.penalised = {}
        for observed in self.watched.values():
            observed.clear()
        return seen


def _share(kwargs: Mapping[str, Any]) -> Number:
    """Given this count, a model of transformers has divided its loss over an update's micro-batches."""
    items, labels = kwargs.get("num_items_in_batch"), kwargs.get("labels")
    return 1.0 if items is None or labels is None else ((labels != -100).sum() / items).clamp(max=1)


def _comes_from(loss: Tensor, sources: list[Tensor | None]) -> bool:
    wanted = {source.grad_fn for source in sources if source is not None} - {None}
    return bool(wanted) and any(node in wanted for node in graph_nodes(loss))
