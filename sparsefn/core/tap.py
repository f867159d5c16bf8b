"""Reaching a layer's input without touching the model.

While a function runs under the tap, every product with a watched weight has its other operand
passed through that weight's hook. A weight is known by identity, through casts, views and slices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsefn.core.selectors import Selector, select_weights
from sparsefn.core.trees import Leaves, Tree, listing, tensors

T = TypeVar("T")
Hook = Callable[[Tensor], Tensor]

# For each product, the names of its arguments up to the two that it multiplies.
_PRODUCTS = {
    **dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d"], ("input", "weight")),
    **{f"conv_transpose{n}d": ("input", "weight") for n in (1, 2, 3)},
    **dict.fromkeys(["matmul", "__matmul__", "__rmatmul__"], ("input", "other")),
    **dict.fromkeys(["mm", "bmm", "_grouped_mm"], ("input", "mat2")),
    "addmm": ("input", "mat1", "mat2"),
    "baddbmm": ("input", "batch1", "batch2"),
    "einsum": ("equation", "left", "right"),
}
# What returns the same weight in another form, or perturbed. `__get__` is a property such as `.T`.
_SAME_WEIGHT = frozenset(
    """to type type_as float double half bfloat16 contiguous clone detach t transpose permute view
    reshape flatten unflatten squeeze unsqueeze expand narrow select index_select chunk split
    split_with_sizes unbind __getitem__ __get__ add __add__""".split()
)
# Where `multi_head_attention_forward` takes its packed input and its output projection.
_IN_WEIGHT, _OUT_WEIGHT, _OUT_BIAS = 5, 11, 12


class Tap(TorchFunctionMode):
    """Passes the input of each layer, or its output, through `hooks[name of its weight]`."""

    def __init__(self, weights: Leaves, hooks: Mapping[str, Hook], outputs: bool = False) -> None:
        super().__init__()
        self.outputs = outputs
        self.hooks = hooks
        self.names = {weights[name]: name for name in hooks}
        self.fired = False

    def run(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if not self.hooks:
            return fn(*args, **kwargs)
        with self:
            out = fn(*args, **kwargs)
        if not self.fired:
            raise ValueError(
                f"the activations of {listing(self.hooks)} were asked for, but none of these weights "
                "reached a linear, convolution or matrix product. Run the model on the parameters "
                "that the function is given."
            )
        return out

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operation = getattr(func, "__name__", "")
        if operation in _PRODUCTS:
            return self._product(func, _PRODUCTS[operation], list(args), dict(kwargs))
        if operation == "multi_head_attention_forward":
            return self._attention(func, list(args), kwargs)
        out = func(*args, **kwargs)
        if operation in _SAME_WEIGHT and args and (name := self._name(args[0])) is not None:
            for piece in out if isinstance(out, (tuple, list)) else [out]:
                if isinstance(piece, Tensor):
                    self.names[piece] = name
        return out

    def _name(self, weight: Any) -> str | None:
        return self.names.get(weight) if isinstance(weight, Tensor) else None

    def _hooked(self, operand: Any, weight: Any, output: bool = False) -> Any:
        name = self._name(weight)
        if output != self.outputs or name is None:
            return operand
        if not isinstance(operand, Tensor) or self._name(operand) is not None:
            return operand
        self.fired = True
        return self.hooks[name](operand)

    def _product(
        self, func: Any, names: tuple[str, ...], args: list[Any], kwargs: dict[str, Any]
    ) -> Any:
        args += [kwargs.pop(name) for name in names[len(args) :] if name in kwargs]
        if len(args) < len(names):
            return func(*args, **kwargs)
        at = len(names) - 2
        left, right = args[at : at + 2]
        args[at : at + 2] = self._hooked(left, right), self._hooked(right, left)
        weight = left if self._name(right) is None else right
        return self._hooked(func(*args, **kwargs), weight, output=True)

    def _attention(self, func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """torch runs attention as one call, with both of its projections inside."""
        if kwargs.get("use_separate_proj_weight"):
            for at, role in enumerate("qkv"):
                args[at] = self._hooked(args[at], kwargs[f"{role}_proj_weight"])
        else:
            # Inputs that are one tensor must stay one: torch then projects them together.
            hooked = {x: self._hooked(x, args[_IN_WEIGHT]) for x in dict.fromkeys(args[:3])}
            args[:3] = [hooked[x] for x in args[:3]]
        weight, bias = args[_OUT_WEIGHT], args[_OUT_BIAS]
        if self._name(weight) is None:
            return func(*args, **kwargs)
        # An identity in place of the output projection hands us that projection's input.
        args[_OUT_WEIGHT] = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
        args[_OUT_BIAS] = None
        mixed, attention = func(*args, **kwargs)
        return self._product(F.linear, _PRODUCTS["linear"], [mixed, weight, bias], {}), attention


def layer_outputs(fn: Callable[..., T], where: Selector) -> Callable[..., tuple[T, Leaves]]:
    """`fn(params, *args)`, also returning each selected layer's output by the name of its weight.

    A layer that runs several times gives its last.
    """

    def capturing(params: Tree, /, *args: Any, **kwargs: Any) -> tuple[T, Leaves]:
        weights, found = tensors(params), {}  # type: Leaves, Leaves

        def keep(name: str, output: Tensor) -> Tensor:
            found[name] = output
            return output.clone()  # the model may go on to change it in place

        hooks = {name: functools.partial(keep, name) for name in select_weights(where, weights)}
        out = Tap(weights, hooks, outputs=True).run(fn, params, *args, **kwargs)
        if unseen := [name for name in hooks if name not in found]:
            raise ValueError(f"the outputs of {listing(unseen)} were never seen. Leave them out.")
        return out, found

    return capturing
