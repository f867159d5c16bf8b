"""Running a model many times with one weight changed, without repeating the work before it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsefn.models.layer_call import PRODUCTS, decode_call
from sparsefn.models.tap import Hook, tensors_in
from sparsefn.torch_compat.dispatch import copy_on_write

T = TypeVar("T")
# Each gives one new tensor, and changes nothing that a later operation reads.
_REPLAYED = {
    *PRODUCTS,
    *"""batch_norm layer_norm group_norm rms_norm relu gelu silu softmax add mul max_pool2d avg_pool2d
    scaled_dot_product_attention embedding""".split(),
}


class Replay(TorchFunctionMode):
    """`run` once with nothing changed, and then once for each change. It holds one run's activations."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[Tensor] = []
        self.changed: Tensor | None = None
        self.at, self.diverged = 0, False

    def run(self, fn: Callable[[], T], changed: Tensor | None = None) -> T:
        self.changed, self.at, self.diverged = changed, 0, False
        with torch.no_grad():
            if changed is None:  # a model may fill a cache on its first call
                with torch.random.fork_rng([]):
                    fn()
            with torch.random.fork_rng([]), self:  # each run draws the same dropout
                return fn()

    def diverging(self, hook: Hook) -> Hook:
        """For a hook that the first run lacked: from there on, nothing is as it was."""

        def run(*args: Any) -> Tensor:
            self.diverged = True
            return hook(*args)

        return run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.changed is not None and not self.diverged:
            self.diverged = any(x is self.changed for x in tensors_in([*args, *kwargs.values()]))
        if (
            getattr(func, "__name__", "") not in _REPLAYED
            or kwargs.get("inplace")
            or kwargs.get("dropout_p")
        ):
            return func(*args, **kwargs)
        if self.changed is not None and not self.diverged:
            self.at += 1
            return copy_on_write(self.kept[self.at - 1])
        layer = decode_call(func, args, kwargs)
        out = func(*args, **kwargs) if layer is None else layer.run_fast()
        if self.changed is None:
            self.kept.append(out.clone())
        return out
