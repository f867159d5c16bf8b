"""Fitting a `like=` template to a stored state, in the parts that `tx.init` cannot foresee."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping, Sequence

import torch

from sparsefn.base.trees import State, Tree, child_name, named, open_node, tensors
from sparsefn.models.recurrent import RECURRENT_WEIGHT

Shapes = Mapping[str, Sequence[int]]

_QUANTIZER = {"step", "fixed"}
# Where a link lists the leaves that it has selected, and the other keys by which its state is known.
_SELECTIONS = {"mask": set(), "leaves": {"step"}, "weights": _QUANTIZER, "sites": _QUANTIZER}
_CHANNEL_PRUNER = {"tick", "mask", "groups"}
_CALIBRATED = {"channels": torch.float32, "by_token": torch.bool}


def fitted_template(like: Tree, shapes: Shapes) -> Tree:
    """`like`, with the entries that the states among the stored tensors have, of these `shapes`."""
    stored = {
        node
        for name in shapes
        for node in itertools.accumulate(name.split("."), "{}.{}".format)  # and all that hold it
    }
    like = _map_dicts(lambda state, name: _as_calibrated(state, name, shapes), like)
    like = _map_dicts(lambda state, name: _without_later_groups(state, name, stored), like)
    missing = {name for name, x in named(like).items() if isinstance(x, torch.Tensor)} - stored
    if any(map(RECURRENT_WEIGHT.search, missing)):
        like = _map_dicts(lambda state, name: _without_recurrent(state, name, stored), like)
    return like


def _as_calibrated(state: State, name: str, shapes: Shapes) -> State:
    """Only `sf.oneshot` finds the activations that take a scale for each channel or each token."""
    if not state.keys() >= {*_QUANTIZER, "sites"}:
        return state
    fitted = {key: part for key, part in state.items() if key not in _CALIBRATED}
    for key, dtype in _CALIBRATED.items():
        for site, tracked in state["sites"].items():
            if tracked and (shape := shapes.get(child_name(name, f"{key}.{site}"))) is not None:
                device = next(iter(tensors(tracked).values())).device
                fitted.setdefault(key, {})[site] = torch.zeros(shape, dtype=dtype, device=device)
    return fitted


def _without_later_groups(state: State, name: str, stored: Container[str]) -> State:
    """A state that does not count its `groups` is from a release in which `sf.channels` found fewer."""
    if not state.keys() >= _CHANNEL_PRUNER or child_name(name, "groups") in stored:
        return state
    later = {leaf for leaf in state["mask"] if child_name(name, f"mask.{leaf}") not in stored}
    return _without({key: part for key, part in state.items() if key != "groups"}, later)


def _without_recurrent(state: State, name: str, stored: Container[str]) -> State:
    """Earlier releases selected no recurrent weights, and so learned nothing for them."""

    def lacking(table: State, name: str) -> set[str]:
        recurrent = {key for key in table if RECURRENT_WEIGHT.search(str(key))}
        return set() if any(child_name(name, key) in stored for key in recurrent) else recurrent

    for key, others in _SELECTIONS.items():
        if state.keys() >= {key, *others} and isinstance(state[key], dict):
            return _without(state, lacking(state[key], child_name(name, key)))
    # What links learn is named "leaf:role", in the optimizer's state too.
    learned = lacking({key: part for key, part in state.items() if ":" in str(key)}, name)
    return {key: part for key, part in state.items() if key not in learned}


def _without(state: State, leaves: Container[str]) -> State:
    """A link's state, with no entry for `leaves` in any of its tables."""
    return {
        key: {n: x for n, x in part.items() if n not in leaves} if isinstance(part, dict) else part
        for key, part in state.items()
    }


def _map_dicts(fn: Callable[[State, str], State], tree: Tree, name: str = "") -> Tree:
    """Replaces each dict by `fn(dict, its name)`, from the outside in."""
    tree = fn(tree, name) if type(tree) is dict else tree
    if (node := open_node(tree)) is None:
        return tree
    children, rebuild = node
    return rebuild([_map_dicts(fn, child, child_name(name, key)) for key, child in children])
