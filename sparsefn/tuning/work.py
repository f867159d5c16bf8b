"""A model of what each option of each layer costs on an integer runtime. Unlike a timing, it repeats."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping

from sparsefn.base.layout import Layout
from sparsefn.export.integers import is_integer
from sparsefn.models.graph import Operation
from sparsefn.tuning.options import Option

_WORK_PER_OUTPUT = 32  # moving a value, in multiply-adds. It is most of a depthwise layer's time
_INT8, _DYNAMIC_INT8, _WIDER = 1 / 3, 0.4, 0.7  # of the time in float


def work_shares(
    operations: list[Operation],
    layouts: Mapping[str, Layout],
    shapes: Mapping[str, tuple[int, ...]],
) -> dict[str, float]:
    """The share of the layers' time in float that each takes."""
    work: dict[str, float] = collections.defaultdict(float)
    for operation in operations:
        if operation.kind == "output" and (name := operation.weight) in layouts:
            layout, shape = layouts[name], shapes[name]
            inputs = layout.features(shape)[1] * layout.axes(shape)[3]
            work[name] += math.prod(operation.shapes[-1]) * (inputs + _WORK_PER_OUTPUT)
    total = sum(work.values()) or 1.0
    return {name: work[name] / total for name in layouts}


def relative_time(option: Option) -> float:
    """A layer's time under `option`, over its time in float."""
    if option.format is None or option.activations is None:
        return 1.0
    if not (is_integer(option.format) and is_integer(option.activations)):
        return _WIDER
    return _DYNAMIC_INT8 if option.dynamic else _INT8
