"""What a recipe asks of an optimizer, in a form that one of torch.optim can follow too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from sparsefn.core.schedules import Schedule

OTHERS = "*"


@dataclass(frozen=True)
class Hosted:
    """The `spec` of a recipe's own link.

    Attributes:
        settings: for "lr" and "weight_decay", a schedule by group number or by selector. Where one
            gives NaN, the optimizer keeps its own value.
        optimizer: the key of the link that a torch.optim optimizer takes the place of.
    """

    settings: Mapping[str, Mapping[int | str, Schedule]]
    optimizer: str | None
