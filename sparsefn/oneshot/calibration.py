"""A model with its calibration data."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.base import collectives
from sparsefn.base.trees import Leaves, named, tensors
from sparsefn.base.validation import format_names
from sparsefn.models.batches import Call, calls_of
from sparsefn.models.graph import Operation, Recorder, eval_mode
from sparsefn.models.lockstep import Load, Source, copied, run
from sparsefn.models.tap import Hook, Trace


@dataclass(frozen=True)
class Calibration:
    """A model, calls of it, and where they run. `dense` gives each leaf by name.

    With a `group`, every rank has all the calls, and runs its share of them.
    """

    model: nn.Module
    calls: Sequence[Call]
    dense: Load
    device: torch.device
    group: collectives.ProcessGroup = None

    @staticmethod
    def of(
        model: nn.Module,
        batches: Iterable[Any],
        params: Leaves,
        device: torch.device | str | None = None,
    ) -> Calibration:
        """On `params`, and for the rest the model's own leaves."""
        home = next(iter(params.values() or model.parameters())).device
        return Calibration(
            model,
            calls_of(model, batches),
            with_buffers(model, params),
            torch.device(device or home),
        )

    @functools.cached_property
    def operations(self) -> list[Operation]:
        """Those of the largest call, which runs any loop the most times."""
        largest = max(
            self.calls,
            key=lambda call: sum(x.numel() for x in named(call).values() if isinstance(x, Tensor)),
        )
        recorder = Recorder(dict(self.model.named_parameters()))
        with eval_mode(self.model):
            return recorder.finished(self.run(largest, self.dense, {}, recorder.trace))

    def run(
        self, call: Call, load: Load, hooks: Mapping[str, Hook], trace: Trace | None = None
    ) -> Any:
        return run(
            self.model,
            copied(call, self.device),
            Source(self.model, self.on_device(load)),
            hooks,
            trace,
        )

    def shared_by(self, group: collectives.ProcessGroup) -> Calibration:
        if not group:
            return self
        sums = [f"{float(x.double().nansum()):.6g}" for x in tensors(list(self.calls)).values()]
        if len(set(collectives.all_gather_text(str(zlib.crc32(repr(sums).encode())), group))) > 1:
            raise ValueError(
                "the ranks have different batches. Give each all of them, and it will run its share."
            )
        return replace(self, group=group)

    def share(self, calls: Sequence[Call]) -> Sequence[Call]:
        return calls if self.group is None else calls[self.group.rank() :: self.group.size()]

    def total(self, values: Tensor, how: str = "SUM") -> Tensor:
        return values if self.group is None else collectives.all_reduce(values, [self.group], how)

    def on_device(self, load: Load) -> Load:
        return lambda name: load(name).to(self.device).contiguous()


def with_buffers(model: nn.Module, params: Leaves) -> Load:
    """Leaves by name: those of `params`, under any name that the model has for them, else its own."""
    own: Leaves = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    if unknown := [name for name in params if name not in own]:
        raise ValueError(f"the model has no {format_names(unknown)}. Pass only its own leaves.")
    given = {own[name]: leaf for name, leaf in params.items()}
    copies = {leaf: leaf.clone() for leaf in model.buffers()}  # a layer may write to its own
    return {
        n: given.get(leaf, copies.get(leaf, leaf)).detach() for n, leaf in own.items()
    }.__getitem__


def main_output(out: Any) -> Tensor | None:
    """A model's logits, or else its floating outputs. Several are flattened into one."""
    floats = {
        name: x for name, x in named(out).items() if isinstance(x, Tensor) and x.is_floating_point()
    }
    logits = getattr(out, "logits", floats.get("logits"))
    if isinstance(logits, Tensor):
        return logits
    chosen = [x for name, x in floats.items() if name.endswith("_logits")] or list(floats.values())
    return torch.cat([x.flatten() for x in chosen]) if len(chosen) > 1 else next(iter(chosen), None)
