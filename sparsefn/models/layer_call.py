"""A call of a linear layer, convolution or matrix product, with its arguments decoded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sparsefn.base import matmul
from sparsefn.base.trees import map_tensors

PRODUCTS = {
    **dict.fromkeys(["linear", "conv1d", "conv2d", "conv3d"], ("input", "weight")),
    **{f"conv_transpose{n}d": ("input", "weight") for n in (1, 2, 3)},
    **dict.fromkeys(["matmul", "__matmul__", "__rmatmul__"], ("input", "other")),
    **dict.fromkeys(["mm", "bmm", "_grouped_mm"], ("input", "mat2")),
    "grouped_mm_fallback": ("input", "weight"),  # what transformers' experts compile to
    "addmm": ("input", "mat1", "mat2"),
    "baddbmm": ("input", "batch1", "batch2"),
    "einsum": ("equation", "left", "right"),
}
"""For each product, the names of its arguments up to the two that it multiplies."""

WEIGHT_VIEWS = frozenset(
    """to type type_as float double half bfloat16 contiguous clone detach t transpose permute view
    reshape flatten unflatten squeeze unsqueeze expand narrow select index_select chunk split
    split_with_sizes unbind view_as reshape_as __getitem__ __get__""".split()
)
"""Operations that return the same weight in another form. `__get__` is a property such as `.T`."""

_BIAS_FIRST = ("addmm", "baddbmm")
_GROUPS_AT = 6  # in every convolution, transposed or not
# Within these, a float32 copy of a weight pays, and stays small.
_FEWEST_ROWS, _MOST_CONVERTED = 4, 2**28


class LayerCall(NamedTuple):
    """A product that is about to run, as `func(*args, **kwargs)`.

    Attributes:
        input_at, weight_at: the positions of the two factors in `args`.
        name: the leaf that the weight comes from, where the caller knows it.
        offset: where the weight starts in that leaf, or None if it is a copy.
        residual: what the output will be added to, where the caller knows it.
        wanted: in a larger model's call, it gives the `output_rows` that a smaller one's should have.
    """

    func: Any
    args: list[Any]
    kwargs: dict[str, Any]
    input_at: int
    weight_at: int
    name: str = ""
    offset: int | None = None
    residual: Tensor | None = None
    wanted: Callable[[], Tensor | None] | None = None

    @property
    def operation(self) -> str:
        return str(self.func.__name__)

    @property
    def input(self) -> Tensor:
        found: Tensor = self.args[self.input_at]
        return found

    @property
    def weight(self) -> Tensor:
        found: Tensor = self.args[self.weight_at]
        return found

    @property
    def bias(self) -> Tensor | None:
        if self.operation in _BIAS_FIRST:
            return self.args[0]  # type: ignore[no-any-return]
        if self.operation == "linear" or self.is_convolution:
            return self.args[2] if len(self.args) > 2 else self.kwargs.get("bias")
        return None

    @property
    def is_convolution(self) -> bool:
        return self.operation.startswith("conv")

    @property
    def weight_is_left(self) -> bool:
        """Whether the product is `weight @ input`."""
        return (self.weight_at < self.input_at) != (self.operation == "__rmatmul__")

    @property
    def groups(self) -> int:
        """A convolution's groups."""
        given = self.args[_GROUPS_AT : _GROUPS_AT + 1]
        return int(given[0] if given else self.kwargs.get("groups", 1))

    def geometry(self, groups: int | None = None) -> tuple[list[Any], dict[str, Any]]:
        """The arguments after the bias, such as a convolution's stride, with other `groups` if given."""
        args, kwargs = list(self.args), {k: v for k, v in self.kwargs.items() if k != "bias"}
        if groups is not None and len(args) > _GROUPS_AT:
            args[_GROUPS_AT] = groups
        elif groups is not None:
            kwargs["groups"] = groups
        return args[3:], kwargs

    def flipped(self) -> LayerCall:
        """The same call, with the other factor taken as the weight."""
        return LayerCall(self.func, self.args, self.kwargs, self.weight_at, self.input_at)

    def run(self, input: Tensor | None = None, weight: Tensor | None = None) -> Any:
        """Makes the call, on another `input` or `weight` if one is given."""
        args = list(self.args)
        args[self.input_at] = self.input if input is None else input
        args[self.weight_at] = self.weight if weight is None else weight
        return self.func(*args, **self.kwargs)

    def run_fast(self, rough: bool = False) -> Any:
        """`run` with no gradient, by the fastest library if this is a large linear layer.

        If `rough`, the product may be taken in bfloat16.
        """
        x, weight, bias = self.input, self.weight, self.bias
        if _is_faster_in_float32(x, weight):
            args, kwargs = map_tensors(
                lambda t: t.float() if t.dtype == x.dtype else t, (self.args, self.kwargs)
            )
            return self._replace(args=args, kwargs=kwargs).run_fast().to(x.dtype)
        is_linear = self.operation == "linear" and weight.ndim == 2
        is_addmm = self.operation == "addmm" and self.args[0].shape == weight.shape[1:]
        if (
            not (is_linear or is_addmm)
            or self.weight_is_left
            or self.kwargs
            or x.dtype != torch.float32
            or min(x.numel(), weight.numel()) < matmul.LARGE
            or torch.is_autocast_enabled("cpu")
            or x.requires_grad
            or (weight.requires_grad and torch.is_grad_enabled())
        ):
            return self.run()
        multiply = matmul.multiply_roughly if rough else matmul.multiply
        out = multiply(x.reshape(1, -1, x.shape[-1]), (weight.T if is_linear else weight)[None])
        out = out.view(*x.shape[:-1], -1)
        return out if bias is None else out.add_(bias)

    def output_rows(self, rough: bool = False) -> Tensor | None:
        """The output as `[rows, outputs]`, or None unless one matrix gives all of it."""
        if self.is_convolution and self.groups == 1:
            out = self.run().movedim(1 - self.weight.ndim, -1)
        elif self.weight.ndim == 2 and not self.weight_is_left and self.operation != "einsum":
            out = self.run_fast(rough)
        else:
            return None
        return out.reshape(-1, out.shape[-1])  # type: ignore[no-any-return]


