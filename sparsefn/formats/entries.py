"""A format as plain data in a file, and back. A file never needs the code of a user's format."""

from __future__ import annotations

import dataclasses
from typing import Any

from sparsefn.formats.codebook import Codebook, nf4
from sparsefn.formats.floating import bfloat16, float16, fp8, mxfp4, nvfp4
from sparsefn.formats.format import Format
from sparsefn.formats.gguf import GGUF, TYPES
from sparsefn.formats.integer import WIDTHS, integer, ternary

_FIELDS = ("bits", "symmetric", "group", "outputs", "levels", "scale")
_VERSION_1 = {"outputs": 1, "levels": "integer", "scale": "float"}
_BUILT_IN = {
    (format.bits, format.symmetric, format.levels, format.scale): format
    for format in (
        *(ternary(), nf4(), fp8("e4m3"), fp8("e5m2"), mxfp4(), nvfp4(), bfloat16(), float16()),
        *TYPES.values(),
        *(
            integer(bits, symmetric=symmetric, power_of_two=fixed_point)
            for bits in WIDTHS
            for symmetric in (True, False)
            for fixed_point in (True, False)
        ),
    )
}

# The methods that still run after loading, when a subclass has become a plain `Codebook`.
FOR_WEIGHTS = tuple(
    """decode from_codes grid_keys has_zero masks_zeros code_dtype pack_codes unpack_codes
    pack_grid unpack_grid""".split()
)
FOR_STATIC_ACTIVATIONS = (*FOR_WEIGHTS, "round", "encode", "nearest", "limits")
FOR_DYNAMIC_ACTIVATIONS = (*FOR_STATIC_ACTIVATIONS, "span", "cover", "round_scale")


def to_entry(format: Format, name: str, needed: tuple[str, ...]) -> dict[str, Any]:
    """The JSON for the format of the leaf or site `name`, which uses the `needed` methods."""
    entry = {field: getattr(format, field) for field in _FIELDS}
    known = _BUILT_IN.get((format.bits, format.symmetric, format.levels, format.scale))
    if type(known) is type(format):
        return entry
    if not isinstance(format, Codebook):
        raise ValueError(
            f"{name!r} has the format {format.name}, which a file cannot describe. "
            "Derive it from sf.formats.Codebook."
        )
    if own := format.overrides(*needed, of=Codebook):
        fix = f"Leave `{own[0]}` as it is in Codebook"
        if own[0] not in FOR_STATIC_ACTIVATIONS:
            fix = "Give activations a static scale, with group=None and no dynamic="
        if own[0] not in FOR_WEIGHTS:
            fix += ", or give them sf.formats.codebook(levels)"
        raise ValueError(
            f"{name!r} would need {type(format).__name__}.{own[0]} after loading, and a file holds "
            f"no code. {fix}."
        )
    return {**entry, "table": list(format.table)}


def from_entry(entry: dict[str, Any]) -> Format:
    """The format that `to_entry` described, in a file of any version."""
    fields = {**_VERSION_1, **entry}
    bits, symmetric, group, outputs, levels, scale = (fields[field] for field in _FIELDS)
    format = _BUILT_IN.get((bits, symmetric, levels, scale))
    if "table" in fields:
        format = Codebook(fields.pop("table"), symmetric=bool(symmetric), levels=str(levels))
    has_other_blocks = isinstance(format, GGUF) and (group, outputs) != (format.group, 1)
    if format is None or format.bits != bits or len(fields) != len(_FIELDS) or has_other_blocks:
        raise ValueError(f"there is no format of {bits!r} bits like {str(entry)[:120]}")
    return dataclasses.replace(format, group=group, outputs=outputs)
