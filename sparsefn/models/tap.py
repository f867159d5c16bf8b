"""Reaching activations without touching the model.

While a function runs under the tap, each activation whose site has a hook is passed through it. A
layer is known by the identity of its weight, through casts, views, slices and parametrizations, and
through arithmetic on it such as weight standardization. An operation with no weight is known by the
last layer that its operands came through.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from sparsefn.base.trees import Leaves
from sparsefn.base.validation import format_names
from sparsefn.models import attention
from sparsefn.models.attached import running_on
from sparsefn.models.layer_call import PRODUCTS, WEIGHT_VIEWS, LayerCall, decode_call
from sparsefn.models.parametrized import is_source
from sparsefn.models.recurrent import Recurrence, decode_recurrence
from sparsefn.models.sites import split_site

T = TypeVar("T")
Hook = Callable[..., Tensor]
Trace = Callable[[str, "str | None", list[Tensor], Any], None]
"""Told of each operation: its name, a label, its operands and its result.

The label is its site, or else one like a site with `~` before the name, or None before any layer.
"""

_NO_WEIGHT = frozenset("abs square pow __pow__ zeros_like ones_like empty_like randn_like".split())
_WEIGHTLESS = {
    **dict.fromkeys(["add", "add_", "iadd", "__add__", "__radd__", "__iadd__"], "add"),
    **dict.fromkeys(["relu", "relu_", "relu6", "hardtanh"], "relu"),
    "batch_norm": "batch_norm",
}


class _Origin(NamedTuple):
    """The last layer that an activation came through, and when."""

    time: int
    layer: str
    attending: bool  # it is inside attention, where an add is a mask or a bias


class Tap(TorchFunctionMode):
    """Passes activations through `hooks[site]`. `sparsefn.models.sites` says how sites are named.

    A recurrent layer is taken apart only for a trace, or if one of its weights has a site or is
    `watched` by an outer mode.
    """

    def __init__(
        self,
        weights: Leaves,
        hooks: Mapping[str, Hook],
        trace: Trace | None = None,
        *,
        opens_attention: bool = False,
        watched: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.weights, self.hooks, self.trace = weights, hooks, trace
        located = [split_site(site, weights) for site in hooks]
        self.owners = dict.fromkeys(weight for weight, _ in located)
        self.follows = trace is not None or any(p not in ("input", "output") for _, p in located)
        self.opens_attention = opens_attention or any(p.startswith("matmul") for _, p in located)
        self.names, self.origins = _by_tensor(), _by_tensor()
        self.reworked = _by_tensor()  # computed from the weight of a layer that has sites
        self.wanted = {**self.owners, **dict.fromkeys(watched)}
        for name in weights if self.follows else self.wanted:
            self.names[weights[name]] = name
        self.time = 0
        self.counts: dict[str, dict[str, int]] = {}  # for each layer that ran, the operations since
        self.hidden: dict[str, str] = {}  # weights that went into an operation that is no product

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """`fn`, under the tap only if there is anything to do."""
        if self.hooks or self.trace:
            return self.watch(fn, *args, **kwargs)
        return self._call(fn, args, kwargs)

    def watch(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        with self:
            out = self._call(fn, args, kwargs)
        self.require_reached()
        return out

    def _call(self, fn: Callable[..., T], args: Any, kwargs: Any) -> T:
        if torch.compiler.is_compiling():
            return fn(*args, **kwargs)
        token = running_on.set(self.weights)
        try:
            return fn(*args, **kwargs)
        finally:
            running_on.reset(token)

    def require_reached(self) -> None:
        if hidden := [name for name in self.hidden if name not in self.counts]:
            raise ValueError(
                f"the activations of {format_names(hidden)} cannot be reached: {hidden[0]!r} goes into "
                f"{self.hidden[hidden[0]]}, which is no linear, convolution or matrix product. "
                "Compress only the weights of such a layer, and leave it out of the selector for "
                "activations."
            )
        if self.owners and not any(name in self.counts for name in self.owners):
            raise ValueError(
                f"the activations of {format_names(self.owners)} were asked for, but none of these weights "
                "reached a linear, convolution or matrix product. Run the model on the parameters "
                "that the function is given."
            )

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, operation = kwargs or {}, getattr(func, "__name__", "")
        if operation == "multi_head_attention_forward" or (
            operation == "scaled_dot_product_attention" and self.opens_attention
        ):
            with self:
                return getattr(attention, operation)(*args, **kwargs)
        operands = tensors_in([*args, *kwargs.values()])
        if (call := decode_call(func, args, kwargs)) is not None:
            out, site, origin = self._product(call)
        elif (recurrence := decode_recurrence(func, args, kwargs)) and self._opens(recurrence):
            out, site, origin = recurrence.run(self._linear), None, self._latest(operands)
        elif (origin := self._latest(operands)) and operation in _WEIGHTLESS and args:
            out, site = self._weightless(func, _WEIGHTLESS[operation], origin, list(args), kwargs)
        else:
            out, site = func(*args, **kwargs), None
            if origin and operation == "scaled_dot_product_attention":
                origin = self._now(origin.layer, attending=True)
        if operation not in PRODUCTS and operands:
            self._follow_weights(operation, operands, out)
            self._follow_reworked(operation, operands, out)
        for result in tensors_in([out]) if origin else ():
            self.origins[result] = origin
        if self.trace is not None:
            if site is None and origin and isinstance(out, Tensor):
                site = self._next_site(origin.layer, f"~{operation}")
            self.trace(operation, site, operands, out)
        return out

    def _opens(self, recurrence: Recurrence) -> bool:
        names = [self.names.get(weight) for weight in recurrence.weights]
        return self.trace is not None or any(name in self.wanted for name in names)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """A product within a recurrence. The arithmetic of the gates has no sites."""
        out: Tensor = self.__torch_function__(F.linear, (), (x, weight, bias))
        return out

    def _follow_weights(self, operation: str, operands: list[Tensor], out: Any) -> None:
        first = self.names.get(operands[0])
        perturbed = operation in ("add", "__add__") and first in self.owners
        if operation in WEIGHT_VIEWS or (perturbed and out.shape == operands[0].shape):
            for piece in tensors_in([out]) if first is not None else ():
                self.names[piece] = first
        elif sources := [x for x in operands if is_source(self.names.get(x), x, out)]:
            self.names[out] = self.names[sources[0]]
        elif tensors_in([out]) and (len(operands) > 1 or _reworks(operation, operands[0], out)):
            for operand in operands:
                if (name := self.names.get(operand)) in self.owners:
                    self.hidden[name] = operation

    def _follow_reworked(self, operation: str, operands: list[Tensor], out: Any) -> None:
        if not (self.hidden and isinstance(out, Tensor)) or out in self.names:
            return
        is_view = operation in WEIGHT_VIEWS
        for operand in operands[:1] if is_view else operands:
            name = self.names.get(operand) or self.reworked.get(operand)
            if name in self.hidden and (is_view or out.shape == operand.shape):
                self.reworked[out] = name
                return

    def _reworked_product(self, call: LayerCall) -> tuple[Any, None, _Origin | None]:
        """A survey has no hooks and sees no layer here, so no later site is named after it."""
        layer = self.reworked[call.weight]
        self.counts.setdefault(layer, {})
        out = self._hooked(f"{layer}:output", call.run(self._hooked(layer, call.input)))
        return out, None, self._latest([call.input])

    def _product(self, call: LayerCall) -> tuple[Any, str | None, _Origin | None]:
        left, right = self.names.get(call.input), self.names.get(call.weight)
        if left is None and right is None and self.hidden:
            for side in (call, call.flipped()):
                if side.weight in self.reworked:
                    return self._reworked_product(side)
        if (left is None and right is None) or (left in self.owners and right in self.owners):
            return self._product_of_activations(call)
        if right is None or left in self.owners:
            call = call.flipped()
        layer = self.names[call.weight]
        self.counts[layer] = {}
        out = self._hooked(f"{layer}:output", call.run(self._hooked(layer, call.input)))
        return out, f"{layer}:output", self._now(layer) if self.follows else None

    def _product_of_activations(self, call: LayerCall) -> tuple[Any, str | None, _Origin | None]:
        left, right = call.input, call.weight
        origin = self._latest([left, right])
        if origin is None or left not in self.origins or right not in self.origins:
            return call.run(), None, origin
        site = self._next_site(origin.layer, "matmul")
        out = call.run(self._hooked(f"{site}.left", left), self._hooked(f"{site}.right", right))
        return out, site, self._now(origin.layer, attending=True)

    def _weightless(
        self, func: Any, kind: str, origin: _Origin, args: list[Any], kwargs: dict[str, Any]
    ) -> tuple[Any, str | None]:
        if kind == "add" and (origin.attending or not self._is_residual(args)):
            return func(*args, **kwargs), None
        site = self._next_site(origin.layer, kind)
        if f"{site}.instead" in self.hooks:
            training = args[5] if len(args) > 5 else kwargs.get("training", False)
            return self._hooked(site, self.hooks[f"{site}.instead"](args[0], training)), site
        if not any(name in self.hooks for name in (site, f"{site}.left", f"{site}.right")):
            return func(*args, **kwargs), site
        target = args[0]
        in_place = func.__name__ in ("add_", "iadd", "__iadd__", "relu_") or kwargs.get("inplace")
        args[0] = self._hooked(f"{site}.left", target.clone() if in_place else target)
        if kind == "add":
            args[1] = self._hooked(f"{site}.right", args[1])
        out = self._hooked(site, func(*args, **kwargs))
        return target.copy_(out) if in_place else out, site

    def _is_residual(self, args: list[Any]) -> bool:
        """Two activations of one shape, of which one has been through a later layer."""
        sides = [x for x in args if isinstance(x, Tensor) and x.is_floating_point()]
        return (
            len(sides) == 2
            and not any(side in self.names for side in sides)
            and self.origins.get(sides[0]) != self.origins.get(sides[1])
            and sides[0].shape == sides[1].shape
        )

    def _hooked(self, site: str, values: Tensor) -> Tensor:
        return self.hooks[site](values) if site in self.hooks else values

    def _latest(self, operands: list[Tensor]) -> _Origin | None:
        latest = None
        for operand in operands if self.follows else ():
            origin = self.origins.get(operand)
            if origin is not None and (latest is None or origin.time > latest.time):
                latest = origin
        return latest

    def _now(self, layer: str, attending: bool = False) -> _Origin:
        self.time += 1
        return _Origin(self.time, layer, attending)

    def _next_site(self, layer: str, kind: str) -> str:
        ordinal = self.counts[layer].get(kind, 0)
        self.counts[layer][kind] = ordinal + 1
        return f"{layer}:{kind}{ordinal}"


def tensors_in(values: list[Any]) -> list[Tensor]:
    """The tensors among `values`, and in lists among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def _reworks(operation: str, weight: Tensor, out: Any) -> bool:
    """Whether `out` may serve as a weight in its turn, and is not on its way to a penalty."""
    alike = isinstance(out, Tensor) and out.is_floating_point() and out.shape == weight.shape
    return alike and operation not in _NO_WEIGHT


def _by_tensor() -> MutableMapping[Tensor, Any]:
    """A dict that keeps no activation alive. While tracing there are none to keep."""
    return {} if torch.compiler.is_compiling() else WeakIdKeyDictionary()
