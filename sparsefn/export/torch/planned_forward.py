"""A block's `forward` that records its first call, fuses the recording, and replays it afterwards.

Only `forward` is replaced, so each layer still works on its own. Inner blocks have one too, which
serves if the block around them cannot be recorded.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparsefn.base.trees import map_named, map_tensors, named
from sparsefn.export.torch.fusing import Rows, fuse
from sparsefn.export.torch.recording import Recorder, Replay, ShapeChangedError, active_recorder
from sparsefn.export.torch.snapshot import Snapshot
from sparsefn.torch_compat.modules import has_forward_hooks
from sparsefn.torch_compat.tracing import is_traced

_MOST_PLANS = 12
_PLAIN = (type(None), bool, int, float, str)
_SLOT = torch.empty(0)  # stands for each tensor in a plan's output


class Plan(NamedTuple):
    """A fused graph, the output that its results fill, and what its convolutions run as."""

    replay: Replay
    output: Any
    rows: Rows

    def __call__(self, inputs: list[Tensor]) -> Any:
        with torch.no_grad():
            results = iter(self.replay(inputs))
        return map_tensors(lambda _: next(results), self.output)


class PlannedForward:
    """Plans are made again after any edit of the block, and not used while it holds a hook.

    Attributes:
        may_be_small: convolutions stay in int8 unless the block has much work to do.
        plans: by what they hold for. None marks inputs that cannot be recorded.
        latest: the plan of the last call, if it had one.
    """

    def __init__(self, block: nn.Module, own: Callable[..., Any], may_be_small: bool) -> None:
        self.block, self.own, self.may_be_small = block, own, may_be_small
        self.snapshot: Snapshot | None = None
        self.plans: dict[Any, Plan | None] = {}
        self.packed: dict[Any, Any] = {}  # weights that the plans share
        self.latest: Plan | None = None
        self.is_possible = True

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "snapshot": None, "plans": {}, "packed": {}, "latest": None}

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.block).forward.__get__(self.block))

    @property
    def __code__(self) -> Any:  # torch.export reads it
        return type(self.block).forward.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.own(*args, **kwargs)
        if (recorder := active_recorder.get()) is not None:
            faults, out = recorder.faults, self.own(*args, **kwargs)
            self.is_possible &= recorder.faults == faults or self.block.training
            return out
        self.latest = None
        given = [*args, *kwargs.values()]
        inputs = [x for x in given if type(x) is Tensor]
        if not (self.is_possible and _can_plan(given, inputs)):
            return self.own(*args, **kwargs)
        if self.snapshot is None or not self.snapshot.is_current():
            self.snapshot, self.plans, self.packed = Snapshot(self.block), {}, {}
        loose, exact = _keys(given, inputs, list(kwargs))
        key = exact if exact in self.plans else loose
        if key not in self.plans and len(self.plans) < _MOST_PLANS:
            return self._record(lambda: self.own(*args, **kwargs), inputs, loose, exact)
        if (plan := self.plans.get(key)) is not None:
            try:
                out, self.latest = plan(inputs), plan
                return out
            except ShapeChangedError:
                self.is_possible = False
        return self.own(*args, **kwargs)

    def _record(self, call: Callable[[], Any], inputs: list[Tensor], loose: Any, exact: Any) -> Any:
        snapshot: Any = self.snapshot
        if any(has_forward_hooks(x) for x in self.block.modules() if x is not self.block):
            self.plans[loose] = None
            return call()
        recorder = Recorder(inputs, snapshot.constants)
        out = recorder.run(call)
        leaves = list(named(out).values())
        recorder.finish([x for x in leaves if isinstance(x, Tensor)])
        if recorder.faults or not all(isinstance(x, (Tensor, *_PLAIN)) for x in leaves):
            self.plans[loose] = None
            return out
        del leaves
        out = map_tensors(Tensor.clone, out)
        if recorder.leaves_tensors_behind() or not snapshot.is_current():
            self.is_possible = False
            return out
        rows = fuse(recorder.graph, self.packed, self.may_be_small)
        output = map_named(lambda _, x: _SLOT if isinstance(x, Tensor) else x, out)
        self.latest = plan = Plan(Replay(recorder.graph, recorder.reads_shapes), output, rows)
        self.plans[exact if recorder.reads_shapes else loose] = plan
        return plan(inputs)


def _can_plan(given: list[Any], inputs: list[Tensor]) -> bool:
    return (
        all(type(x) is Tensor or isinstance(x, _PLAIN) for x in given)
        and all(x.is_cpu and x.numel() and not x.is_nested for x in inputs)
        and len(set(map(id, inputs))) == len(inputs)
        and not (torch.is_autocast_enabled("cpu") or is_traced())
    )


def _keys(given: list[Any], inputs: list[Tensor], names: list[str]) -> tuple[Any, Any]:
    """What a plan holds for, if its code read no shape and if it did.

    The best kernels depend on the size, so the first holds within a factor of four.
    """
    kinds = [(x.dtype, x.ndim) if type(x) is Tensor else (type(x), x) for x in given]
    common = (*names, *kinds)
    sizes = [x.numel().bit_length() // 2 for x in inputs]
    return (*common, *sizes), (*common, *(x.shape for x in inputs))
