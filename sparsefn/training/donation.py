"""Reusing the memory that a caller has given up."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sparsefn.base import trees
from sparsefn.base.donated import mark_donated
from sparsefn.base.sharding import local_shard
from sparsefn.base.trees import Leaves, State, Tree


def written_over(old: Tree, new: Tree) -> Tree:
    """`new`, with its floating tensors moved into the memory of their namesakes in `old`."""
    slots = trees.tensors(old)
    values = {n: leaf for n, leaf in trees.tensors(new).items() if leaf is not slots.get(n)}
    moved = [
        n for n, leaf in values.items() if n in slots and leaf.is_floating_point() and leaf.ndim
    ]
    # A link may hand on an input under another name, which must be read before any write.
    if torch.compiler.is_compiling():
        aliases = moved  # it drops the copies that it does not need
    else:
        memory = {local_shard(leaf).untyped_storage().data_ptr() for leaf in slots.values()}
        aliases = [
            n
            for n, leaf in values.items()
            if local_shard(leaf).untyped_storage().data_ptr() in memory
        ]
    values.update({name: values[name].clone() for name in aliases})
    values.update({name: slots[name].copy_(values[name]) for name in moved})
    return trees.replace(new, values)


def handed_over(old: Leaves, old_state: State, new: Leaves, state: State) -> tuple[Leaves, State]:
    """The results of a donated step, told apart from its inputs, which are marked as used up.

    They are mostly the same tensors. So the first of each tree gets a new Python object, which is enough
    to know the trees apart and costs the same for any size of model.
    """
    name, counter = next(iter(old)), trees.first_tensor(old_state)
    new = {**new, name: new[name].detach()}
    mark_donated(old[name])
    if counter is not None:
        state = _with_alias(state, counter) if trees.first_tensor(state) is counter else state
        mark_donated(counter)
    return new, state


def _with_alias(state: Any, first: Tensor) -> Any:
    if state is first:
        return first.detach()
    key = next(key for key, child in state.items() if trees.first_tensor(child) is first)
    return {**state, key: _with_alias(state[key], first)}


def refuse_shared_memory(tree: Tree) -> None:
    owners: dict[int, str] = {}
    for name, leaf in trees.tensors(tree).items():
        if (
            local_shard(leaf).numel()
            and owners.setdefault(local_shard(leaf).data_ptr(), name) != name
        ):
            raise ValueError(
                f"{name!r} and {owners[local_shard(leaf).data_ptr()]!r} share memory, so they cannot both be "
                "donated. sf.params(model) lists a tied weight once; otherwise clone one of them."
            )
