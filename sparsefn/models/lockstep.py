"""Running a model on all calibration batches in step, with a stop before each layer.

Each batch runs in a coroutine that waits just before a watched product. When all are waiting, that
layer's whole input is at hand and it can be solved; they then go on with the solved weight. So the
model's own code gives the layers' order, and only the live activations are in memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from greenlet import greenlet
from torch import Tensor

from sparsefn.base.memory import release_free_memory
from sparsefn.models.batches import Call
from sparsefn.models.idle_activations import IdleActivations
from sparsefn.models.isolation import in_eval_mode
from sparsefn.models.layer_call import LayerCall
from sparsefn.models.runner import Runner

_BYTES_BETWEEN_RELEASES = 2**26  # of layers' inputs


class Stop(NamedTuple):
    """A layer at which calls are waiting.

    Attributes:
        layer_calls: for each runner and each call of the model, the product that waits here, or None.
        together: no call is waiting at another layer.
    """

    name: str
    layer_calls: list[list[LayerCall | None]]
    together: bool


class _Stream:
    """One call of one runner, as a coroutine. `waiting` is the product that it is paused at."""

    def __init__(
        self,
        runner: Runner,
        call: Call,
        watched: Collection[str],
        residuals: Mapping[str, str],
        finish: Callable[[Any], None],
        idle: IdleActivations,
    ) -> None:
        self.waiting: LayerCall | None = None
        self.residuals, self.wanted = residuals, set(residuals.values())
        self.kept: dict[str | None, Tensor] = {}
        self.idle = idle

        def body() -> None:
            finish(runner.forward(call, self._trace if residuals else None, watched, self._pause))

        self.coroutine = greenlet(body)

    def advance(self) -> None:
        self.waiting = None
        self.coroutine.switch()

    def stop(self) -> None:
        if self.coroutine:
            self.coroutine.throw()
        self.waiting = None

    @property
    def input_bytes(self) -> int:
        return self.waiting.input.nbytes if self.waiting and self.waiting.input.is_cpu else 0

    def waiting_at(self, name: str) -> LayerCall | None:
        return self.waiting if self.waiting and self.waiting.name == name else None

    def _trace(self, operation: str, label: str | None, operands: list[Tensor], out: Any) -> None:
        self.idle.note(operation, label, operands, out)
        if label in self.wanted:
            self.kept[label] = out

    def _pause(self, layer: LayerCall) -> None:
        self.waiting = layer._replace(residual=self.kept.pop(self.residuals.get(layer.name), None))
        self.idle.move(layer.input)
        # torch keeps these settings by thread, and the model may have changed them.
        device = layer.input.device.type
        casting, dtype = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
        torch.set_autocast_enabled(device, False)
        assert self.coroutine.parent is not None
        try:
            self.coroutine.parent.switch()
        finally:
            torch.set_autocast_enabled(device, casting)
            torch.set_autocast_dtype(device, dtype)


def run_in_lockstep(
    runners: Sequence[Runner],
    calls: Sequence[Call],
    watched: Collection[str],
    residuals: Mapping[str, str],
    finish: Callable[[int, int, Any], None] = lambda call, runner, out: None,
) -> Iterator[Stop]:
    """Yields each watched layer as the calls reach it. The runners are versions of one model.

    `residuals` names, for a layer, the operation whose result its output is added to. `finish` gets
    the number of a call, that of the runner, and the model's output.
    """
    model = runners[0].model
    streams = [
        [
            _Stream(
                runner,
                call,
                watched,
                residuals,
                functools.partial(finish, at, version),
                IdleActivations(len(runners) * len(calls)),
            )
            for at, call in enumerate(calls)
        ]
        for version, runner in enumerate(runners)
    ]
    # The versions of one call follow one another, so that their outputs need not wait long.
    everyone = moving = [stream for versions in zip(*streams, strict=True) for stream in versions]
    run_in_eval_mode: Callable[[Callable[[], None]], None] = in_eval_mode(model)
    # Where calls take different branches, the order of the module's own parameters decides.
    rank = {name: at for at, (name, _) in enumerate(model.named_parameters())}

    def advance() -> None:
        passed = releases = 0
        for stream in moving:
            passed += stream.input_bytes
            stream.advance()
            passed += stream.input_bytes
            if passed // _BYTES_BETWEEN_RELEASES > releases or (releases and stream is moving[-1]):
                release_free_memory()
                releases = passed // _BYTES_BETWEEN_RELEASES

    def stop() -> None:
        for stream in everyone:
            stream.stop()

    try:
        while True:
            run_in_eval_mode(advance)  # not across a yield, after which the caller may raise
            if not (names := {stream.waiting.name for stream in everyone if stream.waiting}):
                return
            name = min(names, key=rank.__getitem__)
            moving = [stream for stream in everyone if stream.waiting_at(name)]
            yield Stop(
                name, [[s.waiting_at(name) for s in row] for row in streams], len(names) == 1
            )
    finally:
        run_in_eval_mode(stop)


def run_together(
    runners: Sequence[Runner],
    calls: Sequence[Call],
    watched: Collection[str],
    finish: Callable[[int, int, Any], None],
) -> Iterator[str]:
    """Runs all calls to their end, and yields the name of each watched layer on the way.

    Each weight is loaded once for all the calls, and dropped at the next watched layer.
    """
    loads = [functools.cache(runner.load) for runner in runners]
    cached = [replace(runner, load=load) for runner, load in zip(runners, loads, strict=True)]
    for stop in run_in_lockstep(cached, calls, watched, {}, finish):
        name = stop.name
        del stop  # it holds the layer's inputs
        for load in loads:
            load.cache_clear()
        yield name
