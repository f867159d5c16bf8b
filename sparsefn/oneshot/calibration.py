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
from sparsefn.base.trees import Leaves, tensors
from sparsefn.models.batch_norm import require_statistics
from sparsefn.models.batches import Call, calls_of
from sparsefn.models.graph import Operation, record_operations
from sparsefn.models.runner import Load, Runner, leaf_loader
from sparsefn.models.tap import Hook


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
        """On `params`, which may include buffers, and for the rest on the model's own leaves."""
        home = next(iter(params.values() or model.parameters())).device
        load = leaf_loader(model, params)
        require_statistics(model, params)
        return Calibration(model, calls_of(model, batches), load, torch.device(device or home))

    @functools.cached_property
    def operations(self) -> list[Operation]:
        """Those of the largest call, which runs any loop the most times."""
        largest = max(self.calls, key=lambda call: sum(map(torch.numel, tensors(call).values())))
        return record_operations(self.runner(), largest)

    def loader(self, leaves: Leaves) -> Load:
        """Loads from `leaves`, and the rest as `dense` does, the caller's buffers among them."""
        return leaf_loader(self.model, leaves, self.dense)

    def runner(self, load: Load | None = None, hooks: Mapping[str, Hook] | None = None) -> Runner:
        """The model on this device: dense, or on what `load` gives."""
        source = load or self.dense

        def on_device(name: str) -> Tensor:
            return source(name).to(self.device).contiguous()

        return Runner(self.model, on_device, hooks or {}, self.device)

    def shared_by(self, group: collectives.ProcessGroup) -> Calibration:
        """This calibration over `group`. Raises unless all its ranks have the same calls."""
        if not group:
            return self
        sums = [f"{float(x.double().nansum()):.6g}" for x in tensors(list(self.calls)).values()]
        if len(set(collectives.all_gather_text(str(zlib.crc32(repr(sums).encode())), group))) > 1:
            raise ValueError(
                "the ranks have different batches. Give each all of them, and it will run its share."
            )
        return replace(self, group=group)

    def share(self, calls: Sequence[Call]) -> Sequence[Call]:
        """Those of `calls` that this rank runs."""
        return calls if self.group is None else calls[self.group.rank() :: self.group.size()]

    def total(self, values: Tensor, how: str = "SUM") -> Tensor:
        """`values` reduced over the ranks."""
        return values if self.group is None else collectives.all_reduce(values, [self.group], how)


def ordered_by_content(calls: Sequence[Call]) -> list[Call]:
    """The calls in an order of their own, so that a subset does not depend on how they came."""

    def checksums(call: Call) -> list[float]:
        flat = (x.flatten().double().nan_to_num(0, 0, 0) for x in tensors(call).values())
        return [float(x.cumsum(0).sum()) for x in flat]  # which weighs each value by its position

    return sorted(calls, key=checksums)
