"""The few activations for which one static scale of 8 bits is not enough."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Mapping
from typing import NamedTuple

# A site is too sensitive if it alone changes the output by this much, and stands out from the others.
_TOLERATED, _OF_MEDIAN, _OF_TOTAL = 0.03**2, 10, 0.05
_MOST_IN_FLOAT = 1 / 8
# Outliers drown a site if its ordinary values are this far off. With none it is 0.01 to 0.03.
_DROWNED, _NEGLIGIBLE = 0.06, 0.01


class Harm(NamedTuple):
    """What rounding one site does.

    Attributes:
        activation: the same for layers that read one activation, which are treated alike.
        noise: the error of the site's own values, relative to theirs.
        change: the squared change of the model's output, relative to its size.
        by_token: that change with a scale for each token, if the layer is linear and so can take one.
    """

    activation: Hashable
    noise: float
    change: float
    by_token: float = math.inf


def beyond_one_scale(harms: Mapping[str, Harm]) -> tuple[list[str], list[str]]:
    """The sites that need a scale for each token, and those that must stay in float."""
    readers: dict[Hashable, list[str]] = {}
    for site, harm in harms.items():
        readers.setdefault(harm.activation, []).append(site)
    total = sum(harm.change for harm in harms.values())
    by_token, changes = [], []
    for sites in readers.values():
        change, dynamic = (
            sum(getattr(harms[s], key) for s in sites) for key in ("change", "by_token")
        )
        # Calibration data that the model is sure of hide how much such noise costs on other data.
        is_drowned = max(harms[s].noise for s in sites) > _DROWNED and change > _NEGLIGIBLE * total
        if (is_drowned or change > _TOLERATED) and dynamic < change / 2:
            by_token += sites
            change = dynamic
        changes.append((change, sites))

    in_float = []
    changes.sort(reverse=True)
    for at, (change, sites) in enumerate(changes[:-1][: math.ceil(_MOST_IN_FLOAT * len(changes))]):
        others = [other for other, _ in changes[at + 1 :]]
        if change < max(
            _TOLERATED, _OF_MEDIAN * statistics.median(others), _OF_TOTAL * sum(others)
        ):
            break
        in_float += sites
    return [site for site in by_token if site not in in_float], in_float
