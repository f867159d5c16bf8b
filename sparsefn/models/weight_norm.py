"""Weight norm in a tree: `w = g * v / |v|`, where the leaves `g` and `v` are known by their names.

Links work on `v`. `fold_norms` makes `v` the real weight before they do, and `match_norms` keeps it so
after they have changed it.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from sparsefn.base.sharding import is_sharded
from sparsefn.base.trees import Leaves
from sparsefn.torch_compat.parametrizations import weight_norm_divisor


def norm_names(leaves: Mapping[str, Tensor]) -> dict[str, str]:
    """For each direction `v` among `leaves`, the name of its `g`."""
    found = {}
    for name, v in leaves.items():
        if name.endswith((".original1", "_v")):
            norm = name[:-1] + ("0" if name[-1] == "1" else "g")
            if norm in leaves and "weight" in name and _is_norm_of(leaves[norm], v):
                found[name] = norm
    return found


def fold_norms(leaves: Leaves) -> Leaves:
    """Leaves that give the same real weights, in which each `v` is that weight. It is differentiable."""
    folded = dict(leaves)
    for name, norm in norm_names(leaves).items():
        v, g = leaves[name], leaves[norm]
        folded[name] = v * (g / weight_norm_divisor(_filled(v, g)[0], g))
    return match_norms(folded, leaves)


def match_norms(leaves: Leaves, before: Leaves) -> Leaves:
    """Sets `g = |v|` wherever `v` is another tensor than `before`, so that the real weight is `v`."""
    matched = dict(leaves)
    for name, norm in norm_names(leaves).items():
        if leaves[name] is not before.get(name):
            v, is_empty = _filled(leaves[name], leaves[norm])
            matched[norm] = weight_norm_divisor(v, leaves[norm]).masked_fill(is_empty, 0)
    return matched


def unfold_norms(leaves: Leaves, folded: Leaves, original: Leaves) -> Leaves:
    """`match_norms` for leaves made from `folded`. A pair that no link changed is the `original` again."""
    pairs = [pair for pair in norm_names(leaves).items() if leaves[pair[0]] is folded[pair[0]]]
    return match_norms(leaves, folded) | {name: original[name] for pair in pairs for name in pair}


def fill_empty_slices(leaves: Leaves) -> Leaves:
    """Leaves that a layer can run on. A slice of `v` that is all zeros would give 0 / 0."""
    filled = dict(leaves)
    for name, norm in norm_names(leaves).items():
        filled[name], is_empty = _filled(leaves[name], leaves[norm])
        filled[norm] = leaves[norm].masked_fill(is_empty, 0)
    return filled


def _filled(v: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """`v` with ones in each slice that is all zeros, and which slices those are."""
    is_empty = (v != 0).sum_to_size(g.shape) == 0
    return v.masked_fill(is_empty, 1), is_empty


def _is_norm_of(g: Tensor, v: Tensor) -> bool:
    if v.ndim < 2 or g.ndim not in (0, v.ndim) or is_sharded(v):
        return False
    long = [axis for axis, size in enumerate(g.shape) if size > 1]
    return not long or (len(long) == 1 and g.shape[long[0]] == v.shape[long[0]])
