"""The view of a sharded model. FSDP gathers weights itself, so they are rounded where they lie."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import nn

from sparsefn.base.sharding import local_shard
from sparsefn.base.trees import Leaves, State
from sparsefn.core.link import Links
from sparsefn.core.phases import compute_view


class RoundedInPlace:
    """From a forward pass until `restore`, the shards hold the view, and this holds the weights."""

    def __init__(self, links: Links, state: State, params: Leaves) -> None:
        self.links, self.state, self.params = links, state, params
        self.weights: Leaves = {}
        self.awaits_backward, self.depth = False, 0

    @torch.no_grad()
    def round(self) -> None:
        if self.weights:
            return
        for name, viewed in compute_view(self.links, self.params, self.state).items():
            if viewed is not self.params[name]:
                shard = local_shard(self.params[name]).data
                self.weights[name] = shard.clone()
                shard.copy_(local_shard(viewed))

    @torch.no_grad()
    def restore(self) -> None:
        for name, weight in self.weights.items():
            local_shard(self.params[name]).data.copy_(weight)
        self.weights, self.awaits_backward = {}, False

    def before_forward(self, *_: Any) -> None:
        self.round()
        self.depth += 1
        self.awaits_backward |= torch.is_grad_enabled()

    def after_forward(self, *_: Any) -> None:
        self.depth -= 1
        if not self.depth and not self.awaits_backward:
            self.restore()

    def install(self, model: nn.Module, undo: contextlib.ExitStack) -> None:
        """Round before FSDP gathers, whichever of its modules is called."""
        undo.callback(reshard, model)
        undo.callback(self.restore)
        for module in model.modules():
            if module is model or hasattr(module, "unshard"):
                for hook in (
                    module.register_forward_pre_hook(self.before_forward, prepend=True),
                    module.register_forward_hook(self.after_forward, always_call=True),
                    module.register_state_dict_pre_hook(lambda *_: self.restore()),
                    module.register_load_state_dict_pre_hook(lambda *_: self.restore()),
                ):
                    undo.enter_context(hook)


def reshard(model: nn.Module) -> None:
    """FSDP leaves some weights gathered after a forward pass."""
    for module in model.modules():
        getattr(module, "reshard", bool)()
