"""What a quantizer asks of a solver."""

from __future__ import annotations

from dataclasses import dataclass, field

from sparsefn.base.layout import Layout
from sparsefn.formats import Format
from sparsefn.formats.format import Grid
from sparsefn.quantization.scales import Scales


@dataclass(frozen=True)
class GridTarget:
    """In a link's `problem` hook: this weight must end up on a grid of `format`.

    The link's `oneshot` hook then finds the solver's grid for the weight in `solved`.

    Attributes:
        format: the number format.
        layout: which axes of the weight are its outputs and inputs.
        scales: how the grid must be fitted. None leaves that to the solver.
        grid: the grid itself, if it is given and the solver may choose only the codes.

    >>> problem = lambda params, state: {"weight": sf.GridTarget(sf.formats.integer(4))}
    """

    format: Format
    layout: Layout = field(default_factory=Layout)
    scales: Scales | None = None
    grid: Grid | None = None
