"""Running a model on leaves that are not its own.

`call` is differentiable and serves training. `Runner` serves calibration and analysis: it runs in eval
mode, loads each leaf only as it is used, and passes activations through hooks.
"""

from __future__ import annotations

import contextvars
import functools
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparsefn.base.donated import require_not_donated
from sparsefn.base.trees import Leaves, Tree, child_name, map_tensors, named, tensors
from sparsefn.base.trees import replace as replace_leaves
from sparsefn.formats.compressed import dense
from sparsefn.models import huggingface
from sparsefn.models.batch_norm import require_statistics
from sparsefn.models.batches import Call
from sparsefn.models.isolation import own_tensors, require_own_names, run_in_eval_mode, run_swapped
from sparsefn.models.layer_call import WEIGHT_VIEWS, LayerCall, decode_call
from sparsefn.models.parametrized import is_source, parametrized_weights, real_weight
from sparsefn.models.sites import activation_hooks
from sparsefn.models.tap import Hook, Tap, Trace, tensors_in
from sparsefn.models.weight_norm import fill_empty_slices
from sparsefn.torch_compat.modules import TENSOR_TABLES, uncompiled
from sparsefn.torch_compat.tracing import is_traced

T = TypeVar("T")
Load = Callable[[str], Tensor]
"""Gives a parameter or a buffer by its name."""


class StatisticsCheck:
    """Makes `call` refuse to evaluate trained weights on a module's own running statistics.

    Each model is checked once. `origins` has the compressed leaf behind each decoded tensor.
    """

    def __init__(self, origins: Mapping[Tensor, Any]) -> None:
        self.origins = origins
        self.passed: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def run(self, fn: Callable[[], T]) -> T:
        if torch.compiler.is_compiling():
            return fn()
        token = _statistics_check.set(self)
        try:
            return fn()
        finally:
            _statistics_check.reset(token)

    def require(self, model: nn.Module, params: Tree, buffers: Leaves) -> None:
        if model.training or model in self.passed or is_traced():
            return
        leaves = {name: self.origins.get(leaf, leaf) for name, leaf in tensors(params).items()}
        fix = "Pass the trained ones to sf.call, or to sf.finalize as buffers="
        require_statistics(model, {**leaves, **buffers}, fix)
        self.passed.add(model)


_statistics_check: contextvars.ContextVar[StatisticsCheck | None] = contextvars.ContextVar(
    "statistics_check", default=None
)


def apply(fn: Callable[..., T], tree: Tree) -> Callable[..., T]:
    """Binds a function of the parameters to a finalized tree, so that it runs the model as shipped.

    The weights are decoded once. While `fn` runs, activations are masked, thresholded and rounded
    as the tree says. This is the reference for every export, and is no faster than the dense model.
    As the exports do, `sf.call` then refuses trained weights that lack their BatchNorm statistics.

    Args:
        fn: `fn(params, *args, **kwargs)`. It must run the model on the `params` that it is given,
            which include any buffers in the tree.
        tree: what `sf.finalize` or `sf.load` returned.

    Returns:
        A function `(*args, **kwargs)` that returns what `fn` does.

    >>> model = torch.nn.Linear(4, 2)
    >>> tx = sf.prune(sf.weights(model), 0.5)
    >>> small = sf.finalize(tx, *sf.oneshot(tx, sf.params(model)))
    >>> predict = sf.apply(lambda params, x: sf.call(model, params, {}, x)[0], small)
    >>> predict(torch.ones(3, 4)).shape
    torch.Size([3, 2])
    """
    params = dense(tree)
    weights = fill_empty_slices(tensors(params))
    params = replace_leaves(params, weights)
    hooks, shipped = activation_hooks(tree), named(tree)
    check = StatisticsCheck({leaf: shipped[name] for name, leaf in weights.items()})

    def run(*args: Any, **kwargs: Any) -> T:
        return check.run(lambda: Tap(weights, hooks).run(fn, params, *args, **kwargs))

    return run


