"""Refusing what plain autograd would get wrong in silence."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch

_CHECKPOINTING = (
    "gradient checkpointing would recompute with the module's own weights, not the step's, and give "
    "wrong gradients. Turn it off; make_step(..., accumulate=n) also saves memory."
)
# What torch says of the older, reentrant checkpointing.
_NO_INPUT_NEEDS_GRAD, _REENTRANT = "None of the inputs have requires_grad", "use_reentrant=True"


@contextlib.contextmanager
def no_checkpointing() -> Iterator[None]:
    """Recomputation happens after `functional_call` has put the module's own weights back."""
    no_recomputing = torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTING)
    try:
        with warnings.catch_warnings(), no_recomputing:
            warnings.filterwarnings("error", _NO_INPUT_NEEDS_GRAD)
            yield
    except (RuntimeError, UserWarning) as error:
        if any(sign in str(error) for sign in (_CHECKPOINTING, _NO_INPUT_NEEDS_GRAD, _REENTRANT)):
            raise ValueError(_CHECKPOINTING) from None
        raise
