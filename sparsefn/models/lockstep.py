"""Running a model on all calibration batches in step, with a stop before each layer.

Each batch runs in a coroutine that waits just before a watched product. When all are waiting, that
layer's whole input is at hand and it can be solved; they then go on with the solved weight. So the
model's own code gives the layers' order, and only the live activations are in memory.

The module's parameters only stand for names here: each is swapped for its value as it is used.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from greenlet import greenlet
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparsefn.base import matmul, trees
from sparsefn.models.batches import Call
from sparsefn.models.graph import eval_mode
from sparsefn.models.tap import PRODUCTS, SAME_WEIGHT, Hook, Tap, Trace, tensors_in

Load = Callable[[str], Tensor]


class LayerCall(NamedTuple):
    """A product that is about to run.

    Attributes:
        at: the places of the input and of the weight in `args`.
        offset: where the weight operand starts in its leaf, or None if it is a copy.
        residual: what the output will be added to, if that is known.
    """

    name: str
    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    at: tuple[int, int]
    offset: int | None
    residual: Tensor | None

    @property
    def input(self) -> Tensor:
        found: Tensor = self.args[self.at[0]]
        return found

    @property
    def weight(self) -> Tensor:
        found: Tensor = self.args[self.at[1]]
        return found


class Stop(NamedTuple):
    """A layer, the product that waits at it for each side and call, and whether none waits elsewhere."""

    name: str
    uses: list[list[LayerCall | None]]
    together: bool


class ModelVariant(NamedTuple):
    """One version of the model: its leaves by name, and what is done to its activations.

    If `rough`, large products may run in bfloat16.
    """

    load: Load
    hooks: Mapping[str, Hook] = {}
    rough: bool = False


class Source(TorchFunctionMode):
    """Runs a module on the leaves that `load` gives, and calls `wait` before each watched product."""

    def __init__(
        self,
        model: nn.Module,
        load: Load,
        watched: Collection[str] = (),
        wait: Callable[[LayerCall], None] | None = None,
        rough: bool = False,
    ) -> None:
        super().__init__()
        self.load, self.watched, self.wait, self.rough = load, watched, wait, rough
        self.names = {
            leaf: name for name, leaf in (*model.named_parameters(), *model.named_buffers())
        }
        self.views: Any = (
            WeakIdKeyDictionary()
        )  # of watched leaves: the name, and the leaf's memory

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        given = [self._swapped(arg) for arg in args]
        kwargs = {key: self._swapped(value) for key, value in (kwargs or {}).items()}
        operation = getattr(func, "__name__", "")
        if names := PRODUCTS.get(operation):
            given += [kwargs.pop(name) for name in names[len(given) :] if name in kwargs]
            for at in (len(names) - 1, len(names) - 2) if len(given) >= len(names) else ():
                if isinstance(given[at], Tensor) and given[at] in self.views:
                    self._wait(func, given, kwargs, 2 * len(names) - 3 - at, at)
                    break
            return matmul.product(func, given, kwargs, self.rough)
        out = func(*given, **kwargs)
        if (
            operation in SAME_WEIGHT
            and given
            and isinstance(given[0], Tensor)
            and given[0] in self.views
        ):
            for piece in tensors_in([out]):
                self.views[piece] = self.views[given[0]]
        return out

    def _swapped(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swapped, value))
        name = self.names.get(value) if isinstance(value, Tensor) else None
        if name is None:
            return value
        leaf = self.load(name)
        if name in self.watched:
            self.views[leaf] = name, leaf.untyped_storage().data_ptr(), leaf.storage_offset()
        return leaf

    def _wait(
        self, func: Any, args: list[Any], kwargs: dict[str, Any], other: int, at: int
    ) -> None:
        old = args[at]
        name, memory, start = self.views[old]
        offset = (
            old.storage_offset() - start if old.untyped_storage().data_ptr() == memory else None
        )
        if self.wait is not None:
            self.wait(LayerCall(name, func, args, kwargs, (other, at), offset, None))
        leaf = self.load(name)
        if leaf.untyped_storage().data_ptr() != memory:
            place = leaf.storage_offset() + (offset or 0)
            args[at] = leaf.as_strided(old.shape, old.stride(), place).to(old.dtype)


def copied(call: Call, device: torch.device) -> Call:
    """A model may change its arguments in place."""
    copy: Call = trees.map_tensors(lambda leaf: leaf.detach().to(device, copy=True), call)
    return copy


def run(
    model: nn.Module, call: Call, source: Source, hooks: Mapping[str, Hook], trace: Trace | None
) -> Any:
    """One call of the model on `source`. The tap above it opens up attention and names operations."""
    args, kwargs = call
    if getattr(getattr(model, "config", None), "use_cache", False) and _takes_cache_option(model):
        kwargs = {"use_cache": False, **kwargs}  # it would keep every block's keys and values
    tap = Tap(dict(model.named_parameters()), hooks, trace)
    with source:
        return tap.watch(model, *args, **kwargs)


class _Stream:
    """One call of one side, as a coroutine."""

    def __init__(
        self,
        model: nn.Module,
        call: Call,
        side: ModelVariant,
        watched: Collection[str],
        partners: Mapping[str, str],
    ) -> None:
        self.use: LayerCall | None = None
        self.partners, self.wanted = partners, set(partners.values())
        self.kept: dict[str | None, Tensor] = {}
        source = Source(model, side.load, watched, self._wait, side.rough)

        def body() -> None:
            run(model, call, source, side.hooks, self._trace if partners else None)

        self.coroutine = greenlet(body)

    def advance(self) -> None:
        self.use = None
        self.coroutine.switch()

    def stop(self) -> None:
        if self.coroutine:
            self.coroutine.throw()
        self.use = None

    def _trace(self, operation: str, label: str | None, operands: list[Tensor], out: Any) -> None:
        if label in self.wanted:
            self.kept[label] = out

    def _wait(self, use: LayerCall) -> None:
        self.use = use._replace(residual=self.kept.pop(self.partners.get(use.name), None))
        # torch keeps these settings by thread, and the model may have changed them.
        device = use.input.device.type
        casting, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        torch.set_autocast_enabled(device, False)
        assert self.coroutine.parent is not None
        try:
            self.coroutine.parent.switch()
        finally:
            torch.set_autocast_enabled(device, casting)
            torch.set_autocast_dtype(device, dtype)


def run_in_lockstep(
    model: nn.Module,
    calls: Sequence[Call],
    sides: Sequence[ModelVariant],
    watched: Collection[str],
    partners: Mapping[str, str],
    device: torch.device,
) -> Iterator[Stop]:
    """Each watched layer as the calls reach it.

    `partners` names, for a layer, the operation whose result its output is added to.
    """
    streams = [
        [_Stream(model, copied(call, device), side, watched, partners) for call in calls]
        for side in sides
    ]
    everyone = moving = [stream for side in streams for stream in side]
    # Where calls take different branches, the order of the module's own parameters decides.
    rank = {name: at for at, (name, _) in enumerate(model.named_parameters())}
    try:
        while True:
            with eval_mode(model):  # not across a yield, after which the caller may raise
                for stream in moving:
                    stream.advance()
            if not (waiting := {s.use.name for s in everyone if s.use is not None}):
                return
            name = min(waiting, key=rank.__getitem__)
            moving = [s for s in everyone if s.use is not None and s.use.name == name]
            uses = [
                [s.use if s.use and s.use.name == name else None for s in side] for side in streams
            ]
            yield Stop(name, uses, together=len(waiting) == 1)
            del uses
    finally:
        with eval_mode(model):
            for stream in everyone:
                stream.stop()


def _takes_cache_option(model: nn.Module) -> bool:
    return "use_cache" in inspect.signature(model.forward).parameters
