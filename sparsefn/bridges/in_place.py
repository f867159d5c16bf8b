"""The view of a sharded model. FSDP gathers weights itself, so they are rounded where they lie."""

from __future__ import annotations

from typing import Any

import torch

from sparsefn.core.link import Links
from sparsefn.core.running import view_of
from sparsefn.core.sharding import local
from sparsefn.core.trees import Leaves, State


class RoundedInPlace:
    """From a forward pass until `restore`, the shards hold the view, and this holds the weights."""

    def __init__(self, links: Links, state: State, params: Leaves) -> None:
        self.links, self.state, self.params = links, state, params
        self.weights: Leaves = {}
        self.awaits_backward = False

    @torch.no_grad()
    def round(self) -> None:
        if self.weights:
            return
        for name, viewed in view_of(self.links, self.params, self.state).items():
            if viewed is not self.params[name]:
                shard = local(self.params[name]).data
                self.weights[name] = shard.clone()
                shard.copy_(local(viewed))

    @torch.no_grad()
    def restore(self) -> None:
        for name, weight in self.weights.items():
            local(self.params[name]).data.copy_(weight)
        self.weights, self.awaits_backward = {}, False

    def before_forward(self, *_: Any) -> None:
        self.round()
        self.awaits_backward |= torch.is_grad_enabled()

    def after_forward(self, *_: Any) -> None:
        if not self.awaits_backward:
            self.restore()
