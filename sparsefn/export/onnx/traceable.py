"""A model as it is traced, with markers in place of its integer weights and its quantizers.

Tracing is slow, so it is done once. The markers then get their kernels by rewriting the graph.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparsefn.export.integers import integer_weight
from sparsefn.export.onnx.graphs import MARKERS
from sparsefn.export.onnx.quantizers import has_onnx_rounding
from sparsefn.export.onnx.recurrent import MarkRecurrences, recurrent_weights
from sparsefn.formats.activation import Activation
from sparsefn.formats.compressed import Compressed
from sparsefn.models import runner
from sparsefn.models.sites import activation_hooks
from sparsefn.models.tap import Tap

Stored = Callable[[], Tensor]
"""Reads a tensor from buffers. It must be called inside `forward`, where the tracer replaces them."""


class TraceableModel(nn.Module):
    """Its `forward` is `call(run, *inputs)`, where `run` is the model on the marked `leaves`."""

    def __init__(
        self,
        model: nn.Module,
        leaves: dict[str, Tensor | Compressed],
        call: Callable[..., tuple[Tensor, ...]],
    ) -> None:
        super().__init__()
        self.parts = model, call  # in a tuple, so that the model's own leaves are not exported
        self.anchor = self._store(":anchor", torch.zeros(1))  # a marker needs an input
        self.compressed = {n: x for n, x in leaves.items() if isinstance(x, Compressed)}
        self.decoded: dict[str, Tensor] = {}
        self.leaves = {name: self._leaf(name, leaf) for name, leaf in leaves.items()}
        whole = recurrent_weights(model, leaves)
        self.hooks = {
            site: functools.partial(_rounded, site, activation)
            for site, activation in activation_hooks(leaves).items()
            if site not in whole
        }

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        model, call = self.parts
        leaves = {name: make() for name, make in self.leaves.items()}

        def run(*args: Any, **kwargs: Any) -> Any:
            with MarkRecurrences({leaf: name for name, leaf in leaves.items()}):
                tap = Tap(leaves, self.hooks)
                return tap.watch(runner.call, model, leaves, {}, *args, **kwargs)[0]

        return call(run, *inputs)

    @contextlib.contextmanager
    def holding_weights(self) -> Iterator[None]:
        """Gives the markers real weights, for torch's older tracer, which computes as it traces."""
        self.decoded = {name: leaf.dense() for name, leaf in self.compressed.items()}
        try:
            yield
        finally:
            self.decoded = {}

    def _store(self, name: str, tensor: Tensor) -> Stored:
        key = name.replace(".", "/")
        self.register_buffer(key, tensor.detach().contiguous().clone())
        return lambda: getattr(self, key)

    def _leaf(self, name: str, leaf: Tensor | Compressed) -> Stored:
        """The leaf in floats: itself, a marker, or the format's own decoding of its codes."""
        if isinstance(leaf, Tensor):
            return self._store(name, leaf)
        if (format := leaf.format) is None:
            return self._store(name, leaf.values)
        if integer_weight(leaf) is not None:
            return lambda: _marker(
                "Weight", self.decoded.get(name, self.anchor()), leaf.shape, name
            )
        codes = self._store(f"{name}:tiles", leaf.layout.tile(leaf.values, format.block))
        grid = {key: self._store(f"{name}:{key}s", part) for key, part in leaf.grid.items()}
        mask = None
        if leaf.mask is not None and leaf.needs_mask:
            mask = self._store(f"{name}:mask", leaf.mask)

        def decoded() -> Tensor:
            parts = {key: part() for key, part in grid.items()}
            tiles = format.decode(format.from_codes(codes()).float(), parts, leaf.dtype)
            weight = leaf.layout.untile(tiles, leaf.shape)
            return weight if mask is None else weight * mask()

        return decoded


def _rounded(site: str, activation: Activation, values: Tensor) -> Tensor:
    values = activation.sparsified(values)
    if activation.format is None:
        return values
    if has_onnx_rounding(activation):
        return _marker("Round", values, values.shape, site)
    return activation.format.round(values, activation.grid_for(values))


def _marker(kind: str, values: Tensor, shape: Any, name: str) -> Tensor:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return _TorchScriptMarker.apply(values, kind, name)  # type: ignore[no-any-return]
    return torch.onnx.ops.symbolic(
        f"{MARKERS}::{kind}", [values], {"name": name}, dtype=values.dtype, shape=shape, version=1
    )


class _TorchScriptMarker(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, kind: str, name: str) -> Tensor:
        return values.clone()

    @staticmethod
    def symbolic(graph: Any, values: Any, kind: str, name: str) -> Any:
        return graph.op(f"{MARKERS}::{kind}", values, name_s=name).setType(values.type())
