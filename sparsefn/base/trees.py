"""Walking pytrees by leaf name.

optree sorts dict keys and `torch.func` returns dicts of its own, so leaves are always matched by
name and never by position.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from sparsefn.torch_compat.memory import base_address
from sparsefn.torch_compat.tracing import is_traced

Tree: TypeAlias = Any
Leaves: TypeAlias = dict[str, Tensor]
State: TypeAlias = dict[str, Any]
Node: TypeAlias = tuple[list[tuple[Any, Tree]], Callable[[list[Tree]], Tree]]


class Opaque:
    """Marks a record that is one leaf, however many tensors it holds."""


def open_node(tree: Tree) -> Node | None:
    """A container's `(key, child)` pairs and a way to rebuild it, or None for a leaf."""
    if tree is None or isinstance(tree, (Tensor, Opaque, str, int, float)):
        return None
    if type(tree) is dict:
        return list(tree.items()), lambda children: dict(zip(tree, children, strict=True))
    if type(tree) in (list, tuple):
        return list(enumerate(tree)), type(tree)
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return list(zip(tree._fields, tree, strict=True)), lambda children: type(tree)(*children)
    if isinstance(tree, Mapping):
        return list(tree.items()), lambda children: _rebuild_mapping(tree, children)
    # torch registers its own containers in this namespace, which also sees the global one.
    if not optree.tree_is_leaf(tree, namespace="torch"):
        children, _, keys, _ = node = optree.tree_flatten_one_level(tree, namespace="torch")
        pairs = list(zip(keys, children, strict=True))
        return pairs, lambda children: node.unflatten_func(node.metadata, children)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {f.name: getattr(tree, f.name, None) for f in dataclasses.fields(tree)}
        return list(fields.items()), lambda children: _rebuild_dataclass(tree, fields, children)
    return None


def _rebuild_mapping(mapping: Any, children: list[Tree]) -> Tree:
    if not hasattr(mapping, "__setitem__"):
        return type(mapping)(dict(zip(mapping, children, strict=True)))
    refilled = copy.copy(mapping)
    for key, child in zip(mapping, children, strict=True):
        refilled[key] = child
    return refilled


def _rebuild_dataclass(record: Any, names: Iterable[str], children: list[Tree]) -> Tree:
    record = copy.copy(record)
    for name, child in zip(names, children, strict=True):
        object.__setattr__(record, name, child)
    return record


def child_name(parent: str, key: object) -> str:
    return f"{parent}.{key}" if parent else f"{key}"


def map_named(fn: Callable[[str, Any], Any], tree: Tree, name: str = "") -> Tree:
    """`tree` with each leaf replaced by `fn(name, leaf)`."""
    node = None if type(tree) is Tensor else open_node(tree)
    if node is None:
        return fn(name, tree)
    children, rebuild = node
    return rebuild([map_named(fn, child, child_name(name, key)) for key, child in children])


def map_tensors(fn: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """`tree` with each tensor replaced by `fn(tensor)`. It builds no names, so it beats `map_named`."""
    if isinstance(tree, Tensor):
        return fn(tree)
    if type(tree) is dict:
        return {key: map_tensors(fn, child) for key, child in tree.items()}
    node = open_node(tree)
    return tree if node is None else node[1]([map_tensors(fn, child) for _, child in node[0]])


def named(tree: Tree) -> dict[str, Any]:
    """Every leaf by name, in the tree's own order."""
    if _is_flat(tree):
        return dict(tree)
    found: dict[str, Any] = {}
    _collect("", tree, found)
    return found


def _is_flat(tree: Tree) -> bool:
    """Whether it is a plain dict of tensors by name, which every step walks several times."""
    return type(tree) is dict and all(type(k) is str and type(v) is Tensor for k, v in tree.items())


def _collect(name: str, tree: Tree, found: dict[str, Any]) -> None:
    # Not a closure in `named`: a recursive closure is a reference cycle, which keeps tensors alive.
    node = None if type(tree) is Tensor else open_node(tree)
    if node is not None:
        for key, child in node[0]:
            _collect(child_name(name, key), child, found)
    elif name in found:
        raise ValueError(
            f"two leaves are both named {name!r}, because a name is a path joined with dots. "
            "Rename one of their keys."
        )
    else:
        found[name] = tree


def tensors(tree: Tree) -> Leaves:
    """The tensor leaves by name. Other leaves pass through sparsefn untouched."""
    if _is_flat(tree):
        return dict(tree)
    found = {}
    for name, leaf in named(tree).items():
        if isinstance(leaf, Tensor):
            found[name] = leaf
        elif isinstance(leaf, (Opaque, torch.nn.Module)):
            raise ValueError(
                f"{name or 'the tree'!r} is a {type(leaf).__name__} where tensors are needed. Take them "
                "from a module with sf.params, and from a finalized tree with sf.dense or sf.apply."
            )
    return found


def first_tensor(state: Any) -> Tensor | None:
    """The first tensor in nested dicts, found without visiting the others."""
    if not isinstance(state, dict):
        return state if isinstance(state, Tensor) else None
    return next((leaf for leaf in map(first_tensor, state.values()) if leaf is not None), None)


def replace(tree: Tree, leaves: Mapping[str, Any]) -> Tree:
    """`tree` with the named leaves swapped in."""
    if _is_flat(tree):
        return {name: leaves.get(name, leaf) for name, leaf in tree.items()}
    return map_named(leaves.get, tree)


def without_aliasing(result: Tree, *inputs: Tree) -> Tree:
    """`result` with a copy of each tensor that shares memory with `inputs` or with another.

    Donating one tree then cannot destroy another.
    """
    traced = is_traced()
    taken: dict[object, None] = {}

    def memory(leaf: Tensor) -> object:
        if traced or type(leaf) not in (Tensor, torch.nn.Parameter):
            return leaf  # it has no address, so it is compared by identity
        return base_address(leaf)

    def unshared(leaf: Tensor) -> Tensor:
        if (address := memory(leaf)) in taken:
            return leaf.clone()
        taken[address] = None
        return leaf

    map_tensors(lambda leaf: taken.setdefault(memory(leaf)), inputs)
    return map_tensors(unshared, result)


def is_trainable(leaf: Tensor) -> bool:
    """Whether the leaf's dtype can have a gradient. It does not look at `requires_grad`."""
    return leaf.is_floating_point() or leaf.is_complex()
