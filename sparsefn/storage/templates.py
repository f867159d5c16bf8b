"""Fitting a `like=` template to the parts of a stored state that only calibration adds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from sparsefn.base.trees import Tree, child_name, open_node, tensors

_QUANTIZER = {"step", "fixed", "sites"}
_CALIBRATED = {"channels": torch.float32, "by_token": torch.bool}


def as_calibrated(like: Tree, shapes: Mapping[str, Sequence[int]], name: str = "") -> Tree:
    """`like`, where each quantizer of activations has just the entries that the stored one has.

    `tx.init` cannot know which sites `sf.oneshot` will give a scale for each channel or each token.
    """
    if (node := open_node(like)) is None:
        return like
    if type(like) is not dict or not like.keys() >= _QUANTIZER:
        children, rebuild = node
        return rebuild([as_calibrated(x, shapes, child_name(name, key)) for key, x in children])
    state = {key: part for key, part in like.items() if key not in _CALIBRATED}
    for key, dtype in _CALIBRATED.items():
        for site, tracked in like["sites"].items():
            if tracked and (shape := shapes.get(child_name(name, f"{key}.{site}"))) is not None:
                device = next(iter(tensors(tracked).values())).device
                state.setdefault(key, {})[site] = torch.zeros(shape, dtype=dtype, device=device)
    return state