def call(
    model: nn.Module, params: Tree, buffers: Leaves, /, *args: Any, **kwargs: Any
) -> tuple[Any, Leaves]:
    """Runs `model` on the given parameters and buffers, in place of its own.

    This is `torch.func.functional_call` that also returns the new buffers. It works under
    `torch.compile`, `vmap` and `grad`, and runs the module's hooks. Threads may share the model: their
    calls take turns, and the given tensors are visible only to the calling thread.

    Args:
        model: it supplies the code, the training or eval mode, and any tensor that is not given.
        params: parameters by name, as from `sf.params`. A tied weight is given once.
        buffers: buffers by name, as from `sf.buffers`. They are copied, and so never changed.
            In training mode pass them all, or a BatchNorm updates the module's own.
        *args: the model's positional arguments.
        **kwargs: the model's keyword arguments.

    Returns:
        The model's output, and `buffers` as the call leaves them.

    >>> model = torch.nn.BatchNorm1d(2)
    >>> out, buffers = sf.call(model, sf.params(model), sf.buffers(model), torch.randn(8, 2))
    >>> int(buffers["num_batches_tracked"]), int(model.num_batches_tracked)
    (1, 0)
    """
    given = fill_empty_slices(tensors(params)) | {name: x.clone() for name, x in buffers.items()}
    if torch.compiler.is_dynamo_compiling():
        # At a graph break inside a loop, the compiler gives up on this frame and the other branch
        # runs. Outside one, it would swap the tensors for real, unseen by other threads' turns.
        for _ in range(1):
            out, after = _traced_call(model, given, args, kwargs)
    else:
        require_not_donated(given)
        if check := _statistics_check.get():
            check.require(model, params, buffers)
        out, after = run_swapped(model, given, lambda: model(*args, **kwargs))
    return out, {name: after.get(name, given[name]).detach() for name in buffers}


def _traced_call(
    model: nn.Module, given: Leaves, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Leaves]:
    """The compiler only simulates the swap, so the module is never touched."""
    own = own_tensors(model)
    require_own_names(given, own)
    # torch's own tying corrupts a module that is registered twice, so each slot is named once.
    name_of = {own[name]: name for name in given}
    slots = {
        child_name(path, key): name_of[leaf]
        for path, module in model.named_modules()
        for table in TENSOR_TABLES
        for key, leaf in getattr(module, table).items()
        if leaf is not None and leaf in name_of
    }
    swapped = {slot: given[name] for slot, name in slots.items()}
    out = torch.func.functional_call(model, swapped, args, kwargs, tie_weights=False)
    return out, {name: swapped[slot] for slot, name in slots.items()}


def leaf_loader(model: nn.Module, leaves: Leaves, fallback: Load | None = None) -> Load:
    """Loads from `leaves`, under any name that the model has for them, and else from `fallback`.

    By default the fallback is the model, with copies of its buffers: a layer may write to them.
    """
    own = own_tensors(model)
    require_own_names(leaves, own)
    given = {own[name]: leaf.detach() for name, leaf in leaves.items()}
    if fallback is not None:
        return lambda name: given[own[name]] if own[name] in given else fallback(name)
    given = {**{leaf: leaf.clone() for leaf in model.buffers()}, **given}
    return {name: given.get(leaf, leaf).detach() for name, leaf in own.items()}.__getitem__


@dataclass(frozen=True)
class Runner:
    """A model on the leaves that `load` gives, with its activations passed through `hooks`.

    Attributes:
        device: where inputs and leaves are moved to. With None they stay where they are.
        rough: large products may run in bfloat16.
    """

    model: nn.Module
    load: Load
    hooks: Mapping[str, Hook] = field(default_factory=dict)
    device: torch.device | None = None
    rough: bool = False

    @staticmethod
    def of(model: nn.Module, tree: Tree = None, device: torch.device | None = None) -> Runner:
        """The model on its own weights, or on those of `tree` with that tree's activations in force."""
        if tree is None:
            return Runner(model, leaf_loader(model, {}), {}, device)
        load = leaf_loader(model, tensors(dense(tree)))
        require_statistics(model, named(tree))
        return Runner(model, load, activation_hooks(tree), device)

    def watching(self, watchers: Mapping[str, Hook], *, first: bool = False) -> Runner:
        """With `watchers` called at their sites too: after the hooks there, or `first`."""
        hooks = dict(self.hooks)
        for site, watcher in watchers.items():
            steps = (hooks[site], watcher) if site in hooks else (watcher,)
            hooks[site] = functools.partial(_in_turn, steps[::-1] if first else steps)
        return replace(self, hooks=hooks)

    def run(
        self,
        call: Call,
        trace: Trace | None = None,
        *,
        training: bool = False,
        opens_attention: bool = False,
    ) -> Any:
        """The model's output on one call, in eval mode. `Tap` and `run_in_eval_mode` have the options."""
        forward = functools.partial(self.forward, call, trace, opens_attention=opens_attention)
        return run_in_eval_mode(self.model, forward, training)

    def forward(
        self,
        call: Call,
        trace: Trace | None = None,
        watched: Collection[str] = (),
        pause: Callable[[LayerCall], None] | None = None,
        *,
        opens_attention: bool = False,
    ) -> Any:
        """`run` for a caller that has set eval mode. It calls `pause` before each `watched` layer."""
        args, kwargs = copy_call(call, self.device)
        kwargs = huggingface.without_cache(self.model, kwargs)
        params: Leaves = dict(self.model.named_parameters())
        # The tap is the inner mode, so it knows each layer by the module's own parameter.
        tap = Tap(params, self.hooks, trace, opens_attention=opens_attention, watched=watched)
        with _LoadingMode(self, watched, pause):
            return tap.watch(uncompiled(self.model), *args, **kwargs)