def _is_faster_in_float32(x: Tensor, weight: Tensor) -> bool:
    """A CPU with no half-precision arithmetic emulates it several times slower, and sums in float32."""
    emulated = x.dtype == torch.float16 or (
        x.dtype == torch.bfloat16 and not matmul.has_bfloat16(x.device)
    )
    return (
        x.is_cpu
        and emulated
        and weight.dtype == x.dtype
        and matmul.LARGE <= weight.numel() <= _MOST_CONVERTED
        and x.shape[:-1].numel() >= _FEWEST_ROWS
        and not torch.is_autocast_enabled("cpu")
    )


def decode_call(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> LayerCall | None:
    """The call with its second factor as the weight, or None if it is no product of two tensors."""
    names = PRODUCTS.get(getattr(func, "__name__", ""))
    if names is None:
        return None
    positional, keywords = list(args), dict(kwargs)
    if names[0] == "equation" and isinstance(positional[-1], (list, tuple)):
        positional[-1:] = positional[-1]  # einsum takes its operands in a list too
    positional += [keywords.pop(name) for name in names[len(args) :] if name in keywords]
    first = len(names) - 2
    factors = positional[first : first + 2]
    if len(factors) < 2 or not all(isinstance(factor, Tensor) for factor in factors):
        return None
    return LayerCall(func, positional, keywords, first, first + 1)


def factor_positions(operation: str) -> tuple[int, int]:
    """Where the two factors of a product, or terms of a sum, are among its tensor operands."""
    return (1, 2) if operation in _BIAS_FIRST else (0, 1)
