"""Gradients by plain autograd, which is lighter than `torch.func.grad`, kept just as pure."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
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
_NO_INPUT_NEEDS_GRAD = "None of the inputs have requires_grad"


def gradients(loss: Tensor, params: Leaves) -> Leaves:
    """The gradient for each of `params`, zero where the loss does not use it."""
    if not loss.requires_grad:
        raise ValueError(
            "the loss does not depend on the trainable parameters. Run the model on those that the "
            "loss function is given: torch.func.functional_call(model, params, (x,))."
        )
    try:
        grads = torch.autograd.grad(loss, list(params.values()), materialize_grads=True)
    except RuntimeError as error:
        if "use_reentrant" in str(error):
            raise ValueError(_CHECKPOINTING) from error
        raise
    return dict(zip(params, grads, strict=True))


@contextlib.contextmanager
def pure_forward() -> Iterator[None]:
    """Refuse what autograd would get wrong in silence: changed buffers, and checkpointing."""
    no_recomputing = torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTING)
    try:
        with warnings.catch_warnings(), no_recomputing, _BufferGuard():
            warnings.filterwarnings("error", _NO_INPUT_NEEDS_GRAD)
            yield
    except (RuntimeError, UserWarning) as error:
        if _CHECKPOINTING in str(error) or _NO_INPUT_NEEDS_GRAD in str(error):
            raise ValueError(_CHECKPOINTING) from None
        raise


class _BufferGuard(TorchFunctionMode):
    """Stops a norm layer from updating statistics that were not made during this forward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.made: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        operation = getattr(func, "__name__", "")
        written = None
        if operation == "add_" and args[0].dtype == torch.int64 and args[0].ndim == 0:
            written = args[0]  # BatchNorm counts its batches first
        elif operation == "batch_norm" and kwargs.get("training"):
            written = args[1]
        elif operation == "instance_norm" and kwargs.get("use_input_stats"):
            written = kwargs.get("running_mean")
        if written is not None and id(written) not in self.made:
            raise ValueError(_BUFFERS)
        out = func(*args, **kwargs)
        if not args or out is not args[0]:
            self.made.add(id(out))
        return out
