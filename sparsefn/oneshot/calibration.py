"""A model with its calibration data."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from sparsefn.base import collectives
from sparsefn.base.trees import Leaves, map_tensors, tensors
from sparsefn.models.batch_norm import require_statistics
from sparsefn.models.batches import Call, calls_of
from sparsefn.models.graph import Operation, record_operations
from sparsefn.models.huggingface import placeholder_tokens
from sparsefn.models.runner import Load, Runner, leaf_loader
from sparsefn.models.tap import Hook
from sparsefn.oneshot.original import Original
from sparsefn.oneshot.structure import running_times

T = TypeVar("T")
_LEAST_SAMPLES = 8  # in a sample, where there are so many
_LIGHT = 2**24  # a call that computes fewer values is not worth cutting


@dataclass(frozen=True)
class Blend:
    """The user's calls, and batches of tokens that the model wrote. It serves as `batches=`."""

    given: Sequence[Call]
    own: Sequence[Tensor]
    original: Original | None = None

    def __iter__(self) -> Iterator[Any]:
        yield from (args or kwargs for args, kwargs in self.given)
        yield from ({"input_ids": ids} for ids in self.own)


@dataclass(frozen=True)
class Calibration:
    """A model, calls of it, and where they run. `dense` gives each leaf by name.

    With a `group`, every rank has all the calls, and runs its share of them. `own` are those of
    the calls whose text the model wrote. If it was cut from an `original`, solvers follow that one.
    """

    model: nn.Module
    calls: Sequence[Call]
    dense: Load
    device: torch.device
    group: collectives.ProcessGroup = None
    own: Sequence[Call] = ()
    original: Original | None = None

    @staticmethod
    def of(
        model: nn.Module,
        batches: Iterable[Any] | None,
        params: Leaves,
        device: torch.device | str | None = None,
    ) -> Calibration:
        """On `params`, which may include buffers, and for the rest on the model's own leaves."""
        home = next(iter(params.values() or model.parameters())).device
        load = leaf_loader(model, params)
        require_statistics(model, params)
        return Calibration(model, [], load, torch.device(device or home)).holding(batches)

    def holding(self, batches: Iterable[Any] | None) -> Calibration:
        """The same model with other calls, or with none."""
        if not isinstance(batches, Blend):
            batches = Blend([] if batches is None else calls_of(self.model, batches), ())
        own: list[Call] = [((), {"input_ids": ids}) for ids in batches.own]
        original = batches.original or self.original
        return replace(self, calls=[*batches.given, *own], own=own, original=original)

    def for_model(self, model: nn.Module) -> Calibration:
        """The same calls of another model, on its own leaves."""
        return replace(self, model=model, dense=leaf_loader(model, {}))

    @property
    def given(self) -> list[Call]:
        """The user's calls."""
        own = set(map(id, self.own))
        return [call for call in self.calls if id(call) not in own]

    @functools.cached_property
    def given_tokens(self) -> Tensor:
        """The user's text as one row on the CPU, whatever the order of the batches."""
        calls = ordered_by_content(self.given)
        firsts = [args[0] if args else kwargs.get("input_ids") for args, kwargs in calls]
        texts = [
            x.flatten().cpu() for x in firsts if isinstance(x, Tensor) and not x.is_floating_point()
        ]
        return torch.cat([torch.zeros(0, dtype=torch.int64, device="cpu"), *texts])

    @property
    def given_rows(self) -> Tensor:
        """The user's text in rows as long as the model's own, with no placeholders for pictures."""
        tokens, length = self.given_tokens, self.blend.own[0].shape[1]
        placeholders = tokens.new_tensor(sorted(placeholder_tokens(self.model)))
        tokens = tokens[~torch.isin(tokens, placeholders)]
        return tokens[: len(tokens) // length * length].view(-1, length)

    @property
    def blend(self) -> Blend:
        """The calls as `batches=` for later runs, which then write nothing."""
        return Blend(self.given, [kwargs["input_ids"] for _, kwargs in self.own], self.original)

    @functools.cached_property
    def operations(self) -> list[Operation]:
        """Those of the user's largest call, which runs any loop the most times."""
        return record_operations(self.runner(), max(self.given or self.calls, key=_size))

    @functools.cached_property
    def training_only(self) -> set[str]:
        """The layers that run only in training mode, such as an auxiliary head."""
        try:
            operations = record_operations(self.runner(), self.sample(0)[0], training=True)
        except Exception:  # a model may raise anything there, as a detector does without targets
            return set()
        return running_times(operations).keys() - running_times(self.operations).keys()

    def sample(self, share: float, most_values: float = math.inf) -> list[Call]:
        """About `share` of the samples, in calls that are chosen by content and not by order.

        A large call is cut to its first rows. One that still computes over `most_values` is left out.
        """
        total = sum(map(_rows, self.calls))
        wanted = min(total, max(share * total, _LEAST_SAMPLES))
        count = max(1, math.ceil(len(self.calls) * wanted / max(1, total)))
        chosen = [
            self._ordered[(2 * at + 1) * len(self.calls) // (2 * count)] for at in range(count)
        ]
        computed = sum(math.prod(operation.shapes[-1]) for operation in self.operations)
        per_input = computed / max(1, *map(_size, self.calls))
        found = []
        for call in chosen:
            if (values := per_input * _size(call)) > _LIGHT:
                fitting = max(1, _rows(call) * min(1, most_values / values))
                call = self._first_rows(call, int(min(math.ceil(wanted / count), fitting)))
            found += [call] if per_input * _size(call) <= most_values else []
        return found

    @functools.cached_property
    def _ordered(self) -> list[Call]:
        return ordered_by_content(self.calls)

    def _first_rows(self, call: Call, count: int) -> Call:
        """`call` on fewer rows, or all of it if its first axis is no batch."""
        rows = _rows(call)
        if count >= rows:
            return call
        cut: Call = map_tensors(lambda x: x[:count] if x.shape[:1] == (rows,) else x, call)
        try:
            self.runner().run(map_tensors(lambda x: x[:1] if x.shape[:1] == (rows,) else x, call))
        except Exception:  # a model may raise anything at an input of another shape
            return call
        return cut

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

    def share(self, calls: Sequence[T]) -> Sequence[T]:
        """Those of `calls` that this rank runs."""
        return calls if self.group is None else calls[self.group.rank() :: self.group.size()]

    def total(self, values: Tensor, how: str = "SUM") -> Tensor:
        """`values` reduced over the ranks."""
        return values if self.group is None else collectives.all_reduce(values, [self.group], how)


def _size(call: Call) -> int:
    return sum(map(torch.numel, tensors(call).values()))


def _rows(call: Call) -> int:
    return next((len(x) for x in tensors(call).values() if x.ndim), 1)


def ordered_by_content(calls: Sequence[Call]) -> list[Call]:
    """The calls in an order of their own, so that a subset does not depend on how they came."""

    def checksums(call: Call) -> list[float]:
        flat = (x.flatten().double().nan_to_num(0, 0, 0) for x in tensors(call).values())
        return [float(x.cumsum(0).sum()) for x in flat]  # which weighs each value by its position

    return sorted(calls, key=checksums)
