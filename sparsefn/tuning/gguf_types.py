"""Choosing the type of each tensor of a GGUF file: by one of llama.cpp's names, or within a size."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

import torch

from sparsefn.base.optional_imports import import_optional
from sparsefn.export.gguf.plan import FilePlan, Matrix
from sparsefn.formats.activation import Activation
from sparsefn.formats.gguf import TYPES
from sparsefn.formats.integer import integer
from sparsefn.models.weights import all_weights
from sparsefn.oneshot.calibration import Calibration
from sparsefn.tuning.allocating import allocate
from sparsefn.tuning.options import Option
from sparsefn.tuning.prediction import predicted_errors

Blocks = Callable[[int, int], bool]
"""Takes the number of a block, and how many there are."""


def _all(at: int, count: int) -> bool:
    return True


def _half(at: int, count: int) -> bool:
    return not count // 8 <= at < 7 * count // 8 or (at - count // 8) % 3 == 2


_WRITERS = ("attn_v", "attn_output", "ffn_down")
_MIXES: dict[str, dict[str, tuple[str, Blocks]]] = {
    "Q2_K": dict.fromkeys(_WRITERS, ("Q3_K", _all)),
    "Q3_K_S": {},
    "Q3_K_M": dict.fromkeys(_WRITERS, ("Q4_K", _all)),
    "Q3_K_L": dict.fromkeys(_WRITERS, ("Q5_K", _all)),
    "Q4_K_S": {
        "attn_v": ("Q5_K", lambda at, count: at < 4),
        "ffn_down": ("Q5_K", lambda at, count: at < count // 8),
    },
    "Q4_K_M": dict.fromkeys(["attn_v", "ffn_down"], ("Q6_K", _half)),
    "Q5_K_S": {},
    "Q5_K_M": dict.fromkeys(["attn_v", "ffn_down"], ("Q6_K", _half)),
}
"""The tensors to which llama.cpp gives a wider type in every model. They set the size of a mix."""
_ALIKE = {"attn_qkv": "attn_v", "ffn_down_exps": "ffn_down", "ffn_down_shexp": "ffn_down"}
_PLAIN = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q6_K", "IQ4_NL", "IQ4_XS")
_IN_BLOCKS_OF_32 = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}  # and IQ4_NL for the others
_INPUTS = {size: Activation(format=integer(8, group=size), dynamic=(-1,)) for size in (32, 256)}
"""llama.cpp rounds a layer's input to 8 bits in the blocks of its type, and outliers spoil long ones."""

SCHEMES = (*_PLAIN, *_MIXES)


class Choices(NamedTuple):
    """The types that each leaf may take, the smallest first, and the bytes to spend beyond those."""

    offers: dict[str, list[str]]
    spare: int = 0


def scheme_named(name: str) -> str:
    """The name as llama.cpp spells it. As there, Q4_K stands for Q4_K_M."""
    found = next((one for one in (name.upper(), f"{name.upper()}_M") if one in SCHEMES), None)
    if found is None:
        raise ValueError(f"a GGUF file has no scheme {name!r}. Use one of {', '.join(SCHEMES)}.")
    return found


def choices_for(
    plan: FilePlan, names: Collection[str], floats: str | None, scheme: str | None, size: int | None
) -> Choices:
    """What is open to the leaves `names`, in a file of that scheme or else of at most `size` bytes.

    With neither, the size is that of Q4_0. The other matrices have the type `floats`. Raises if no
    file is so small.
    """
    matrices = {name: plan.matrices[name] for name in names}
    usual = {name: _usual_type(plan, one, scheme or "Q4_0") for name, one in matrices.items()}
    if scheme in _PLAIN:
        return Choices({name: [kind] for name, kind in usual.items() if kind in TYPES})
    offers = {name: _offers(one, scheme) for name, one in matrices.items()}
    least = plan.size({name: kinds[0] for name, kinds in offers.items()}, floats)
    if size is None:
        size = plan.size(usual, floats)
        quoted = size - size % 10 ** (len(str(size)) - 3)  # to three digits
        size = max(least, size if scheme else quoted)
    if size < least:
        narrow = sum(one.shape[-1] % 256 > 0 for one in matrices.values())
        cause = f" ({narrow} matrices need 4.5 bits, as their rows are no multiple of 256 long)"
        raise ValueError(
            f"the smallest GGUF file of this model takes {least:,} bytes{cause if narrow else ''}. "
            f"Ask for {math.ceil(least / 10**4) / 100:.2f}MB or more."
        )
    import_optional("scipy", "gguf")
    return Choices(offers, size - least)


def chosen_types(
    plan: FilePlan, choices: Choices, data: Calibration, solves: bool
) -> dict[str, str]:
    """The offers that together change the model's output least, by the estimate of `sf.tune`."""
    if not choices.spare:
        return {name: kinds[0] for name, kinds in choices.offers.items()}
    most, known = max(map(len, choices.offers.values())), all_weights(data.model)
    offers = {n: [*kinds, *kinds[-1:] * (most - len(kinds))] for n, kinds in choices.offers.items()}
    options = {name: [Option(0.0, TYPES[kind]) for kind in offers[name]] for name in offers}
    roundings = {
        name: {at: _INPUTS[TYPES[kind].group] for at, kind in enumerate(kinds)}
        for name, kinds in offers.items()
        if not known[name].lookup
    }
    errors = predicted_errors(data, {n: known[n] for n in offers}, options, solves, roundings)
    sizes = [[plan.leaf_bytes(name, kind) for kind in kinds] for name, kinds in offers.items()]
    costs = torch.tensor(sizes, dtype=torch.float64)
    choice = allocate(errors, costs, float(costs.amin(1).sum()) + choices.spare)
    return {name: kinds[at] for (name, kinds), at in zip(offers.items(), choice, strict=True)}


def _usual_type(plan: FilePlan, matrix: Matrix, scheme: str) -> str:
    """The type that it has in llama.cpp's file of that name, or a smaller one."""
    if matrix.role == "position_embd":
        return "F16"
    kind = scheme if scheme in _PLAIN else scheme[:4]
    wider, blocks = _MIXES.get(scheme, {}).get(_ALIKE.get(matrix.role, matrix.role), (kind, _all))
    if matrix.role == ("output" if "output.weight" in plan.shapes else "token_embd"):
        kind = kind if kind == "Q8_0" else "Q6_K"
    elif blocks(matrix.block or 0, 1 + max(one.block or 0 for one in plan.matrices.values())):
        kind = wider
    return _IN_BLOCKS_OF_32.get(kind, "IQ4_NL") if matrix.shape[-1] % TYPES[kind].group else kind


def _offers(matrix: Matrix, mix: str | None) -> list[str]:
    """The types that suit its rows. In a mix none is below the one named, and layers keep to K types."""
    least = TYPES[mix[:4]].bits_per_weight if mix else 0
    fitting = (kind for kind, format in TYPES.items() if matrix.shape[-1] % format.group == 0)
    kinds = [kind for kind in fitting if TYPES[kind].bits_per_weight >= least]
    if mix and matrix.block is not None and mix[:4] in kinds:
        return [kind for kind in kinds if kind.endswith("_K") or kind == "Q8_0"]
    return kinds
