"""Gradients by plain autograd, which is lighter than `torch.func.grad`, kept just as pure."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sparsefn.core.trees import Leaves

_BUFFERS = (
    "the loss function changes a buffer in place, as BatchNorm does in training mode, so the step "
    "would not be pure. Pass the buffers in with the batch and return them in aux:\n"
    "    out, buffers = sf.call(model, params, buffers, x)\n"
    "    return loss, buffers  # with make_step(..., has_aux=True)\n"
    "or call model.eval() to leave the statistics as they are."
)
_CHECKPOINTING = (
    "gradient checkpointing would recompute with the module's own weights, not the step's, and give "
    "wrong gradients. Turn it off; make_step(..., accumulate=n) also saves memory."
)
# What torch says of the older, reentrant checkpointing.
_NO_INPUT_NEEDS_GRAD, _REENTRANT = "None of the inputs have requires_grad", "use_reentrant=True"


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
    """Refuse what eager autograd would get wrong in silence: changed buffers, and checkpointing."""
    no_recomputing = torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTING)
    try:
        with warnings.catch_warnings(), no_recomputing, _BufferGuard():
            warnings.filterwarnings("error", _NO_INPUT_NEEDS_GRAD)
            yield
    except (RuntimeError, UserWarning) as error:
        if any(sign in str(error) for sign in (_CHECKPOINTING, _NO_INPUT_NEEDS_GRAD, _REENTRANT)):
            raise ValueError(_CHECKPOINTING) from None
        raise


def guard_graph(graph: torch.fx.Graph) -> None:
    """The same guard on buffers, for a graph that dynamo has traced."""
    for node in graph.nodes:
        operation = getattr(node.target, "__name__", node.target)
        written = _statistics_written(operation, node.args, node.kwargs)
        if isinstance(written, torch.fx.Node) and written.op in ("placeholder", "get_attr"):
            raise ValueError(_BUFFERS)


def _statistics_written(operation: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
    """The buffer that this call updates, if it is a norm layer's."""
    if operation == "add_" and type(args[-1]) is int and args[-1] == 1:
        return args[0]  # BatchNorm counts its batches first
    if operation in ("batch_norm", "instance_norm"):
        order = ("input", "running_mean", "running_var", "weight", "bias", "training")
        given = {**dict(zip(order, args, strict=False)), **kwargs}
        if given.get("training") or given.get("use_input_stats"):
            return given.get("running_mean")
    return None


class _BufferGuard(TorchFunctionMode):
    """Stops a norm layer from updating statistics that were not made during this forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        written = _statistics_written(getattr(func, "__name__", ""), args, kwargs)
        if written is not None and id(written) not in self.made:
            raise ValueError(_BUFFERS)
        out = func(*args, **kwargs)
        if not args or out is not args[0]:
            self.made.add(id(out))
        return out