def copy_call(call: Call, device: torch.device | None = None) -> Call:
    """A copy of the arguments, because a model may change them in place."""
    copy: Call = map_tensors(lambda leaf: leaf.detach().to(device, copy=True), call)
    return copy


def _in_turn(hooks: tuple[Hook, ...], values: Tensor) -> Tensor:
    for hook in hooks:
        values = hook(values)
    return values


class _LoadingMode(TorchFunctionMode):
    """Replaces each of the module's own tensors, as an operation uses it, by the runner's leaf."""

    def __init__(
        self, runner: Runner, watched: Collection[str], pause: Callable[[LayerCall], None] | None
    ) -> None:
        super().__init__()
        self.runner, self.watched, self.pause = runner, watched, pause
        model = runner.model
        self.names = {leaf: n for n, leaf in (*model.named_parameters(), *model.named_buffers())}
        self.parametrized = parametrized_weights(model) if watched else {}
        # For each view of a watched leaf: the leaf's name, its storage's address and its offset.
        self.views: Any = WeakIdKeyDictionary()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        given = [self._replaced(arg) for arg in args]
        own_kwargs = kwargs or {}
        kwargs = {key: self._replaced(value) for key, value in own_kwargs.items()}
        if layer := decode_call(func, given, kwargs):
            if layer.weight in self.views:
                self._pause_at(layer)
                self._reload_vectors(layer, args, own_kwargs)
            elif layer.input in self.views:
                self._pause_at(layer.flipped())
            return layer.run_fast(self.runner.rough)
        out = func(*given, **kwargs)
        operation = getattr(func, "__name__", "")
        if operation == "_weight_norm":  # a slice that is pruned whole gives 0 / 0
            out = out.where(given[0] != 0, 0)
        is_view = operation in WEIGHT_VIEWS
        if is_view and given and isinstance(given[0], Tensor) and given[0] in self.views:
            for piece in tensors_in([out]):
                self.views[piece] = self.views[given[0]]
        elif self.parametrized:
            for operand in tensors_in(given):
                if operand in self.views and is_source(
                    name := self.views[operand][0], operand, out
                ):
                    self.views[out] = name, out.untyped_storage().data_ptr(), 0
        return out

    def _load(self, name: str) -> Tensor:
        leaf, device = self.runner.load(name), self.runner.device
        return leaf if device is None else leaf.to(device)

    def _load_weight(self, name: str) -> Tensor:
        """The leaf, or the weight that its layer computes from it."""
        if (found := self.parametrized.get(name)) is None:
            return self._load(name)
        leaves = {key: self._load(self.names[x]) for key, x in own_tensors(found.layer).items()}
        return real_weight(found, leaves).where(leaves[found.sources[-1]] != 0, 0)

    def _replaced(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._replaced, value))
        name = self.names.get(value) if isinstance(value, Tensor) else None
        if name is None:
            return value
        leaf = self._load(name)
        if name in self.watched:
            self.views[leaf] = name, leaf.untyped_storage().data_ptr(), leaf.storage_offset()
        return leaf

    def _reload_vectors(self, layer: LayerCall, args: tuple[Any, ...], kwargs: Any) -> None:
        """A solver may have moved the bias along with the weight."""
        both: Any = (layer.args, enumerate(args)), (layer.kwargs, kwargs.items())
        for slots, given in both:
            for key, value in given:
                if isinstance(value, Tensor) and value.ndim == 1 and value in self.names:
                    slots[key] = self._replaced(value)

    def _pause_at(self, layer: LayerCall) -> None:
        """Afterwards the leaf may have been solved, and the call gets the same view of the new one."""
        old = layer.weight
        name, address, start = self.views[old]
        is_view = old.untyped_storage().data_ptr() == address
        offset = int(old.storage_offset() - start) if is_view else None
        if self.pause is not None:
            self.pause(layer._replace(name=name, offset=offset))
        leaf = self._load_weight(name)
        if leaf.untyped_storage().data_ptr() != address:
            view = leaf.as_strided(old.shape, old.stride(), leaf.storage_offset() + (offset or 0))
            layer.args[layer.weight_at] = view.to(old.dtype)
