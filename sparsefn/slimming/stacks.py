"""The layers that a model can do without: those in a list that each give what they take."""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from sparsefn.base.trees import child_name, map_tensors
from sparsefn.models.batches import Call
from sparsefn.models.runner import Runner
from sparsefn.pruning.depth import handed_on, running_instead
from sparsefn.slimming.divergence import SAME, divergence

Stacks = dict[str, list[str]]
"""By the path of a `ModuleList` or a `Sequential`, the paths of the layers in it that may go."""


class Skipper:
    """Runs a model without some layers, each of which then hands on its input.

    Attributes:
        stacks: the lists, none inside another, with layers that run once and keep the shape of their input.
        can_repeat: a layer leaves nothing behind but its output, so one that is known need not run.
    """

    def __init__(self, runner: Runner, call: Call) -> None:
        self.runner, model = runner, runner.model
        lists = {
            path: [child_name(path, key) for key, _ in module.named_children()]
            for path, module in model.named_modules()
            if isinstance(module, nn.ModuleList | nn.Sequential) and len(module) > 1
            if not path.endswith("experts")
        }
        self._forwards: dict[str, Callable[..., Any]] = {}
        results: dict[str, list[Any]] = collections.defaultdict(list)

        def note(path: str, layer: nn.Module, args: Any, kwargs: Any, out: Any) -> None:
            results[path].append(_first(out))
            if _has_sublayers(layer) and (forward := _skipping(args, kwargs, out)):
                self._forwards[path] = forward

        def is_stage(layer: str) -> bool:
            """Whether it only runs a list of like blocks, which are then the layers."""
            inner = (own for path, own in lists.items() if f"{path}.".startswith(f"{layer}."))
            return any(
                len({type(model.get_submodule(path)) for path in own}) == 1
                and any(out is results[layer][0] for out in results[own[-1]])
                for own in inner
            )

        with self._watching([path for paths in lists.values() for path in paths], note):
            runner.run(call)
        able = {path for path in self._forwards if len(results[path]) == 1 and not is_stage(path)}
        found = {stack: [path for path in own if path in able] for stack, own in lists.items()}
        self.stacks = _not_nested(model, {stack: own for stack, own in found.items() if own})
        out, outputs = self.outputs(call, ())
        known = dict(list(outputs.items())[:-1])
        self.can_repeat = tried(lambda: divergence(self.run(call, (), known), out)) < SAME

    @property
    def layers(self) -> list[str]:
        return [path for paths in self.stacks.values() for path in paths]

    def run(self, call: Call, skipped: Collection[str], known: dict[str, Any] | None = None) -> Any:
        """The output without the `skipped` layers. Those in `known` give that output at once."""
        forwards = {path: functools.partial(_repeated, out) for path, out in (known or {}).items()}
        layer = self.runner.model.get_submodule
        chosen = forwards | {path: self._forwards[path] for path in skipped}
        with running_instead({layer(path): forward for path, forward in chosen.items()}):
            return self.runner.run(call)

    def outputs(self, call: Call, skipped: Collection[str]) -> tuple[Any, dict[str, Any]]:
        """What `run` returns, and each layer's output in the order in which they ran."""
        found: dict[str, Any] = {}

        def keep(path: str, layer: nn.Module, args: Any, kwargs: Any, out: Any) -> None:
            found[path] = _repeated(out)

        with self._watching(self.layers, keep):
            return self.run(call, skipped), found

    @contextlib.contextmanager
    def _watching(self, paths: list[str], hook: Callable[..., None]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path in paths:
                layer, own = self.runner.model.get_submodule(path), functools.partial(hook, path)
                hooks.enter_context(layer.register_forward_hook(own, with_kwargs=True))
            yield


def tried(measure: Callable[[], float]) -> float:
    """Infinity if the model fails, as when a layer misses what a skipped one would have stored."""
    try:
        return measure()
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        if "memory" in str(error):
            raise
        return math.inf


def _not_nested(model: nn.Module, stacks: Stacks) -> Stacks:
    """Of a list and those inside it, the side whose layers hold more weights."""

    def size(paths: Iterable[str]) -> int:
        layers = (model.get_submodule(layer) for path in paths for layer in stacks[path])
        return sum(map(Tensor.numel, {leaf for layer in layers for leaf in layer.parameters()}))

    found = dict(stacks)
    for stack in stacks:
        inner = [
            path
            for path in found
            if path != stack and path.startswith(f"{stack}." if stack else "")
        ]
        if stack in found:
            for path in inner if size([stack]) >= size(inner) else [stack]:
                del found[path]
    return found


def _first(out: Any) -> Any:
    return out[0] if isinstance(out, tuple) and out else out


def _has_sublayers(layer: nn.Module) -> bool:
    return any(leaf.ndim > 1 for child in layer.children() for leaf in child.parameters())


def _skipping(args: Any, kwargs: Any, out: Any) -> Callable[..., Any] | None:
    """A `forward` that hands on its input in the form of `out`, or None if their shapes differ."""
    given = handed_on(*args, **kwargs) if args or kwargs else None
    first = _first(out)
    if not (isinstance(given, Tensor) and isinstance(first, Tensor)) or given.shape != first.shape:
        return None
    if first is out:
        return handed_on
    # A layer may pass on more than its stream, as T5's do with their position bias.
    places = [next((at for at, x in enumerate(args) if x is one), None) for one in out[1:]]
    keys = [next((key for key, x in kwargs.items() if x is one), "") for one in out[1:]]

    def forward(*args: Any, **kwargs: Any) -> Any:
        rest = zip(places, keys, strict=True)
        others = (kwargs.get(key) if at is None else args[at] for at, key in rest)
        return handed_on(*args, **kwargs), *others

    return forward


def _repeated(out: Any, *_: Any, **__: Any) -> Any:
    return map_tensors(Tensor.clone, out)  # the next layer may write to it
