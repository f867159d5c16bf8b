"""What autograd knows and does not publish: versions, the backward pass, and checkpointing."""

from __future__ import annotations

import collections
import contextlib
import operator
import re
import traceback
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

_VERSION = operator.attrgetter("_version")
_CHECKPOINTING = (
    "gradient checkpointing would recompute with the module's own weights, not the step's, and give "
    "wrong gradients. Turn it off, or train with sf.attach, which supports it. "
    "make_step(..., accumulate=n) also saves memory."
)


def version_of(leaf: Tensor) -> int:
    """A count of the in-place writes to `leaf`. Writes through `.data` do not show in it."""
    return 0 if leaf.is_inference() else leaf._version


def write_stamps(leaves: Collection[Tensor]) -> list[int]:
    """Numbers that change when one of `leaves` is written to, or gets other memory through `.data`."""
    try:
        return [*map(_VERSION, leaves), *map(Tensor.data_ptr, leaves)]
    except RuntimeError:  # some kinds of tensor have no version or no address
        return list(map(version_of, leaves))


def in_backward() -> bool:
    """Whether this code was called by a backward pass, as a checkpointed layer is."""
    return torch._C._current_graph_task_id() != -1


def graph_nodes(result: Tensor) -> Iterator[Any]:
    """The autograd nodes that `result` came through, the nearest first."""
    waiting, reached = collections.deque([result.grad_fn]), set()
    while waiting:
        if (node := waiting.popleft()) is not None and node not in reached:
            reached.add(node)
            yield node
            waiting.extend(earlier for earlier, _ in node.next_functions)


@contextlib.contextmanager
def no_checkpointing() -> Iterator[None]:
    """Refuses gradient checkpointing, which recomputes after the module has its own weights back.

    The newer kind needs saved-tensor hooks, which are disabled here. The reentrant kind warns or raises
    from inside its own module, and is known by that.
    """
    no_recomputing = torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINTING)
    try:
        with warnings.catch_warnings(), no_recomputing:
            warnings.filterwarnings("error", module=re.escape(checkpoint.__name__))
            yield
    except (RuntimeError, Warning) as error:
        *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
        if _CHECKPOINTING in str(error) or raiser.f_globals is vars(checkpoint):
            raise ValueError(_CHECKPOINTING) from None
        raise


def require_no_recomputation(loss: Tensor) -> None:
    """Refuses the reentrant kind before a backward pass that the caller will run."""
    reentrant = checkpoint.CheckpointFunction._backward_cls
    if any(isinstance(node, reentrant) for node in graph_nodes(loss)):
        raise ValueError(_CHECKPOINTING)
