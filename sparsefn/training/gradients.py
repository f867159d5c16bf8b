"""Gradients by plain autograd, and checks that the loss function changes none of its inputs.

Plain autograd has less overhead than `torch.func.grad`, but it does not refuse in-place writes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsefn.base.trees import Leaves
from sparsefn.torch_compat.autograd import no_checkpointing
from sparsefn.torch_compat.memory import storage_id

_IMPURE_MESSAGE = (
    "the loss function changes a tensor that it did not make, as BatchNorm does to its buffers in "
    "training mode, so the step would not be pure. Pass buffers in with the batch and return them "
    "in aux:\n"
    "    out, buffers = sf.call(model, params, buffers, x)\n"
    "    return loss, buffers  # with make_step(..., has_aux=True)\n"
    "or call model.eval() to leave them as they are. Clone an input before you change it in place."
)
_IN_PLACE_OPERATORS = (
    "iadd",
    "isub",
    "imul",
    "itruediv",
    "ifloordiv",
    "ipow",
    "iand",
    "ior",
    "setitem",
)


def gradients(loss: Tensor, params: Leaves) -> Leaves:
    """The gradient for each of `params`, zero where the loss does not use it."""
    leaves = list(params.values())
    grads = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
    if all(grad is None for grad in grads):
        raise ValueError(
            "the loss does not depend on the trainable parameters. Run the model on those that the "
            "loss function is given: torch.func.functional_call(model, params, (x,))."
        )
    return {
        name: torch.zeros_like(leaf) if grad is None else grad
        for name, leaf, grad in zip(params, leaves, grads, strict=True)
    }


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """In eager mode, refuses gradient checkpointing, and writes to tensors made outside the block."""
    with no_checkpointing(), _WriteGuard():
        yield


def guard_graph(graph: torch.fx.Graph) -> None:
    """Raises if a traced graph writes to one of its inputs before its last gradient call."""
    nodes = list(graph.nodes)
    grad_calls = [
        at for at, node in enumerate(nodes) if "grad" in _operator_name(node.target).split("_")[-1:]
    ]
    inputs = {
        storage_id(node.meta.get("example_value")) for node in nodes if node.op == "placeholder"
    }
    for node in nodes[: max(grad_calls, default=0)]:
        target = _mutated_argument(_operator_name(node.target), node.args, node.kwargs)
        if isinstance(target, torch.fx.Node) and storage_id(
            target.meta.get("example_value")
        ) in inputs - {None}:
            raise ValueError(_IMPURE_MESSAGE)


class _WriteGuard(TorchFunctionMode):
    """Records the storage of each new tensor, and raises at an in-place write to any other storage."""

    def __init__(self) -> None:
        super().__init__()
        self.allocated: set[int | None] = {None}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = _mutated_argument(_operator_name(func), args, kwargs)
        if (
            isinstance(target, Tensor)
            and target.grad_fn is None
            and storage_id(target) not in self.allocated
        ):
            raise ValueError(_IMPURE_MESSAGE)
        out = func(*args, **kwargs)
        for result in out if isinstance(out, (tuple, list)) else [out]:
            if (memory := storage_id(result)) not in self.allocated and not (
                args and memory == storage_id(args[0])
            ):
                self.allocated.add(memory)
        return out


def _operator_name(func: Any) -> str:
    return func if isinstance(func, str) else getattr(func, "__name__", "")


def _mutated_argument(operation: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The argument that this call overwrites, if any."""
    if operation in ("batch_norm", "instance_norm"):
        order = ("input", "running_mean", "running_var", "weight", "bias", "training")
        given = {**dict(zip(order, args, strict=False)), **kwargs}
        return (
            given.get("running_mean")
            if given.get("training") or given.get("use_input_stats")
            else None
        )
    trailing = operation.endswith("_") and not operation.endswith("__")
    in_place = trailing and operation not in ("requires_grad_", "and_", "or_", "not_", "is_")
    if args and (in_place or operation.strip("_") in _IN_PLACE_OPERATORS or kwargs.get("inplace")):
        return args[0]
    return kwargs.get("out")
