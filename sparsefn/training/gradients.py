"""Gradients by plain autograd, which is lighter than `torch.func.grad`, kept just as pure."""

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

_IMPURE = (
    "the loss function changes a tensor that it did not make, as BatchNorm does to its buffers in "
    "training mode, so the step would not be pure. Pass buffers in with the batch and return them "
    "in aux:\n"
    "    out, buffers = sf.call(model, params, buffers, x)\n"
    "    return loss, buffers  # with make_step(..., has_aux=True)\n"
    "or call model.eval() to leave them as they are. Clone an input before you change it in place."
)
_AUGMENTED = ("iadd", "isub", "imul", "itruediv", "ifloordiv", "ipow", "iand", "ior", "setitem")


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
    """Refuse, while running eagerly, checkpointing and writes to memory from outside."""
    with no_checkpointing(), _WriteGuard():
        yield


def guard_graph(graph: torch.fx.Graph) -> None:
    """Refuse writes to a traced graph's inputs, up to where it has taken its gradients."""
    nodes = list(graph.nodes)
    ends = [
        at for at, node in enumerate(nodes) if "grad" in _operation(node.target).split("_")[-1:]
    ]
    inputs = {
        storage_id(node.meta.get("example_value")) for node in nodes if node.op == "placeholder"
    }
    for node in nodes[: max(ends, default=0)]:
        target = _written(_operation(node.target), node.args, node.kwargs)
        if isinstance(target, torch.fx.Node) and storage_id(
            target.meta.get("example_value")
        ) in inputs - {None}:
            raise ValueError(_IMPURE)


class _WriteGuard(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.made: set[int | None] = {None}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = _written(_operation(func), args, kwargs)
        if (
            isinstance(target, Tensor)
            and target.grad_fn is None
            and storage_id(target) not in self.made
        ):
            raise ValueError(_IMPURE)
        out = func(*args, **kwargs)
        for result in out if isinstance(out, (tuple, list)) else [out]:
            if (memory := storage_id(result)) not in self.made and not (
                args and memory == storage_id(args[0])
            ):
                self.made.add(memory)
        return out


def _operation(func: Any) -> str:
    return func if isinstance(func, str) else getattr(func, "__name__", "")


def _written(operation: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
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
    if args and (in_place or operation.strip("_") in _AUGMENTED or kwargs.get("inplace")):
        return args[0]
    return kwargs.get("out")
